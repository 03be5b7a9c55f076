//! An .xlsx or Parquet output. Neither can be appended to, so the job's journaled output is a table of staged rows
//! beside it, from which the whole file is written at the end.

use std::fs::{self, File};
use std::io;
use std::os::unix::fs::OpenOptionsExt;
use std::path::{Path, PathBuf};

use sha2::{Digest, Sha256};
use tempfile::{NamedTempFile, TempPath};
use vllm_inferencer::{InferenceError, Result};

use super::header;
use super::journal::{self, Journal, REMEDY, hash_all, refuse};
use super::privacy::Readers;
use super::typed::{self, Column, Holds, Kind, Record, Source};
use crate::cli::job_flags::Quotes;

/// Goes before a column's name in the staged header.
const PREFIXES: [&str; 3] = ["input:", "text:", "number:"];

pub fn heading(name: &str, holds: Holds) -> String {
    format!("{}{name}", PREFIXES[holds as usize])
}

fn column(heading: &str) -> Option<Column> {
    [Holds::Input, Holds::Text, Holds::Number].into_iter().find_map(|holds| {
        Some(Column { name: heading.strip_prefix(PREFIXES[holds as usize])?.into(), holds })
    })
}

/// The file that a job with this `output` appends to.
pub fn journaled_path(output: &Path) -> PathBuf {
    Kind::of_name(output).map_or_else(|| output.into(), |_| output.with_added_extension("rows"))
}

/// `None` for a file that is missing or empty.
fn sha256(path: &Path) -> io::Result<Option<String>> {
    if !path.metadata().is_ok_and(|own| own.len() > 0) {
        return Ok(None);
    }
    let mut hash = Sha256::new();
    hash_all(&mut hash, File::open(path)?)?;
    Ok(Some(hex::encode(hash.finalize())))
}

/// Refuses an .xlsx or Parquet `output` that its job did not write, unless it may be overwritten. Returns its hash.
pub fn check(output: &Path, may_overwrite: bool) -> Result<Option<String>> {
    if Kind::of_name(output).is_none() {
        return Ok(None);
    }
    let Some(own) = sha256(output)? else { return Ok(None) };
    match journal::peek(&journaled_path(output)) {
        _ if may_overwrite => Ok(Some(own)),
        Some(entry) if entry.written_sha256.contains(&own) => Ok(Some(own)),
        Some(_) => Err(refuse(
            output,
            "has changed since it was written: move it away, and the same command writes it again from the answered rows",
        )),
        None => Err(refuse(output, format_args!("exists, but has no journal: {REMEDY}"))),
    }
}

/// Writes an .xlsx or Parquet `output` from the `journal`'s rows. The input's cells come from the `source`, if any.
pub fn finish(output: &Path, journal: &mut Journal, source: Option<&Source>) -> Result<()> {
    let Some(kind) = Kind::of_name(output) else { return Ok(()) };
    let staged = journaled_path(output);
    let unwritable = |error: io::Error| {
        InferenceError::IoError(format!(
            "cannot write {} ({error}). The rows are kept as CSV in {}, and the same command tries again",
            output.display(),
            staged.display()
        ))
    };
    // Follows a symlink, so that the rename replaces the file and not the link.
    let target = output.canonicalize().unwrap_or_else(|_| output.into());
    let draft = write_draft(kind, &staged, &target, source).map_err(unwritable)?;
    // The journal vouches for both files until the rename is done.
    let written = Vec::from_iter(sha256(draft.path())?);
    journal.entry.written_sha256 =
        check(output, false)?.into_iter().chain(written.clone()).collect();
    journal.save().and_then(|()| Ok(draft.persist(&target)?)).map_err(unwritable)?;
    journal.entry.written_sha256 = written;
    journal.save().map_err(unwritable)
}

fn write_draft(
    kind: Kind,
    staged: &Path,
    target: &Path,
    source: Option<&Source>,
) -> io::Result<NamedTempFile> {
    let readers = Readers::of(&File::open(staged)?)?;
    // One name for every run, so that a killed run's draft does not stay behind.
    let name = target.with_added_extension("job.draft");
    let _ = fs::remove_file(&name);
    let file =
        File::options().write(true).create_new(true).mode(readers.creation_mode()).open(&name)?;
    let draft = NamedTempFile::from_parts(file, TempPath::try_from_path(name)?);
    readers.restrict(draft.as_file())?;
    if let Ok(replaced) = File::open(target) {
        Readers::of(&replaced)?.restrict(draft.as_file())?;
    }
    let rows =
        || File::open(staged).map(|file| header::reader(file, b',', Quotes::Csv).into_records());
    let headings = rows()?.next().transpose()?.unwrap_or_default();
    let columns = Vec::from_iter(headings.iter().filter_map(column));
    typed::write(kind, draft.as_file(), &columns, source, &mut |take| {
        rows()?.skip(1).try_for_each(|row| {
            let row = row?;
            let record = row[0].parse().map_err(io::Error::other)?;
            take(Record { record, cells: row.iter().skip(1).map(String::from).collect() })
        })
    })?;
    draft.as_file().sync_data().map(|()| draft)
}
