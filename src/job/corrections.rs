//! Tells the user of a job with a version 1 journal which finished rows this release may answer differently.

use std::collections::BTreeSet;
use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use serde_json::Value;
use vllm_inferencer::Result;

use super::cells::Cell;
use super::entry::Entry;
use super::layout::Layout;
use super::reading::{Reading, TABLES, has_extension};
use super::row::{Row, Task, sets, sets_form, sets_limit};
use super::sheet::{is_expression, is_formula};
use super::source;
use crate::cli::args::Args;
use crate::cli::input::TextFile;
use crate::cli::job_flags::Format;
use crate::cli::terminal::count;
use crate::service::registry::ServedModel;

const HEADER: &str = "a .csv or .tsv file is now a table, whose first line is the header";
const COLUMNS: &str =
    "cells past the header's last name are now kept, if the output has a column for them";
const CELLS: &str =
    "cells now keep their line endings and spaces, and get no apostrophe unless they have a letter";
const DIGITS: &str = "numbers in JSON rows now keep their digits";
const FORM: &str = "schemas, regular expressions and choices now constrain answers differently, and a cut answer fails its row";
const CHAT: &str = "special Tokens in a chat's messages are now text, and a reply also ends at the Tokenizer's end Token";
const CHAT_LIMIT: &str =
    "a chat with no Max Tokens now gets 2048, and fails its row if the reply is cut";
const TOOLS: &str = "chats with tools now get other Prompts, constraints and call ids";
const STOP: &str = "stop strings no longer apply to a reply's reasoning and calls";
const SAMPLING: &str = "batch lines now sample as the Model's generation_config.json says, unless they set their own sampling";
const URL: &str =
    "batch lines whose url lacks /v1 are now answered, and --retry-failed runs them again";

/// Fits the `layout` to the `output`'s existing columns, and warns of the corrections that affect the rows
/// written under a version 1 journal. Does nothing for any other job.
pub fn review(
    args: &Args,
    entry: &Entry,
    model: &ServedModel,
    reading: &Reading,
    text: TextFile,
    output: &Path,
    layout: &mut Layout,
) -> Result<()> {
    let Some(finished) = entry.version_1_rows else { return Ok(()) };
    let mut corrections = BTreeSet::new();
    let header = layout.read_opening(&mut BufReader::new(File::open(output)?))?;
    if let Layout::Table(sheet) = layout
        && sheet.fit_to(&header)
    {
        corrections.insert(COLUMNS);
    }
    if reading.is_guess && reading.format == Format::Text && has_extension(&reading.path, &TABLES) {
        corrections.insert(HEADER);
    }
    let recommends_sampling = model.generator().is_ok_and(|engine| engine.recommends_sampling());
    if recommends_sampling && reading.format == Format::Batch && finished > 0 {
        corrections.insert(SAMPLING);
    }
    let mut index = 0;
    source::read(reading, text, &mut |row| {
        index += 1;
        if index <= finished {
            let all =
                of_data(&row, reading, layout).into_iter().chain(of_answer(&row, args, entry));
            corrections.extend(all.filter_map(|(applies, text)| applies.then_some(text)));
        }
        Ok(())
    })?;
    if !corrections.is_empty() {
        tracing::warn!(
            "an earlier release wrote the first {} of {}, which this release may answer differently: {}. \
             Those rows are kept. To answer every row again, add --overwrite or name another --output",
            count(finished, "row"),
            output.display(),
            Vec::from_iter(corrections).join("; ")
        );
    }
    Ok(())
}

/// The corrections to how a row's data is read and returned, each with whether it applies.
fn of_data(row: &Row, reading: &Reading, layout: &Layout) -> [(bool, &'static str); 3] {
    let (from_table, to_table) =
        (reading.format == Format::Csv, matches!(layout, Layout::Table(_)));
    let cells = || row.cells.0.iter().map(|(_, cell)| cell);
    let was_altered = |text: &str| {
        from_table && (text.contains('\r') || !text.is_empty() && text.trim().is_empty())
            || to_table && is_expression(text) && !is_formula(text)
    };
    let was_rounded = |cell: &Cell| match cell {
        Cell::Json(json) => {
            json.get().parse().is_ok_and(|value: Value| *value.to_string() != *json.get())
        }
        Cell::Text(_) => false,
    };
    let has_digits = match to_table || row.body().is_none() {
        true => cells().any(was_rounded),
        false => row.cells.find("id").is_some_and(was_rounded),
    };
    let has_unnamed_cell = from_table && !to_table && row.cells.0.len() > 1 && {
        let name = format!("column_{}", row.cells.0.len());
        row.cells.0.last().is_some_and(|(last, _)| *last == name)
    };
    [
        (cells().map(Cell::text).any(was_altered), CELLS),
        (has_digits, DIGITS),
        (has_unnamed_cell, COLUMNS),
    ]
}

/// The corrections to a row's answer, each with whether it applies.
fn of_answer(row: &Row, args: &Args, entry: &Entry) -> [(bool, &'static str); 6] {
    let in_body = |field| row.body().is_some_and(|body| sets(body, field));
    let is_set = |key| in_body(key) || !entry.setting(key).is_null();
    let is_batch = matches!(row.task, Ok(Task::Batch(_)));
    let is_chat = !args.embed && (in_body("messages") || args.chat && !is_batch);
    let has_form = args.form.is_given() || !args.embed && row.body().is_some_and(sets_form);
    let has_limit = is_set("max_tokens") || row.body().is_some_and(sets_limit);
    let url = row.cells.find("url").filter(|_| is_batch).map(Cell::text);
    let has_other_url = url.is_some_and(|url| !url.starts_with("/v1/"));
    [
        (has_form, FORM),
        (is_chat, CHAT),
        (is_chat && !has_limit, CHAT_LIMIT),
        (is_chat && in_body("tools"), TOOLS),
        (is_chat && is_set("stop"), STOP),
        (has_other_url && entry.progress.tally.failed > 0, URL),
    ]
}
