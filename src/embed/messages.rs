//! Texts that go through the Model's chat template, as a decoder's reranker needs.

use crate::error::{InferenceError, Result};
use crate::model::MessageFormat;
use crate::text::Tokenizer;

/// One request's use of the template.
pub(super) struct Templated<'a> {
    tokenizer: &'a Tokenizer,
    format: &'a MessageFormat,
    prompt: String,
    /// How many Tokens the template and the prompt add.
    pub overhead: usize,
    /// The Tokens after the last text. The Model is read at their end, so truncation keeps them.
    closing: Vec<u32>,
}

impl<'a> Templated<'a> {
    pub fn new(
        tokenizer: &'a Tokenizer,
        format: &'a MessageFormat,
        prompt: &str,
        has_pairs: bool,
    ) -> Result<Self> {
        if has_pairs && !format.shows_pairs(tokenizer) {
            let message = "the Model cannot rerank, since its chat template drops messages with the roles \
                           query and document: give its folder a chat_template.jinja that shows both";
            return Err(InferenceError::refused(Some("model"), "no_chat_template", message));
        }
        let mut this =
            Self { tokenizer, format, prompt: prompt.into(), overhead: 0, closing: Vec::new() };
        let probe = |text| this.encode(text, has_pairs.then_some(text));
        let (empty, one, other) = (probe("")?, probe("0")?, probe("1 2")?);
        let alike = one.iter().rev().zip(other.iter().rev()).take_while(|(a, b)| a == b).count();
        (this.overhead, this.closing) = (empty.len(), one[one.len() - alike..].into());
        Ok(this)
    }

    pub fn encode(&self, text: &str, document: Option<&str>) -> Result<Vec<u32>> {
        self.tokenizer.encode_chat(&self.format.chat(&self.prompt, text, document), false)
    }

    /// Cuts the end off the last text in `ids`, so that `length` Tokens are left.
    pub fn truncate(&self, ids: &mut Vec<u32>, length: usize) {
        if ids.len() > length {
            ids.truncate(length.saturating_sub(self.closing.len()));
            ids.extend(&self.closing[..self.closing.len().min(length)]);
        }
    }
}
