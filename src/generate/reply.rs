//! A reply's reasoning, content and tool calls.

pub(super) mod format;
pub(super) mod parser;
