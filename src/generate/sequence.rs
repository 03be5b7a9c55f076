//! One sequence's life: it waits, takes in its Prompt, decodes and finishes, and may be preempted.

use std::cell::RefCell;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::{FinishReason, Generation, Progress, Score};
use super::grammar::guide::{Guidance, Guide};
use super::load::{KvReservation, QueuePermit};
use super::output::{Ending, OutputProcessor, not_finite};
use super::sampling::logprobs;
use super::speculation::drafter::Decoding;
use super::speculation::policy::{AcceptanceStats, Draft};
use super::validate::{Scope, ValidatedRequest};
use crate::error::{InferenceError, Result};
use crate::fair::Tenant;
use crate::model::{KvCache, Model, Output, OutputKind, SequenceInput};
use crate::ops::TokenMask;

/// What crosses to the engine thread, there to become a [`Sequence`].
pub(super) struct Job {
    request: ValidatedRequest,
    guide: Option<Guide>,
    output: OutputProcessor,
    holds: (QueuePermit, KvReservation),
}

impl Job {
    /// Blocks until the request's grammar is compiled.
    pub fn new(
        request: ValidatedRequest,
        holds: (QueuePermit, KvReservation),
    ) -> Result<(Self, Generation)> {
        let guide =
            request.grammar.as_ref().map(|grammar| grammar.wait().map(Guide::new)).transpose()?;
        let (output, generation) =
            OutputProcessor::new(Arc::clone(&request.prompt), Arc::clone(&request.settings));
        Ok((Self { request, guide, output, holds }, generation))
    }
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Waiting,
    /// Its next Token needs more than the last one to be computed.
    Prefilling,
    Decoding,
    /// It waits again, and will then prefill all that it has.
    Preempted,
    Finished,
}

pub(super) struct Sequence {
    request: ValidatedRequest,
    status: Status,
    /// The Prompt, then what has been generated.
    pub tokens: Vec<u32>,
    pub cache: KvCache,
    /// Guessed Tokens for its next pass to verify.
    pub draft: Draft,
    /// Of the Prompt's first Tokens, if it is to be scored.
    pub scores: Vec<Score>,
    /// How much of the Prompt the prefix cache supplied.
    cached_tokens: usize,
    /// The most positions that it had when it was preempted.
    reached: usize,
    /// It has then gained as much as it had to compute again, and may make way for another tenant.
    protected_until: usize,
    pub last_token: Option<Instant>,
    stats: AcceptanceStats,
    guide: Option<RefCell<Guide>>,
    /// Whether its allowance has been charged for its next Token.
    has_paid: bool,
    /// Whether it waits for its grammar or its allowance, and sits out the next pass.
    pub is_paused: bool,
    output: OutputProcessor,
    holds: Option<(QueuePermit, KvReservation)>,
}

impl Sequence {
    pub fn new(Job { request, guide, output, holds }: Job) -> Self {
        let unscored =
            if request.settings.scores_prompt() { request.settings.unscored.max(1) } else { 0 };
        let blank = |&id: &u32| Score { id, logprob: None, alternatives: Vec::new(), offset: 0 };
        Self {
            status: Status::Waiting,
            draft: Draft::default(),
            scores: request.prompt.ids.iter().take(unscored).map(blank).collect(),
            tokens: request.prompt.ids.clone(),
            cache: KvCache::default(),
            cached_tokens: 0,
            reached: 0,
            protected_until: 0,
            last_token: None,
            stats: AcceptanceStats::default(),
            guide: guide.map(RefCell::new),
            has_paid: false,
            is_paused: false,
            holds: Some(holds),
            request,
            output,
        }
    }

    /// Whether it has ended, or its caller has gone.
    pub fn is_finished(&self) -> bool {
        self.status == Status::Finished || self.output.is_abandoned()
    }

    /// Leaves the queue, with the cache that it will run in.
    pub fn started(mut self, cache: KvCache) -> Self {
        if self.status == Status::Waiting {
            let (waited, choice) = (self.request.arrived.elapsed(), self.request.choice);
            let (prompt_tokens, cached_tokens) = (self.prompt_length(), cache.len());
            self.observe(Progress::Started { waited, choice, prompt_tokens, cached_tokens });
            self.cached_tokens = cached_tokens;
        }
        self.holds.iter().for_each(|(place, _)| place.keep());
        self.protected_until = self.reached + self.reached.saturating_sub(cache.len());
        (self.status, self.cache) = (Status::Prefilling, cache);
        self.poll();
        self
    }

