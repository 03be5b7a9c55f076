//! A hash of all that makes a Model answer as it does.

use std::{
    path::{Path, PathBuf},
    time::SystemTime,
};

use sha2::{Digest, Sha256};

use super::{Model, checksum::sha256, file_error, source::Files, unreadable};
use crate::{error::Result, ops::Device};

/// A Model's files as they were before any was read. An optional one that is absent is `None`.
pub(super) struct Origin(Vec<Option<(PathBuf, Stamp)>>);

/// A file's size and the time of its last change.
type Stamp = Option<(u64, SystemTime)>;

fn stamp(path: &Path) -> Stamp {
    let file = path.metadata().ok()?;
    Some((file.len(), file.modified().ok()?))
}

impl Origin {
    pub fn note(config: &PathBuf, files: &Files) -> Self {
        let Files { tokenizer, tokenizer_config, chat_template, generation_config, weights } =
            files;
        let optional = [tokenizer_config, chat_template, generation_config].map(Option::as_ref);
        let all =
            optional.into_iter().chain([config, tokenizer].into_iter().chain(weights).map(Some));
        Self(all.map(|path| path.map(|path| (path.clone(), stamp(path)))).collect())
    }
}

impl Model {
    /// A hash of the running program, the kind of device, the kernels, the precision, and the content
    /// of the weights, Tokenizer and configuration. It reads those again, and fails if one has changed.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        // On Linux the first still opens when an upgrade has replaced the file.
        let program =
            sha256(Path::new("/proc/self/exe")).or_else(|_| sha256(&std::env::current_exe()?))?;
        let mut hash = Sha256::new_with_prefix(program);
        for file in &self.origin.0 {
            let Some((path, loaded)) = file else {
                hash.update([0; 32]);
                continue;
            };
            hash.update(sha256(path).map_err(|error| unreadable(path, error))?);
            if stamp(path) != *loaded {
                return Err(file_error(path, "it changed after it was loaded: start again"));
            }
        }
        hash.update(format!(
            "{:?}",
            (self.device() == Device::Cpu, self.kernels(), self.precision())
        ));
        Ok(hash.finalize().into())
    }
}
