//! Writes Parquet from Parquet. The input's columns are copied as stored, so any type survives.

use std::fs::File;
use std::io;
use std::sync::Arc;

use parquet::column::reader::{ColumnReader, ColumnReaderImpl};
use parquet::data_type::DataType;
use parquet::file::metadata::{FileMetaData, KeyValue};
use parquet::file::reader::FileReader;
use parquet::schema::types::{Type, TypePtr};

use super::arrow_schema;
use super::failure::missing_record;
use super::parquet_read::{ParquetFile, damaged};
use super::parquet_write::{
    self, Buffer, FileWriter, GROUP_BYTES, GroupWriter, failed, next_column,
};
use super::rows::{Column, Holds, Records, typed_row};

/// The record of the first row. Record 1 has the columns' names.
const FIRST_RECORD: usize = 2;
/// The most rows that are copied at once.
const BATCH: usize = 256;

pub fn write(
    out: &File,
    columns: &[Column],
    source: &ParquetFile,
    records: &mut Records,
) -> io::Result<()> {
    let file = source.lock();
    let metadata = file.metadata().file_metadata();
    let schema = metadata.schema_descr();
    let inputs = columns.iter().zip(schema.root_schema().get_fields());
    let inputs = inputs.take_while(|(column, _)| matches!(column.holds, Holds::Input));
    let mut fields = inputs
        .map(|(column, field)| renamed(field, &column.name))
        .collect::<io::Result<Vec<_>>>()?;
    let copied = fields.len();
    // The notes name the columns, so renamed or dropped columns make the notes wrong.
    let notes = (fields == schema.root_schema().get_fields())
        .then(|| type_notes(metadata, &columns[copied..]));

    let added: Vec<_> = columns[copied..].iter().map(|column| Buffer::new(column, None)).collect();
    for buffer in &added {
        fields.push(buffer.field()?);
    }
    let mut copier = Copier {
        file: &*file,
        writer: parquet_write::start(out, fields, notes)?,
        leaves: (0..schema.num_columns())
            .filter(|&leaf| schema.get_column_root_idx(leaf) < copied)
            .count(),
        readers: Vec::new(),
        next_group: 0,
        next_record: FIRST_RECORD,
        group_end: FIRST_RECORD,
        runs: Vec::new(),
        added,
        bytes: 0,
    };
    records(&mut |mut record| {
        copier.select(record.record)?;
        // A cell's text stands in for the size of the stored value.
        let inputs = record.cells.drain(..copied.min(record.cells.len()));
        copier.bytes += inputs.map(|text| text.len() + 8).sum::<usize>();
        for (buffer, cell) in
            copier.added.iter_mut().zip(typed_row(&columns[copied..], Vec::new(), record.cells))
        {
            copier.bytes += buffer.push(cell)?;
        }
        if copier.bytes >= GROUP_BYTES { copier.flush() } else { Ok(()) }
    })?;
    copier.flush()?;
    copier.writer.close().map(drop).map_err(failed)
}

/// Rows to skip, and then rows to copy.
struct Run {
    skip: usize,
    copy: usize,
}

/// Each row group of the output takes its rows from one row group of the input.
struct Copier<'a> {
    file: &'a dyn FileReader,
    writer: FileWriter<'a>,
    /// How many stored columns are copied. A nested column is stored as several.
    leaves: usize,
    readers: Vec<ColumnReader>,
    next_group: usize,
    /// The record after the last selected record.
    next_record: usize,
    /// The record after the input's current row group.
    group_end: usize,
    /// The selected rows that are not yet written.
    runs: Vec<Run>,
    added: Vec<Buffer<'a>>,
    bytes: usize,
}