    /// Goes back to the queue without its cache.
    pub fn preempted(self) -> Self {
        self.observe(Progress::Preempted {});
        Self {
            status: Status::Preempted,
            reached: self.reached.max(self.cache.len()),
            cache: KvCache::default(),
            draft: Draft::default(),
            ..self
        }
    }

    /// Finds out whether it can have its next Token now. If it never can, it ends.
    pub fn poll(&mut self) {
        if self.is_finished() {
            return;
        }
        let guidance =
            self.guide.as_mut().map_or(Ok(Guidance::Ready), |guide| guide.get_mut().poll());
        self.is_paused = true;
        match guidance {
            Ok(Guidance::Pending) => {}
            Ok(Guidance::Ready) => match self.pay() {
                Some(paid) => self.is_paused = !paid,
                None => self.finish(FinishReason::Length, None),
            },
            Ok(Guidance::Complete) => self.finish(FinishReason::Stop, None),
            Err(error) => self.fail(error),
        }
    }

    /// As [`Allowance::take`](super::Allowance::take), once for each Token.
    fn pay(&mut self) -> Option<bool> {
        self.has_paid = self.has_paid
            || self.request.allowance.as_ref().map_or(Some(true), |left| left.take())?;
        Some(self.has_paid)
    }

    /// Drafting has found these masks, so there is no wait.
    fn mask_after(&self, drafts: &[u32]) -> Option<Arc<TokenMask>> {
        self.guide.as_ref()?.borrow_mut().mask_after(drafts, &Default::default())
    }

    fn finish(&mut self, reason: FinishReason, end_token: Option<u32>) {
        self.end();
        let (generated, seed) = (&self.tokens[self.prompt_length()..], self.request.seed);
        let (cached_tokens, took) = (self.cached_tokens, self.request.arrived.elapsed());
        self.output.finish(Ending { generated, reason, end_token, cached_tokens, took, seed });
    }

    pub fn fail(&mut self, error: InferenceError) {
        self.end();
        self.output.fail(error);
    }

    /// It comes before the last event, so that a caller who asks again at once finds the place free.
    fn end(&mut self) {
        (self.status, self.holds) = (Status::Finished, None);
    }

    fn observe(&self, progress: Progress) {
        if let Some(observer) = &self.request.observer {
            observer(progress);
        }
    }

    pub fn scope(&self) -> Scope {
        (self.request.owner.clone(), self.request.settings.adapter)
    }

    fn prompt_length(&self) -> usize {
        self.request.prompt.ids.len()
    }

    pub fn tenant(&self) -> &Tenant {
        &self.request.tenant
    }

    pub fn can_make_way(&self) -> bool {
        self.cache.len() >= self.protected_until
    }

    /// Fails it if it still waits to start, and its place has gone to another tenant.
    pub fn check_place(&mut self) {
        let place =
            self.holds.as_ref().filter(|_| self.status == Status::Waiting && !self.request.patient);
        if let Some(refusal) = place.and_then(|(place, _)| place.lost()) {
            self.fail(refusal);
        }
    }

    /// Whether it should stop waiting to start, if that may take `limit`.
    pub fn is_late(&self, limit: Duration) -> bool {
        self.status == Status::Waiting
            && !self.request.patient
            && self.request.arrived.elapsed() > limit
    }

    /// The Tokens before the first whose output is needed, which the prefix cache may supply.
    pub fn shareable(&self) -> &[u32] {
        &self.tokens[..if self.is_scoring() { self.scores.len() } else { self.tokens.len() } - 1]
    }

    /// How many alternatives its Prompt's scores have, while some of those are missing.
    pub fn wants_scores(&self) -> Option<usize> {
        self.request.settings.scores.filter(|_| self.is_scoring())
    }

    /// Whether its scores are whole from the start, as the prefix cache keeps them.
    pub fn shares_scores(&self) -> bool {
        self.request.settings.unscored <= 1
    }

    pub fn is_decoding(&self) -> bool {
        self.status == Status::Decoding
    }

    pub fn uncached(&self) -> usize {
        self.tokens.len() - self.cache.len()
    }

    /// Whether it has had its first Token.
    fn has_begun(&self) -> bool {
        self.tokens.len() > self.prompt_length()
    }

