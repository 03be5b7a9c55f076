//! One revision of a Hub repository, through the cache that Hugging Face's tools share.
//!
//! The cache is asked first and the network only for what it lacks. A download lands in a staging
//! folder and enters the cache once its checksum is right, so no failure leaves a bad file there.

mod download;
mod environment;
mod failure;
mod http;
mod xet;

use std::fmt;
use std::fs::{self, File};
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};
use std::sync::OnceLock;

pub use self::download::DownloadProgress;
use self::download::{Download, Report, Staged, is_commit};
use self::environment::Environment;
use super::checksum;
use super::files::{file_error, stays_inside};
use crate::error::{InferenceError, Result};

/// The Model that runs unless another is named: GPT-2 Small, at a pinned commit.
pub const DEFAULT_MODEL: &str = "openai-community/gpt2";

const DEFAULT_COMMIT: &str = "607a30d783dfa663caf39e06633721c8d4cfcd7e";

/// The files of the default Model at [`DEFAULT_COMMIT`]. They hold whatever a server claims.
const DEFAULT_CHECKSUMS: [(&str, &str); 5] = [
    ("config.json", "10c66461e4c109db5a2196bff4bb59be30396ed8"),
    ("generation_config.json", "3dc481ecc3b2c47a06ab4e20dba9d7f4b447bdf3"),
    ("model.safetensors", "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707"),
    ("tokenizer.json", "4b988bccc9dc5adacd403c00b4704976196548f8"),
    ("tokenizer_config.json", "be4d21d94f3b4687e5a54d84bf6ab46ed0f8defd"),
];

#[derive(Clone, Default)]
pub(super) struct Options {
    pub revision: Option<String>,
    pub offline: bool,
    /// Whether to ask the Hub again where a branch points and which files it lacks.
    pub refresh: bool,
    pub report: Option<Report>,
}

/// The ids of the repositories that the cache has anything of, in order.
pub(super) fn cached_ids() -> Result<Vec<String>> {
    let environment = Environment::read()?;
    let folders = match environment.cache.read_dir() {
        Err(error) if error.kind() == ErrorKind::NotFound => return Ok(Vec::new()),
        folders => folders.map_err(|error| file_error(&environment.cache, error))?,
    };
    let id = |folder: fs::DirEntry| {
        folder.path().join("snapshots").is_dir().then_some(())?;
        Some(folder.file_name().to_str()?.strip_prefix("models--")?.replacen("--", "/", 1))
    };
    let mut ids: Vec<String> = folders.flatten().filter_map(id).collect();
    ids.sort();
    Ok(ids)
}

pub(super) struct Repository {
    pub id: String,
    revision: String,
    /// What `revision` stands for. The first file settles it, so all files are of one commit.
    commit: OnceLock<String>,
    environment: Environment,
    refresh: bool,
    report: Option<Report>,
}

