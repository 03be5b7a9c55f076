//! `--input`: a file's rows through an Engine, answered in the same order.

mod bounded;
mod embedding;
pub mod flags;
mod generating;
mod header;
mod journal;
mod layout;
mod outcome;
mod plan;
mod quotes;
mod row;
mod source;
mod survey;
mod table;

use std::ops::ControlFlow;
use std::path::Path;
use std::pin::pin;
use std::thread;
use std::time::Instant;

use futures::channel::mpsc;
use futures::executor::block_on;
use futures::future;
use futures::{FutureExt, SinkExt, Stream, StreamExt};
use indicatif::ProgressBar;
use serde_json::json;
use vllm_inferencer::{InferenceError, Result, StructuredOutput};

use self::journal::{Journal, Tally};
use self::layout::{Layout, Table};
use self::outcome::{Answerer, Outcome};
use self::plan::Plan;
use self::row::Row;
use self::source::{Format, Source, WORKBOOKS, has_extension};
use self::survey::{Rereadable, Survey, no_prompts};
use super::args::Args;
use super::input::{self, TextFile};
use super::interrupt::Interrupts;
use super::terminal::{self, count};
use crate::api::error::ApiError;
use crate::api::json;

type Answered = (Row, Result<Outcome, ApiError>);

pub fn run(args: &Args, path: &Path) -> Result<()> {
    let (file, output) =
        (input::open(path)?, args.job.output.as_deref().filter(|&output| output != "-"));
    let identity = file.try_clone()?;
    let detect = |text: &mut TextFile| {
        Source::detect(path, &text.opening()?, args.job.input_format, args.job.template()?)
    };
    // A pipe's rows are answered as they come, unless they must be known again later.
    let (text, source, survey) = if output.is_some() || file.metadata()?.is_file() {
        let file = Rereadable::new(path, file)?;
        let source = detect(&mut TextFile::of(path, file.again()?)?)?;
        let survey = Survey::of(path, &file, &source)?;
        (TextFile::of(path, file.again()?)?, source, Some(survey))
    } else {
        let mut text = TextFile::of(path, file)?;
        let source = detect(&mut text)?;
        (text, source, None)
    };
    let layout = layout(args, source.format, output.zip(survey.as_ref()))?;

    let mut journal =
        output.map(|output| Journal::open(output, &identity, args.job.overwrite)).transpose()?;
    if let Some((journal, survey)) = journal.as_mut().zip(survey.as_ref()) {
        let own = json!({"the input's content": survey.sha256, "--input-format": format!("{:?}", source.format)});
        journal
            .require(json::fields_of(&own)?.into_iter().chain(plan::settings(args)?).collect())?;
    }
    let Plan { answerer, description, ahead, settings } =
        Plan::new(args, source.format, journal.as_ref().map(Journal::created))?;
    journal.as_mut().map_or(Ok(()), |journal| journal.require(settings))?;

    let (tally, total) = (
        journal.as_ref().map(Journal::tally).cloned().unwrap_or_default(),
        survey.map(|survey| survey.rows),
    );
    if let Some(total) = total.filter(|_| tally.rows > 0) {
        terminal::say(format_args!("{} of {total} rows are done already", tally.rows));
    }
    let (answers, reader) = answer_rows(text, source, answerer, tally.rows, ahead)?;
    let (bar, start) = (terminal::row_bar(tally.rows, total), Instant::now());
    let mut writer = Writer { layout, journal, tally, total, tokens: 0, bar };
    let outcome = writer.write_all(answers, ahead);
    writer.bar.finish_and_clear();
    outcome?;
    reader.join().unwrap_or_else(|_| Err(InferenceError::IoError("reading crashed".into())))?;
    terminal::say_speed(&description, writer.tokens, start.elapsed());
    conclude(path, writer.tally, total)
}

fn layout(args: &Args, format: Format, output: Option<(&Path, &Survey)>) -> Result<Layout> {
    match output {
        Some((path, _)) if has_extension(path, &WORKBOOKS) => Err(InferenceError::invalid(
            "output",
            format!("{} cannot be written: name it .csv, .tsv or .jsonl", path.display()),
        )),
        Some((path, survey)) if has_extension(path, &["csv", "tsv", "tab"]) => {
            let schema = if let Some(StructuredOutput::JsonSchema(schema)) = args.form.read()? {
                Some(schema)
            } else {
                None
            };
            Table::new(
                survey,
                !has_extension(path, &["csv"]),
                schema.as_ref(),
                args.labels().unwrap_or_default(),
            )
            .map(Layout::Table)
        }
        _ => Ok(if format == Format::Batch { Layout::Batch } else { Layout::Lines }),
    }
}

