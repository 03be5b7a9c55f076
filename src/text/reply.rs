//! A reply's reasoning, content and tool calls.

mod arguments;
pub(crate) mod calls;
pub(crate) mod format;
pub(crate) mod parser;
pub(crate) mod syntax;
