//! What a Parquet value means.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use parquet::basic::{ConvertedType, LogicalType, TimeUnit, Type as Physical};
use parquet::data_type::Decimal;
use parquet::record::Field;
use parquet::schema::types::Type;
use serde_json::Value as Json;

use super::cell::{MICROSECOND, MILLISECOND, Value};

/// `of` is the field's type in the schema, which says more than the field does.
pub fn convert(field: &Field, of: &Type) -> Value {
    let logical = of.get_basic_info().logical_type_ref();
    let timestamp = |count: i64, unit: i128| {
        let is_utc = match logical {
            Some(LogicalType::Timestamp(timestamp)) => timestamp.is_adjusted_to_u_t_c,
            _ => of.is_primitive() && of.get_physical_type() != Physical::INT96,
        };
        Value::Timestamp { nanos: i128::from(count) * unit, is_utc }
    };
    // The shortest digits of the narrow number: 0.1, not 0.10000000149.
    let widen = |number: f32| Value::Float(number.to_string().parse().unwrap_or(number.into()));
    match *field {
        Field::Null => Value::Empty,
        Field::Bool(value) => Value::Bool(value),
        Field::Byte(number) => Value::Integer(number.into()),
        Field::Short(number) => Value::Integer(number.into()),
        Field::Int(number) => Value::Integer(number.into()),
        Field::Long(number) => match logical {
            Some(LogicalType::Timestamp(of)) if of.unit == TimeUnit::NANOS => timestamp(number, 1),
            Some(LogicalType::Time(of)) if of.unit == TimeUnit::NANOS => Value::Time(number.into()),
            _ => Value::Integer(number.into()),
        },
        Field::UByte(number) => Value::Integer(number.into()),
        Field::UShort(number) => Value::Integer(number.into()),
        Field::UInt(number) => Value::Integer(number.into()),
        Field::ULong(number) => Value::Integer(number.into()),
        Field::Float16(number) => widen(number.into()),
        Field::Float(number) => widen(number),
        Field::Double(number) => Value::Float(number),
        Field::Decimal(ref decimal) => Value::Decimal(digits(decimal)),
        Field::Str(ref text) => Value::Text(text.clone()),
        Field::Bytes(ref bytes) if logical == Some(&LogicalType::Uuid) && bytes.len() == 16 => {
            let hex = hex::encode(bytes.data());
            Value::Text([&hex[..8], &hex[8..12], &hex[12..16], &hex[16..20], &hex[20..]].join("-"))
        }
        Field::Bytes(ref bytes) => Value::Text(BASE64_STANDARD.encode(bytes.data())),
        Field::Date(days) => Value::Date(days),
        Field::TimeMillis(count) => Value::Time(i128::from(count) * MILLISECOND),
        Field::TimeMicros(count) => Value::Time(i128::from(count) * MICROSECOND),
        Field::TimestampMillis(count) => timestamp(count, MILLISECOND),
        Field::TimestampMicros(count) => timestamp(count, MICROSECOND),
        Field::Group(_) | Field::ListInternal(_) | Field::MapInternal(_) => {
            Value::Text(json(field, of))
        }
    }
}

/// Builds the JSON as text, so that a decimal keeps all its digits.
fn json(field: &Field, of: &Type) -> String {
    let join = |items: &mut dyn Iterator<Item = String>| items.collect::<Vec<_>>().join(",");
    let member = |name: &str, field, of| format!("{}:{}", Json::from(name), json(field, of));
    match field {
        Field::Group(row) => {
            let members = row.get_column_iter().enumerate();
            format!(
                "{{{}}}",
                join(&mut members.map(|(at, (name, field))| member(name, field, child(of, at))))
            )
        }
        Field::ListInternal(list) => {
            format!("[{}]", join(&mut list.elements().iter().map(|item| json(item, element(of)))))
        }
        Field::MapInternal(map) => {
            let (keys, values) = (child(child(of, 0), 0), child(child(of, 0), 1));
            let entries = map.entries().iter();
            format!(
                "{{{}}}",
                join(&mut entries.map(|(key, value)| member(
                    &convert(key, keys).text(),
                    value,
                    values
                )))
            )
        }
        _ => match convert(field, of) {
            Value::Empty => "null".to_string(),
            Value::Float(number) if number.is_finite() => Json::from(number).to_string(),
            bare @ (Value::Bool(_) | Value::Integer(_) | Value::Decimal(_)) => {
                bare.text().into_owned()
            }
            quoted => Json::from(quoted.text()).to_string(),
        },
    }
}

/// A group's field, or the type itself if there is no such field.
fn child(of: &Type, at: usize) -> &Type {
    let fields = if of.is_group() { of.get_fields() } else { &[] };
    fields.get(at).map_or(of, |field| field)
}

/// The type of a list's items. Old writers leave out one or both of the levels around the items.
fn element(list: &Type) -> &Type {
    if list.get_basic_info().converted_type() != ConvertedType::LIST {
        return list;
    }
    let repeated = child(list, 0);
    let is_item = repeated.name() == "array" || repeated.name().ends_with("_tuple");
    if repeated.is_group() && repeated.get_fields().len() == 1 && !is_item {
        child(repeated, 0)
    } else {
        repeated
    }
}

/// A decimal is a big-endian two's complement integer of any length, and a count of decimal places.
fn digits(decimal: &Decimal) -> String {
    let is_negative = decimal.data().first().is_some_and(|byte| byte & 0x80 != 0);
    // Decimal digits, the lowest first.
    let mut digits = Vec::new();
    let mut multiply_add = |factor: u32, mut carry: u32| {
        for digit in &mut digits {
            carry += *digit * factor;
            (*digit, carry) = (carry % 10, carry / 10);
        }
        while carry > 0 {
            digits.push(carry % 10);
            carry /= 10;
        }
    };
    for &byte in decimal.data() {
        multiply_add(256, u32::from(if is_negative { !byte } else { byte }));
    }
    multiply_add(1, u32::from(is_negative));

    let places = decimal.scale().max(0) as usize;
    digits.resize(digits.len().max(places + 1), 0);
    let mut text: String =
        digits.iter().rev().filter_map(|&digit| char::from_digit(digit, 10)).collect();
    if places > 0 {
        text.insert(text.len() - places, '.');
    }
    if is_negative { format!("-{text}") } else { text }
}
