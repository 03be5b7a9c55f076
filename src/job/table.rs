//! The rows of a table, as spreadsheets save it.

use std::io::{Cursor, Read};
use std::sync::Once;

use csv::ByteRecord;
use vllm_inferencer::{InferenceError, Result};

use super::bounded::Bounded;
use super::cells::{Cell, Cells, ColumnNames};
use super::header::{self, Header, MOST_COLUMNS, count_filled};
use super::quotes::StrictQuotes;
use super::reading::{Reading, has_extension};
use super::row::{PromptTemplate, Row, Task, no_prompts};
use crate::cli::input::{NAME_ENCODING, Newlines, invalid, unreadable};
use crate::cli::job_flags::Quotes;
use crate::cli::terminal;

/// The separator for a table of one column, whose cells may hold the usual separators unquoted.
const NO_SEPARATOR: u8 = 0x1f;

/// Bytes searched for the header.
const SAMPLE_BYTES: u64 = 256 << 10;

/// Gives `visit` each row that is not empty, and returns the separator.
pub fn read(
    reading: &Reading,
    source: impl Read,
    visit: &mut dyn FnMut(Row) -> Result<()>,
) -> Result<u8> {
    let (path, quotes) = (&reading.path, reading.quotes.unwrap_or(Quotes::Csv));
    let template = reading.template.clone().unwrap_or_else(|| PromptTemplate::column("prompt"));
    let (taken, mut sample) = (std::cell::Cell::new(0), Vec::new());
    let mut source = Bounded { source, taken: &taken };
    let sampled = source.by_ref().take(SAMPLE_BYTES).read_to_end(&mut sample);
    sampled.map_err(|error| unreadable(path, error))?;
    if sample.contains(&0) {
        return Err(invalid(path, "has NUL characters, so it is not text: save it as CSV UTF-8"));
    }
    if sample.trim_ascii().is_empty() {
        return Err(no_prompts(path));
    }
    let header = header::find(&sample, &template, quotes).map_err(|error| invalid(path, error))?;
    let mut columns = Columns::new(&header);
    // CSV has a standard for quotes. Programs that separate with tabs or bars often write none.
    let may_be_unquoted = reading.quotes.is_none()
        && (matches!(header.separator, b'\t' | b'|')
            || header.width == 1 && has_extension(path, &["tsv", "tab"]));

    let separator = if header.width == 1 { NO_SEPARATOR } else { header.separator };
    let bytes = Cursor::new(sample).chain(source).chain(&b"\n"[..]);
    let mut reader = header::reader(StrictQuotes::new(bytes, separator, quotes), separator, quotes);
    let (mut record, mut lone_returns, mut last_title_line) = (ByteRecord::new(), 0, None);
    for index in 0.. {
        if !reader.read_byte_record(&mut record).map_err(|error| invalid(path, error))? {
            break;
        }
        taken.set(0);
        let feeds = record.as_slice().iter().filter(|&&byte| byte == b'\n').count();
        let line = match reading.is_typed {
            true => index + 1,
            false => reader.position().line() as usize - feeds - 1 + lone_returns,
        };
        lone_returns += record.iter().map(count_lone_returns).sum::<usize>();
        let filled = count_filled(&record);
        if index < header.index && filled > 0 {
            last_title_line = Some(line);
        }
        if let Some(title_line) = last_title_line.filter(|_| index == header.index) {
            skip_title(reading, &header, title_line, line)?;
        }
        // Files that were joined repeat their header.
        let texts = record.iter().take(filled).map(|cell| str::from_utf8(cell).unwrap_or_default());
        let is_header = header.names.len() > 1
            && texts.map(|text| text.trim_start_matches('\u{feff}')).eq(&header.names);
        if index <= header.index || filled == 0 || is_header {
            continue;
        }
        if may_be_unquoted && reads_without_quotes(&record, separator, &header) {
            reading.doubt(
                format_args!(
                    "the quote that starts a cell at line {line} may enclose separators or line breaks, \
                     or may be part of the cell's text"
                ),
                "set --quotes csv if quotes enclose cells, or --quotes literal if each line is a row",
            )?;
        }
        let cells = columns.cells(&record, filled);
        let refuse = |problem| Err(InferenceError::invalid("input", format!("this row {problem}")));
        let task = match filled {
            _ if record.iter().any(|cell| str::from_utf8(cell).is_err()) => {
                refuse(format!("is not UTF-8: save the file as CSV UTF-8, or {NAME_ENCODING}"))
            }
            count if count > header.width.min(MOST_COLUMNS) => refuse(format!(
                "has {count} cells under {} names: name each column, and quote cells that hold the separator",
                header.names.len()
            )),
            // A table gives the same Prompts whichever system saved it.
            _ => template.fill(&cells, Newlines::normalize_text).map(Task::Made),
        };
        visit(Row { line, cells, task })?;
    }
    Ok(header.separator)
}

