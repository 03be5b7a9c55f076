//! Work off the HTTP threads.

use tokio::sync::oneshot;
use vllm_inferencer::InferenceError;

use super::encoding::ENCODING_THREADS;

/// Two more write large answers.
pub const BLOCKING_THREADS: usize = ENCODING_THREADS + 2;

/// Runs what may take milliseconds, and would hold up `/health` on an HTTP thread.
pub async fn off_thread<T: Send + 'static>(
    work: impl FnOnce() -> T + Send + 'static,
) -> Result<T, InferenceError> {
    let crashed = |_| InferenceError::HttpError("it crashed on this request".into());
    let (report, outcome) = oneshot::channel();
    tokio::task::spawn_blocking(move || {
        // The client may have left while this waited for a thread.
        if !report.is_closed() {
            let _ = report.send(work());
        }
    });
    outcome.await.map_err(crashed)
}
