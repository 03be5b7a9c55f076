//! One pass over the input: a thread reads and starts rows, while the caller writes the answers in order.

use std::ops::Range;
use std::sync::Arc;
use std::thread;

use futures::channel::mpsc;
use futures::executor::block_on;
use futures::future;
use futures::{FutureExt, SinkExt, Stream, StreamExt};
use vllm_inferencer::{InferenceError, Result};

use super::entry::Tally;
use super::journal::Journal;
use super::layout::Layout;
use super::outcome::{Answered, Answerer};
use super::reading::Reading;
use super::retry::EarlierOutput;
use super::review::Review;
use super::source;
use crate::cli::input::TextFile;
use crate::cli::interrupt::Interrupts;
use crate::cli::terminal::{self, RowProgress};

/// A retry forwards kept records in chunks of about this size, so that failed rows far apart share a batch.
const KEPT_BYTES: usize = 64 << 10;

enum Step {
    Answered(Box<Answered>),
    Kept(Kept),
}

/// Consecutive records that a retry copies from the earlier output.
#[derive(Default)]
struct Kept {
    records: String,
    rows: usize,
}

/// Runs a job's rows, in one pass or, with a retry, two.
pub struct RowProcessor {
    pub reading: Reading,
    pub layout: Layout,
    pub answerer: Arc<dyn Answerer>,
    /// The most rows in flight.
    pub ahead: usize,
    /// Tokens in this run's answers so far.
    pub tokens: usize,
}

impl RowProcessor {
    /// Answers every row of the `text` on stdout.
    pub fn print(
        &mut self,
        text: TextFile,
        total: Option<usize>,
        review: &mut Review,
    ) -> Result<Tally> {
        let (mut groups, reader) = self.start_reader(text, 0..usize::MAX, None)?;
        let (mut tally, progress) = (Tally::default(), RowProgress::start(0, total)?);
        while let Some(group) = block_on(groups.next()) {
            let records = self.lay_out(group, &mut tally, Some(review))?;
            progress.bar.suspend(|| terminal::print(records))?;
            progress.bar.set_position(tally.rows as u64);
        }
        join(reader).map(|()| tally)
    }

    /// Brings the `journal`'s output to `total` rows. Rows that succeeded in an `earlier` output are copied.
    pub fn write(
        &mut self,
        text: TextFile,
        journal: &mut Journal,
        total: usize,
        earlier: Option<EarlierOutput>,
        interrupts: &mut Interrupts,
    ) -> Result<()> {
        let mut tally = journal.tally().clone();
        let (mut groups, reader) = self.start_reader(text, tally.rows..total, earlier)?;
        let progress = RowProgress::start(tally.rows, Some(total))?;
        loop {
            let done = tally.rows;
            let Some(group) = interrupts.unless_interrupted(groups.next()) else {
                return Err(InferenceError::IoError(format!(
                    "interrupted after {done} of {total} rows: run the same command to resume"
                )));
            };
            // The last entry has no pending rows, so that a finished journal holds none.
            let is_last = group.is_none();
            let records = self.lay_out(group.unwrap_or_default(), &mut tally, None)?;
            journal
                .append(records, tally.clone())
                .map_err(|error| unwritable(error, done, total))?;
            progress.bar.set_position(tally.rows as u64);
            if is_last {
                return join(reader);
            }
        }
    }

    /// Starts the rows whose indices are `wanted`, and yields finished steps in order. The reader has its own
    /// thread, so that rows keep starting while the writer waits for the disk.
    fn start_reader(
        &self,
        text: TextFile,
        wanted: Range<usize>,
        mut earlier: Option<EarlierOutput>,
    ) -> Result<(impl Stream<Item = Vec<Step>> + Unpin + use<>, ReaderThread)> {
        let (mut sender, steps) = mpsc::channel(self.ahead);
        let (reading, answerer) = (self.reading.clone(), Arc::clone(&self.answerer));
        let read = move || {
            let mut send = |step| {
                let stopped = |_| InferenceError::IoError("the output is no longer written".into());
                block_on(sender.send(step)).map_err(stopped)
            };
            let take = |kept: &mut Kept| future::ready(Step::Kept(std::mem::take(kept))).boxed();
            let (mut index, mut kept) = (0, Kept::default());
            source::read(&reading, text, &mut |mut row| {
                index += 1;
                if !wanted.contains(&(index - 1)) {
                    return Ok(());
                }
                if let Some(earlier) = &mut earlier
                    && let Some(record) = earlier.keep(&mut row)?
                {
                    kept.records += &record;
                    kept.rows += 1;
                    let is_due = kept.records.len() >= KEPT_BYTES || index == wanted.end;
                    return if is_due { send(take(&mut kept)) } else { Ok(()) };
                }
                if kept.rows > 0 {
                    send(take(&mut kept))?;
                }
                let running =
                    answerer.start(&row).unwrap_or_else(|error| future::err(error).boxed());
                send(
                    running.map(|result| Step::Answered(Answered::new(row, result).into())).boxed(),
                )
            })
            .map(drop)
        };
        let groups = steps.buffered(self.ahead).ready_chunks(self.ahead);
        Ok((groups, thread::Builder::new().name("reader".into()).spawn(read)?))
    }

    /// Formats a `group` of steps as records, and counts them in the `tally` and any `review`.
    fn lay_out(
        &mut self,
        group: Vec<Step>,
        tally: &mut Tally,
        mut review: Option<&mut Review>,
    ) -> Result<String> {
        let mut records = String::new();
        for step in group {
            let answered = match step {
                Step::Answered(answered) => *answered,
                Step::Kept(kept) => {
                    tally.rows += kept.rows;
                    records += &kept.records;
                    continue;
                }
            };
            tally.rows += 1;
            if let Some(outcome) = &answered.outcome {
                self.tokens += outcome.tokens;
                tally.cut += usize::from(outcome.is_cut);
            }
            if let Some(error) = &answered.error {
                tally.failed += 1;
                tally.has_fault |= !error.status.is_client_error();
                let describe = || format!("line {}: {}", answered.row.line, error.message());
                tally.first_failure.get_or_insert_with(describe);
            }
            let truths = review.as_ref().map(|review| review.truths(&answered.row.cells));
            let record = self.layout.record(answered)?;
            if let Some((review, truths)) = review.as_mut().zip(truths) {
                review.add(&self.layout, &record, &truths);
            }
            records += &record;
        }
        tally.guarded_cells += self.layout.guarded_cells(&records);
        Ok(records)
    }
}

type ReaderThread = thread::JoinHandle<Result<()>>;

fn join(reader: ReaderThread) -> Result<()> {
    reader.join().unwrap_or_else(|_| {
        Err(InferenceError::IoError("the thread that reads --input crashed".into()))
    })
}

pub fn unwritable(error: std::io::Error, done: usize, total: usize) -> InferenceError {
    InferenceError::IoError(format!(
        "cannot write --output ({error}) after {done} of {total} rows: fix that, and run the same command \
         to resume"
    ))
}
