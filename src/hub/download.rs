//! Downloading one file, with retries that resume, and verifying its checksum.

use std::fs;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use tokio::time::timeout;

use super::checksum;
use super::failure::Failure;
use super::http::{Lookup, Metadata, Remote};
use super::listing::Listing;
use super::xet;
use crate::error::Remedy::ModelOption;
use crate::error::{InferenceError, Result};

/// Consecutive attempts without progress before giving up.
const ATTEMPTS: u32 = 3;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// The longest wait for a rate limit. The Hub's window is five minutes.
const LONGEST_WAIT: Duration = Duration::from_secs(600);
const MOST_WAITS: u32 = 6;

/// The longest wait for a listing that a cached Model can do without.
const LISTING_TIMEOUT: Duration = Duration::from_secs(10);

/// How far the download of one file has come. It goes back to zero only if a transfer cannot be resumed.
#[derive(Clone, Copy, Debug)]
#[non_exhaustive]
pub struct DownloadProgress<'a> {
    /// The file's name in its repository.
    pub file: &'a str,
    /// Bytes received.
    pub done: u64,
    /// The file's size, or 0 if the server did not say.
    pub total: u64,
}

pub(crate) type Report = Arc<dyn Fn(DownloadProgress) + Send + Sync>;

pub(super) fn is_commit(revision: &str) -> bool {
    revision.len() == 40 && revision.bytes().all(|byte| byte.is_ascii_hexdigit())
}

pub(super) struct Download<'a> {
    pub remote: Remote<'a>,
    pub report: &'a Option<Report>,
    /// The repository, for messages.
    pub label: String,
    pub name: &'a str,
    /// What the file must hash to. Without one, it must match the checksum that the server gives.
    pub checksum: Option<&'static str>,
    /// Whether the commit is known to have the file, so that any 404 is a fault.
    pub must_exist: bool,
}

/// A verified file in the staging folder, named by its checksum.
pub(super) struct Staged {
    pub blob: PathBuf,
    pub commit: String,
}

/// One attempt at a commit's listing. Without a listing, each missing file is asked for by name.
pub(super) fn try_listing(remote: &Remote) -> Option<Listing> {
    block_on(async { timeout(LISTING_TIMEOUT, remote.list()).await }).ok()?.ok()?.ok()
}

