//! Anthropic's Messages API.

pub mod answer;
pub mod body;
pub mod error;
mod messages;

/// Whether a client of this API asked for the `path`, also with a base URL that has one `/v1` too few or too many.
pub fn is_for_messages(path: &str) -> bool {
    path.trim_start_matches("/v1").starts_with("/messages")
}
