//! A hash of all that makes a Model answer as it does.

use std::path::{Path, PathBuf};
use std::sync::OnceLock;
use std::time::SystemTime;

use sha2::{Digest, Sha256};

use super::checksum::sha256;
use super::files::{file_error, unreadable};
use crate::error::Result;

/// A Model's files as they were before any was read. An optional one that is absent is `None`.
pub(super) struct Origin {
    /// Their commit on the Hub.
    pub revision: Option<String>,
    files: Vec<Option<(PathBuf, Stamp)>>,
    content: OnceLock<[u8; 32]>,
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
        revision: Option<String>,
    ) -> Self {
        let files = paths.into_iter().map(|path| path.map(|path| (path.clone(), stamp(path))));
        Self { revision, files: files.collect(), content: OnceLock::new() }
    }

    /// A hash of the files' content, the `adapters`' and the `backend`'s description, and perhaps of the
    /// running program.
    pub fn fingerprint(
        &self,
        adapters: &[&Self],
        backend: &str,
        with_program: bool,
    ) -> Result<[u8; 32]> {
        let mut hash = Sha256::new_with_prefix(self.content()?).chain_update(backend);
        for adapter in adapters {
            hash.update(adapter.content()?);
        }
        if with_program {
            // Linux's link still opens when an upgrade has replaced the file.
            let program = if cfg!(target_os = "linux") {
                "/proc/self/exe".into()
            } else {
                std::env::current_exe()?
            };
            hash.update(sha256(&program)?);
        }
        Ok(hash.finalize().into())
    }

    fn content(&self) -> Result<[u8; 32]> {
        let mut hash = Sha256::new();
        for file in &self.files {
            let Some((path, loaded)) = file else {
                hash.update([0; 32]);
                continue;
            };
            if self.content.get().is_none() {
                hash.update(sha256(path).map_err(|error| unreadable(path, error))?);
            }
            if stamp(path) != *loaded {
                return Err(file_error(path, "it changed after it was loaded: start again"));
            }
        }
        Ok(*self.content.get_or_init(|| hash.finalize().into()))
    }
}
