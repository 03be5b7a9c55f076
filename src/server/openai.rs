//! The routes under `/v1`, as OpenAI's clients speak them.

mod answer;
pub mod chat;
pub mod completions;
pub mod models;
mod options;

use std::time::SystemTime;

/// Seconds since 1970.
fn now() -> u64 {
    SystemTime::UNIX_EPOCH.elapsed().unwrap_or_default().as_secs()
}
