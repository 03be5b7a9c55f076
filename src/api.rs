//! What the CLI and the HTTP Server both speak: bodies, errors, and the flags' names.

pub mod anthropic;
pub mod blocks;
pub mod call_ids;
pub mod classify;
pub mod clock;
pub mod conversation;
pub mod decisions;
pub mod dialect;
pub mod embed;
pub mod error;
pub mod flags;
pub mod frames;
pub mod generate;
pub mod items;
pub mod json;
pub mod openai;
pub mod options;
pub mod reply;
pub mod rerank;
pub mod responses;
pub mod sampling;
pub mod stored;
pub mod structured;
