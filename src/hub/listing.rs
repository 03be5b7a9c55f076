//! The list of all files in one commit, with their checksums.
//!
//! Some mirrors answer a plain 404 both for an absent file and during an outage. The listing tells
//! the two apart, and lets an offline run tell an absent file from one that was never downloaded.

use std::collections::BTreeMap;
use std::fs;
use std::path::Path;

use serde::{Deserialize, Serialize};

const FORMAT_VERSION: u32 = 1;

/// Stored in the format of huggingface_hub's `trees/<commit>.json`.
#[derive(Deserialize, Serialize)]
pub(super) struct Listing {
    format_version: u32,
    files: BTreeMap<String, Checksums>,
}

#[derive(Deserialize, Serialize)]
struct Checksums {
    /// Git's object hash. For a large file, the hash covers only the LFS pointer.
    blob_id: String,
    #[serde(skip_serializing_if = "Option::is_none")]
    lfs_sha256: Option<String>,
}

/// A file or folder in an answer of the Hub's tree API.
#[derive(Deserialize)]
pub(super) struct TreeEntry {
    r#type: String,
    path: String,
    #[serde(default)]
    oid: String,
    lfs: Option<LargeFile>,
}

#[derive(Deserialize)]
struct LargeFile {
    oid: String,
}

impl Listing {
    /// `None` if there is no file. Every commit on the Hub has one, so that answer is a server's fault.
    pub fn new(entries: Vec<TreeEntry>) -> Option<Self> {
        let file = |TreeEntry { path, oid, lfs, .. }| {
            (path, Checksums { blob_id: oid, lfs_sha256: lfs.map(|large| large.oid) })
        };
        let files = entries.into_iter().filter(|entry| entry.r#type == "file").map(file).collect();
        Self { format_version: FORMAT_VERSION, files }.if_valid()
    }

    /// `None` for a file that is missing, damaged or in a later format.
    pub fn read(path: &Path) -> Option<Self> {
        serde_json::from_slice::<Self>(&fs::read(path).ok()?).ok()?.if_valid()
    }

    fn if_valid(self) -> Option<Self> {
        (self.format_version == FORMAT_VERSION && !self.files.is_empty()).then_some(self)
    }

    pub fn has(&self, name: &str) -> bool {
        self.files.contains_key(name)
    }

    pub fn names(&self) -> Vec<String> {
        self.files.keys().cloned().collect()
    }

    pub fn checksum(&self, name: &str) -> Option<&str> {
        self.files.get(name).map(|file| file.lfs_sha256.as_deref().unwrap_or(&file.blob_id))
    }
}
