//! One sequence's life: it waits, takes in its Prompt, decodes and finishes, and may be preempted.

mod choice;
mod decode;

use std::cell::RefCell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::event::{FinishReason, Generation, Progress, TokenLogprob};
use super::grammar::compiled::Grammar;
use super::grammar::guide::{Guidance, Guide};
use super::grammar::labels::{LabelSearch, Labels};
use super::load::{KvReservation, QueuePermit};
use super::output::{Ending, OutputProcessor};
use super::scheduler::blocks::KvCache;
use super::speculation::drafter::Decoding;
use super::speculation::policy::{AcceptanceStats, Draft};
use super::validate::{Scope, ValidatedRequest};
use crate::error::{InferenceError, Result};
use crate::model::Output;
use crate::runtime::Tenant;
use crate::text::ReplyParser;

/// What crosses to the engine thread, there to become a [`Sequence`].
pub(super) struct Job {
    request: ValidatedRequest,
    grammar: Option<Arc<Grammar>>,
    output: OutputProcessor,
    holds: (QueuePermit, KvReservation),
}

impl Job {
    /// Blocks until the request's grammar is compiled.
    pub fn new(
        request: ValidatedRequest,
        holds: (QueuePermit, KvReservation),
    ) -> Result<(Self, Generation)> {
        let grammar = request.grammar.as_ref().map(|grammar| grammar.wait()).transpose()?;
        let parser = ReplyParser::new(Arc::clone(&request.reply));
        let (output, generation) =
            OutputProcessor::new(Arc::clone(&request.prompt), Arc::clone(&request.params), parser);
        Ok((Self { request, grammar, output, holds }, generation))
    }

    #[cfg(test)]
    pub fn block_grammar_threads(&self) -> impl Sized + use<> {
        self.grammar.as_ref().map(|grammar| grammar.block_threads())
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

/// How far a greedy choice of a label has come.
enum Choice {
    /// There is no such choice to make.
    None,
    /// The content has not begun.
    Awaited(Arc<Labels>),
    Searching(Box<Search>),
    /// The label is among the forced Tokens, and the Generation ends after them.
    Made,
}

struct Search {
    labels: LabelSearch,
    /// The Model's output for the label's first position.
    first: Output,
    /// A label's first Tokens, which the next pass computes after the sequence's own but does not keep.
    probe: Vec<u32>,
    /// How many of the probe's last positions need logits.
    rows: usize,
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
    pub scores: Vec<TokenLogprob>,
    /// How much of the Prompt the prefix cache supplied.
    cached_tokens: usize,
    /// The most positions that it had when it was preempted.
    reached: usize,
    /// It has then gained as much as it had to compute again, and may make way for another tenant.
    protected_until: usize,
    pub last_token: Option<Instant>,
    stats: AcceptanceStats,
    grammar: Option<Arc<Grammar>>,
    guide: Option<RefCell<Guide>>,
    choice: Choice,
    /// Its next Tokens, whatever the Model says.
    forced: VecDeque<u32>,
    /// How many Tokens of reasoning it has generated.
    reasoned: usize,
    /// Whether its allowance has been charged for its next Token.
    has_paid: bool,
    /// Whether it waits for its grammar or its allowance, and sits out the next pass.
    pub is_paused: bool,
    output: OutputProcessor,
    holds: Option<(QueuePermit, KvReservation)>,
}

impl Sequence {
    pub fn new(Job { request, grammar, output, holds }: Job) -> Self {
        let guide = grammar.clone().map(|grammar| {
            let ends = [&request.end_tokens[..], &request.params.stop_tokens].concat();
            Guide::new(grammar, ends, holds.1.wakeup().clone())
        });
        let is_choosing = request.params.sampling.is_greedy() && !request.reply.must_call();
        let labels = grammar.as_ref().and_then(|grammar| grammar.labels.clone());
        let unscored =
            if request.params.scores_prompt() { request.params.unscored.max(1) } else { 0 };
        let blank =
            |&id: &u32| TokenLogprob { id, logprob: None, alternatives: Vec::new(), offset: 0 };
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
            grammar,
            guide: guide.map(RefCell::new),
            choice: labels.filter(|_| is_choosing).map_or(Choice::None, Choice::Awaited),
            forced: VecDeque::new(),
            reasoned: 0,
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
    pub fn preempted(mut self) -> Self {
        if let Choice::Searching(search) = &mut self.choice {
            search.probe.clear();
        }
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
            Ok(Guidance::Ready) if self.has_begun() && self.remaining() == 0 => {
                self.finish(FinishReason::Length, None);
            }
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
        let metered = self.request.allowance.as_ref().zip(self.holds.as_ref());
        self.has_paid = self.has_paid
            || metered.map_or(Some(true), |(left, (_, kv))| left.take(kv.wakeup()))?;
        Some(self.has_paid)
    }

    fn finish(&mut self, reason: FinishReason, end_token: Option<u32>) {
        self.end();
        let (generated, seed) = (&self.tokens[self.prompt_length()..], self.request.seed);
        let (cached_tokens, took) = (self.cached_tokens, self.request.arrived.elapsed());
        let grammar = self.grammar.as_deref();
        self.output.finish(Ending {
            generated,
            reason,
            end_token,
            cached_tokens,
            took,
            seed,
            grammar,
        });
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
        self.request.scope()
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
        self.request.params.scores.filter(|_| self.is_scoring())
    }

    /// Whether its scores are whole from the start, as the prefix cache keeps them.
    pub fn shares_scores(&self) -> bool {
        self.request.params.unscored <= 1
    }

    pub fn is_decoding(&self) -> bool {
        self.status == Status::Decoding
    }

    /// The Tokens that its next pass computes after its own, to score a label.
    pub fn probe(&self) -> &[u32] {
        if let Choice::Searching(search) = &self.choice { &search.probe } else { &[] }
    }

    /// How many positions its cache needs for the next pass, without drafts.
    pub fn positions(&self) -> usize {
        self.tokens.len() + self.probe().len()
    }

    pub fn uncached(&self) -> usize {
        self.positions() - self.cache.len()
    }

    /// Whether it has had its first Token.
    fn has_begun(&self) -> bool {
        self.tokens.len() > self.prompt_length()
    }

    /// Whether it is in a Prompt whose every position needs output.
    fn is_scoring(&self) -> bool {
        self.request.params.scores_prompt() && !self.has_begun()
    }

    /// How many more Tokens it may generate.
    pub fn remaining(&self) -> usize {
        self.request.positions() - self.tokens.len()
    }

    /// What drafts are made from, while it decodes.
    pub fn decoding(&self) -> Option<Decoding<'_>> {
        let (Self { request, tokens, cache, stats, .. }, guide) = (self, self.guide.as_ref());
        let is_free = self.forced.is_empty() && !matches!(self.choice, Choice::Searching(_));
        (self.is_decoding() && !self.is_paused && is_free).then_some(Decoding {
            request,
            tokens,
            cache,
            stats,
            guide,
        })
    }
}
