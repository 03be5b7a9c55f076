//! An input that is read several times, and must be the same each time.

use std::fs::File;
use std::hash::{DefaultHasher, Hasher};
use std::io::{self, BufWriter, Cursor, Read, Seek, Write};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::sync::atomic::AtomicBool;
use std::sync::atomic::Ordering::Relaxed;

use encoding_rs::Encoding;
use sha2::{Digest, Sha256};
use vllm_inferencer::Result;

use super::reading::Reading;
use super::typed::{Kind, Source};
use crate::cli::input::{TextFile, invalid, unreadable};
use crate::cli::job_flags::{Format, JobFlags};

/// A block's checksum is verified before its rows are parsed. Each block costs 8 bytes of memory.
const BLOCK_BYTES: usize = 64 << 10;

pub struct Rereadable {
    pub path: PathBuf,
    /// Whether the file is the one at `path`, and neither stdin nor a copy.
    is_named: bool,
    content: Arc<Content>,
    pub sha256: String,
    /// Whether an output table gets a byte-order mark, without which Excel does not read UTF-8.
    pub wants_bom: bool,
    encoding: Option<&'static Encoding>,
    /// The typed cells of an .xlsx or Parquet file. The content is then those cells as CSV.
    pub source: Option<Source>,
}

struct Content {
    file: File,
    /// The input's offset in the file, since stdin may be positioned past the start.
    start: u64,
    /// One for each block, from the first read. The last block is empty.
    checksums: Vec<u64>,
    has_changed: AtomicBool,
}

impl Rereadable {
    /// Reads the `file` once. Anything but a regular text file is first copied to a temporary one.
    pub fn new(path: &Path, mut file: File, flags: &JobFlags) -> Result<Self> {
        let mut copy_if_needed = || {
            if file.metadata()?.is_file() && Kind::of_content(&file)?.is_none() {
                return Ok((true, file.stream_position()?, None));
            }
            let mut copy = tempfile::tempfile()?;
            io::copy(&mut file, &mut copy)?;
            file = copy;
            Ok((false, 0, Kind::of_content(&file)?))
        };
        let (is_regular, start, kind) =
            copy_if_needed().map_err(|error| unreadable(path, error))?;
        let source = match kind {
            Some(kind) => {
                Some(convert(kind, &mut file, flags).map_err(|error| invalid(path, error))?)
            }
            None if flags.sheet.is_some() => Err(invalid(path, "is no workbook: drop --sheet"))?,
            None => None,
        };
        let encoding = flags.encoding().filter(|_| source.is_none());
        let read = || {
            let (mut hash, mut checksums) = (Sha256::new(), Vec::new());
            for index in 0.. {
                let block = read_block(&file, start, index)?;
                hash.update(&block);
                checksums.push(checksum(&block));
                if block.is_empty() {
                    break;
                }
            }
            Ok(Self {
                path: path.into(),
                is_named: is_regular && path != "-" && start == 0,
                wants_bom: kind == Some(Kind::Xlsx)
                    || encoding.is_some()
                    || Encoding::for_bom(&read_block(&file, start, 0)?).is_some(),
                encoding,
                source,
                content: Arc::new(Content { file, start, checksums, has_changed: false.into() }),
                sha256: hex::encode(hash.finalize()),
            })
        };
        read().map_err(|error| unreadable(path, error))
    }

    /// The text from its start. Reading it fails at the first block that has changed.
    pub fn text(&self) -> TextFile {
        let content = Arc::clone(&self.content);
        TextFile::of(
            &self.path,
            Checked { content, next_block: 0, block: Cursor::default() },
            self.encoding,
        )
    }

    /// How to read the [`text`](Self::text). See [`Reading::detect`].
    pub fn reading(&self, flags: &JobFlags, version_1_format: Option<Format>) -> Result<Reading> {
        match self.source {
            Some(_) => Reading::of_typed(&self.path, flags),
            None => Reading::detect(&self.path, &mut self.text(), flags, version_1_format),
        }
    }

    /// Whether any read has found a changed block.
    pub fn has_changed(&self) -> bool {
        self.content.has_changed.load(Relaxed)
    }

    /// Whether the path now holds other content. Reads of the open file miss an editor's replacing it.
    pub fn is_outdated(&self) -> bool {
        let differs = |file: File| {
            self.content.checksums.iter().enumerate().any(|(index, &first)| {
                read_block(&file, 0, index).is_ok_and(|block| checksum(&block) != first)
            })
        };
        self.is_named && self.path.is_file() && File::open(&self.path).is_ok_and(differs)
    }
}

/// Opens an .xlsx or Parquet `file`, and puts a temporary file of CSV in its place.
fn convert(kind: Kind, file: &mut File, flags: &JobFlags) -> io::Result<Source> {
    file.rewind()?;
    let typed = std::mem::replace(file, tempfile::tempfile()?);
    let (source, mut csv) =
        (Source::open(kind, typed, flags.sheet.as_deref())?, BufWriter::new(file));
    source.write_csv(&mut csv)?;
    csv.flush().map(|()| source)
}

fn read_block(file: &File, start: u64, index: usize) -> io::Result<Vec<u8>> {
    let (mut block, mut filled) = (vec![0; BLOCK_BYTES], 0);
    let offset = start + (index * BLOCK_BYTES) as u64;
    while let count @ 1.. = file.read_at(&mut block[filled..], offset + filled as u64)? {
        filled += count;
    }
    block.truncate(filled);
    Ok(block)
}

fn checksum(block: &[u8]) -> u64 {
    let mut hasher = DefaultHasher::new();
    hasher.write(block);
    hasher.finish()
}

struct Checked {
    content: Arc<Content>,
    next_block: usize,
    block: Cursor<Vec<u8>>,
}

impl Read for Checked {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        let Content { file, start, checksums, has_changed } = &*self.content;
        if self.block.position() == self.block.get_ref().len() as u64
            && let Some(&first) = checksums.get(self.next_block)
        {
            let block = read_block(file, *start, self.next_block)?;
            if checksum(&block) != first {
                has_changed.store(true, Relaxed);
                return Err(io::Error::other("the file changed while it was read"));
            }
            (self.block, self.next_block) = (Cursor::new(block), self.next_block + 1);
        }
        self.block.read(buffer)
    }
}
