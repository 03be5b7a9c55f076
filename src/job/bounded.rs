//! Limits a row's size, so that a parser cannot buffer a whole file as one row.

use std::cell::Cell;
use std::io::{self, Read};

use crate::cli::input::LARGEST_TEXT;

/// Fails once a row is over [`LARGEST_TEXT`] bytes.
pub struct Bounded<'a, R> {
    pub source: R,
    /// Bytes read for the current row. The caller resets the count after each row.
    pub taken: &'a Cell<usize>,
}

impl<R: Read> Read for Bounded<'_, R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        if self.taken.get() > LARGEST_TEXT {
            let problem = format!(
                "a row is over {} MiB: look for a quote that is never closed",
                LARGEST_TEXT >> 20
            );
            return Err(io::Error::other(problem));
        }
        let count = self.source.read(buffer)?;
        self.taken.update(|taken| taken + count);
        Ok(count)
    }
}
