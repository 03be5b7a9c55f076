//! Anthropic's Messages API.

pub mod answer;
pub mod body;
pub mod error;
mod messages;

/// The Messages API's routes start with this.
pub const PATH: &str = "/v1/messages";
