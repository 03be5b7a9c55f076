//! `--verify`: computes some rows of a finished output again, and compares the bytes.

use std::collections::VecDeque;
use std::path::Path;

use futures::executor::block_on;
use futures::{FutureExt, future};
use vllm_inferencer::{InferenceError, Result};

use super::entry::Tally;
use super::outcome::{Answered, Running};
use super::pass::RowProcessor;
use super::retry::EarlierOutput;
use super::row::Row;
use super::source;
use crate::cli::args::Args;
use crate::cli::input::TextFile;
use crate::cli::terminal::{count, say};

/// Checks `wanted` rows of the `output`, spread evenly over those that did not fail.
pub fn run(
    args: &'static Args,
    processor: &RowProcessor,
    text: TextFile,
    (output, tally): (&Path, &Tally),
    wanted: usize,
) -> Result<()> {
    let RowProcessor { reading, layout, answerer, ahead, .. } = processor;
    let answered = tally.rows - tally.failed;
    let wanted = wanted.min(answered);
    if wanted == 0 {
        let message = format!("{} has no answered row to verify", output.display());
        return Err(InferenceError::invalid("verify", message));
    }
    let (mut stored, mut differing) = (EarlierOutput::open(args, output, layout, 0)?, Vec::new());
    let mut compare = |(row, running, record): (Row, Running, String)| {
        let line = row.line;
        let is_same = layout.record(Answered::new(row, block_on(running)))? == record;
        differing.extend((!is_same).then_some(line));
        Ok::<(), InferenceError>(())
    };
    let (mut started, mut seen) = (VecDeque::new(), 0);
    source::read(reading, text, &mut |mut row| {
        let Some(record) = stored.keep(&mut row)? else { return Ok(()) };
        seen += 1;
        if seen * wanted / answered > (seen - 1) * wanted / answered {
            let running = answerer.start(&row).unwrap_or_else(|error| future::err(error).boxed());
            started.push_back((row, running, record));
        }
        started.drain(..started.len().saturating_sub(*ahead)).try_for_each(&mut compare)
    })?;
    started.into_iter().try_for_each(compare)?;
    match differing.first() {
        None => {
            say(format_args!("verified {}: the same bytes", count(wanted, "row")));
            Ok(())
        }
        Some(line) => Err(InferenceError::GenerationError(format!(
            "{} of {wanted} rows differ from {}, the first for line {line} of the input. Rows repeat only on the \
             CPU, with a seed for any sampling, and with the limits that they were answered under",
            differing.len(),
            output.display()
        ))),
    }
}
