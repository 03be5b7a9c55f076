//! What a workbook's cell means. A workbook stores a date as a count of days with a date's format.

use std::rc::Rc;

use calamine::{DataRef, NumberFormat};
use jiff::SignedDuration;
use jiff::civil::{DateTime, Time};

use super::cell::{Cell, DAY, MILLISECOND, UNIX_EPOCH, UNIX_EPOCH_IN_EXCEL, Value};

const DAYS_FROM_1900_TO_1904: f64 = 1462.0;
/// Excel's number for 10000-01-01.
const END_OF_DATES: f64 = 2_958_466.0;
/// A double holds every integer up to 2^53.
const MOST_EXACT: f64 = (1u64 << 53) as f64;

pub fn convert(data: &DataRef, format: Option<Rc<NumberFormat>>, is_1904: bool) -> Cell {
    let code = format.as_ref().map_or("", |format| &format.format_code);
    let (value, stored) = match data {
        DataRef::Empty => (Value::Empty, None),
        DataRef::String(text) | DataRef::DurationIso(text) => (Value::Text(text.clone()), None),
        DataRef::SharedString(text) => (Value::Text(text.to_string()), None),
        DataRef::Error(error) => (Value::Text(error.to_string()), None),
        DataRef::Bool(value) => (Value::Bool(*value), None),
        DataRef::Int(value) => (Value::Integer((*value).into()), None),
        DataRef::Float(value) => (number(*value, code), Some(*value)),
        DataRef::DateTimeIso(text) => (parse_iso(text), None),
        DataRef::DateTime(time) => {
            let days = time.as_f64();
            let shows_date = shows_any(code, ['d', 'y']);
            if time.is_duration() {
                (duration(days), Some(days))
            } else if (0.0..1.0).contains(&days) && !(is_1904 && shows_date) {
                (Value::Time(nanos_of(days)), Some(days))
            } else {
                let days = if is_1904 { days + DAYS_FROM_1900_TO_1904 } else { days };
                (date(days, code), Some(days))
            }
        }
    };
    Cell { value, stored, format }
}

fn number(value: f64, code: &str) -> Value {
    if value.fract() != 0.0 || value.abs() > MOST_EXACT {
        return Value::Float(value);
    }
    // A format such as 00000 marks a code, whose leading zeros matter.
    if code.len() > 1 && code.bytes().all(|byte| byte == b'0') {
        let sign = if value < 0.0 { "-" } else { "" };
        let digits = value.abs().to_string();
        let zeros = &code[digits.len().min(code.len())..];
        return Value::Text(format!("{sign}{zeros}{digits}"));
    }
    Value::Integer(value as i128)
}

fn date(days: f64, code: &str) -> Value {
    // Excel counts a 29 February 1900, day 60, which never was.
    if !(1.0..END_OF_DATES).contains(&days) || days.floor() == 60.0 {
        return Value::Float(days);
    }
    let days = if days < 60.0 { days + 1.0 } else { days };
    let nanos = nanos_of(days) - i128::from(UNIX_EPOCH_IN_EXCEL) * DAY;
    if nanos % DAY == 0 && !shows_any(code, ['h', 's']) {
        Value::Date((nanos / DAY) as i32)
    } else {
        Value::Timestamp { nanos, is_utc: false }
    }
}

/// ISO 8601, as in `PT26H30M`.
fn duration(days: f64) -> Value {
    Value::Text(SignedDuration::from_millis((nanos_of(days) / MILLISECOND) as i64).to_string())
}

/// Rounds to a millisecond, the finest unit that Excel shows.
fn nanos_of(days: f64) -> i128 {
    i128::from((days * 86_400_000.0).round() as i64) * MILLISECOND
}

fn parse_iso(text: &str) -> Value {
    match (text.parse::<DateTime>(), text.parse::<Time>()) {
        (Ok(at), _) => match at.duration_since(UNIX_EPOCH).as_nanos() {
            nanos if text.contains(':') => Value::Timestamp { nanos, is_utc: false },
            nanos => Value::Date((nanos / DAY) as i32),
        },
        (_, Ok(time)) => Value::Time(time.duration_since(Time::midnight()).as_nanos()),
        _ => Value::Text(text.to_string()),
    }
}

/// Whether a number format has one of the letters, outside its quotes and brackets.
fn shows_any(code: &str, letters: [char; 2]) -> bool {
    let mut characters = code.chars();
    while let Some(character) = characters.next() {
        match character {
            '"' => _ = characters.find(|&end| end == '"'),
            '[' => _ = characters.find(|&end| end == ']'),
            '\\' => _ = characters.next(),
            _ if letters.contains(&character.to_ascii_lowercase()) => return true,
            _ => {}
        }
    }
    false
}
