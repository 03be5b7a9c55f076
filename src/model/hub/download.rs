//! Downloading one file with hf-hub, adding the time-outs, retries and checks that it lacks.

use std::fs;
use std::io::ErrorKind;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::time::Duration;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError, HFRepository, RepoTypeModel};
use tokio::sync::watch;
use tokio::time::timeout;

use super::environment::Environment;
use crate::error::{InferenceError, Result, with_causes};
use crate::model::checksum;

const ATTEMPTS: u32 = 3;
/// Xet reports progress only after whole pieces of up to 64 MB, so silence means less there.
const XET_PATIENCE: u32 = 30;
const FIRST_PAUSE: Duration = Duration::from_millis(250);

/// How far the download of one file has come. A retry starts again from zero.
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
    pub environment: &'a Environment,
    pub report: &'a Option<Report>,
    pub id: &'a str,
    /// The repository, for messages.
    pub label: String,
    pub revision: &'a str,
    pub name: &'a str,
    /// What the file must hash to. Without one, it must match the checksum that the server gives.
    pub checksum: Option<&'static str>,
}

/// A verified file in the staging folder, named by its checksum.
pub(super) struct Staged {
    pub blob: PathBuf,
    pub commit: String,
}

enum Failure {
    Transient(String),
    Final(InferenceError),
}

impl Download<'_> {
    /// Downloads into `staging`. `None` if the repository has no such file.
    pub fn run(&self, staging: &Path) -> Result<Option<Staged>> {
        let mut attempt = 1;
        loop {
            let _ = fs::remove_dir_all(staging);
            let remote = self.connect(staging)?;
            let cause = match block_on(self.attempt(&remote))? {
                Ok(staged) => return Ok(staged),
                Err(Failure::Final(error)) => return Err(error),
                Err(Failure::Transient(cause)) => cause,
            };
            if attempt == ATTEMPTS {
                return Err(self.error(format!(
                    "{cause}, after {ATTEMPTS} attempts: check the network and HF_ENDPOINT and run \
                     again, or give ModelLoader::new a folder"
                )));
            }
            tracing::warn!("retrying {}: {cause}", self.name);
            std::thread::sleep(FIRST_PAUSE * attempt * attempt);
            attempt += 1;
        }
    }

    /// Whether the server says, in time, that it has the file.
    pub fn probe(&self) -> bool {
        let Ok(remote) = self.connect(&self.environment.cache) else { return false };
        let ask = remote.file_exists().filename(self.name).revision(self.revision).send();
        let answer = block_on(async { timeout(self.environment.stall_limit, ask).await });
        matches!(answer, Ok(Ok(Ok(true))))
    }

    fn connect(&self, cache: &Path) -> Result<HFRepository<RepoTypeModel>> {
        let client = HFClient::builder().cache_dir(cache).retry_max_attempts(0);
        let client = client.endpoint(&self.environment.endpoint);
        let (owner, name) = hf_hub::split_id(self.id);
        Ok(client.build()?.model(owner, name))
    }

    async fn attempt(
        &self,
        remote: &HFRepository<RepoTypeModel>,
    ) -> Result<Option<Staged>, Failure> {
        let (sender, mut progress) = watch::channel(Reading::default());
        let request = remote.download_file().filename(self.name).revision(self.revision);
        let watchdog = async {
            let usual = self.environment.stall_limit;
            let mut limit = usual;
            while let Ok(changed) = timeout(limit, progress.changed()).await {
                if changed.is_err() {
                    return std::future::pending().await;
                }
                let Reading { xet, done, total } = *progress.borrow_and_update();
                limit = usual.saturating_mul(if xet { XET_PATIENCE } else { 1 });
                if let Some(report) = self.report {
                    report(DownloadProgress { file: self.name, done, total });
                }
            }
            limit.as_secs_f64()
        };
        let outcome = tokio::select! {
            biased;
            seconds = watchdog => {
                let cause = format!("the server stalled for {seconds} s (HF_HUB_DOWNLOAD_TIMEOUT)");
                return Err(Failure::Transient(cause));
            }
            outcome = request.progress(Meter(sender)).send() => outcome,
        };
        match outcome {
            Ok(link) => self.verify(&link).map(Some),
            Err(HFError::EntryNotFound { .. }) => Ok(None),
            Err(error) => Err(self.judge(error)),
        }
    }

    fn verify(&self, link: &Path) -> Result<Staged, Failure> {
        let blob = link.canonicalize().map_err(|error| self.judge(error.into()))?;
        let claimed = checksum::file_name(&blob);
        let depth = Path::new(self.name).components().count();
        let commit = link.ancestors().nth(depth).map(checksum::file_name).unwrap_or_default();
        if !is_commit(&commit) {
            return Err(Failure::Transient("the server named no valid commit".into()));
        }
        if let (Some(report), Ok(file)) = (self.report, blob.metadata()) {
            report(DownloadProgress { file: self.name, done: file.len(), total: file.len() });
        }
        match checksum::matches(&blob, self.checksum.unwrap_or(&claimed)) {
            Ok(true) => Ok(Staged { blob, commit }),
            Ok(false) => Err(Failure::Transient("what arrived fails its checksum".into())),
            Err(error) if error.kind() == ErrorKind::Unsupported => {
                Err(Failure::Transient("the server gave no checksum for it".into()))
            }
            Err(error) => Err(self.judge(error.into())),
        }
    }

    fn judge(&self, error: HFError) -> Failure {
        match error {
            HFError::AuthRequired { .. } | HFError::Forbidden { .. } => Failure::Final(self.error(
                "the Hub refused access: check the id, and for a private or gated Model set \
                 HF_TOKEN to a token that may read it",
            )),
            HFError::Io(error) => Failure::Final(self.environment.cache_error(error)),
            // Xet wraps its write errors out of reach, so only their text tells.
            HFError::Xet { .. } if with_causes(&error).contains("No space left") => {
                Failure::Final(self.environment.cache_error(ErrorKind::StorageFull.into()))
            }
            error => Failure::Transient(with_causes(&error)),
        }
    }

    fn error(&self, problem: impl std::fmt::Display) -> InferenceError {
        let Self { name, label, .. } = self;
        InferenceError::ModelLoadingError(format!("downloading {name} of {label}: {problem}"))
    }
}

#[derive(Clone, Copy, Default, PartialEq)]
struct Reading {
    xet: bool,
    done: u64,
    total: u64,
}

/// Publishes a download's progress, waking the watchdog only when there is some.
struct Meter(watch::Sender<Reading>);

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        let ProgressEvent::Download(event) = event else { return };
        let (xet, done, total) = match event {
            DownloadEvent::Progress { files } if !files.is_empty() => {
                (false, files[0].bytes_completed, files[0].total_bytes)
            }
            DownloadEvent::AggregateProgress { bytes_completed, total_bytes, .. } => {
                (true, *bytes_completed, *total_bytes)
            }
            _ => return,
        };
        self.0.send_if_modified(|last| {
            let (done, total) = (done.max(last.done), total.max(last.total));
            let now = Reading { xet: xet || last.xet, done, total };
            std::mem::replace(last, now) != now
        });
    }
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
