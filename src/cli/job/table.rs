//! Tables as spreadsheets save them: any of the usual separators, and perhaps a title above the header.

use std::cell::Cell;
use std::cmp::Reverse;
use std::io::{Cursor, Read};
use std::ops::ControlFlow;
use std::path::Path;

use csv::{ByteRecord, ReaderBuilder};
use vllm_inferencer::{InferenceError, Result};

use super::bounded::Bounded;
use super::row::{PromptTemplate, Row, Task, free_name, is_same, no_column};
use crate::cli::input::{invalid, unreadable};

pub const SEPARATORS: [u8; 4] = *b",;\t|";

/// For a table of one column, whose cells need not quote any of the others.
const NO_SEPARATOR: u8 = 0x1f;

/// The header is looked for in so many bytes and rows.
const SAMPLE_BYTES: u64 = 256 << 10;
const SAMPLE_ROWS: usize = 30;

/// Excel's own limit.
pub const MOST_COLUMNS: usize = 16_384;

/// A last row of our own. The csv crate lets a quote that is never closed swallow the rest, and so this too.
const END: &str = "\u{1}";

fn reader<R: Read>(source: R, separator: u8) -> csv::Reader<R> {
    ReaderBuilder::new().has_headers(false).flexible(true).delimiter(separator).from_reader(source)
}

fn cells(record: &ByteRecord) -> Vec<String> {
    let mut cells: Vec<String> =
        record.iter().map(|cell| String::from_utf8_lossy(cell).into()).collect();
    while cells.pop_if(|cell| cell.trim().is_empty()).is_some() {}
    cells
}

struct Header {
    separator: u8,
    /// How many records come before it.
    place: usize,
    names: Vec<String>,
    /// With empty ones at its end.
    width: usize,
}

/// The widest of the first rows that has the template's columns, under any separator.
fn find_header(sample: &[u8], template: &PromptTemplate) -> Result<Header> {
    let rows = SEPARATORS.into_iter().flat_map(|separator| {
        let records =
            reader(sample, separator).into_byte_records().map_while(Result::ok).take(SAMPLE_ROWS);
        records.enumerate().map(move |(place, record)| Header {
            separator,
            place,
            names: cells(&record),
            width: record.len(),
        })
    });
    let lacking = |header: &Header| {
        template.columns().find(|wanted| !header.names.iter().any(|name| is_same(name, wanted)))
    };
    let rank = |header: &Header| {
        let found = template
            .columns()
            .filter(|wanted| header.names.iter().any(|name| is_same(name, wanted)))
            .count();
        // Without them, it is only to be listed. Sentences with commas are no names.
        let named = header
            .names
            .iter()
            .filter(|name| found > 0 || !name.is_empty() && !name.starts_with(' '))
            .count();
        Reverse((found, named, Reverse(header.place), header.width))
    };
    let header = rows.min_by_key(rank).unwrap_or(Header {
        separator: b',',
        place: 0,
        names: Vec::new(),
        width: 0,
    });
    let refuse = |problem: String| Err(InferenceError::invalid("input", problem));
    if let Some(name) = lacking(&header) {
        return Err(no_column(name, &Vec::from_iter(header.names.iter().map(|name| name.trim()))));
    }
    for wanted in template.columns() {
        let count = |alike: fn(&str, &str) -> bool| {
            header.names.iter().filter(|name| alike(name, wanted)).count()
        };
        if count(is_same) > 1 && count(|name, wanted| name.trim() == wanted) != 1 {
            return refuse(format!("several columns are named \"{wanted}\": rename all but one"));
        }
    }
    if header.names.len() > MOST_COLUMNS {
        return refuse(format!(
            "it has {} columns, and may have {MOST_COLUMNS}",
            header.names.len()
        ));
    }
    Ok(header)
}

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
    let header = find_header(&sample, template).map_err(|error| invalid(path, error))?;
    let mut columns = Vec::new();
    for (number, name) in (1..).zip(&header.names) {
        let name = if name.trim().is_empty() { &format!("column_{number}") } else { name.trim() };
        columns.push(free_name(name, &columns));
    }
    let is_padded =
        header.names.len() > 1 && header.names[1..].iter().all(|name| name.starts_with(' '));

    let whole = Cursor::new(sample).chain(source).chain(Cursor::new(format!("\n{END}\n")));
    let mut reader = reader(whole, if header.width == 1 { NO_SEPARATOR } else { header.separator });
    let mut record = ByteRecord::new();
    for place in 0.. {
        if !reader.read_byte_record(&mut record).map_err(|error| invalid(path, error))? {
            break;
        }
        taken.set(0);
        let breaks = record.as_slice().iter().filter(|&&byte| byte == b'\n').count();
        let line = reader.position().line() as usize - breaks;
        if record.as_slice().ends_with(format!("{END}\n").as_bytes()) {
            return Err(invalid(
                path,
                format!("a quote in the row at line {line} is never closed: close or double it"),
            ));
        }
        let (mut cells, line) = (cells(&record), line - 1);
        // Files that were joined repeat their header.
        let is_header =
            || cells.iter().map(|cell| cell.trim_start_matches('\u{feff}')).eq(&header.names);
        if place <= header.place
            || cells.is_empty()
            || cells == [END]
            || columns.len() > 1 && is_header()
        {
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
