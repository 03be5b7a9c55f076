//! Writes a Parquet file from cells, with one row group in memory at a time.

use std::fs::File;
use std::io;
use std::sync::Arc;

use parquet::basic::{Compression, LogicalType, TimeUnit, Type as Physical};
use parquet::data_type::{BoolType, ByteArrayType, DataType, DoubleType, Int32Type, Int64Type};
use parquet::errors::ParquetError;
use parquet::file::metadata::KeyValue;
use parquet::file::properties::WriterProperties;
use parquet::file::writer::{
    SerializedColumnWriter, SerializedFileWriter, SerializedRowGroupWriter,
};
use parquet::schema::types::{Type, TypePtr};

use super::cell::{Cell, DAY, MICROSECOND, Value};
use super::failure::{WRITING, refuse};
use super::rows::{Column, Holds, Records, each_row};
use super::source::Source;

/// A row group ends when its cells take about this much memory.
pub const GROUP_BYTES: usize = 8 << 20;

pub type FileWriter<'a> = SerializedFileWriter<&'a File>;
pub type GroupWriter<'a, 'b> = SerializedRowGroupWriter<'a, &'b File>;

pub fn write(
    out: &File,
    columns: &[Column],
    source: Option<&Source>,
    records: &mut Records,
) -> io::Result<()> {
    let mut agreed = vec![None; columns.len()];
    if source.is_some() {
        each_row(columns, source, records, &mut |cells| {
            for (agreed, cell) in agreed.iter_mut().zip(&cells) {
                if let Some(own) = ColumnType::of(&cell.value) {
                    *agreed = Some(own.common(agreed.unwrap_or(own)));
                }
            }
            Ok(())
        })?;
    }
    let mut buffers: Vec<_> =
        columns.iter().zip(agreed).map(|(column, agreed)| Buffer::new(column, agreed)).collect();
    let fields = buffers.iter().map(Buffer::field).collect::<io::Result<_>>()?;
    let mut writer = start(out, fields, None)?;
    let flush = |writer: &mut FileWriter, buffers: &mut [Buffer]| {
        let mut group = writer.next_row_group().map_err(failed)?;
        buffers.iter_mut().try_for_each(|buffer| buffer.flush(&mut group))?;
        group.close().map(drop).map_err(failed)
    };

    let mut bytes = 0;
    each_row(columns, source, records, &mut |cells| {
        for (buffer, cell) in buffers.iter_mut().zip(cells) {
            bytes += buffer.push(cell)?;
        }
        if bytes >= GROUP_BYTES {
            bytes = 0;
            flush(&mut writer, &mut buffers)?;
        }
        Ok(())
    })?;
    if bytes > 0 {
        flush(&mut writer, &mut buffers)?;
    }
    writer.close().map(drop).map_err(failed)
}

pub fn start(
    out: &File,
    fields: Vec<TypePtr>,
    metadata: Option<Vec<KeyValue>>,
) -> io::Result<FileWriter<'_>> {
    let schema = Type::group_type_builder("schema").with_fields(fields).build().map_err(failed)?;
    let properties = WriterProperties::builder()
        .set_compression(Compression::SNAPPY)
        .set_key_value_metadata(metadata);
    SerializedFileWriter::new(out, Arc::new(schema), Arc::new(properties.build())).map_err(failed)
}

pub fn next_column<'a>(group: &'a mut GroupWriter) -> io::Result<SerializedColumnWriter<'a>> {
    group
        .next_column()
        .map_err(failed)?
        .ok_or_else(|| io::Error::other("the Parquet schema has too few columns"))
}

pub fn failed(error: ParquetError) -> io::Error {
    io::Error::other(format!("{WRITING} ({error})"))
}

#[derive(Clone, Copy, PartialEq)]
pub enum ColumnType {
    Text,
    Bool,
    Integer,
    Float,
    Date,
    Time,
    Timestamp,
}

impl ColumnType {
    fn of(value: &Value) -> Option<Self> {
        Some(match value {
            Value::Empty => return None,
            Value::Text(text) if text.is_empty() => return None,
            Value::Text(_) | Value::Decimal(_) => Self::Text,
            Value::Bool(_) => Self::Bool,
            Value::Integer(_) => Self::Integer,
            Value::Float(_) => Self::Float,
            Value::Date(_) => Self::Date,
            Value::Time(_) => Self::Time,
            Value::Timestamp { .. } => Self::Timestamp,
        })
    }

