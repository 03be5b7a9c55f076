//! A cell of either kind of file, and the cell's text.

use std::borrow::Cow;
use std::io;
use std::rc::Rc;

use calamine::NumberFormat;
use jiff::SignedDuration;
use jiff::civil::{DateTime, date};

// Lengths of time, in nanoseconds.
pub const MICROSECOND: i128 = 1_000;
pub const MILLISECOND: i128 = 1_000_000;
pub const SECOND: i128 = 1_000_000_000;
pub const DAY: i128 = 86_400 * SECOND;

pub const UNIX_EPOCH: DateTime = date(1970, 1, 1).at(0, 0, 0, 0);
/// Excel's number for 1970-01-01.
pub const UNIX_EPOCH_IN_EXCEL: i32 = 25_569;

#[derive(Clone, Default)]
pub enum Value {
    #[default]
    Empty,
    Text(String),
    Bool(bool),
    Integer(i128),
    Float(f64),
    /// Exact digits, as in `-12.50`.
    Decimal(String),
    /// Days since 1970.
    Date(i32),
    /// Nanoseconds since midnight.
    Time(i128),
    /// Nanoseconds since 1970.
    Timestamp {
        nanos: i128,
        is_utc: bool,
    },
}

#[derive(Clone, Default)]
pub struct Cell {
    pub value: Value,
    /// The number that a workbook stores for this cell, with dates counted from 1900.
    pub stored: Option<f64>,
    pub format: Option<Rc<NumberFormat>>,
}

/// Gives a table's next record, or `None` after the last record.
pub type NextRecord<'a> = dyn FnMut() -> io::Result<Option<Vec<Cell>>> + 'a;

impl From<Value> for Cell {
    fn from(value: Value) -> Self {
        Cell { value, stored: None, format: None }
    }
}

impl Value {
    /// Numbers are plain digits, and times are ISO 8601. A time past the year 9999 stays a count.
    pub fn text(&self) -> Cow<'_, str> {
        Cow::Owned(match *self {
            Value::Empty => String::new(),
            Value::Text(ref text) | Value::Decimal(ref text) => return Cow::Borrowed(text),
            Value::Bool(value) => value.to_string(),
            Value::Integer(value) => value.to_string(),
            Value::Float(value) => value.to_string(),
            Value::Date(days) => civil(i128::from(days) * DAY)
                .map_or_else(|| days.to_string(), |at| at.date().to_string()),
            Value::Time(nanos) => {
                civil(nanos).map_or_else(|| nanos.to_string(), |at| at.time().to_string())
            }
            Value::Timestamp { nanos, is_utc } => {
                let zone = if is_utc { "Z" } else { "" };
                civil(nanos).map_or_else(|| nanos.to_string(), |at| format!("{at}{zone}"))
            }
        })
    }
}

fn civil(nanos: i128) -> Option<DateTime> {
    let seconds = i64::try_from(nanos / SECOND).ok()?;
    UNIX_EPOCH.checked_add(SignedDuration::new(seconds, (nanos % SECOND) as i32)).ok()
}
