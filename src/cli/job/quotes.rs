//! The csv crate reads any quote somehow, and a stray one then swallows rows. This refuses those.

use std::io::{self, Read};

#[derive(Clone, Copy, PartialEq)]
enum Place {
    CellStart,
    Plain,
    Quoted,
    /// After a quote that closes the cell, unless another follows.
    Closed,
}

/// For a table whose lines end with LF.
pub struct StrictQuotes<R> {
    source: R,
    separator: u8,
    place: Place,
    line: usize,
    /// The line of the last opening quote.
    opened: usize,
}

impl<R> StrictQuotes<R> {
    pub fn new(source: R, separator: u8) -> Self {
        Self { source, separator, place: Place::CellStart, line: 1, opened: 0 }
    }

    fn refusal(&self, problem: &str) -> io::Error {
        io::Error::other(format!(
            "the quote that starts a cell at line {} {problem}: put that whole cell in quotes, and double those inside it",
            self.opened
        ))
    }
}

impl<R: Read> Read for StrictQuotes<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.source.read(buffer)?;
        if count == 0 && self.place == Place::Quoted {
            return Err(self.refusal("is never closed"));
        }
        for &byte in &buffer[..count] {
            self.place = match (self.place, byte) {
                (Place::Quoted, b'"') => Place::Closed,
                (Place::Quoted, _) | (Place::Closed, b'"') => Place::Quoted,
                _ if byte == self.separator || byte == b'\n' => Place::CellStart,
                (Place::CellStart, b'"') => {
                    self.opened = self.line;
                    Place::Quoted
                }
                (Place::Closed, b' ') => Place::Closed,
                (Place::Closed, _) => return Err(self.refusal("is closed before that cell ends")),
                _ => Place::Plain,
            };
            self.line += usize::from(byte == b'\n');
        }
        Ok(count)
    }
}