impl Copier<'_> {
    fn select(&mut self, record: usize) -> io::Result<()> {
        while record >= self.group_end && self.next_group < self.file.num_row_groups() {
            self.flush()?;
            let group = self.file.get_row_group(self.next_group).map_err(damaged)?;
            let readers = (0..self.leaves).map(|leaf| group.get_column_reader(leaf));
            self.readers = readers.collect::<Result<_, _>>().map_err(damaged)?;
            self.next_group += 1;
            self.next_record = self.group_end;
            self.group_end += usize::try_from(group.metadata().num_rows()).map_err(damaged)?;
        }
        if !(self.next_record..self.group_end).contains(&record) {
            return Err(missing_record(record));
        }
        match (record - self.next_record, self.runs.last_mut()) {
            (0, Some(run)) if run.copy < BATCH => run.copy += 1,
            (skip, _) => self.runs.push(Run { skip, copy: 1 }),
        }
        self.next_record = record + 1;
        Ok(())
    }

    fn flush(&mut self) -> io::Result<()> {
        if self.runs.is_empty() {
            return Ok(());
        }
        let (runs, mut group) = (&self.runs, self.writer.next_row_group().map_err(failed)?);
        for reader in &mut self.readers {
            match reader {
                ColumnReader::BoolColumnReader(reader) => copy(reader, runs, &mut group),
                ColumnReader::Int32ColumnReader(reader) => copy(reader, runs, &mut group),
                ColumnReader::Int64ColumnReader(reader) => copy(reader, runs, &mut group),
                ColumnReader::Int96ColumnReader(reader) => copy(reader, runs, &mut group),
                ColumnReader::FloatColumnReader(reader) => copy(reader, runs, &mut group),
                ColumnReader::DoubleColumnReader(reader) => copy(reader, runs, &mut group),
                ColumnReader::ByteArrayColumnReader(reader) => copy(reader, runs, &mut group),
                ColumnReader::FixedLenByteArrayColumnReader(reader) => {
                    copy(reader, runs, &mut group)
                }
            }?;
        }
        self.added.iter_mut().try_for_each(|buffer| buffer.flush(&mut group))?;
        self.runs.clear();
        self.bytes = 0;
        group.close().map(drop).map_err(failed)
    }
}

fn copy<T: DataType>(
    reader: &mut ColumnReaderImpl<T>,
    runs: &[Run],
    group: &mut GroupWriter,
) -> io::Result<()> {
    let mut column = next_column(group)?;
    for run in runs {
        // Definition levels mark nulls, and repetition levels mark where lists start.
        let (mut definitions, mut repetitions, mut values) = (Vec::new(), Vec::new(), Vec::new());
        let skipped = reader.skip_records(run.skip).map_err(damaged)?;
        let read = reader.read_records(
            run.copy,
            Some(&mut definitions),
            Some(&mut repetitions),
            &mut values,
        );
        if (skipped, read.map_err(damaged)?.0) != (run.skip, run.copy) {
            return Err(damaged("a column has too few rows"));
        }
        let [definitions, repetitions] =
            [&definitions, &repetitions].map(|levels| (!levels.is_empty()).then_some(&levels[..]));
        column.typed::<T>().write_batch(&values, definitions, repetitions).map_err(failed)?;
    }
    column.close().map_err(failed)
}

/// The metadata with which Arrow and pandas restore the types that Parquet lacks.
fn type_notes(metadata: &FileMetaData, added: &[Column]) -> Vec<KeyValue> {
    let inputs = metadata.schema().get_fields().len();
    let notes = metadata.key_value_metadata().into_iter().flatten();
    let keep = |note: &KeyValue| match note.key.as_str() {
        "ARROW:schema" => Some(KeyValue::new(
            note.key.clone(),
            arrow_schema::extend(note.value.as_ref()?, inputs, added)?,
        )),
        "pandas" | "geo" => Some(note.clone()),
        _ => None,
    };
    notes.filter_map(keep).collect()
}

fn renamed(field: &TypePtr, name: &str) -> io::Result<TypePtr> {
    if field.name() == name {
        return Ok(field.clone());
    }
    let info = field.get_basic_info();
    let renamed = match **field {
        Type::PrimitiveType { physical_type, type_length, scale, precision, .. } => {
            Type::primitive_type_builder(name, physical_type)
                .with_repetition(info.repetition())
                .with_converted_type(info.converted_type())
                .with_logical_type(info.logical_type_ref().cloned())
                .with_length(type_length)
                .with_scale(scale)
                .with_precision(precision)
                .build()
        }
        Type::GroupType { ref fields, .. } => Type::group_type_builder(name)
            .with_repetition(info.repetition())
            .with_converted_type(info.converted_type())
            .with_logical_type(info.logical_type_ref().cloned())
            .with_fields(fields.clone())
            .build(),
    };
    renamed.map(Arc::new).map_err(damaged)
}
