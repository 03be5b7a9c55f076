//! `--input`: runs a file's rows through an Engine, and writes the answers in the same order.

mod bounded;
mod cells;
mod corrections;
mod disguise;
mod encoding;
mod entry;
mod generating;
mod header;
mod journal;
mod layout;
mod outcome;
mod pass;
mod plan;
mod privacy;
mod quotes;
mod reading;
mod reread;
mod retry;
mod row;
mod sheet;
mod source;
mod survey;
mod table;

use std::fs::File;
use std::path::Path;
use std::time::Instant;

use serde::Deserialize;
use serde_json::json;
use vllm_inferencer::{InferenceError, Result, StructuredOutput};

use self::entry::{ModelName, Tally};
use self::journal::Journal;
use self::layout::Layout;
use self::pass::{RowProcessor, unwritable};
use self::plan::Plan;
use self::reading::{Reading, TABLES, WORKBOOKS, has_extension};
use self::reread::Rereadable;
use self::retry::EarlierOutput;
use self::row::no_prompts;
use self::sheet::Sheet;
use self::survey::Survey;
use crate::api::json;
use crate::cli::args::Args;
use crate::cli::input::{self, TextFile};
use crate::cli::interrupt::Interrupts;
use crate::cli::job_flags::Format;
use crate::cli::terminal::{self, count};

pub fn run(args: &'static Args, path: &Path) -> Result<()> {
    let file = input::open(path)?;
    let output = args.job.output.as_deref().filter(|&output| output != "-");
    if args.job.retry_failed && output.is_none() {
        let message = "--retry-failed needs an earlier run's file: name it with --output";
        return Err(InferenceError::invalid("output", message));
    }
    // A pipe's rows are answered as they come, except with `--output`: resuming needs the input's hash.
    if output.is_none() && !file.metadata()?.is_file() {
        let mut text = TextFile::of(path, file);
        let reading = Reading::detect(path, &mut text, &args.job, None)?;
        return conclude(path, run_to_stdout(args, reading, text, None)?, false);
    }
    let input = Rereadable::new(path, file.try_clone()?)?;
    let tally = match output {
        Some(output) => run_to_file(args, &file, &input, output),
        None => Reading::detect(path, &mut input.text(), &args.job, None).and_then(|reading| {
            let total = Survey::of(&reading, input.text())?.rows;
            run_to_stdout(args, reading, input.text(), Some(total))
        }),
    };
    if input.has_changed() || tally.is_ok() && input.is_outdated() {
        let remedy = match output {
            Some(_) => {
                "add --overwrite to answer the new content, or restore the file and run the same command"
            }
            None => "run the same command to answer the new content",
        };
        return Err(InferenceError::IoError(format!(
            "{} changed during the job, and only rows of its old content were answered: {remedy}",
            path.display()
        )));
    }
    conclude(path, tally?, output.is_some())
}

fn run_to_stdout(
    args: &'static Args,
    reading: Reading,
    text: TextFile,
    total: Option<usize>,
) -> Result<Tally> {
    let Plan { answerer, model, ahead, .. } =
        Plan::new(args, reading.format, None, args.max_tokens)?;
    let (layout, start) = (json_layout(reading.format), Instant::now());
    let mut processor = RowProcessor { reading, layout, answerer, ahead, tokens: 0 };
    let tally = processor.print(text, total)?;
    terminal::say(terminal::speed(&model.loaded()?.description, processor.tokens, start.elapsed()));
    Ok(tally)
}

