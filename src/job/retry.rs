//! `--retry-failed`: which rows of an output to keep, and which to run again.

use std::fs::File;
use std::io::BufReader;
use std::path::Path;

use vllm_inferencer::Result;

use super::layout::Layout;
use super::row::{Row, sets_form};
use crate::cli::args::Args;

/// Reads an output's records in step with the input's rows.
pub struct EarlierOutput {
    records: BufReader<File>,
    layout: Layout,
    pub opening: String,
    args: &'static Args,
}

impl EarlierOutput {
    /// Opens the output, positioned after the first `skipped` rows.
    pub fn open(args: &'static Args, path: &Path, layout: &Layout, skipped: usize) -> Result<Self> {
        let mut records = BufReader::new(File::open(path)?);
        let opening = layout.read_opening(&mut records)?;
        (0..skipped).try_for_each(|_| layout.read_record(&mut records).map(drop))?;
        Ok(Self { records, layout: layout.clone(), opening, args })
    }

    /// Reads the `row`'s record, and returns it if the row succeeded. Otherwise prepares the row to run again.
    pub fn keep(&mut self, row: &mut Row) -> Result<Option<String>> {
        let record = self.layout.read_record(&mut self.records)?;
        let has_form = self.args.form.is_given() || row.body().is_some_and(sets_form);
        if !self.layout.is_failure(&record, has_form)? {
            return Ok(Some(record));
        }
        // The input cannot be edited, so `--max-tokens` overrides a row's own limit.
        if self.args.max_tokens.is_some() {
            row.drop_own_limit();
        }
        Ok(None)
    }
}
