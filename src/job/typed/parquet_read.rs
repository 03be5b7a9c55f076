//! Opens a Parquet file, and reads the file row by row.

use std::collections::HashSet;
use std::fmt::Display;
use std::fs::File;
use std::io;
use std::sync::{Mutex, MutexGuard, PoisonError};

use parquet::basic::{Compression, ConvertedType};
use parquet::file::reader::{FileReader, SerializedFileReader};

use super::cell::{Cell, NextRecord, Value};
use super::failure::{READING, refuse};
use super::parquet_cells;

/// Values that are decoded at once for each column.
const BATCH: usize = 64;

/// The lock guards the file's position, which every read moves.
pub struct ParquetFile(Mutex<SerializedFileReader<File>>);

impl ParquetFile {
    pub fn open(file: File) -> io::Result<Self> {
        let reader = SerializedFileReader::new(file).map_err(damaged)?;
        let schema = reader.metadata().file_metadata().schema_descr();
        if schema.num_columns() == 0 {
            return refuse("the Parquet file has no columns: export it again");
        }
        let mut paths = HashSet::new();
        for column in schema.columns() {
            let path = column.path();
            if column.converted_type() == ConvertedType::INTERVAL {
                return refuse(format!(
                    "the column {path} has the type INTERVAL, which is not supported: cast the column to text"
                ));
            }
            // The row reader finds a column by name, and would give one column's values twice.
            if !paths.insert(path) {
                return refuse(format!("two columns have the name {path}: rename one"));
            }
        }
        for chunk in reader.metadata().row_groups().iter().flat_map(|group| group.columns()) {
            let codec = match chunk.compression() {
                Compression::BROTLI(_) => "Brotli",
                Compression::LZO => "LZO",
                _ => continue,
            };
            return refuse(format!(
                "{codec} compression is not supported: write the file with snappy, zstd, gzip or lz4"
            ));
        }
        Ok(ParquetFile(Mutex::new(reader)))
    }

    pub fn lock(&self) -> MutexGuard<'_, SerializedFileReader<File>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// The first record has the columns' names.
    pub fn read(
        &self,
        reader: &mut dyn FnMut(&mut NextRecord) -> io::Result<()>,
    ) -> io::Result<()> {
        let file = self.lock();
        let fields = file.metadata().file_metadata().schema().get_fields();
        let mut names =
            Some(fields.iter().map(|field| Value::Text(field.name().into()).into()).collect());
        let mut rows = file.get_row_iter(None).map_err(damaged)?.with_batch_size(BATCH);
        reader(&mut || {
            if names.is_some() {
                return Ok(names.take());
            }
            let Some(row) = rows.next().transpose().map_err(damaged)? else { return Ok(None) };
            let cells = row.get_column_iter().zip(fields);
            Ok(Some(
                cells
                    .map(|((_, field), of)| Cell::from(parquet_cells::convert(field, of)))
                    .collect(),
            ))
        })
    }
}

pub fn damaged(cause: impl Display) -> io::Error {
    io::Error::other(format!("{READING} ({:.200})", cause.to_string()))
}
