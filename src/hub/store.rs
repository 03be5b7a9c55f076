//! One repository's folder in the cache, laid out as huggingface_hub lays it out.

use std::fs::{self, File, Permissions};
use std::io::{self, ErrorKind, Write};
use std::os::unix::fs::{PermissionsExt, symlink};
use std::path::{Path, PathBuf};

use super::checksum;
use super::download::{Staged, is_commit};
use super::environment::Environment;
use super::files::{file_error, names_in};
use super::gguf_names::tags;
use super::listing::Listing;

/// Holds what only this program writes. Our listings stay out of `trees/`, because huggingface_hub
/// calls a snapshot incomplete if a listing there names a file that we had no need to download.
const OWN_FOLDER: &str = ".vllm_inferencer";

pub(super) struct Store {
    id: String,
    folder: PathBuf,
    locks: PathBuf,
}

/// The sorted ids of the repositories that have a snapshot in the cache. GGUF files are listed as `id:TAG`.
pub(crate) fn cached_ids() -> crate::Result<Vec<String>> {
    let cache = &Environment::read()?.cache;
    let folders = match cache.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        folders => folders.map_err(|error| file_error(cache, error))?,
    };
    let id = |folder: fs::DirEntry| {
        folder.path().join("snapshots").is_dir().then_some(())?;
        Some(folder.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))
    };
    let with_tags = |id: String| {
        let store = Store::new(cache, &id);
        let names = store.commit_of("main").map_or(Vec::new(), |commit| store.names(&commit));
        let mut ids = Vec::from_iter(tags(&names).iter().map(|tag| format!("{id}:{tag}")));
        let has_others = ids.is_empty() || names.iter().any(|name| name.ends_with(".safetensors"));
        ids.extend(has_others.then_some(id));
        ids
    };
    let mut ids: Vec<String> = folders.flatten().filter_map(id).flat_map(with_tags).collect();
    ids.sort();
    Ok(ids)
}

impl Store {
    pub fn new(cache: &Path, id: &str) -> Self {
        let name = format!("models--{}", id.replace('/', "--"));
        Self { id: id.into(), folder: cache.join(&name), locks: cache.join(".locks").join(name) }
    }

    pub fn exists(&self) -> bool {
        self.folder.exists()
    }

    /// The commit that the cache has for a branch or tag.
    pub fn commit_of(&self, revision: &str) -> Option<String> {
        let noted = fs::read_to_string(self.folder.join("refs").join(revision)).ok()?;
        Some(noted.trim().to_owned()).filter(|noted| is_commit(noted))
    }

    pub fn set_commit(&self, revision: &str, commit: &str) -> io::Result<()> {
        write_atomically(&self.folder.join("refs").join(revision), commit.as_bytes())
    }

    /// Where a file is or would be. The path is usually a link to a blob that is named by its checksum.
    pub fn path(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join("snapshots").join(commit).join(name)
    }

    /// The cached files of a commit, at its top and one folder down.
    pub fn names(&self, commit: &str) -> Vec<String> {
        let inside = |folder: &str| names_in(&self.path(commit, folder));
        let with_inner = |name: String| {
            let inner = Vec::from_iter(inside(&name).iter().map(|inner| format!("{name}/{inner}")));
            inner.into_iter().chain([name])
        };
        inside("").into_iter().flat_map(with_inner).collect()
    }

    /// The empty file that records that a commit has no file `name`.
    fn absence_marker(&self, commit: &str, name: &str) -> PathBuf {
        self.folder.join(".no_exist").join(commit).join(name)
    }

    pub fn is_marked_absent(&self, commit: &str, name: &str) -> bool {
        self.absence_marker(commit, name).is_file()
    }

    pub fn mark_absent(&self, commit: &str, name: &str) -> io::Result<()> {
        match self.is_marked_absent(commit, name) {
            true => Ok(()),
            false => write_atomically(&self.absence_marker(commit, name), b""),
        }
    }

    /// Our own listing, or else the one that `hf download` left.
    pub fn listing(&self, commit: &str) -> Option<Listing> {
        let folders = [self.folder.join(OWN_FOLDER), self.folder.clone()];
        folders.iter().find_map(|folder| Listing::read(&listing_path(folder, commit)))
    }

    pub fn save_listing(&self, commit: &str, listing: &Listing) -> io::Result<()> {
        let path = listing_path(&self.folder.join(OWN_FOLDER), commit);
        write_atomically(&path, &serde_json::to_vec(listing)?)
    }

    /// Copies a file that is about to be replaced, in case a user had edited the file on purpose.
    pub fn keep_altered(&self, commit: &str, name: &str) -> io::Result<PathBuf> {
        let copy = self.folder.join(OWN_FOLDER).join("altered").join(commit).join(name);
        write_atomically(&copy, &fs::read(self.path(commit, name))?).map(|()| copy)
    }

    /// Waits, for as long as it takes, until no other process downloads from this repository.
    pub fn lock(&self, name: &str) -> io::Result<Staging> {
        fs::create_dir_all(&self.locks)?;
        let lock = File::create(self.locks.join("vllm_inferencer.lock"))?;
        if lock.try_lock().is_err() {
            tracing::warn!("waiting for another process that is downloading {}", self.id);
            lock.lock()?;
        }
        Ok(Staging {
            folder: self.locks.join(format!("vllm_inferencer.{}.staging", name.replace('/', "--"))),
            _lock: lock,
        })
    }

    /// Moves a verified file into the cache. Each step leaves the cache valid.
    pub fn publish(&self, commit: &str, name: &str, staged: &Staged) -> io::Result<()> {
        let blob = Path::new("blobs").join(checksum::file_name(&staged.blob));
        let link = Path::new("snapshots").join(commit).join(name);
        let place = |relative: &Path| {
            let path = self.folder.join(relative);
            fs::create_dir_all(path.with_file_name(""))?;
            io::Result::Ok(path)
        };

        File::open(&staged.blob)?.sync_all()?;
        remove_if_present(&self.absence_marker(commit, name))?;
        fs::rename(&staged.blob, place(&blob)?)?;
        let up: PathBuf = link.components().skip(1).map(|_| "..").collect();
        // A rename never leaves the file missing for a process that is loading the Model.
        let staged_link = staged.blob.with_extension("link");
        symlink(up.join(blob), &staged_link)?;
        fs::rename(staged_link, place(&link)?)
    }
}

/// A repository's download lock, and a folder for one file. An unfinished file stays there for the next run.
pub(super) struct Staging {
    pub folder: PathBuf,
    _lock: File,
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.folder);
    }
}

fn listing_path(folder: &Path, commit: &str) -> PathBuf {
    folder.join("trees").join(format!("{commit}.json"))
}

fn write_atomically(path: &Path, contents: &[u8]) -> io::Result<()> {
    let folder = path.with_file_name("");
    fs::create_dir_all(&folder)?;
    // The umask decides, as for any new file: a server often runs as another user than the download.
    let mut file =
        tempfile::Builder::new().permissions(Permissions::from_mode(0o666)).tempfile_in(folder)?;
    file.write_all(contents)?;
    Ok(file.persist(path).map(drop)?)
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
