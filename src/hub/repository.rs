//! One revision of a Hub repository, through the cache that Hugging Face's tools share.
//!
//! The cache is asked first and the network only for what it lacks. A download lands in a staging
//! folder and enters the cache once its checksum is right, so no failure leaves a bad file there.
//!
//! A missing optional file changes a Model's answers without any error. So a file counts as absent
//! only on evidence: the Hub's `EntryNotFound`, the commit's listing, or the cache's record of either.

use std::cell::{OnceCell, RefCell};
use std::collections::BTreeSet;
use std::fmt;
use std::io::{self, ErrorKind};
use std::path::{Path, PathBuf};

use super::checksum;
use super::download::{self, Download, Report, is_commit};
use super::environment::Environment;
use super::files::{file_error, is_weights, stays_inside, unreadable};
use super::http::Remote;
use super::listing::Listing;
use super::store::Store;
use crate::error::Remedy::{ModelOption, Offline};
use crate::error::{InferenceError, Result};

/// The Model that runs unless another is named: GPT-2 Small, at a pinned commit.
pub const DEFAULT_MODEL: &str = "openai-community/gpt2";

const DEFAULT_COMMIT: &str = "607a30d783dfa663caf39e06633721c8d4cfcd7e";

/// The files of the default Model at [`DEFAULT_COMMIT`]. They override a server's checksums.
const DEFAULT_CHECKSUMS: [(&str, &str); 5] = [
    ("config.json", "10c66461e4c109db5a2196bff4bb59be30396ed8"),
    ("generation_config.json", "3dc481ecc3b2c47a06ab4e20dba9d7f4b447bdf3"),
    ("model.safetensors", "248dfc3911869ec493c76e65bf2fcf7f615828b0254c12b473182f0f81d3a707"),
    ("tokenizer.json", "4b988bccc9dc5adacd403c00b4704976196548f8"),
    ("tokenizer_config.json", "be4d21d94f3b4687e5a54d84bf6ab46ed0f8defd"),
];

#[derive(Clone, Default)]
pub(crate) struct Options {
    pub revision: Option<String>,
    pub offline: bool,
    /// Whether to ask the Hub again where a branch points and which files it lacks.
    pub refresh: bool,
    pub report: Option<Report>,
}

