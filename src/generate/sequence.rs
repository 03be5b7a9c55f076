//! One running request: its Tokens, its KV Cache, and what it needs from the next pass.

use std::{sync::Arc, time::Duration};

use super::{
    FinishReason, Progress,
    draft::Record,
    report::{Report, not_finite},
    request::Settings,
    sample::Draw,
};
use crate::{
    error::{InferenceError, Result},
    model::{KvCache, Model, Output, Span, Want},
};

pub(super) struct Sequence {
    report: Report,
    pub cache: KvCache,
    /// The Prompt, then what has been generated.
    pub tokens: Vec<u32>,
    pub record: Record,
}

impl Sequence {
    pub fn new(report: Report) -> Self {
        let tokens = report.request.prompt.ids.clone();
        Self { report, cache: KvCache::default(), tokens, record: Record::default() }
    }

    /// The sequence with the cache that it will run in.
    pub fn started(mut self, cache: KvCache) -> Self {
        self.report.start(cache.len());
        Self { cache, ..self }
    }

    pub fn owner(&self) -> Option<Arc<str>> {
        self.report.request.owner.clone()
    }

    fn settings(&self) -> &Settings {
        &self.report.request.settings
    }

    fn prompt_length(&self) -> usize {
        self.report.request.prompt.ids.len()
    }

    /// False once it has ended or its caller has gone.
    pub fn is_wanted(&self) -> bool {
        self.report.is_wanted()
    }

    /// Whether it should stop waiting to start, if that may take `limit`.
    pub fn is_late(&self, limit: Duration) -> bool {
        !self.report.request.patient && self.report.request.arrived.elapsed() > limit
    }

    /// The most positions that its cache can come to hold. The last Token is never fed back.
    pub fn most_positions(&self) -> usize {
        self.prompt_length() + self.report.request.max_tokens.saturating_sub(1)
    }

    /// The Tokens before the first whose output is needed, which the prefix cache may supply.
    pub fn shareable(&self) -> &[u32] {
        if self.is_scoring() { &[] } else { &self.tokens[..self.tokens.len() - 1] }
    }

    pub fn uncached(&self) -> usize {
        self.tokens.len() - self.cache.len()
    }

    /// Whether it has had its first Token.
    pub fn has_begun(&self) -> bool {
        self.tokens.len() > self.prompt_length()
    }

    /// Whether it is in a Prompt whose every position needs output.
    fn is_scoring(&self) -> bool {
        self.settings().scores_prompt() && !self.has_begun()
    }

    /// How many more Tokens it may generate.
    pub fn remaining(&self) -> usize {
        self.prompt_length() + self.report.request.max_tokens - self.tokens.len()
    }

    /// What [`pick`](Self::pick) needs from the Model.
    pub fn picks_from(&self) -> Want {
        if self.settings().sampling.is_plain() { Want::Argmax } else { Want::Logits }
    }

    /// The Token after `tokens`, which are this sequence's and maybe some drafts. `None` if the
    /// logits are not finite.
    pub fn pick(&self, output: &Output, tokens: &[u32]) -> Result<Option<u32>> {
        let (request, prompt_length) = (&self.report.request, self.prompt_length());
        let draw = Draw { seed: request.seed, choice: request.choice, tokens, prompt_length };
        match output {
            Output::Argmax(token) => Ok(*token),
            Output::Logits(logits) => self.settings().sampling.pick(logits, draw),
        }
    }

    pub fn ends_at(&self, token: u32, model: &Model) -> bool {
        model.end_tokens.contains(&token) && !self.settings().ignore_end
    }

    /// The next `count` Tokens that are not cached, then `drafts`. If they are the last, it asks for
    /// the Token after them, and after each draft.
    pub fn span(&self, count: usize, drafts: &[u32]) -> Span<'_> {
        let start = self.cache.len();
        let outputs = match self.is_scoring() {
            true => count,
            false => usize::from(start + count == self.tokens.len()) + drafts.len(),
        };
        let scored = self.settings().logprobs || self.settings().scores.is_some();
        let want = if scored { Want::Logits } else { self.picks_from() };
        let tokens = [&self.tokens[start..][..count], drafts].concat();
        Span { tokens, cache: &self.cache, start, outputs, want }
    }

    /// Takes the outputs of a span for as long as its `drafts` were the Tokens that really came.
    /// Returns how many were.
    pub fn accept(&mut self, outputs: Vec<Output>, drafts: &[u32], model: &Model) -> Result<usize> {
        let known = self.tokens.len();
        let mut outputs = outputs.into_iter();
        if self.is_scoring() {
            for (position, output) in (self.cache.len() + 1..known).zip(&mut outputs) {
                self.report.score_prompt(position, output.logits().unwrap_or_default())?;
            }
        }
        let (mut accepted, mut end) = (0, None);
        for output in outputs {
            end = self.advance(&output, model)?;
            if end.is_some() {
                break;
            }
            match drafts.get(accepted) {
                Some(draft) if self.tokens[known + accepted] == *draft => accepted += 1,
                _ => break,
            }
        }
        if !drafts.is_empty() {
            self.report.observe(Progress::Drafts { proposed: drafts.len(), accepted });
        }
        if let Some((reason, end_token)) = end {
            self.report.finish(&self.tokens[self.prompt_length()..], reason, end_token);
        }
        Ok(accepted)
    }

    /// Takes the Model's output for the last known position. If that ends the Generation, says why,
    /// and with which end-of-text Token.
    fn advance(
        &mut self,
        output: &Output,
        model: &Model,
    ) -> Result<Option<(FinishReason, Option<u32>)>> {
        let token = self.pick(output, &self.tokens)?;
        let token = token.ok_or_else(|| not_finite(self.tokens.len() - 1))?;
        if !self.has_begun() {
            self.report.begin();
        }
        if self.remaining() > 0 {
            let silent = model.end_tokens.contains(&token);
            let bytes = match silent {
                true => Vec::new(),
                false if self.report.request.prompt.is_chat && !self.has_begun() => {
                    model.tokenizer.opening_bytes_of(token)?
                }
                false => model.tokenizer.bytes_of(token)?,
            };
            let stopped = self.report.push(token, &bytes, output.logits());
            if self.ends_at(token, model) {
                return Ok(Some((FinishReason::Stop, Some(token))));
            }
            self.tokens.push(token);
            if stopped {
                return Ok(Some((FinishReason::Stop, None)));
            }
        }
        Ok((self.remaining() == 0).then_some((FinishReason::Length, None)))
    }

    pub fn fail(&mut self, error: InferenceError) {
        self.report.fail(error);
    }
}