/// The answers to all rows after those that are `done`, with so many under way, and the thread that reads them.
fn answer_rows(
    text: TextFile,
    source: Source,
    answerer: Box<dyn Answerer>,
    mut done: usize,
    ahead: usize,
) -> Result<(impl Stream<Item = Answered>, thread::JoinHandle<Result<()>>)> {
    // Rows go on starting while the writer waits for the disk.
    let (mut sender, started) = mpsc::channel(ahead);
    let mut visit = move |row| {
        if done > 0 {
            done -= 1;
            return ControlFlow::Continue(());
        }
        let running = answerer.start(&row).unwrap_or_else(|error| future::err(error).boxed());
        block_on(sender.send(running.map(|outcome| (row, outcome))))
            .map_or(ControlFlow::Break(()), ControlFlow::Continue)
    };
    let reader = thread::Builder::new().name("reader".into());
    Ok((started.buffered(ahead), reader.spawn(move || source.read(text, &mut visit).map(drop))?))
}

struct Writer {
    layout: Layout,
    /// Without one, it writes to stdout.
    journal: Option<Journal>,
    tally: Tally,
    total: Option<usize>,
    tokens: usize,
    bar: ProgressBar,
}

impl Writer {
    fn write_all(&mut self, answers: impl Stream<Item = Answered>, ahead: usize) -> Result<()> {
        let mut groups = pin!(answers.ready_chunks(ahead));
        if self.journal.is_none() {
            while let Some(group) = block_on(groups.next()) {
                let (lines, tally) = self.lay_out(group)?;
                self.bar.suspend(|| terminal::print(lines))?;
                self.advance(tally);
            }
            return Ok(());
        }
        let (mut interrupts, opening) = (Interrupts::catch()?, self.layout.opening()?);
        self.record(|journal| journal.begin(opening))?;
        loop {
            let group = match interrupts.unless_interrupted(groups.next()) {
                None => return Err(self.stopped("interrupted", "")),
                Some(None) => break,
                Some(Some(group)) => group,
            };
            let (lines, tally) = self.lay_out(group)?;
            self.record(|journal| journal.append(lines, tally.clone()))?;
            self.advance(tally);
        }
        let tally = self.tally.clone();
        self.record(|journal| journal.append(String::new(), tally))
    }

    fn record(&mut self, write: impl FnOnce(&mut Journal) -> std::io::Result<()>) -> Result<()> {
        let outcome = self.journal.as_mut().map_or(Ok(()), write);
        outcome.map_err(|error| {
            self.stopped(&format!("cannot write --output ({error})"), "mend that, and ")
        })
    }

    fn stopped(&self, cause: &str, first: &str) -> InferenceError {
        let (done, total) = (self.tally.rows, self.total.unwrap_or_default());
        InferenceError::IoError(format!(
            "{cause} after {done} of {total} rows: {first}run the same command to go on"
        ))
    }

    /// The lines of a `group` of rows, and how far the job is with them.
    fn lay_out(&mut self, group: Vec<Answered>) -> Result<(String, Tally)> {
        let (mut lines, mut tally) = (String::new(), self.tally.clone());
        for (row, outcome) in group {
            tally.rows += 1;
            match &outcome {
                Ok(outcome) => {
                    self.tokens += outcome.tokens;
                    tally.cut += usize::from(outcome.is_cut);
                }
                Err(error) => {
                    tally.failed += 1;
                    tally.has_fault |= !error.status.is_client_error();
                    tally
                        .first_failure
                        .get_or_insert_with(|| format!("line {}: {}", row.line, error.message()));
                }
            }
            lines += &self.layout.line(row, outcome)?;
        }
        Ok((lines, tally))
    }

    fn advance(&mut self, tally: Tally) {
        self.bar.set_position(tally.rows as u64);
        self.tally = tally;
    }
}

fn conclude(
    path: &Path,
    Tally { rows, failed, cut, first_failure, has_fault }: Tally,
    total: Option<usize>,
) -> Result<()> {
    if cut > 0 {
        tracing::warn!(
            "{} ran out of Tokens before the form was complete: raise --max-tokens",
            count(cut, "answer")
        );
    }
    let failures = format!(
        "{failed} of {rows} Prompts failed, the first at {}",
        first_failure.unwrap_or_default()
    );
    match (rows, failed) {
        _ if total.is_some_and(|total| total != rows) => Err(InferenceError::IoError(format!(
            "{} changed while it was read: run it again",
            path.display()
        ))),
        (0, _) => Err(no_prompts(path)),
        (_, 0) => Ok(()),
        _ if has_fault => Err(InferenceError::GenerationError(failures)),
        _ => Err(InferenceError::invalid("input", failures)),
    }
}
