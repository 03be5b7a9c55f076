//! Writes a workbook of one sheet, with one row in memory at a time.

use std::collections::HashMap;
use std::fs::File;
use std::io::{self, BufWriter, Write};

use calamine::NumberFormat;
use rust_xlsxwriter::{DocProperties, ExcelDateTime, Format, Workbook, Worksheet, XlsxError};

use super::cell::{Cell, DAY, MICROSECOND, SECOND, UNIX_EPOCH_IN_EXCEL, Value};
use super::failure::WRITING;
use super::kind::Kind;
use super::rows::{Column, Records, each_row};
use super::source::{Source, Table};

/// Excel keeps this many digits of a number.
const MOST_DIGITS: usize = 15;
/// Excel's numbers for 1900-03-01 to 9999-12-31. Spreadsheets disagree on earlier dates.
const DATES: std::ops::Range<f64> = 61.0..2_958_466.0;

pub fn write(
    out: &File,
    columns: &[Column],
    source: Option<&Source>,
    records: &mut Records,
) -> io::Result<()> {
    Kind::Xlsx.check_size(0, columns.len())?;
    let mut workbook = Workbook::new();
    let created = ExcelDateTime::from_ymd(2000, 1, 1).map_err(failed)?;
    workbook.set_properties(&DocProperties::new().set_creation_datetime(&created));
    let sheet = workbook.add_worksheet_with_constant_memory().map_err(failed)?;
    if let Some(Source(Table::Xlsx(input))) = source {
        // A name that Excel would refuse leaves the default name.
        _ = sheet.set_name(&input.name);
    }
    sheet.set_freeze_panes(1, 0).map_err(failed)?;
    let bold = Format::new().set_bold();
    for (at, column) in columns.iter().enumerate() {
        let written = sheet.write_string_with_format(0, at as u16, &column.name, &bold);
        written.map_err(|error| cell_failed(error, 0, column))?;
    }

    let mut widths: Vec<_> = columns.iter().map(|column| width(&column.name)).collect();
    let (mut formats, mut row, mut xml_bytes) = (Formats::default(), 0, 0);
    each_row(columns, source, records, &mut |cells| {
        row += 1;
        Kind::Xlsx.check_size(row as usize, columns.len())?;
        for (at, cell) in cells.iter().enumerate() {
            write_cell(sheet, (row, at as u16), cell, &mut formats)
                .map_err(|error| cell_failed(error, row, &columns[at]))?;
            let text = cell.value.text();
            let code = cell.format.as_ref().map_or("", |format| &format.format_code);
            widths[at] = widths[at].max(width(&text)).max(width(code).min(30));
            xml_bytes += 64 + text.len() as u64;
        }
        Ok(())
    })?;
    for (at, width) in widths.into_iter().enumerate() {
        sheet.set_column_width(at as u16, width as f64).map_err(failed)?;
    }

    // Only a sheet of over 4 GiB needs zip64, which some spreadsheets cannot read.
    // `xml_bytes` is an estimate, hence the margin.
    workbook.use_zip_large_file(xml_bytes > u64::from(u32::MAX) / 2);
    let mut out = BufWriter::new(out);
    workbook.save_to_writer(&mut out).map_err(failed)?;
    out.flush()
}

fn write_cell(
    sheet: &mut Worksheet,
    (row, column): (u32, u16),
    cell: &Cell,
    formats: &mut Formats,
) -> Result<(), XlsxError> {
    let number = cell.stored.map(|number| (number, "")).or_else(|| as_number(&cell.value));
    let format = formats.get(cell.format.as_deref(), number.map_or("", |(_, code)| code));
    match (&cell.value, number) {
        (Value::Empty, _) => return Ok(()),
        (Value::Bool(value), _) => sheet.write_boolean_with_format(row, column, *value, format),
        (_, Some((number, _))) if number.is_finite() => {
            sheet.write_number_with_format(row, column, number, format)
        }
        (value, _) => sheet.write_string_with_format(row, column, value.text(), format),
    }
    .map(drop)
}

/// The value as Excel's number with a format's code, unless a number would change the value.
fn as_number(value: &Value) -> Option<(f64, &'static str)> {
    let days = |nanos: i128| (nanos % MICROSECOND == 0).then_some(nanos as f64 / DAY as f64);
    let date = |nanos: i128| {
        days(nanos + i128::from(UNIX_EPOCH_IN_EXCEL) * DAY).filter(|days| DATES.contains(days))
    };
    match *value {
        Value::Float(number) => Some((number, "")),
        // Without a format, Excel shows 12 digits or more with an exponent.
        Value::Integer(number) if number.abs() < 10i128.pow(MOST_DIGITS as u32) => {
            Some((number as f64, if number.abs() < 10i128.pow(11) { "" } else { "0" }))
        }
        Value::Decimal(ref text) => {
            let text = if text.contains('.') { text.trim_end_matches('0') } else { text };
            let digits =
                text.trim_start_matches(['-', '0', '.']).bytes().filter(u8::is_ascii_digit).count();
            text.parse().ok().filter(|_| digits <= MOST_DIGITS).map(|number| (number, ""))
        }
        Value::Date(count) => Some((date(i128::from(count) * DAY)?, "yyyy-mm-dd")),
        Value::Time(nanos) if nanos % SECOND == 0 => Some((days(nanos)?, "hh:mm:ss")),
        Value::Time(nanos) => Some((days(nanos)?, "hh:mm:ss.000")),
        Value::Timestamp { nanos, .. } if nanos % SECOND == 0 => {
            Some((date(nanos)?, "yyyy-mm-dd hh:mm:ss"))
        }
        Value::Timestamp { nanos, .. } => Some((date(nanos)?, "yyyy-mm-dd hh:mm:ss.000")),
        _ => None,
    }
}

#[derive(Default)]
struct Formats {
    /// By the code and the id of a number format.
    known: HashMap<(String, u32), Format>,
}

impl Formats {
    /// The input cell's own number format, or else the format with the code `default`.
    fn get(&mut self, own: Option<&NumberFormat>, default: &str) -> &Format {
        let own = own.map(|own| (own.format_code.as_str(), own.format_id.unwrap_or(0)));
        let (code, id) = own.filter(|own| *own != ("General", 0)).unwrap_or((default, 0));
        self.known.entry((code.to_string(), id)).or_insert_with(|| match (code, id) {
            // These built-in formats follow the reader's locale, which a code would not.
            (_, 14 | 22) | ("General", 1..164) => Format::new().set_num_format_index(id as u8),
            ("", _) => Format::new(),
            _ => Format::new().set_num_format(code),
        })
    }
}

/// A column's width in characters. Excel shows a date in too narrow a column as `####`.
fn width(text: &str) -> usize {
    (text.chars().take(58).count() + 2).max(9)
}

fn cell_failed(error: XlsxError, row: u32, column: &Column) -> io::Error {
    match error {
        XlsxError::MaxStringLengthExceeded => io::Error::other(format!(
            "row {} has over 32,767 characters in the column {:.100}, more than Excel's cell holds: \
             write .parquet or .csv instead",
            row + 1,
            column.name
        )),
        error => failed(error),
    }
}

fn failed(error: XlsxError) -> io::Error {
    io::Error::other(format!("{WRITING} ({error})"))
}
