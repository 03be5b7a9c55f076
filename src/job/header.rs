//! A table's separator and header, which may be below a title.

use std::cmp::Reverse;
use std::io::Read;

use csv::{ByteRecord, ReaderBuilder};
use vllm_inferencer::{InferenceError, Result};

use super::cells::is_same;
use super::row::{PromptTemplate, no_column};
use crate::cli::job_flags::Quotes;

pub const SEPARATORS: [u8; 4] = *b",;\t|";

/// Rows searched for the header.
const SAMPLE_ROWS: usize = 30;

/// Excel's own limit.
pub const MOST_COLUMNS: usize = 16_384;

pub fn reader<R: Read>(source: R, separator: u8, quotes: Quotes) -> csv::Reader<R> {
    let mut builder = ReaderBuilder::new();
    builder.has_headers(false).flexible(true).delimiter(separator);
    builder.quoting(quotes != Quotes::Literal).from_reader(source)
}

/// How many cells the record has, up to the last that is not blank.
pub fn count_filled(record: &ByteRecord) -> usize {
    let is_blank = |cell: &&[u8]| String::from_utf8_lossy(cell).trim().is_empty();
    record.len() - record.iter().rev().take_while(is_blank).count()
}

fn names(record: &ByteRecord) -> Vec<String> {
    let filled = record.iter().take(count_filled(record));
    filled.map(|cell| String::from_utf8_lossy(cell).into()).collect()
}

#[derive(Clone, Default)]
pub struct Header {
    pub separator: u8,
    /// Records above the header.
    pub index: usize,
    pub names: Vec<String>,
    /// Columns, including unnamed ones at the end.
    pub width: usize,
}

impl Header {
    /// Counts the filled cells. A sentence with commas counts as one cell.
    fn breadth(&self) -> usize {
        let starts_cell = |at: usize, name: &str| at == 0 || !name.starts_with(' ');
        let names = self.names.iter().enumerate();
        names.filter(|(at, name)| !name.is_empty() && starts_cell(*at, name)).count()
    }

    fn lacking<'a>(&self, template: &'a PromptTemplate) -> Option<&'a str> {
        template.columns().find(|wanted| !self.names.iter().any(|name| is_same(name, wanted)))
    }

    /// The first row with the template's columns, provided that the rows above are narrower, as titles are.
    fn among(rows: &[Self], template: &PromptTemplate) -> Option<Self> {
        let fits = |row: &&Self| row.lacking(template).is_none();
        let first = rows.iter().find(fits)?;
        // A title may equal a column's name, so prefer a wider row right below.
        let next = rows[first.index + 1..].iter().find(|row| row.breadth() > 0).filter(fits);
        let header =
            next.filter(|next| first.names.len() == 1 && next.breadth() > 1).unwrap_or(first);
        let is_title = |row: &Self| row.breadth() < header.names.len().max(2);
        rows[..header.index].iter().all(is_title).then(|| header.clone())
    }
}

/// Finds the header in a `sample` from the file's start, trying every separator.
pub fn find(sample: &[u8], template: &PromptTemplate, quotes: Quotes) -> Result<Header> {
    let readings = SEPARATORS.map(|separator| {
        let records = reader(sample, separator, quotes)
            .into_byte_records()
            .map_while(Result::ok)
            .take(SAMPLE_ROWS);
        Vec::from_iter(records.enumerate().map(|(index, record)| Header {
            separator,
            index,
            names: names(&record),
            width: record.len(),
        }))
    });
    let found = readings.iter().filter_map(|rows| Header::among(rows, template));
    let Some(header) =
        found.min_by_key(|header| (Reverse(header.breadth()), header.index, Reverse(header.width)))
    else {
        let rows = readings.into_iter().flatten();
        let likeliest =
            rows.min_by_key(|row| (Reverse(row.breadth()), row.index)).unwrap_or_default();
        let wanted = likeliest.lacking(template).or(template.columns().next()).unwrap_or_default();
        let known = Vec::from_iter(likeliest.names.iter().map(|name| name.trim()));
        return Err(no_column(wanted, &known));
    };
    let refuse = |problem: String| Err(InferenceError::invalid("input", problem));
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
            "the table has {} columns, and the limit is {MOST_COLUMNS}",
            header.names.len()
        ));
    }
    Ok(header)
}
