//! `--merge`: joins the outputs of a job's shards into the output of a single run.

use std::fs::File;
use std::io::BufReader;
use std::path::{Path, PathBuf};

use serde::Deserialize;
use vllm_inferencer::{InferenceError, Result};

use super::entry::{Entry, Tally};
use super::journal::{self, Journal, REMEDY, refuse};
use super::layout::{is_table, read_record};
use super::reread::Rereadable;
use super::staging;
use super::typed::Kind;
use crate::cli::input;
use crate::cli::job_flags::{JobFlags, Shard};
use crate::cli::terminal::{count, say};

/// Rows go to the journal in pieces of about this size.
const PIECE_BYTES: usize = 4 << 20;

struct Part<'a> {
    path: &'a Path,
    shard: Shard,
    /// Without the `shard` among its settings.
    entry: Entry,
    records: BufReader<File>,
    opening: String,
}

impl<'a> Part<'a> {
    fn open(path: &'a Path, output: &Path) -> Result<Self> {
        let ending = |path: &Path| path.extension().map(|own| own.to_ascii_lowercase());
        if (is_table(path) || is_table(output)) && ending(path) != ending(output) {
            return Err(refuse(
                path,
                "is another kind of file than --output: give both one extension",
            ));
        }
        let journaled = staging::journaled_path(path);
        staging::check(path, false)?;
        let mut entry = Journal::inspect(&journaled)?.entry;
        let shard =
            entry.settings.shift_remove("shard").and_then(|own| Shard::deserialize(own).ok());
        let shard = shard.ok_or_else(|| refuse(path, "was not written with --shard"))?;
        let rows = entry.input_rows.as_ref().map(|rows| shard.share_of(rows.count));
        journal::require_finished(path, entry.progress.tally.rows, rows.unwrap_or(usize::MAX))?;
        let mut records = BufReader::new(File::open(journaled)?);
        let opening = if is_table(path) { read_record(&mut records, true)? } else { String::new() };
        Ok(Self { path, shard, entry, records, opening })
    }

    fn require_job_of(&self, first: &Self) -> Result<()> {
        let mut keys = self.entry.settings.keys().chain(first.entry.settings.keys());
        let differs = |key: &&String| self.entry.setting(key) != first.entry.setting(key);
        let difference = match keys.find(differs) {
            Some(key) => first.entry.describe(key),
            None if self.shard.count != first.shard.count => "the number of shards".into(),
            None if self.opening != first.opening => "the header".into(),
            None => return Ok(()),
        };
        let other = first.path.display();
        Err(refuse(
            self.path,
            format_args!("is of another job than {other}. Different: {difference}"),
        ))
    }
}

/// The parts in the order of their shards, if they are all of one job's.
fn open_all<'a>(paths: &'a [PathBuf], output: &Path) -> Result<Vec<Part<'a>>> {
    let mut parts =
        paths.iter().map(|path| Part::open(path, output)).collect::<Result<Vec<_>>>()?;
    parts.iter().try_for_each(|part| part.require_job_of(&parts[0]))?;
    parts.sort_by_key(|part| part.shard.index);
    if let Some(pair) = parts.windows(2).find(|pair| pair[0].shard == pair[1].shard) {
        let other = pair[0].path.display();
        return Err(refuse(
            pair[1].path,
            format_args!("is the same shard as {other}: name each once"),
        ));
    }
    let count = parts[0].shard.count;
    match (0..count).find(|&at| parts.get(at).is_none_or(|part| part.shard.index != at)) {
        None => Ok(parts),
        Some(at) => Err(InferenceError::invalid(
            "merge",
            format!("the part of --shard {at}/{count} is missing: give --merge every part"),
        )),
    }
}

fn total(parts: &[Part]) -> Tally {
    let tallies = || parts.iter().map(|part| &part.entry.progress.tally);
    let sum = |count: fn(&Tally) -> usize| tallies().map(count).sum();
    let line = |failure: &String| failure.split([' ', ':']).nth(1)?.parse::<usize>().ok();
    Tally {
        rows: sum(|own| own.rows),
        failed: sum(|own| own.failed),
        cut: sum(|own| own.cut),
        first_failure: tallies().filter_map(|own| own.first_failure.clone()).min_by_key(line),
        has_fault: tallies().any(|own| own.has_fault),
        guarded_cells: sum(|own| own.guarded_cells),
    }
}

/// The input of a job from an .xlsx or Parquet file to such a file, which takes its cells from there.
fn typed_input(entry: &Entry, path: Option<&Path>, flags: &JobFlags) -> Result<Rereadable> {
    let message =
        "the merged file takes its cells from the job's input: add that --input, and any --sheet";
    let path = path.ok_or_else(|| InferenceError::invalid("input", message))?;
    let input = Rereadable::new(path, input::open(path)?, flags)?;
    match *entry.setting("input_sha256") == input.sha256 {
        true => Ok(input),
        false => Err(refuse(path, "is not the input that the parts were answered from")),
    }
}

pub fn run(flags: &JobFlags, input: Option<&Path>, output: &Path) -> Result<Tally> {
    let mut parts = open_all(&flags.merge, output)?;
    let needs_input =
        Kind::of_name(output).is_some() && parts[0].entry.setting("typed_input") == true;
    let typed = needs_input.then(|| typed_input(&parts[0].entry, input, flags)).transpose()?;
    for read in parts.iter().map(|part| part.path).chain(input) {
        File::open(read).map_or(Ok(()), |file| journal::require_apart(output, &file))?;
    }
    let replaced = staging::check(output, flags.overwrite)?;
    let mut journal =
        Journal::open(&staging::journaled_path(output), parts[0].records.get_ref(), flags)?;
    if !journal.entry.settings.is_empty() {
        return Err(refuse(output, format_args!("has rows already: {REMEDY}")));
    }
    let (tally, created, count_of_parts) = (total(&parts), parts[0].entry.created, parts.len());
    let is_batch = parts[0].entry.setting("input_format") == "batch" && !is_table(output);
    journal.restart();
    journal.entry.written_sha256.extend(replaced);
    journal.begin(parts[0].opening.clone(), Tally::default())?;
    let mut piece = String::new();
    for row in 0..tally.rows {
        let part = &mut parts[row % count_of_parts];
        let mut record = read_record(&mut part.records, is_table(output))?;
        if is_batch {
            let [own, first] =
                [part.entry.created, created].map(|time| format!("\"created\":{time},"));
            record = record.replacen(&own, &first, 1);
        }
        piece += &record;
        if piece.len() >= PIECE_BYTES {
            journal.append(std::mem::take(&mut piece), Tally::default())?;
        }
    }
    journal.append(piece, Tally::default())?;
    staging::finish(output, &mut journal, typed.as_ref().and_then(|input| input.source.as_ref()))?;
    // The settings come last, so that no job resumes a half-merged file, and a merge starts that file again.
    let Entry { model, settings, input_rows, .. } = parts.swap_remove(0).entry;
    let entry = &mut journal.entry;
    (entry.created, entry.model, entry.settings, entry.input_rows) =
        (created, model, settings, input_rows);
    journal.append(String::new(), tally.clone())?;
    say(format_args!("merged {} of {}", count(tally.rows, "row"), count(count_of_parts, "part")));
    Ok(tally)
}
