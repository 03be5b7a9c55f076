//! Why one attempt at a download failed.

use std::io;
use std::time::Duration;

pub(super) enum Failure {
    /// Another attempt may work.
    Transient(String),
    /// The Hub's rate limit, and how long it says that will last.
    Limited(Option<Duration>),
    Gated,
    Forbidden,
    /// The Hub says that it has no such repository or revision.
    NoSuchRevision,
    Disk(io::Error),
}

impl From<io::Error> for Failure {
    fn from(error: io::Error) -> Self {
        Self::Disk(error)
    }
}

impl Failure {
    pub fn stalled(limit: Duration) -> Self {
        Self::Transient(format!(
            "the server stalled for {} s (HF_HUB_DOWNLOAD_TIMEOUT)",
            limit.as_secs_f64()
        ))
    }
}
