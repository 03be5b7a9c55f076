//! A reader for parsers that would take a whole file for one row.

use std::cell::Cell;
use std::io::{self, Read};

use crate::cli::input::LARGEST_TEXT;

/// Fails once a row has taken too many bytes, and gives every kind of line ending as LF.
pub struct Bounded<'a, R> {
    source: R,
    /// The parser's user sets it to 0 after each row.
    taken: &'a Cell<usize>,
    after_carriage_return: bool,
}

impl<'a, R> Bounded<'a, R> {
    pub fn new(source: R, taken: &'a Cell<usize>) -> Self {
        Self { source, taken, after_carriage_return: false }
    }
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
        loop {
            let (count, mut kept) = (self.source.read(buffer)?, 0);
            for at in 0..count {
                let byte = buffer[at];
                let is_second = std::mem::replace(&mut self.after_carriage_return, byte == b'\r')
                    && byte == b'\n';
                buffer[kept] = if byte == b'\r' { b'\n' } else { byte };
                kept += usize::from(!is_second);
            }
            if kept > 0 || count == 0 {
                self.taken.update(|taken| taken + kept);
                return Ok(kept);
            }
        }
    }
}
