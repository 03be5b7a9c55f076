//! OpenAI's Responses API.

pub mod answer;
pub mod body;
mod input;
pub mod writer;