    /// The type that holds the values of both types.
    fn common(self, other: Self) -> Self {
        match (self, other) {
            _ if self == other => self,
            (Self::Integer | Self::Float, Self::Integer | Self::Float) => Self::Float,
            (Self::Date | Self::Timestamp, Self::Date | Self::Timestamp) => Self::Timestamp,
            _ => Self::Text,
        }
    }
}

/// One column's values in the current row group.
pub struct Buffer<'a> {
    name: &'a str,
    of: ColumnType,
    values: Vec<Value>,
}

impl<'a> Buffer<'a> {
    /// `agreed` is the type that all of an input column's cells have.
    pub fn new(column: &'a Column, agreed: Option<ColumnType>) -> Self {
        let of = match column.holds {
            Holds::Input => agreed.unwrap_or(ColumnType::Text),
            Holds::Text => ColumnType::Text,
            Holds::Number => ColumnType::Float,
        };
        Buffer { name: &column.name, of, values: Vec::new() }
    }

    pub fn field(&self) -> io::Result<TypePtr> {
        let (physical, logical) = match self.of {
            ColumnType::Text => (Physical::BYTE_ARRAY, Some(LogicalType::String)),
            ColumnType::Bool => (Physical::BOOLEAN, None),
            ColumnType::Integer => (Physical::INT64, None),
            ColumnType::Float => (Physical::DOUBLE, None),
            ColumnType::Date => (Physical::INT32, Some(LogicalType::Date)),
            ColumnType::Time => (Physical::INT64, Some(LogicalType::time(false, TimeUnit::MICROS))),
            ColumnType::Timestamp => {
                (Physical::INT64, Some(LogicalType::timestamp(false, TimeUnit::MICROS)))
            }
        };
        let field = Type::primitive_type_builder(self.name, physical).with_logical_type(logical);
        field.build().map(Arc::new).map_err(failed)
    }

    /// Returns the bytes of memory that the cell takes.
    pub fn push(&mut self, cell: Cell) -> io::Result<usize> {
        if ColumnType::of(&cell.value).is_some_and(|own| own.common(self.of) != self.of) {
            let (name, text) = (self.name, cell.value.text());
            return refuse(format!(
                "the column {name} cannot hold the value {text:.100}: write .csv instead"
            ));
        }
        let text_bytes = if let Value::Text(text) = &cell.value { text.len() } else { 0 };
        self.values.push(cell.value);
        Ok(size_of::<Value>() + text_bytes)
    }

    /// Writes the values as the group's next column, and empties the buffer.
    pub fn flush(&mut self, group: &mut GroupWriter) -> io::Result<()> {
        match self.of {
            ColumnType::Text => self.write::<ByteArrayType>(group, |value| match value {
                Value::Empty => None,
                value => Some(value.text().as_ref().into()),
            }),
            ColumnType::Bool => self.write::<BoolType>(group, |value| match value {
                Value::Bool(value) => Some(value),
                _ => None,
            }),
            ColumnType::Float => self.write::<DoubleType>(group, |value| match value {
                Value::Float(number) => Some(number),
                Value::Integer(number) => Some(number as f64),
                _ => None,
            }),
            ColumnType::Date => self.write::<Int32Type>(group, |value| match value {
                Value::Date(days) => Some(days),
                _ => None,
            }),
            ColumnType::Integer | ColumnType::Time | ColumnType::Timestamp => self
                .write::<Int64Type>(group, |value| match value {
                    Value::Integer(number) => Some(number as i64),
                    Value::Date(days) => Some((i128::from(days) * DAY / MICROSECOND) as i64),
                    Value::Time(nanos) | Value::Timestamp { nanos, .. } => {
                        Some((nanos / MICROSECOND) as i64)
                    }
                    _ => None,
                }),
        }
    }

    /// `convert` gives `None` for a null.
    fn write<T: DataType>(
        &mut self,
        group: &mut GroupWriter,
        convert: fn(Value) -> Option<T::T>,
    ) -> io::Result<()> {
        let (mut values, mut is_present) = (Vec::new(), Vec::new());
        for value in self.values.drain(..).map(convert) {
            is_present.push(i16::from(value.is_some()));
            values.extend(value);
        }
        let mut column = next_column(group)?;
        column.typed::<T>().write_batch(&values, Some(&is_present), None).map_err(failed)?;
        column.close().map_err(failed)
    }
}
