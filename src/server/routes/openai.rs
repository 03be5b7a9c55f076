//! The routes under `/v1`, as OpenAI's clients speak them.

mod answer;
pub mod chat;
pub mod completions;
pub mod embeddings;
pub mod models;
