//! A first pass over a job's input, which finds a broken file before the Model loads.

use std::collections::HashSet;
use std::fs::File;
use std::io::{self, Read, Seek};
use std::ops::ControlFlow;
use std::path::Path;

use sha2::{Digest, Sha256};
use vllm_inferencer::{InferenceError, Result};

use super::header::MOST_COLUMNS;
use super::source::Source;
use crate::cli::input::{TextFile, unreadable};

#[derive(Default)]
pub struct Survey {
    pub rows: usize,
    /// The names of the rows' fields, as they first come. There are more than [`MOST_COLUMNS`] if some are left out.
    pub columns: Vec<String>,
    pub separator: Option<u8>,
    pub has_mark: bool,
    pub sha256: String,
}

/// A file that can be read twice, from where it stands now.
pub struct Rereadable(File, u64);

impl Rereadable {
    /// What is no regular file is copied to a temporary one.
    pub fn new(path: &Path, mut file: File) -> Result<Self> {
        if file.metadata()?.is_file() {
            let start = file.stream_position()?;
            return Ok(Self(file, start));
        }
        let mut copy = tempfile::tempfile()?;
        io::copy(&mut file, &mut copy).map_err(|error| unreadable(path, error))?;
        Ok(Self(copy, 0))
    }

    pub fn again(&self) -> io::Result<File> {
        (&self.0).seek(io::SeekFrom::Start(self.1)).and_then(|_| self.0.try_clone())
    }
}

/// Adds all that is left of the `source` to the `hash`, and says how many bytes that was.
pub fn hash_all(hash: &mut Sha256, mut source: impl Read) -> io::Result<u64> {
    let (mut piece, mut total) = (vec![0; 1 << 16], 0);
    loop {
        match source.read(&mut piece)? {
            0 => return Ok(total),
            count => {
                hash.update(&piece[..count]);
                total += count as u64;
            }
        }
    }
}

pub fn no_prompts(path: &Path) -> InferenceError {
    InferenceError::invalid("input", format!("{} has no Prompts", path.display()))
}

impl Survey {
    pub fn of(path: &Path, file: &Rereadable, source: &Source) -> Result<Self> {
        let (mut hash, mut seen) = (Sha256::new(), HashSet::new());
        hash_all(&mut hash, file.again()?).map_err(|error| unreadable(path, error))?;
        let text = TextFile::of(path, file.again()?)?;
        let mut survey = Self {
            sha256: hex::encode(hash.finalize()),
            has_mark: text.has_mark,
            ..Self::default()
        };
        survey.separator = source.read(text, &mut |row| {
            survey.rows += 1;
            for (name, _) in row.fields {
                if survey.columns.len() <= MOST_COLUMNS && seen.insert(name.clone()) {
                    survey.columns.push(name);
                }
            }
            ControlFlow::Continue(())
        })?;
        if survey.rows == 0 { Err(no_prompts(path)) } else { Ok(survey) }
    }
}
