//! A workbook as a zip file: the limits on its unpacked size, and a reader of its bytes.

use std::fmt::Display;
use std::fs::File;
use std::io::{self, BufReader, Read, Seek, SeekFrom};
use std::os::unix::fs::FileExt;

use calamine::{Reader, Xlsx};
use zip::ZipArchive;

use super::failure::refuse;

const MIB: u64 = 1 << 20;
const MOST_UNPACKED: u64 = 1024 * MIB;
/// The parts that are held in memory whole: the end of the name, the content, and the most bytes.
const HELD_PARTS: [(&str, &str, u64); 2] =
    [("sharedstrings.xml", "shared strings", 256 * MIB), ("styles.xml", "styles", 64 * MIB)];
/// The most text between two XML tags. The XML parser holds such a text whole.
const MOST_TEXT: u64 = 16 * MIB;

pub type Workbook<'a> = Xlsx<BufReader<FileCursor<'a>>>;

pub fn open(file: &File) -> io::Result<Workbook<'_>> {
    Xlsx::new(BufReader::new(FileCursor { file, position: 0 })).map_err(damaged)
}

pub fn damaged(cause: impl Display) -> io::Error {
    io::Error::other(format!(
        "the workbook is damaged: save it again as .xlsx or CSV UTF-8 ({cause})"
    ))
}

/// Refuses a zip file that is no workbook, or that unpacks past a limit.
pub fn check(file: &File) -> io::Result<()> {
    const NO_WORKBOOK: &str =
        "this is not a text file or an .xlsx workbook: save it as CSV UTF-8, or unpack it";
    let mut zip = match ZipArchive::new(BufReader::new(FileCursor { file, position: 0 })) {
        Ok(zip) => zip,
        Err(cause) => {
            return refuse(format!(
                "{NO_WORKBOOK} (the zip file is damaged or incomplete: {cause})"
            ));
        }
    };
    let mut parts = Vec::new();
    for index in 0..zip.len() {
        let part = zip.by_index_raw(index).map_err(damaged)?;
        parts.push((String::from_utf8_lossy(part.name_raw()).to_ascii_lowercase(), part.size()));
    }
    let has = |wanted: fn(&str) -> bool| parts.iter().any(|(name, _)| wanted(name));
    if !has(|name| name.ends_with(".rels"))
        || !has(|name| name.contains("workbook") && name.ends_with(".xml"))
    {
        return refuse(NO_WORKBOOK);
    }
    check_sizes(&parts)?;
    for (index, (name, size)) in parts.iter().enumerate() {
        check_content(zip.by_index(index).map_err(damaged)?, name, *size)?;
    }
    Ok(())
}

fn check_sizes(parts: &[(String, u64)]) -> io::Result<()> {
    let too_large = |what: &str, size: u64, most: u64| {
        let (size, most) = (size.div_ceil(MIB), most / MIB);
        refuse(format!(
            "{what} to {size} MiB, over the limit of {most} MiB: save the sheet as CSV UTF-8"
        ))
    };
    let total = parts.iter().fold(0, |total: u64, (_, size)| total.saturating_add(*size));
    if total > MOST_UNPACKED {
        return too_large("the workbook unpacks", total, MOST_UNPACKED);
    }
    for (name, size) in parts {
        for (end, content, most) in HELD_PARTS {
            if name.ends_with(end) && *size > most {
                return too_large(&format!("the workbook's {content} unpack"), *size, most);
            }
        }
    }
    Ok(())
}

/// Unpacks a part without keeping the bytes, since the declared size may be false.
fn check_content(mut part: impl Read, name: &str, declared: u64) -> io::Result<()> {
    let mut buffer = vec![0; 1 << 16];
    let (mut size, mut text) = (0, 0);
    loop {
        let count = part.read(&mut buffer).map_err(damaged)?;
        if count == 0 {
            return Ok(());
        }
        size += count as u64;
        text = if buffer[..count].contains(&b'<') { 0 } else { text + count as u64 };
        if size > declared {
            return Err(damaged(format!("{name} unpacks past its declared size")));
        }
        if text > MOST_TEXT && name.ends_with(".xml") {
            let most = MOST_TEXT / MIB;
            return refuse(format!(
                "the workbook has a text of over {most} MiB in {name}: shorten that cell"
            ));
        }
    }
}

/// Reads a file at a position of its own, so that several readers can share the file.
pub struct FileCursor<'a> {
    file: &'a File,
    position: u64,
}

impl Read for FileCursor<'_> {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let count = self.file.read_at(buffer, self.position)?;
        self.position += count as u64;
        Ok(count)
    }
}

impl Seek for FileCursor<'_> {
    fn seek(&mut self, to: SeekFrom) -> io::Result<u64> {
        let position = match to {
            SeekFrom::Start(position) => Some(position),
            SeekFrom::Current(offset) => self.position.checked_add_signed(offset),
            SeekFrom::End(offset) => self.file.metadata()?.len().checked_add_signed(offset),
        };
        self.position = position.ok_or(io::ErrorKind::InvalidInput)?;
        Ok(self.position)
    }
}
