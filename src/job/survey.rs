//! A first pass over a job's input, which finds a broken file before the Model loads.

use std::collections::HashSet;

use sha2::{Digest, Sha256};
use vllm_inferencer::Result;

use super::entry::InputRows;
use super::header::MOST_COLUMNS;
use super::reading::Reading;
use super::row::no_prompts;
use super::source;
use crate::cli::input::TextFile;

#[derive(Default)]
pub struct Survey {
    /// In this shard.
    pub rows: usize,
    /// Column names in order of first appearance. Collecting stops at one more than [`MOST_COLUMNS`].
    pub columns: Vec<String>,
    pub separator: Option<u8>,
    /// The count and hash of the rows of all shards.
    whole: (usize, Sha256),
    /// The same for as many rows as an earlier run had.
    start: Option<(usize, Sha256)>,
}

impl Survey {
    pub fn of(reading: &Reading, text: TextFile, earlier_rows: Option<usize>) -> Result<Self> {
        let mut seen = HashSet::new();
        let mut survey = Self::default();
        survey.separator = source::read_every_shard(reading, text, &mut |row| {
            survey.whole.0 += 1;
            survey.whole.1.update(serde_json::to_vec(&(row.line, row.task.is_ok(), &row.cells))?);
            if earlier_rows == Some(survey.whole.0) {
                survey.start = Some(survey.whole.clone());
            }
            for (name, _) in row.cells.0 {
                if survey.columns.len() <= MOST_COLUMNS && seen.insert(name.clone()) {
                    survey.columns.push(name);
                }
            }
            Ok(())
        })?;
        let all = survey.whole.0;
        survey.rows = reading.shard.map_or(all, |shard| shard.share_of(all));
        if all == 0 { Err(no_prompts(&reading.path)) } else { Ok(survey) }
    }

    /// Identifies the rows that an earlier run had, and all rows, each under the output's `opening`.
    pub fn hashes(&self, opening: &str) -> [Option<InputRows>; 2] {
        [self.start.clone(), Some(self.whole.clone())].map(|rows| {
            let (count, hash) = rows?;
            Some(InputRows { count, sha256: hex::encode(hash.chain_update(opening).finalize()) })
        })
    }
}
