//! What the CLI and the HTTP Server both speak: bodies, errors, and the flags' names.

pub mod classify;
pub mod clock;
pub mod conversation;
pub mod decisions;
pub mod dialect;
pub mod embed;
pub mod error;
pub mod flags;
pub mod generate;
pub mod json;
pub mod openai;
pub mod rerank;
pub mod sampling;
pub mod structured;
