//! A reader that checks a table's quotes.

use std::io::{self, Read};

use crate::cli::input::Newlines;
use crate::cli::job_flags::Quotes;

#[derive(Clone, Copy, PartialEq)]
enum CellState {
    Start,
    Unquoted,
    Quoted,
    /// After a quote that closes the cell, unless another follows.
    Closed,
}

/// Refuses a stray quote, with which the csv crate would swallow rows. Each row's ending becomes LF, and
/// line endings inside a quoted cell stay as they are.
pub struct StrictQuotes<R> {
    source: R,
    separator: u8,
    quotes: Quotes,
    state: CellState,
    newlines: Newlines,
    line: usize,
    /// The line of the last opening quote.
    opened: usize,
}

impl<R> StrictQuotes<R> {
    pub fn new(source: R, separator: u8, quotes: Quotes) -> Self {
        let (state, newlines) = (CellState::Start, Newlines::default());
        Self { source, separator, quotes, state, newlines, line: 1, opened: 0 }
    }

    fn refusal(&self, problem: &str) -> io::Error {
        io::Error::other(format!(
            "the quote that starts a cell at line {} {problem}: put that whole cell in quotes and double the \
             quotes inside it, or add --quotes literal if no cell is enclosed in quotes",
            self.opened
        ))
    }

    /// Consumes a byte, and returns the byte to emit, if any.
    fn step(&mut self, byte: u8) -> io::Result<Option<u8>> {
        let normalized = self.newlines.normalize(byte);
        self.state = match (self.state, byte) {
            (CellState::Quoted, b'"') => CellState::Closed,
            (CellState::Quoted, _) | (CellState::Closed, b'"') => CellState::Quoted,
            _ if byte == self.separator || matches!(byte, b'\r' | b'\n') => CellState::Start,
            (CellState::Start, b'"') if self.quotes == Quotes::Csv => {
                self.opened = self.line;
                CellState::Quoted
            }
            (CellState::Closed, b' ') => CellState::Closed,
            (CellState::Closed, _) => return Err(self.refusal("is closed before that cell ends")),
            _ => CellState::Unquoted,
        };
        self.line += usize::from(normalized == Some(b'\n'));
        Ok(if self.state == CellState::Quoted { Some(byte) } else { normalized })
    }
}

impl<R: Read> Read for StrictQuotes<R> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        loop {
            let (count, mut kept) = (self.source.read(buffer)?, 0);
            if count == 0 && self.state == CellState::Quoted {
                return Err(self.refusal("is never closed"));
            }
            for at in 0..count {
                if let Some(byte) = self.step(buffer[at])? {
                    buffer[kept] = byte;
                    kept += 1;
                }
            }
            if kept > 0 || count == 0 {
                return Ok(kept);
            }
        }
    }
}