    /// Whether it is in a Prompt whose every position needs output.
    fn is_scoring(&self) -> bool {
        self.request.settings.scores_prompt() && !self.has_begun()
    }

    /// How many more Tokens it may generate.
    pub fn remaining(&self) -> usize {
        self.request.positions() - self.tokens.len()
    }

    /// What drafts are made from, while it decodes.
    pub fn decoding(&self) -> Option<Decoding<'_>> {
        let (Self { request, tokens, cache, stats, .. }, guide) = (self, self.guide.as_ref());
        (self.is_decoding() && !self.is_paused).then_some(Decoding {
            request,
            tokens,
            cache,
            stats,
            guide,
        })
    }

    /// The next `count` Tokens that are not cached, then its drafts, with the outputs that it needs.
    pub fn input(&self, count: usize) -> SequenceInput<'_> {
        let (start, settings, drafts) =
            (self.cache.len(), &self.request.settings, &self.draft.tokens);
        let outputs = (start + count).saturating_sub(self.shareable().len()) + drafts.len();
        let scored = settings.logprobs || settings.scores.is_some();
        let kind = |drafted| match scored {
            true => OutputKind::Logits,
            false => self.request.picks_from(self.mask_after(&drafts[..drafted])),
        };
        let tokens = [&self.tokens[start..][..count], drafts].concat();
        SequenceInput {
            tokens,
            cache: &self.cache,
            start,
            outputs: (0..outputs).map(kind).collect(),
            adapter: settings.adapter,
        }
    }

    /// Takes the outputs of a pass for as long as its draft had the Tokens that really came. Returns
    /// how many it had.
    pub fn accept(&mut self, outputs: Vec<Output>, model: &Model) -> Result<usize> {
        let (known, draft) = (self.tokens.len(), &std::mem::take(&mut self.draft));
        let mut outputs = outputs.into_iter();
        if let Some(alternatives) = self.wants_scores() {
            for (position, output) in (self.scores.len()..known).zip(&mut outputs) {
                let logits = output.logits().unwrap_or_default();
                let score = logprobs::score(logits, self.tokens[position], alternatives, 0);
                self.scores.push(score.ok_or_else(|| not_finite(position - 1))?);
            }
        }
        let (mut accepted, mut end) = (0, None);
        for output in outputs {
            self.status = Status::Decoding;
            end = self.advance(&output, model)?;
            match draft.tokens.get(accepted) {
                Some(&guess)
                    if end.is_none()
                        && self.tokens[known + accepted] == guess
                        && self.pay() == Some(true) =>
                {
                    accepted += 1
                }
                _ => break,
            }
        }
        self.stats.note(draft, accepted);
        if !draft.tokens.is_empty() {
            self.observe(Progress::Drafts { proposed: draft.tokens.len(), accepted });
        }
        if let Some((reason, end_token)) = end {
            self.finish(reason, end_token);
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
        let token = self.request.pick(output, self.mask_after(&[]).as_deref(), &self.tokens);
        let token = token.ok_or_else(|| not_finite(self.tokens.len() - 1))?;
        if !self.has_begun() {
            self.output.begin(&self.scores);
        }
        if self.remaining() > 0 {
            let ending = self.request.ends_at(token, model);
            let is_skipped =
                self.request.settings.skip_special && model.tokenizer().is_special(token);
            let silent = ending.is_some() || is_skipped || model.end_tokens.contains(&token);
            let bytes = match silent {
                true => Vec::new(),
                false if self.request.prompt.is_chat && !self.has_begun() => {
                    model.tokenizer().opening_bytes_of(token)?
                }
                false => model.tokenizer().bytes_of(token)?,
            };
            let now = Instant::now();
            let last = self.last_token.replace(now);
            let after = now - last.unwrap_or(self.request.arrived);
            self.observe(Progress::Token { first: last.is_none(), after });
            let stopped = self.output.push(token, &bytes, output.logits());
            if let Some(reason) = ending {
                return Ok(Some((reason, Some(token))));
            }
            self.tokens.push(token);
            self.has_paid = false;
            if stopped {
                return Ok(Some((self.request.settings.stop_reason(), None)));
            }
            self.guide.iter_mut().for_each(|guide| guide.get_mut().commit(token));
        }
        Ok((self.remaining() == 0).then_some((FinishReason::Length, None)))
    }
}