impl Repository {
    pub fn open(id: &str, options: &Options) -> Result<Self> {
        let default = if id == DEFAULT_MODEL { DEFAULT_COMMIT } else { "main" };
        let revision = options.revision.as_deref().unwrap_or(default);
        if !stays_inside(revision) {
            let message = format!("\"{revision}\" is not a branch, tag or commit");
            return Err(InferenceError::invalid("revision", message));
        }
        let mut environment = Environment::read()?;
        environment.offline |= options.offline;
        let repository = Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            commit: OnceLock::new(),
            refresh: options.refresh && !environment.offline,
            environment,
            report: options.report.clone(),
        };
        let known = match is_commit(revision) {
            true => Some(revision.to_owned()),
            false => repository.noted_commit().filter(|_| !repository.refresh),
        };
        if let Some(commit) = known {
            repository.commit.get_or_init(|| commit);
        }
        Ok(repository)
    }

    fn folder_name(&self) -> String {
        format!("models--{}", self.id.replace('/', "--"))
    }

    fn folder(&self) -> PathBuf {
        self.environment.cache.join(self.folder_name())
    }

    /// Whether anything of this repository was ever cached.
    pub fn is_known(&self) -> bool {
        self.folder().exists()
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    fn reference(&self) -> PathBuf {
        self.folder().join("refs").join(&self.revision)
    }

    /// The commit that the cache has for this branch or tag.
    fn noted_commit(&self) -> Option<String> {
        let noted = fs::read_to_string(self.reference()).ok()?;
        Some(noted.trim().to_owned()).filter(|noted| is_commit(noted))
    }

    /// Points the branch or tag at the commit in use. Called once all files are there, so that a
    /// failed run does not tie the next one to its commit.
    pub fn settle(&self) -> Result<()> {
        match self.commit() {
            Some(commit)
                if commit != self.revision && self.noted_commit().as_deref() != Some(commit) =>
            {
                write_new(&self.reference(), commit)
                    .map_err(|error| self.environment.cache_error(error))
            }
            _ => Ok(()),
        }
    }

    /// The empty file by which the cache remembers that the Hub lacks `name`.
    fn absence_marker(&self, name: &str) -> Option<PathBuf> {
        Some(self.folder().join(".no_exist").join(self.commit()?).join(name))
    }

    pub fn is_known_to_lack(&self, name: &str) -> bool {
        let is_marked = self.absence_marker(name).is_some_and(|marker| marker.exists());
        !self.refresh && is_marked && self.cached(name).is_none()
    }

    pub fn is_offline(&self) -> bool {
        self.environment.offline
    }

    fn snapshot(&self) -> Option<PathBuf> {
        Some(self.folder().join("snapshots").join(self.commit()?))
    }

    pub fn cached(&self, name: &str) -> Option<PathBuf> {
        // A file that cannot be looked at counts as there, so that reading it says why.
        let denied = |error: io::Error| error.kind() == ErrorKind::PermissionDenied;
        Some(self.snapshot()?.join(name)).filter(|path| path.try_exists().unwrap_or_else(denied))
    }

    /// The cached file, downloaded first if need be. `None` if the Hub has no such file.
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        if let Some(path) = self.cached(name) {
            return Ok(Some(path));
        }
        if self.environment.offline {
            return Err(InferenceError::ModelLoadingError(format!(
                "{name} of {self} is not in the cache at {}, and offline mode is on: run once \
                 without ModelLoader::offline and HF_HUB_OFFLINE, or give ModelLoader::new a folder",
                self.environment.cache.display()
            )));
        }
        let staging = self.lock(name).map_err(|error| self.environment.cache_error(error))?;
        // Another process may have fetched it while we waited.
        if self.cached(name).is_none() {
            let Some(staged) = self.download(name).run(&staging.folder)? else { return Ok(None) };
            self.publish(name, &staged).map_err(|error| self.environment.cache_error(error))?;
        }
        Ok(self.cached(name))
    }

    /// [`Self::fetch`] for a file that a Model can do without. Its absence is remembered.
    pub fn fetch_optional(&self, name: &str) -> Result<Option<PathBuf>> {
        if self.is_known_to_lack(name)
            || self.environment.offline
            || self.is_pinned() && self.download(name).checksum.is_none()
        {
            return Ok(self.cached(name));
        }
        let file = self.fetch(name)?;
        if let (None, Some(marker)) = (&file, self.absence_marker(name)) {
            write_new(&marker, "").map_err(|error| self.environment.cache_error(error))?;
        }
        Ok(file)
    }

    /// Whether the repository is known to have the file. Nothing is downloaded.
    pub fn exists(&self, name: &str) -> bool {
        self.cached(name).is_some() || !self.environment.offline && self.download(name).probe()
    }

    /// Removes the cached files that fail their checksum, and says whether there were any.
    pub fn repair(&self) -> Result<bool> {
        let Some(entries) = self.snapshot().and_then(|snapshot| snapshot.read_dir().ok()) else {
            return Ok(false);
        };
        let mut repaired = false;
        let mut links: Vec<_> = entries.flatten().map(|entry| entry.path()).collect();
        while let Some(link) = links.pop() {
            if let Ok(inside) = link.read_dir() {
                links.extend(inside.flatten().map(|entry| entry.path()));
                continue;
            }
            // A blob is named by its checksum. A plain file in its place may have none to check.
            let blob = link.read_link().unwrap_or_default();
            let pinned = self.download(&checksum::file_name(&link)).checksum;
            let expected = pinned.map_or_else(|| checksum::file_name(&blob), str::to_owned);
            if checksum::matches(&link, &expected).unwrap_or(true) {
                continue;
            }
            if self.environment.offline {
                let problem = "it fails its checksum: run once online to fetch it again";
                return Err(file_error(&link, problem));
            }
            tracing::warn!("{} fails its checksum and will be fetched again", link.display());
            let _lock = self.lock("").map_err(|error| self.environment.cache_error(error))?;
            remove_if_present(&link).map_err(|error| self.environment.cache_error(error))?;
            repaired = true;
        }
        Ok(repaired)
    }

    /// Whether its files are those in [`DEFAULT_CHECKSUMS`].
    fn is_pinned(&self) -> bool {
        self.id == DEFAULT_MODEL && self.commit() == Some(DEFAULT_COMMIT)
    }

    fn download<'a>(&'a self, name: &'a str) -> Download<'a> {
        let revision = self.commit().unwrap_or(&self.revision);
        let known = DEFAULT_CHECKSUMS.iter().find(|(file, _)| self.is_pinned() && *file == name);
        let Self { id, environment, report, .. } = self;
        let (label, checksum) = (self.to_string(), known.map(|(_, sum)| *sum));
        Download { environment, report, id, label, revision, name, checksum }
    }

    /// Waits, for as long as it takes, until no other process downloads from this repository.
    fn lock(&self, name: &str) -> io::Result<Staging> {
        let locks = self.environment.cache.join(".locks").join(self.folder_name());
        fs::create_dir_all(&locks)?;
        let lock = File::create(locks.join("vllm_inferencer.lock"))?;
        if lock.try_lock().is_err() {
            tracing::warn!("waiting for another process that is downloading {}", self.id);
            lock.lock()?;
        }
        Ok(Staging {
            folder: locks.join(format!("vllm_inferencer.{}.staging", name.replace('/', "--"))),
            _lock: lock,
        })
    }

    /// Moves a verified file into the cache. Each step leaves the cache valid.
    fn publish(&self, name: &str, staged: &Staged) -> io::Result<()> {
        let commit = self.commit.get_or_init(|| staged.commit.clone());
        let blob = Path::new("blobs").join(checksum::file_name(&staged.blob));
        let link = Path::new("snapshots").join(commit).join(name);
        let place = |relative: &Path| {
            let path = self.folder().join(relative);
            fs::create_dir_all(path.with_file_name(""))?;
            io::Result::Ok(path)
        };

        File::open(&staged.blob)?.sync_all()?;
        fs::rename(&staged.blob, place(&blob)?)?;
        let up: PathBuf = link.components().skip(1).map(|_| "..").collect();
        let link = place(&link)?;
        remove_if_present(&link)?;
        std::os::unix::fs::symlink(up.join(blob), link)
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (revision {})", self.id, self.revision)
    }
}

/// The right to download from a repository, and a folder for one file. An unfinished file stays there for the next run.
struct Staging {
    folder: PathBuf,
    _lock: File,
}

impl Drop for Staging {
    fn drop(&mut self) {
        let _ = fs::remove_dir(&self.folder);
    }
}

fn write_new(path: &Path, contents: &str) -> io::Result<()> {
    fs::create_dir_all(path.with_file_name(""))?;
    fs::write(path, contents)
}

fn remove_if_present(path: &Path) -> io::Result<()> {
    match fs::remove_file(path) {
        Err(error) if error.kind() == ErrorKind::NotFound => Ok(()),
        outcome => outcome,
    }
}
