//! One file of the Hub through Xet, by hf-hub.

use std::fs;
use std::io::ErrorKind;
use std::path::Path;

use hf_hub::progress::{DownloadEvent, ProgressEvent, ProgressHandler};
use hf_hub::{HFClient, HFError};
use tokio::sync::watch;
use tokio::time::timeout;

use super::failure::Failure;
use super::http::Remote;
use crate::error::with_causes;

/// Xet reports progress only after whole pieces of up to 64 MB, so the stall limit is multiplied by this.
const STALL_FACTOR: u32 = 30;

/// Fetches a file to `path`, and reports the bytes received to `progress`.
pub(super) async fn fetch(
    &Remote { environment, id, revision }: &Remote<'_>,
    name: &str,
    path: &Path,
    progress: impl Fn(u64),
) -> Result<(), Failure> {
    let cache = tempfile::tempdir_in(path.with_file_name(""))?;
    let client = HFClient::builder()
        .cache_dir(cache.path())
        .retry_max_attempts(0)
        .endpoint(environment.endpoint.as_str());
    let client = environment.token.iter().fold(client, |client, token| client.token(token));
    let ((owner, repository), (sender, mut readings)) = (hf_hub::split_id(id), watch::channel(0));
    let remote = client.build().map_err(to_failure)?.model(owner, repository);
    let limit = environment.stall_limit.saturating_mul(STALL_FACTOR);
    let watchdog = async {
        while let Ok(changed) = timeout(limit, readings.changed()).await {
            if changed.is_err() {
                std::future::pending::<()>().await;
            }
            progress(*readings.borrow_and_update());
        }
    };
    let link = tokio::select! {
        biased;
        () = watchdog => return Err(Failure::stalled(limit)),
        outcome = remote.download_file().filename(name).revision(revision).progress(Meter(sender)).send() => outcome.map_err(to_failure)?,
    };
    Ok(fs::rename(link.canonicalize()?, path)?)
}

fn to_failure(error: HFError) -> Failure {
    match error {
        HFError::Io(error) => Failure::Disk(error),
        // Xet wraps its write errors out of reach, so a full disk shows only in their text.
        _ if with_causes(&error).contains("No space left") => {
            Failure::Disk(ErrorKind::StorageFull.into())
        }
        _ => Failure::Transient(with_causes(&error)),
    }
}

/// Publishes a download's progress, waking the watchdog only when the count grows.
struct Meter(watch::Sender<u64>);

impl ProgressHandler for Meter {
    fn on_progress(&self, event: &ProgressEvent) {
        let done = match event {
            ProgressEvent::Download(DownloadEvent::Progress { files }) if !files.is_empty() => {
                files[0].bytes_completed
            }
            ProgressEvent::Download(DownloadEvent::AggregateProgress {
                bytes_completed, ..
            }) => *bytes_completed,
            _ => return,
        };
        self.0.send_if_modified(|last| std::mem::replace(last, done.max(*last)) < done);
    }
}
