//! A reply's reasoning, content and tool calls.

pub(crate) mod format;
pub(crate) mod parser;
