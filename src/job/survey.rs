//! A first pass over a job's input, which finds a broken file before the Model loads.

use std::collections::HashSet;

use vllm_inferencer::Result;

use super::header::MOST_COLUMNS;
use super::reading::Reading;
use super::row::no_prompts;
use super::source;
use crate::cli::input::TextFile;

#[derive(Default)]
pub struct Survey {
    pub rows: usize,
    /// Column names in order of first appearance. Collecting stops at one more than [`MOST_COLUMNS`].
    pub columns: Vec<String>,
    pub separator: Option<u8>,
}

impl Survey {
    pub fn of(reading: &Reading, text: TextFile) -> Result<Self> {
        let mut seen = HashSet::new();
        let mut survey = Self::default();
        survey.separator = source::read(reading, text, &mut |row| {
            survey.rows += 1;
            for (name, _) in row.cells.0 {
                if survey.columns.len() <= MOST_COLUMNS && seen.insert(name.clone()) {
                    survey.columns.push(name);
                }
            }
            Ok(())
        })?;
        if survey.rows == 0 { Err(no_prompts(&reading.path)) } else { Ok(survey) }
    }
}
