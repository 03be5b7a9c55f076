//! Tables whose cells have types: .xlsx workbooks and Parquet files.
//!
//! A job reads such a table as CSV. The output then takes each input cell from the original file,
//! so that the cell keeps its type.

mod arrow_schema;
mod cell;
mod failure;
mod kind;
mod parquet_cells;
mod parquet_copy;
mod parquet_read;
mod parquet_write;
mod rows;
mod source;
mod xlsx_cells;
mod xlsx_package;
mod xlsx_read;
mod xlsx_write;

use std::fs::File;
use std::io;

use failure::without_panic;
pub use kind::Kind;
use rows::Records;
pub use rows::{Column, Holds, Record};
pub use source::Source;
use source::Table;

/// Writes a whole file, with the same bytes for the same content. The `Input` columns come first.
pub fn write(
    kind: Kind,
    out: &File,
    columns: &[Column],
    source: Option<&Source>,
    records: &mut Records,
) -> io::Result<()> {
    without_panic(failure::WRITING, || match (kind, source) {
        (Kind::Xlsx, _) => xlsx_write::write(out, columns, source, records),
        (Kind::Parquet, Some(Source(Table::Parquet(file)))) => {
            parquet_copy::write(out, columns, file, records)
        }
        (Kind::Parquet, _) => parquet_write::write(out, columns, source, records),
    })
}
