//! The kinds of typed table: how to tell them apart, and how much each kind holds.

use std::fs::File;
use std::io;
use std::os::unix::fs::FileExt;
use std::path::Path;

use super::failure::refuse;

pub const EXCEL_ROWS: usize = 1_048_576;
pub const EXCEL_COLUMNS: usize = 16_384;

#[derive(Clone, Copy, PartialEq)]
pub enum Kind {
    Xlsx,
    Parquet,
}

impl Kind {
    /// By the first bytes. Any zip file counts as a workbook until `Source::open` looks inside.
    pub fn of_content(file: &File) -> io::Result<Option<Kind>> {
        let mut start = [0; 5];
        match file.read_exact_at(&mut start, 0) {
            Err(error) if error.kind() == io::ErrorKind::UnexpectedEof => return Ok(None),
            result => result?,
        }
        Ok(match start {
            [b'P', b'K', 3, 4, _] | [b'P', b'K', 5, 6, _] => Some(Kind::Xlsx),
            // Text may also start with "PAR1", but then has neither binary data next nor the same end.
            [b'P', b'A', b'R', b'1', next] if next == 0x15 || ends_as_parquet(file)? => {
                Some(Kind::Parquet)
            }
            _ => None,
        })
    }

    /// By the extension, in any letter case.
    pub fn of_name(path: &Path) -> Option<Kind> {
        match path.extension()?.to_str()?.to_ascii_lowercase().as_str() {
            "xlsx" => Some(Kind::Xlsx),
            "parquet" => Some(Kind::Parquet),
            _ => None,
        }
    }

    /// Refuses a table that this kind of file cannot hold. `rows` does not count the header.
    pub fn check_size(self, rows: usize, columns: usize) -> io::Result<()> {
        let (most, what, count) = match self {
            Kind::Xlsx if rows >= EXCEL_ROWS => (EXCEL_ROWS - 1, "rows below its header", rows),
            Kind::Xlsx if columns > EXCEL_COLUMNS => (EXCEL_COLUMNS, "columns", columns),
            _ => return Ok(()),
        };
        refuse(format!(
            "a sheet holds {most} {what}, and this table has {count}: write .parquet or .csv instead"
        ))
    }
}

fn ends_as_parquet(file: &File) -> io::Result<bool> {
    let mut end = [0; 4];
    file.read_exact_at(&mut end, file.metadata()?.len().saturating_sub(4))?;
    Ok(&end == b"PAR1")
}
