//! The Tokenizer, as `tokenizer.json` defines it.

use std::{
    fmt::Display,
    panic::{AssertUnwindSafe, catch_unwind},
    path::Path,
    sync::OnceLock,
};

use super::{config::read_text, file_error};
use crate::error::{InferenceError, Result};

/// Share one: each clone of the underlying type leaks a cache.
pub(crate) struct Tokenizer {
    inner: tokenizers::Tokenizer,
    longest_token: OnceLock<usize>,
}

impl Tokenizer {
    pub(super) fn read(path: &Path) -> Result<Self> {
        let text = read_text(path)?;
        let inner = guarded(|| {
            let mut inner = tokenizers::Tokenizer::from_bytes(&text)?;
            // A file may ask for both, and they would change Prompts silently.
            inner.with_truncation(None)?.with_padding(None);
            inner.encode_fast("", true)?;
            Ok(inner)
        });
        Ok(Self {
            inner: inner.map_err(|error| Self::damaged(path, error))?,
            longest_token: OnceLock::new(),
        })
    }

    pub(super) fn damaged(path: &Path, cause: impl Display) -> InferenceError {
        file_error(path, format!("not a valid Tokenizer ({cause}): copy or download it again"))
    }

    pub fn encode(&self, text: &str) -> Result<Vec<u32>> {
        Ok(guarded(|| self.inner.encode_fast(text, true))?.get_ids().to_vec())
    }

    /// Special Tokens are printed. Ids that the Tokenizer lacks have no text.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        Ok(guarded(|| self.inner.decode(ids, false))?)
    }

    pub fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    /// No Token stands for more bytes of text than this.
    pub fn longest_token(&self) -> usize {
        let measure = || self.inner.get_vocab(true).keys().map(String::len).max().unwrap_or(1);
        *self.longest_token.get_or_init(measure)
    }
}

/// The library panics on some inconsistent files. That must fail one request, not a thread.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err("tokenizer.json is inconsistent".into()))
}
