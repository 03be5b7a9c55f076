//! Hashes of files. The Hub's checksums are SHA-256 for large files and Git's object hash for small ones.

use std::fs::File;
use std::io::{self, BufRead, BufReader};
use std::path::Path;

use sha1::Sha1;
use sha2::{Digest, Sha256};

pub(crate) fn file_name(path: &Path) -> String {
    path.file_name().unwrap_or_default().to_string_lossy().into_owned()
}

/// Whether `text` is a checksum of either kind.
pub(crate) fn is_checksum(text: &str) -> bool {
    matches!(text.len(), 40 | 64) && text.bytes().all(|byte| byte.is_ascii_hexdigit())
}

/// Whether the file has the checksum `expected`. Fails if that is not a checksum of either kind.
pub(crate) fn matches(path: &Path, expected: &str) -> io::Result<bool> {
    let file = File::open(path)?;
    let expected = hex::decode(expected).unwrap_or_default();
    let actual = match expected.len() {
        32 => digest(Sha256::new(), file)?,
        20 => digest(Sha1::new_with_prefix(format!("blob {}\0", file.metadata()?.len())), file)?,
        _ => return Err(io::ErrorKind::Unsupported.into()),
    };
    Ok(actual == expected)
}

pub(crate) fn sha256(path: &Path) -> io::Result<Vec<u8>> {
    digest(Sha256::new(), File::open(path)?)
}

fn digest(mut hasher: impl Digest, file: File) -> io::Result<Vec<u8>> {
    let mut file = BufReader::with_capacity(1 << 18, file);
    loop {
        let piece = file.fill_buf()?;
        if piece.is_empty() {
            return Ok(hasher.finalize().to_vec());
        }
        hasher.update(piece);
        let length = piece.len();
        file.consume(length);
    }
}
