//! Work off the HTTP threads.

use tokio::sync::oneshot;
use vllm_inferencer::InferenceError;

/// Few, because a body takes many times its size until it is encoded.
pub const ENCODING_THREADS: usize = 2;

/// The two threads beyond those for encoding write answers.
pub const BLOCKING_THREADS: usize = ENCODING_THREADS + 2;

/// Runs `work` that may take milliseconds, and so would hold up `/health` on an HTTP thread.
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