pub(crate) struct Repository {
    pub id: String,
    revision: String,
    /// The commit that `revision` resolves to. The first file fixes it, so all files come from one commit.
    commit: OnceCell<String>,
    /// The commit's files, once looked for. `None` if neither the cache nor the Hub gave the listing.
    listing: OnceCell<Option<Listing>>,
    /// Names of the cached weights that [`Self::fetch`] has returned without hashing them.
    unchecked: RefCell<BTreeSet<String>>,
    store: Store,
    environment: Environment,
    /// Whether this run must get every answer from the Hub, and not from the cache's records.
    pub refresh: bool,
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
        let store = Store::new(&environment.cache, id);
        let refresh = options.refresh && !environment.offline;
        let commit = match is_commit(revision) {
            true => Some(revision.to_owned()),
            false => store.commit_of(revision).filter(|_| !refresh),
        };
        Ok(Self {
            id: id.to_owned(),
            revision: revision.to_owned(),
            commit: commit.map(OnceCell::from).unwrap_or_default(),
            listing: OnceCell::new(),
            unchecked: RefCell::default(),
            store,
            environment,
            refresh,
            report: options.report.clone(),
        })
    }

    /// Whether anything of this repository was ever cached.
    pub fn is_known(&self) -> bool {
        self.store.exists()
    }

    pub fn commit(&self) -> Option<&str> {
        self.commit.get().map(String::as_str)
    }

    /// Points the branch or tag at the commit in use. Called once all files are there, so that a
    /// failed run does not tie the next one to its commit.
    pub fn settle(&self) -> Result<()> {
        let Some(commit) = self.commit().filter(|&commit| commit != self.revision) else {
            return Ok(());
        };
        if self.store.commit_of(&self.revision).as_deref() == Some(commit) {
            return Ok(());
        }
        self.written(self.store.set_commit(&self.revision, commit))
    }

    /// The file's path if the file is in the cache, whole or not.
    pub fn cached(&self, name: &str) -> Option<PathBuf> {
        // A file that cannot be looked at counts as there, so that reading it says why.
        let denied = |error: io::Error| error.kind() == ErrorKind::PermissionDenied;
        let path = self.store.path(self.commit()?, name);
        path.try_exists().unwrap_or_else(denied).then_some(path)
    }

    /// Whether the commit has the file, if the cache or the listing can tell.
    pub fn has(&self, name: &str) -> Option<bool> {
        let commit = self.commit()?;
        // Even a link whose blob is gone shows that the file exists.
        if self.store.path(commit, name).symlink_metadata().is_ok() {
            return Some(true);
        }
        if self.is_pinned() {
            return Some(self.pinned_checksum(name).is_some());
        }
        // The listing outranks a marker, which an earlier release may have written after any 404.
        match self.listing() {
            Some(listing) => Some(listing.has(name)),
            None => (!self.refresh && self.store.is_marked_absent(commit, name)).then_some(false),
        }
    }

    /// [`Self::has`], asking the Hub about the file if need be. Offline, an unknown file counts as absent.
    pub fn exists(&self, name: &str) -> Result<bool> {
        match self.has(name) {
            Some(known) => Ok(known),
            None if self.environment.offline => Ok(false),
            None => self.download(name).probe(),
        }
    }

    pub(super) fn listing(&self) -> Option<&Listing> {
        let commit = self.commit()?;
        let find = || {
            let stored = self.store.listing(commit).filter(|_| !self.refresh);
            if stored.is_some() || self.environment.offline {
                return stored;
            }
            let listing = download::try_listing(&self.remote())?;
            // A read-only cache works too, at the cost of this request at each load.
            let _ = self.store.save_listing(commit, &listing);
            Some(listing)
        };
        self.listing.get_or_init(find).as_ref()
    }

    /// The names of the revision's files. Without a listing at hand, those of the cached files if they `suffice`.
    pub fn names(&self, suffice: impl Fn(&[String]) -> bool) -> Result<Vec<String>> {
        const WHAT: &str = "the list of files";
        let cached =
            || self.commit().map(|commit| self.store.names(commit)).filter(|names| suffice(names));
        match self.listing().map(Listing::names).or_else(cached) {
            Some(names) => Ok(names),
            None if self.environment.offline => Err(self.not_cached(WHAT)),
            None => Ok(self.download(WHAT).listing()?.names()),
        }
    }

    pub fn would_download(&self, name: &str) -> bool {
        !self.environment.offline && self.cached(name).is_none()
    }

    /// The first `count` bytes of a file on the Hub. They are neither verified nor kept.
    pub fn fetch_start(&self, name: &str, count: usize) -> Result<Vec<u8>> {
        self.download(name).start(count)
    }

    /// The cached file, downloaded first if it is missing or damaged. `None` if the commit has no such file.
    ///
    /// Hashing weights takes as long as loading them, so cached weights are hashed only by [`Self::repair`].
    pub fn fetch(&self, name: &str) -> Result<Option<PathBuf>> {
        match self.cached(name) {
            Some(_) if is_weights(name) => _ = self.unchecked.borrow_mut().insert(name.into()),
            Some(_) => _ = self.replace_if_damaged(name)?,
            None if self.has(name) == Some(false) => {}
            None if self.environment.offline => return Err(self.not_cached(name)),
            None => self.download_unless_whole(name)?,
        }
        let file = self.cached(name);
        if file.is_none() {
            self.record_absence(name)?;
        }
        Ok(file)
    }

    fn record_absence(&self, name: &str) -> Result<()> {
        let is_news = !self.environment.offline && !self.is_pinned();
        let Some(commit) = self.commit().filter(|_| is_news) else { return Ok(()) };
        let outcome = self.store.mark_absent(commit, name);
        // Only a download promises that the Model will load offline afterwards.
        if self.refresh { self.written(outcome) } else { Ok(()) }
    }

    /// Hashes the cached weights that are in use, downloads damaged ones again, and says whether there were any.
    pub fn repair(&self) -> Result<bool> {
        let names = self.unchecked.take();
        names.iter().try_fold(false, |any, name| Ok(self.replace_if_damaged(name)? || any))
    }

    /// What the cached file at `path` must hash to, if that is on record.
    pub fn checksum(&self, path: &Path) -> Option<String> {
        let name = path.strip_prefix(self.store.path(self.commit()?, "")).ok()?.to_str()?;
        let of_blob = || Some(checksum::file_name(&path.read_link().ok()?));
        // A cache that was copied without its links has only the listing.
        let listed = || self.listing()?.checksum(name).map(str::to_owned);
        let valid = |found: Option<String>| found.filter(|text| checksum::is_checksum(text));
        let pinned = self.pinned_checksum(name).map(str::to_owned);
        pinned.or_else(|| valid(of_blob())).or_else(|| valid(listed()))
    }

    /// The cached file, if it fails its checksum.
    fn damaged(&self, name: &str) -> Result<Option<PathBuf>> {
        let Some(path) = self.cached(name) else { return Ok(None) };
        let Some(expected) = self.checksum(&path) else { return Ok(None) };
        let is_whole =
            checksum::matches(&path, &expected).map_err(|error| unreadable(&path, error))?;
        Ok((!is_whole).then_some(path))
    }

    fn replace_if_damaged(&self, name: &str) -> Result<bool> {
        let Some(path) = self.damaged(name)? else { return Ok(false) };
        if self.environment.offline {
            let problem = "the file fails its checksum: run once online to fetch it again. To \
                           change a Model's files, copy them to a folder and load that";
            return Err(file_error(&path, problem));
        }
        tracing::warn!("{} fails its checksum and will be fetched again", path.display());
        self.download_unless_whole(name).map(|()| true)
    }

    fn download_unless_whole(&self, name: &str) -> Result<()> {
        let staging = self.written(self.store.lock(name))?;
        // Another process may have fetched the file while we waited.
        let is_damaged = self.damaged(name)?.is_some();
        if self.cached(name).is_some() && !is_damaged {
            return Ok(());
        }
        let Some(staged) = self.download(name).run(&staging.folder)? else { return Ok(()) };
        let commit = self.commit.get_or_init(|| staged.commit.clone());
        if is_damaged && !is_weights(name) {
            let copy = self.written(self.store.keep_altered(commit, name))?;
            tracing::warn!("the altered {name} is kept as {}", copy.display());
        }
        self.written(self.store.publish(commit, name, &staged))
    }

    /// Whether the repository's files are those in [`DEFAULT_CHECKSUMS`].
    fn is_pinned(&self) -> bool {
        self.id == DEFAULT_MODEL && self.commit() == Some(DEFAULT_COMMIT)
    }

    fn pinned_checksum(&self, name: &str) -> Option<&'static str> {
        let known = DEFAULT_CHECKSUMS.iter().find(|(file, _)| self.is_pinned() && *file == name);
        known.map(|(_, checksum)| *checksum)
    }

    fn remote(&self) -> Remote<'_> {
        let revision = self.commit().unwrap_or(&self.revision);
        Remote { environment: &self.environment, id: &self.id, revision }
    }

    fn download<'a>(&'a self, name: &'a str) -> Download<'a> {
        let (label, checksum) = (self.to_string(), self.pinned_checksum(name));
        let must_exist = self.has(name) == Some(true);
        Download { remote: self.remote(), report: &self.report, label, name, checksum, must_exist }
    }

    fn written<T>(&self, outcome: io::Result<T>) -> Result<T> {
        outcome.map_err(|error| self.environment.cache_error(error))
    }

    fn not_cached(&self, name: &str) -> InferenceError {
        let doubt = match self.has(name).is_none() && self.commit().is_some() {
            true => ", nor is there a record that the Model has no such file",
            false => "",
        };
        InferenceError::ModelLoadingError(format!(
            "{name} of {self} is not in the cache at {}{doubt}, and offline mode is on: run once \
             without {Offline} and {}, or give {ModelOption} a folder",
            self.environment.cache.display(),
            self.environment.offline_variable
        ))
    }
}

impl fmt::Display for Repository {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (revision {})", self.id, self.revision)
    }
}
