//! A hash of everything that determines a Model's answers.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use crate::error::Remedy::DownloadOnly;
use crate::error::Result;
use crate::hub::checksum;
use crate::hub::checksum::sha256;
use crate::hub::files::{file_error, unreadable};
use crate::hub::source::ModelSource;

/// A Model's files, noted before they are read so that a later change shows.
pub(super) struct Origin {
    /// The commit on the Hub.
    pub revision: Option<String>,
    /// `None` for an optional file that is absent.
    files: Vec<Option<NotedFile>>,
    content: OnceLock<[u8; 32]>,
}

struct NotedFile {
    path: PathBuf,
    stamp: Stamp,
    /// The Hub's checksum, for a file in the cache.
    checksum: Option<String>,
}

impl NotedFile {
    /// The file's SHA-256. Weights are not checked while they load, so damage first shows here.
    fn verified_hash(&self) -> Result<Vec<u8>> {
        let Self { path, checksum, .. } = self;
        let failed = |error| unreadable(path, error);
        let hash = sha256(path).map_err(failed)?;
        if let Some(expected) = checksum
            && *expected != hex::encode(&hash)
            // A small file's checksum is Git's hash.
            && !checksum::matches(path, expected).map_err(failed)?
        {
            let problem =
                format!("the file fails its checksum: fetch it again with {DownloadOnly}");
            return Err(file_error(path, problem));
        }
        Ok(hash)
    }
}

/// A file's size and the time of its last change.
type Stamp = Option<(u64, SystemTime)>;

fn stamp(path: &Path) -> Stamp {
    let file = path.metadata().ok()?;
    Some((file.len(), file.modified().ok()?))
}

impl Origin {
    pub fn note<'a>(
        paths: impl IntoIterator<Item = Option<&'a PathBuf>>,
        source: &ModelSource,
    ) -> Self {
        let note = |path: &PathBuf| NotedFile {
            path: path.clone(),
            stamp: stamp(path),
            checksum: source.checksum(path),
        };
        let files = paths.into_iter().map(|path| path.map(note)).collect();
        Self { revision: source.revision(), files, content: OnceLock::new() }
    }

    /// An unfinished hash of the files' content, the `backend`'s description and the `adapters`' content.
    pub fn hasher(&self, adapters: &[&Self], backend: &str) -> Result<Sha256> {
        let mut hash = Sha256::new_with_prefix(self.content()?).chain_update(backend);
        for adapter in adapters {
            hash.update(adapter.content()?);
        }
        Ok(hash)
    }

    fn content(&self) -> Result<[u8; 32]> {
        let mut hash = Sha256::new();
        for file in &self.files {
            let Some(file) = file else {
                hash.update([0; 32]);
                continue;
            };
            if self.content.get().is_none() {
                hash.update(file.verified_hash()?);
            }
            if stamp(&file.path) != file.stamp {
                return Err(file_error(
                    &file.path,
                    "the file changed after it was loaded: start again",
                ));
            }
        }
        Ok(*self.content.get_or_init(|| hash.finalize().into()))
    }
}
