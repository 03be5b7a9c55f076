//! Speculation: guessing a sequence's next Tokens, so that one exact pass can confirm several.
//!
//! Drafts decide only how much a pass gets done. Every Token still comes from the exact weights.

pub(super) mod drafter;
mod ngram;
pub(super) mod policy;
pub(super) mod warmup;
