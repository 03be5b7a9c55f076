//! OpenAI's bodies and answers.

pub mod answer;
pub mod chat;
pub mod completions;
pub mod embeddings;
pub mod options;