/// A title is narrower than its table. Above a single column, only an empty line tells a title from a row.
fn skip_title(reading: &Reading, header: &Header, title_line: usize, line: usize) -> Result<()> {
    static SAID: Once = Once::new();
    if header.width == 1 && title_line + 1 == line {
        return reading.doubt(
            format_args!("line {line} may be the header below a title, or one row among others"),
            "make the header the first line, or set --input-format text for one Prompt a line",
        );
    }
    let path = reading.path.display();
    SAID.call_once(|| {
        terminal::say(format_args!("{path} has a title: its header is at line {line}"))
    });
    Ok(())
}

/// Whether a `record` has quoted separators or line breaks, and its lines would also be whole rows if the
/// quotes were text.
fn reads_without_quotes(record: &ByteRecord, separator: u8, header: &Header) -> bool {
    let is_break = |byte: &u8| matches!(byte, b'\r' | b'\n');
    if !record.as_slice().iter().any(|byte| is_break(byte) || *byte == separator) {
        return false;
    }
    // Some programs leave out a row's last cells if those are empty.
    let whole_row = header.names.len().min(record.len())..=header.width;
    let joined = Vec::from_iter(record).join(&separator);
    let mut lines = joined.split(is_break).filter(|line| !line.is_empty());
    lines.all(|line| whole_row.contains(&line.split(|&byte| byte == separator).count()))
}

/// The csv crate counts lines by LF alone.
fn count_lone_returns(cell: &[u8]) -> usize {
    cell.split(|&byte| byte == b'\r').skip(1).filter(|after| !after.starts_with(b"\n")).count()
}

/// A table's column names. A column past the header's last name is added when a row has a cell there.
struct Columns {
    names: Vec<String>,
    unique: ColumnNames,
    /// How many columns every row has.
    named: usize,
    /// Whether a space follows each separator, and so belongs to the separator.
    is_padded: bool,
}

impl Columns {
    fn new(Header { names, .. }: &Header) -> Self {
        let is_padded = names.len() > 1 && names[1..].iter().all(|name| name.starts_with(' '));
        let unique = ColumnNames::default();
        let mut columns = Self { names: Vec::new(), unique, named: names.len(), is_padded };
        names.iter().for_each(|name| columns.push(name.trim()));
        columns
    }

    fn push(&mut self, name: &str) {
        let numbered = format!("column_{}", self.names.len() + 1);
        self.names.push(self.unique.take(if name.is_empty() { &numbered } else { name }));
    }

    /// The cells of a `record`. `filled` is its [`count_filled`].
    fn cells(&mut self, record: &ByteRecord, filled: usize) -> Cells {
        let count = filled.max(self.named).min(MOST_COLUMNS);
        (self.names.len()..count).for_each(|_| self.push(""));
        let cell = |(at, name): (usize, &String)| {
            let text = String::from_utf8_lossy(record.get(at).unwrap_or_default());
            let text = if self.is_padded { text.trim() } else { &text };
            (name.clone(), Cell::Text(text.into()))
        };
        Cells(self.names[..count].iter().enumerate().map(cell).collect())
    }
}