impl Download<'_> {
    /// Downloads into `staging`. `None` if the repository has no such file.
    pub fn run(&self, staging: &Path) -> Result<Option<Staged>> {
        let mut uses_xet = self.remote.environment.uses_xet;
        self.retrying(Some(staging), || block_on(self.attempt(staging, &mut uses_xet)))
    }

    /// Whether the repository has the file.
    pub fn probe(&self) -> Result<bool> {
        Ok(self.retrying(None, || block_on(self.describe()))?.is_some())
    }

    /// The first `count` bytes of the file.
    pub fn start(&self, count: usize) -> Result<Vec<u8>> {
        self.retrying(None, || block_on(self.remote.start_of(self.name, count)))
    }

    /// The repository's listing, for a caller that cannot do without it.
    pub fn listing(&self) -> Result<Listing> {
        self.retrying(None, || block_on(self.remote.list()))
    }

    /// Repeats an `attempt` until it works or fails for good. New bytes in `staging` reset the count.
    fn retrying<T>(
        &self,
        staging: Option<&Path>,
        mut attempt: impl FnMut() -> Result<Result<T, Failure>>,
    ) -> Result<T> {
        let (mut failures, mut waits, mut furthest) = (0, 0, 0);
        loop {
            let failure = match attempt()? {
                Err(failure) => failure,
                Ok(done) => return Ok(done),
            };
            let staged = staging.into_iter().flat_map(entries);
            let length: u64 = staged.filter_map(|path| Some(path.metadata().ok()?.len())).sum();
            if furthest > 0 && length > furthest {
                (failures, waits) = (0, 0);
            }
            furthest = furthest.max(length);
            let pause = match failure {
                Failure::Transient(cause) if failures + 1 < ATTEMPTS => {
                    tracing::warn!("retrying {}: {cause}", self.name);
                    failures += 1;
                    FIRST_PAUSE * failures * failures
                }
                Failure::Limited(asked) if waits < MOST_WAITS && asked <= Some(LONGEST_WAIT) => {
                    // The Hub rounds down.
                    let seconds = asked.map_or(1 << waits, |asked| asked.as_secs() + 1);
                    tracing::warn!(
                        "the Hub's rate limit was reached: waiting {seconds} s to resume {}",
                        self.name
                    );
                    waits += 1;
                    Duration::from_secs(seconds)
                }
                failure => {
                    if let (Failure::Disk(_), Some(staging)) = (&failure, staging) {
                        let _ = fs::remove_dir_all(staging);
                    }
                    return Err(self.give_up(failure));
                }
            };
            std::thread::sleep(pause);
        }
    }

    /// `None` only on evidence that the repository has no such file.
    async fn describe(&self) -> Result<Option<Metadata>, Failure> {
        let is_absent = match self.remote.describe(self.name).await? {
            Lookup::Found(metadata) => return Ok(Some(metadata)),
            _ if self.must_exist => false,
            Lookup::Absent => true,
            Lookup::Unexplained => match self.remote.list().await {
                Ok(listing) => !listing.has(self.name),
                Err(Failure::Transient(cause)) => {
                    return Err(Failure::Transient(format!(
                        "the server answered 404 with no reason, and gave no list of the files \
                         ({cause}). The name or revision may be wrong"
                    )));
                }
                Err(failure) => return Err(failure),
            },
        };
        match is_absent {
            true => Ok(None),
            false => {
                Err(Failure::Transient("the server answered 404 for a file that exists".into()))
            }
        }
    }

    /// Xet gets one try, since only plain HTTP can be resumed.
    async fn attempt(
        &self,
        staging: &Path,
        uses_xet: &mut bool,
    ) -> Result<Option<Staged>, Failure> {
        let Some(Metadata { commit, checksum, size, has_xet }) = self.describe().await? else {
            return Ok(None);
        };
        let checksum = self.checksum.unwrap_or(&checksum);
        if !is_commit(&commit) {
            return Err(Failure::Transient("the server named no valid commit".into()));
        }
        if !checksum::is_checksum(checksum) {
            return Err(Failure::Transient("the server gave no checksum for the file".into()));
        }
        let blob = staging.join(checksum);
        fs::create_dir_all(staging)?;
        entries(staging)
            .filter(|other| *other != blob)
            .for_each(|other| _ = fs::remove_dir_all(&other).or_else(|_| fs::remove_file(&other)));

        let report = |done, total| {
            self.report
                .iter()
                .for_each(|report| report(DownloadProgress { file: self.name, done, total }))
        };
        let progress = |done| report(done, size.unwrap_or(0));
        match has_xet && !blob.exists() && std::mem::take(uses_xet) {
            true => xet::fetch(&self.remote, self.name, &blob, progress).await?,
            false => self.remote.complete(self.name, &blob, size, progress).await?,
        }
        if !checksum::matches(&blob, checksum)? {
            fs::remove_file(&blob)?;
            return Err(Failure::Transient("the downloaded file fails its checksum".into()));
        }
        let length = blob.metadata()?.len();
        report(length, length);
        Ok(Some(Staged { blob, commit }))
    }

    fn give_up(&self, failure: Failure) -> InferenceError {
        match failure {
            Failure::Transient(cause) => self.error(format!(
                "{cause}, after {ATTEMPTS} attempts: check the network and HF_ENDPOINT and run \
                 again, or give {ModelOption} a folder"
            )),
            Failure::Limited(asked) => self.error(format!(
                "the Hub's rate limit was reached: run again {}, or set HF_TOKEN for a higher limit",
                asked.map_or("later".into(), |asked| format!("in {} s", asked.as_secs()))
            )),
            Failure::Gated => self.error(format!(
                "the Model is gated: accept its licence at {}/{}, and set HF_TOKEN to a token of that account",
                self.remote.environment.endpoint.as_str().trim_end_matches('/'),
                self.remote.id
            )),
            Failure::Forbidden => self.error(
                "the Hub refused access: check the id. For a private Model set HF_TOKEN to a token that may \
                 read it, and for a gated one also accept its licence",
            ),
            Failure::NoSuchRevision => {
                self.error("the Hub has no such Model or revision: check the name and revision")
            }
            Failure::Disk(error) => self.remote.environment.cache_error(error),
        }
    }

    fn error(&self, problem: impl std::fmt::Display) -> InferenceError {
        let Self { name, label, .. } = self;
        InferenceError::ModelLoadingError(format!("downloading {name} of {label}: {problem}"))
    }
}

fn entries(folder: &Path) -> impl Iterator<Item = PathBuf> {
    folder.read_dir().into_iter().flatten().flatten().map(|entry| entry.path())
}

/// Runs `future` on a runtime and thread of its own, so that the caller may be inside another.
fn block_on<T: Send>(future: impl Future<Output = T> + Send) -> Result<T> {
    let run = || {
        let runtime = tokio::runtime::Builder::new_current_thread().enable_all().build()?;
        let output = runtime.block_on(future);
        runtime.shutdown_background();
        Ok(output)
    };
    std::thread::scope(|scope| scope.spawn(run).join())
        .unwrap_or_else(|_| Err(InferenceError::ModelLoadingError("the download crashed".into())))
}
