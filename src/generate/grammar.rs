//! Structured output: grammars that decide which Tokens may come next. llguidance does the parsing.

pub(super) mod compiled;
pub(super) mod compiler;
pub(super) mod guide;
pub(super) mod labels;
mod parser;
mod schema;
pub(super) mod source;
mod state;
pub(super) mod structured;
#[cfg(test)]
mod tests;
mod vocabulary;
mod workers;