fn run_to_file(
    args: &'static Args,
    file: &File,
    input: &Rereadable,
    output: &Path,
) -> Result<Tally> {
    let version_1_format = journal::peek(output)
        .filter(|entry| !args.job.overwrite && entry.version_1_rows.is_some())
        .filter(|entry| *entry.setting("input_sha256") == input.sha256)
        .and_then(|entry| Format::deserialize(entry.setting("input_format")).ok());
    let reading = Reading::detect(&input.path, &mut input.text(), &args.job, version_1_format)?;
    let survey = Survey::of(&reading, input.text())?;
    let mut layout = file_layout(args, reading.format, output, &survey, input.has_bom)?;

    let mut journal = Journal::open(output, file, &args.job)?;
    let own = json!({"input_sha256": input.sha256, "input_format": reading.format});
    journal.require(json::fields_of(&own)?.into_iter().chain(plan::settings(args)?).collect())?;
    let chosen_limit = usize::deserialize(journal.entry.setting("max_tokens")).ok();
    let Plan { answerer, model, ahead, settings } =
        Plan::new(args, reading.format, Some(journal.entry.created), chosen_limit)?;
    journal.require(settings)?;
    if let Layout::Table(sheet) = &mut layout
        && args.classify
    {
        sheet.classify_with(model.encoder()?);
    }
    let revision = model.loaded()?.provenance.revision.clone();
    journal.entry.model.get_or_insert(ModelName { id: model.root.clone(), revision });

    let (done, total) = (journal.tally().rows, survey.rows);
    let (mut interrupts, began) = (Interrupts::catch()?, Instant::now());
    begin(&mut journal, &layout, layout.opening()?, total)?;
    if done > 0 {
        terminal::say(format_args!("{done} of {total} rows are done already"));
    }
    corrections::review(args, &journal.entry, &model, &reading, input.text(), output, &mut layout)?;

    let mut processor = RowProcessor { reading, layout, answerer, ahead, tokens: 0 };
    if args.job.retry_failed && journal.tally().failed > 0 {
        terminal::say(format_args!("retrying {}", count(journal.tally().failed, "failed row")));
        let mut draft = journal.draft()?;
        let copied = draft.tally().rows;
        if copied > 0 {
            terminal::say(format_args!("resuming an earlier retry after {copied} of {done} rows"));
        }
        let earlier = EarlierOutput::open(args, output, &processor.layout, copied)?;
        begin(&mut draft, &processor.layout, earlier.opening.clone(), done)?;
        processor.write(input.text(), &mut draft, done, Some(earlier), &mut interrupts)?;
        journal.replace_with(draft).map_err(|error| unwritable(error, done, total))?;
    }
    processor.write(input.text(), &mut journal, total, None, &mut interrupts)?;

    let speed = terminal::speed(&model.loaded()?.description, processor.tokens, began.elapsed());
    match journal.tally().guarded_cells {
        0 => terminal::say(speed),
        cells => terminal::say(format_args!(
            "{speed}. An apostrophe keeps {} from running as a formula",
            count(cells, "cell")
        )),
    }
    Ok(journal.tally().clone())
}

fn begin(journal: &mut Journal, layout: &Layout, opening: String, total: usize) -> Result<()> {
    let tally = Tally { guarded_cells: layout.guarded_cells(&opening), ..Tally::default() };
    let done = journal.tally().rows;
    journal.begin(opening, tally).map_err(|error| unwritable(error, done, total))
}

fn json_layout(format: Format) -> Layout {
    if format == Format::Batch { Layout::Batch } else { Layout::Lines }
}

fn file_layout(
    args: &Args,
    format: Format,
    output: &Path,
    survey: &Survey,
    has_bom: bool,
) -> Result<Layout> {
    if has_extension(output, &WORKBOOKS) {
        let message =
            format!("{} cannot be written: name it .csv, .tsv or .jsonl", output.display());
        return Err(InferenceError::invalid("output", message));
    }
    if !has_extension(output, &TABLES) {
        return Ok(json_layout(format));
    }
    let schema = match args.form.read()? {
        Some(StructuredOutput::JsonSchema(schema)) => Some(schema),
        _ => None,
    };
    let (has_tabs, labels) = (!has_extension(output, &["csv"]), args.labels().unwrap_or_default());
    Sheet::new(survey, has_bom, has_tabs, schema.as_ref(), labels).map(Layout::Table)
}

/// The job fails if any row did.
fn conclude(path: &Path, tally: Tally, can_retry: bool) -> Result<()> {
    let Tally { rows, failed, cut, first_failure, has_fault, .. } = tally;
    let mut message = format!("{failed} of {rows} Prompts failed");
    message.extend(first_failure.map(|failure| format!(", the first at {failure}")));
    if can_retry && cut > 0 {
        message +=
            ". To run only the failed rows again, add --retry-failed and a higher --max-tokens";
    } else if can_retry && has_fault {
        message += ". To run only the failed rows again, add --retry-failed";
    }
    match (rows, failed) {
        (0, _) => Err(no_prompts(path)),
        (_, 0) => Ok(()),
        _ if has_fault => Err(InferenceError::GenerationError(message)),
        _ => Err(InferenceError::invalid("input", message)),
    }
}
