//! `--input`: runs a file's rows through an Engine, and writes the answers in the same order.

mod bounded;
mod calibrating;
mod cells;
mod corrections;
mod deciding;
mod disguise;
mod encoding;
mod entry;
mod fitting;
mod generating;
mod header;
mod journal;
mod layout;
mod merge;
mod outcome;
mod output;
mod pass;
mod plan;
mod privacy;
mod quotes;
mod reading;
mod reread;
mod retry;
mod review;
mod row;
mod sheet;
mod source;
mod staging;
mod survey;
mod table;
mod typed;
mod verify;

use std::path::Path;
use std::time::Instant;

use vllm_inferencer::{InferenceError, Result};

use self::entry::Tally;
use self::layout::Layout;
use self::pass::RowProcessor;
use self::plan::Plan;
use self::reading::Reading;
use self::reread::Rereadable;
use self::review::Review;
use self::row::no_prompts;
use self::survey::Survey;
use crate::cli::args::Args;
use crate::cli::input::{self, TextFile};
use crate::cli::terminal;

pub fn run(args: &'static Args, path: &Path) -> Result<()> {
    let file = input::open(path)?;
    let output = args.job.output.as_deref().filter(|&output| output != "-");
    if output.is_none() && (args.job.retry_failed || args.job.verify.is_some()) {
        let flag = if args.job.retry_failed { "--retry-failed" } else { "--verify" };
        let message = format!("{flag} needs an earlier run's file: name it with --output");
        return Err(InferenceError::invalid("output", message));
    }
    // A pipe's rows are answered as they come, except with `--output`: resuming needs the input's hash.
    if output.is_none() && !file.metadata()?.is_file() {
        let mut text = TextFile::of(path, file, args.job.encoding());
        let reading = Reading::detect(path, &mut text, &args.job, None)?;
        return match run_to_stdout(args, reading, text, None)? {
            Tally { rows: 0, .. } if args.job.shard.is_none() => Err(no_prompts(path)),
            tally => conclude(tally, false),
        };
    }
    let input = Rereadable::new(path, file.try_clone()?, &args.job)?;
    let tally = match output {
        Some(output) => output::run(args, &file, &input, output),
        None => input.reading(&args.job, None).and_then(|reading| {
            let survey = Survey::of(&reading, input.text(), None)?;
            run_to_stdout(args, reading, input.text(), Some(survey)).map(Some)
        }),
    };
    if input.has_changed() || tally.is_ok() && input.is_outdated() {
        let remedy = match output {
            Some(_) => {
                "if rows were only added at its end, run the same command. Otherwise add --overwrite to answer the \
                 new content, or restore the file and run the same command"
            }
            None => "run the same command to answer the new content",
        };
        return Err(InferenceError::IoError(format!(
            "{} changed during the job, and only rows of its old content were answered: {remedy}",
            path.display()
        )));
    }
    tally?.map_or(Ok(()), |tally| conclude(tally, output.is_some()))
}

/// `--merge`. The `input` is needed only for its typed cells.
pub fn merge(args: &Args, input: Option<&Path>) -> Result<()> {
    let unnamed =
        || InferenceError::invalid("output", "--merge needs a file: name it with --output");
    let output = args.job.output.as_deref().filter(|&output| output != "-").ok_or_else(unnamed)?;
    conclude(merge::run(&args.job, input, output)?, true)
}

fn run_to_stdout(
    args: &'static Args,
    reading: Reading,
    text: TextFile,
    survey: Option<Survey>,
) -> Result<Tally> {
    let Plan { answerer, model, answering, ahead, .. } =
        Plan::new(args, reading.format, None, args.max_tokens)?;
    let mut review = Review::new(args, &answering, survey.as_ref().map(|own| &own.columns[..]))?;
    let (layout, start) = (Layout::of_json(reading.format), Instant::now());
    let mut processor = RowProcessor { reading, layout, answerer, ahead, tokens: 0 };
    let tally = processor.print(text, survey.map(|own| own.rows), &mut review)?;
    let speed = terminal::speed(&model.loaded()?.description, processor.tokens, start.elapsed());
    review.conclude()?;
    terminal::say(speed);
    Ok(tally)
}

/// The job fails if any row did.
fn conclude(tally: Tally, can_retry: bool) -> Result<()> {
    let Tally { rows, failed, cut, first_failure, has_fault, .. } = tally;
    let mut message = format!("{failed} of {rows} Prompts failed");
    message.extend(first_failure.map(|failure| format!(", the first at {failure}")));
    if can_retry && cut > 0 {
        message +=
            ". To run only the failed rows again, add --retry-failed and a higher --max-tokens";
    } else if can_retry && has_fault {
        message += ". To run only the failed rows again, add --retry-failed";
    }
    match failed {
        0 => Ok(()),
        _ if has_fault => Err(InferenceError::GenerationError(message)),
        _ => Err(InferenceError::invalid("input", message)),
    }
}
