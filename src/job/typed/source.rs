//! An input table of either kind.

use std::fs::File;
use std::io::{self, Write};

use csv::{QuoteStyle, WriterBuilder};

use super::cell::NextRecord;
use super::failure::{self, refuse, without_panic};
use super::kind::Kind;
use super::parquet_read::ParquetFile;
use super::xlsx_read::Worksheet;

/// An input table. A Parquet source has one reader at a time, and a second reader waits.
pub struct Source(pub(super) Table);

pub(super) enum Table {
    Xlsx(Worksheet),
    Parquet(ParquetFile),
}

impl Source {
    /// `file` must not change afterwards. `sheet` is the value of `--sheet`.
    pub fn open(kind: Kind, file: File, sheet: Option<&str>) -> io::Result<Source> {
        without_panic(failure::READING, || match (kind, sheet) {
            (Kind::Xlsx, _) => Worksheet::open(file, sheet).map(Table::Xlsx),
            (Kind::Parquet, None) => ParquetFile::open(file).map(Table::Parquet),
            (Kind::Parquet, Some(_)) => refuse("a Parquet file has no sheets: leave out --sheet"),
        })
        .map(Source)
    }

    /// Writes the table as CSV with every cell quoted. Record N is a sheet's row N. For Parquet,
    /// record 1 has the columns' names.
    pub fn write_csv(&self, out: &mut dyn Write) -> io::Result<()> {
        let mut csv = WriterBuilder::new().quote_style(QuoteStyle::Always).from_writer(out);
        without_panic(failure::READING, || {
            self.read(&mut |next| {
                while let Some(cells) = next()? {
                    for cell in &cells {
                        csv.write_field(cell.value.text().as_bytes())?;
                    }
                    csv.write_record(None::<&[u8]>)?;
                }
                csv.flush()
            })
        })
    }

    pub(super) fn read(
        &self,
        reader: &mut dyn FnMut(&mut NextRecord) -> io::Result<()>,
    ) -> io::Result<()> {
        match &self.0 {
            Table::Xlsx(sheet) => sheet.read(reader),
            Table::Parquet(file) => file.read(reader),
        }
    }
}
