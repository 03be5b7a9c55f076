//! One running request: its Tokens, its KV Cache, and what it has told its caller.

use std::time::Duration;

use tokio::sync::OwnedSemaphorePermit;

use super::{
    Event, FinishReason, Generation, Response, draft::Record, generation::EventSender,
    request::Checked, text::TextStream,
};
use crate::{
    error::{InferenceError, Result},
    model::{KvCache, Model, Output, Span, Want},
    ops,
};

/// A request on its way to the engine thread.
pub(super) struct Job {
    request: Checked,
    events: EventSender,
    place: Option<OwnedSemaphorePermit>,
}

impl Job {
    pub fn new(request: Checked, place: Option<OwnedSemaphorePermit>) -> (Self, Generation) {
        let (events, generation) = Generation::channel();
        (Self { request, events, place }, generation)
    }
}

pub(super) struct Sequence {
    request: Checked,
    events: EventSender,
    /// Its place in the batch or the queue, until it ends.
    place: Option<OwnedSemaphorePermit>,
    pub cache: KvCache,
    /// The Prompt, then what has been generated.
    pub tokens: Vec<u32>,
    /// How much of the Prompt the prefix cache supplied.
    cached_tokens: usize,
    pub record: Record,
    logprobs: Vec<f32>,
    text: TextStream,
    completion: String,
}

impl Sequence {
    pub fn new(Job { request, events, place }: Job, model: &Model) -> Self {
        Self {
            events,
            place,
            cache: KvCache::default(),
            tokens: request.prompt_ids.clone(),
            cached_tokens: 0,
            record: Record::default(),
            logprobs: Vec::new(),
            text: TextStream::after(&model.tokenizer, &request.prompt_ids),
            completion: String::new(),
            request,
        }
    }

    /// The sequence with the cache that it will run in.
    pub fn started(self, cache: KvCache) -> Self {
        Self { cached_tokens: cache.len(), cache, ..self }
    }

    /// False once it has ended or its caller has gone.
    pub fn is_wanted(&self) -> bool {
        !self.events.is_closed()
    }

    pub fn age(&self) -> Duration {
        self.request.arrived.elapsed()
    }

    /// The most positions that its cache can come to hold. The last Token is never fed back.
    pub fn most_positions(&self) -> usize {
        self.request.prompt_ids.len() + self.request.max_tokens - 1
    }

    pub fn uncached(&self) -> usize {
        self.tokens.len() - self.cache.len()
    }

    /// Whether it has had its first Token.
    pub fn has_begun(&self) -> bool {
        !self.generated().is_empty()
    }

    /// How many more Tokens it may generate.
    pub fn remaining(&self) -> usize {
        self.request.max_tokens - self.generated().len()
    }

    fn generated(&self) -> &[u32] {
        &self.tokens[self.request.prompt_ids.len()..]
    }

    /// The next `count` Tokens that are not cached, then `drafts`. If they are the last, it asks for
    /// the Token after them, and after each draft.
    pub fn span(&self, count: usize, drafts: &[u32]) -> Span<'_> {
        let start = self.cache.len();
        let outputs = usize::from(start + count == self.tokens.len()) + drafts.len();
        let want = if self.request.logprobs { Want::Logits } else { Want::Argmax };
        let tokens = [&self.tokens[start..][..count], drafts].concat();
        Span { tokens, cache: &self.cache, start, outputs, want }
    }

    /// Takes the outputs of a span for as long as its `drafts` were the Tokens that really came.
    /// Returns how many were.
    pub fn accept(&mut self, outputs: Vec<Output>, drafts: &[u32], model: &Model) -> Result<usize> {
        let known = self.tokens.len();
        let mut accepted = 0;
        for output in outputs {
            self.advance(output, model)?;
            match drafts.get(accepted) {
                Some(draft) if self.tokens.get(known + accepted) == Some(draft) => accepted += 1,
                _ => break,
            }
        }
        Ok(accepted)
    }

    /// Takes the Model's output for the last known position, and ends the Generation if it is time.
    fn advance(&mut self, output: Output, model: &Model) -> Result<()> {
        let token = match &output {
            Output::Argmax(token) => *token,
            Output::Logits(logits) => ops::argmax(logits),
        };
        let token = token.ok_or_else(|| {
            InferenceError::GenerationError(format!(
                "the logits at position {} are NaN or infinite, so the weights are damaged: copy \
                 them again, or let --download-only check a cached Model",
                self.tokens.len() - 1
            ))
        })?;
        if model.end_tokens.contains(&token) {
            return self.finish(FinishReason::Stop);
        }
        if let Output::Logits(logits) = &output {
            let logit = f64::from(logits[token as usize]);
            self.logprobs.push((logit - ops::log_sum_exp(logits)) as f32);
        }
        self.tokens.push(token);
        let piece = self.text.push(token)?;
        self.say(piece);
        if self.remaining() == 0 {
            return self.finish(FinishReason::Length);
        }
        Ok(())
    }

    pub fn fail(&mut self, error: InferenceError) {
        self.end_with(Err(error));
    }

    fn say(&mut self, piece: String) {
        if !piece.is_empty() {
            self.completion.push_str(&piece);
            let _ = self.events.unbounded_send(Ok(Event::Text { text: piece }));
        }
    }

    fn finish(&mut self, finish_reason: FinishReason) -> Result<()> {
        let rest = self.text.flush()?;
        self.say(rest);
        let response = Response {
            text: format!("{}{}", self.request.prompt, self.completion),
            tokens_generated: self.generated().len(),
            time_ms: self.request.arrived.elapsed().as_millis() as u64,
            completion: std::mem::take(&mut self.completion),
            token_ids: self.generated().to_vec(),
            prompt_tokens: self.request.prompt_ids.len(),
            cached_tokens: self.cached_tokens,
            finish_reason,
            logprobs: self.request.logprobs.then(|| std::mem::take(&mut self.logprobs)),
        };
        self.end_with(Ok(Event::Done(response)));
        Ok(())
    }

    fn end_with(&mut self, event: Result<Event>) {
        // First, so that a caller who asks again at once finds the place free.
        self.place = None;
        let _ = self.events.unbounded_send(event);
        self.events.close_channel();
    }
}
