//! The rows of a table, as spreadsheets save it.

use std::cell::Cell;
use std::io::{Cursor, Read};
use std::ops::ControlFlow;
use std::path::Path;
use std::sync::Once;

use csv::ByteRecord;
use vllm_inferencer::{InferenceError, Result};

use super::bounded::Bounded;
use super::header::{self, cells, reader};
use super::quotes::StrictQuotes;
use super::row::{PromptTemplate, Row, Task, free_name};
use crate::cli::input::{invalid, unreadable};

/// For a table of one column, whose cells need not quote any of the others.
const NO_SEPARATOR: u8 = 0x1f;

/// The header is looked for in so many bytes.
const SAMPLE_BYTES: u64 = 256 << 10;

/// Gives `visit` each row that is not empty, and returns the separator.
pub fn read(
    path: &Path,
    source: impl Read,
    template: &PromptTemplate,
    visit: &mut dyn FnMut(Row) -> ControlFlow<()>,
) -> Result<u8> {
    let (taken, mut sample) = (Cell::new(0), Vec::new());
    let mut source = Bounded::new(source, &taken);
    source
        .by_ref()
        .take(SAMPLE_BYTES)
        .read_to_end(&mut sample)
        .map_err(|error| unreadable(path, error))?;
    if sample.contains(&0) {
        return Err(invalid(path, "has NUL characters, so it is no text: save it as CSV UTF-8"));
    }
    let header = header::find(&sample, template).map_err(|error| invalid(path, error))?;
    let mut columns = Vec::new();
    for (number, name) in (1..).zip(&header.names) {
        let name = if name.trim().is_empty() { &format!("column_{number}") } else { name.trim() };
        columns.push(free_name(name, &columns));
    }
    let is_padded =
        header.names.len() > 1 && header.names[1..].iter().all(|name| name.starts_with(' '));

    let separator = if header.width == 1 { NO_SEPARATOR } else { header.separator };
    let mut reader = reader(
        StrictQuotes::new(Cursor::new(sample).chain(source).chain(&b"\n"[..]), separator),
        separator,
    );
    let mut record = ByteRecord::new();
    for place in 0.. {
        if !reader.read_byte_record(&mut record).map_err(|error| invalid(path, error))? {
            break;
        }
        taken.set(0);
        let breaks = record.as_slice().iter().filter(|&&byte| byte == b'\n').count();
        let (mut cells, line) = (cells(&record), reader.position().line() as usize - breaks - 1);
        if place == header.place && place > 0 {
            static WARNED: Once = Once::new();
            WARNED.call_once(|| {
                tracing::warn!(
                    "the header of {} is at line {line}, and what is above it is left out",
                    path.display()
                )
            });
        }
        // Files that were joined repeat their header.
        let is_header =
            || cells.iter().map(|cell| cell.trim_start_matches('\u{feff}')).eq(&header.names);
        if place <= header.place || cells.is_empty() || columns.len() > 1 && is_header() {
            continue;
        }
        let problem = match cells.len() {
            _ if str::from_utf8(record.as_slice()).is_err() => {
                Some("is not UTF-8: save the file as CSV UTF-8".into())
            }
            count if count > columns.len() => Some(format!(
                "has {count} cells under {} names: name each column, and quote cells that hold the separator",
                columns.len()
            )),
            _ => None,
        };
        cells.resize(columns.len(), String::new());
        let value = |cell: String| if is_padded { cell.trim().into() } else { cell.into() };
        let fields = columns.iter().cloned().zip(cells.into_iter().map(value)).collect();
        let task = match problem {
            Some(problem) => Err(InferenceError::invalid("input", format!("this row {problem}"))),
            None => template.fill(&fields).map(Task::Made),
        };
        if visit(Row { line, fields, task }).is_break() {
            break;
        }
    }
    Ok(header.separator)
}
