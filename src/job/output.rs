//! A job with `--output`: checks what is there, and then resumes, retries or verifies it.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;
use std::time::Instant;

use serde::Deserialize;
use serde_json::json;
use vllm_inferencer::{InferenceError, Result, StructuredOutput};

use super::entry::{ModelName, Tally};
use super::journal::{self, Journal, refuse};
use super::layout::{Layout, is_table};
use super::pass::{RowProcessor, unwritable};
use super::plan::{self, Plan};
use super::reading::{BINARY, Reading, has_extension};
use super::reread::Rereadable;
use super::retry::EarlierOutput;
use super::review::Review;
use super::sheet::Sheet;
use super::survey::Survey;
use super::typed::Kind;
use super::{corrections, source, staging, verify};
use crate::api::json;
use crate::cli::args::Args;
use crate::cli::interrupt::Interrupts;
use crate::cli::job_flags::Format;
use crate::cli::terminal::{self, count};

/// Returns `None` after `--verify`, which answers no new row.
pub fn run(
    args: &'static Args,
    file: &File,
    input: &Rereadable,
    named: &Path,
) -> Result<Option<Tally>> {
    let output = &staging::journaled_path(named);
    let earlier = journal::peek(output).filter(|_| !args.job.overwrite);
    let version_1_format = earlier
        .as_ref()
        .filter(|entry| entry.version_1_rows.is_some())
        .filter(|entry| *entry.setting("input_sha256") == input.sha256)
        .and_then(|entry| Format::deserialize(entry.setting("input_format")).ok());
    let reading = input.reading(&args.job, version_1_format)?;
    let earlier_rows = earlier.and_then(|entry| entry.input_rows).map(|rows| rows.count);
    let survey = Survey::of(&reading, input.text(), earlier_rows)?;
    let mut layout = file_layout(args, reading.format, named, &survey, input.wants_bom)?;

    let mut journal = open_journal(args, file, named)?;
    // Rows added at the end are just more work, unless they change a table's header.
    let [start, whole] = survey.hashes(&layout.opening()?);
    if start.is_some() && start == journal.entry.input_rows {
        journal.entry.settings.insert("input_sha256".into(), input.sha256.as_str().into());
    }
    journal.entry.input_rows = whole.filter(|_| journal.entry.version_1_rows.is_none());
    let own = json!({
        "input_sha256": input.sha256, "input_format": reading.format,
        "typed_input": input.source.is_some().then_some(true),
    });
    journal.require(json::fields_of(&own)?.into_iter().chain(plan::settings(args)?).collect())?;
    let (done, total) = (journal.tally().rows, survey.rows);
    if args.job.verify.is_some() {
        journal::require_finished(named, done, total)?;
    }

    let chosen_limit = usize::deserialize(journal.entry.setting("max_tokens")).ok();
    let Plan { answerer, model, answering, ahead, mut settings } =
        Plan::new(args, reading.format, Some(journal.entry.created), chosen_limit)?;
    if args.job.verify.is_some() {
        // Another machine may have other memory.
        settings.shift_remove("context_tokens");
    }
    journal.require(settings)?;
    let review = Review::new(args, &answering, Some(&survey.columns))?;
    if let Layout::Table(sheet) = &mut layout {
        if args.classify {
            sheet.classify_with(model.encoder()?);
        }
        let fits = |kind: Kind| kind.check_size(total, sheet.columns().len());
        Kind::of_name(named).map_or(Ok(()), fits).map_err(|error| refuse(named, error))?;
    }
    let revision = model.loaded()?.provenance.revision.clone();
    journal.entry.model.get_or_insert(ModelName { id: model.root.clone(), revision });

    let mut processor = RowProcessor { reading, layout, answerer, ahead, tokens: 0 };
    let review_corrections =
        |journal: &Journal, RowProcessor { reading, layout, .. }: &mut RowProcessor| {
            corrections::review(args, &journal.entry, &model, reading, input.text(), output, layout)
        };
    if let Some(rows) = args.job.verify {
        review_corrections(&journal, &mut processor)?;
        verify::run(args, &processor, input.text(), (output, journal.tally()), rows.get())?;
        return Ok(None);
    }
    let (mut interrupts, began) = (Interrupts::catch()?, Instant::now());
    begin(&mut journal, &processor.layout, processor.layout.opening()?, total)?;
    if done > 0 {
        terminal::say(format_args!("{done} of {total} rows are done already"));
    }
    review_corrections(&journal, &mut processor)?;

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
    staging::finish(named, &mut journal, input.source.as_ref())?;

    review_all(review, &processor.reading, input, &processor.layout, output)?;
    match journal.tally().guarded_cells {
        0 => terminal::say(speed),
        cells => terminal::say(format_args!(
            "{speed}. An apostrophe keeps {} from running as a formula",
            count(cells, "cell")
        )),
    }
    Ok(Some(journal.tally().clone()))
}

fn open_journal(args: &Args, input: &File, named: &Path) -> Result<Journal> {
    journal::require_apart(named, input)?;
    let (output, replaced) =
        (staging::journaled_path(named), staging::check(named, args.job.overwrite)?);
    if args.job.verify.is_some() {
        if output != named && replaced.is_none() {
            return Err(refuse(named, "is missing: run its job's command again"));
        }
        return Journal::inspect(&output);
    }
    let mut journal = Journal::open(&output, input, &args.job)?;
    journal.entry.written_sha256 = Vec::from_iter(replaced);
    Ok(journal)
}

fn begin(journal: &mut Journal, layout: &Layout, opening: String, total: usize) -> Result<()> {
    let tally = Tally { guarded_cells: layout.guarded_cells(&opening), ..Tally::default() };
    let done = journal.tally().rows;
    journal.begin(opening, tally).map_err(|error| unwritable(error, done, total))
}

fn review_all(
    mut review: Review,
    reading: &Reading,
    input: &Rereadable,
    layout: &Layout,
    output: &Path,
) -> Result<()> {
    if review.has_labels() {
        let mut records = BufReader::new(File::open(output)?);
        layout.read_opening(&mut records)?;
        source::read(reading, input.text(), &mut |row| {
            review.add(layout, &layout.read_record(&mut records)?, &review.truths(&row.cells));
            Ok(())
        })?;
    }
    review.conclude()
}

fn file_layout(
    args: &Args,
    format: Format,
    output: &Path,
    survey: &Survey,
    has_bom: bool,
) -> Result<Layout> {
    if !is_table(output) && has_extension(output, &BINARY) {
        let message = format!(
            "{} cannot be written: name it .csv, .tsv, .xlsx, .parquet or .jsonl",
            output.display()
        );
        return Err(InferenceError::invalid("output", message));
    }
    if !is_table(output) {
        return Ok(Layout::of_json(format));
    }
    let schema = match args.form.read()? {
        Some(StructuredOutput::JsonSchema(schema)) => Some(schema),
        _ => None,
    };
    let (has_tabs, labels) = (!has_extension(output, &["csv"]), args.labels().unwrap_or_default());
    let mut sheet = Sheet::new(survey, has_bom, has_tabs, schema.as_ref(), labels)?;
    if let Some(questions) = &args.questions {
        sheet.ask(&questions.all);
    }
    if Kind::of_name(output).is_some() {
        sheet.stage();
    }
    Ok(Layout::Table(sheet))
}
