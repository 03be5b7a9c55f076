//! One sequence's life: it waits, takes in its Prompt, decodes and finishes, and may be preempted.

mod choice;
mod decode;

use std::cell::RefCell;
use std::collections::{BTreeSet, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use super::allowance::Allowance;
use super::event::{EventSender, FinishReason, Observer, Progress, TokenLogprob};
use super::grammar::compiled::Grammar;
use super::grammar::guide::{Guidance, Guide};
use super::grammar::labels::{LabelSearch, Labels};
use super::output::{Ending, OutputProcessor};
use super::scheduler::blocks::KvCache;
use super::speculation::drafter::Decoding;
use super::speculation::policy::{AcceptanceStats, Draft};
use super::validate::{Scope, ValidatedRequest};
use super::wakeup::Wakeup;
use crate::error::InferenceError;
use crate::model::Output;
use crate::ops::MOST_UNSETTLED;
use crate::runtime::{Permit, Tenant};

/// What the sequences of one request share.
pub(super) struct Caller {
    pub events: EventSender,
    pub observer: Option<Observer>,
    pub allowance: Option<Allowance>,
    pub wakeup: Wakeup,
}

/// A sequence's place in its request.
pub(super) struct Membership {
    pub caller: Arc<Caller>,
    pub index: usize,
    /// When the sequence entered the queue.
    pub arrived: Instant,
}

#[derive(Clone, Copy, PartialEq)]
enum Status {
    Waiting,
    /// More than the latest Token is uncached.
    Prefilling,
    Decoding,
    /// Back in the queue. The sequence will prefill its Prompt and its generated Tokens again.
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
    /// Positions beyond the cache at which the prefill is to leave a snapshot of the recurrent state.
    pub snapshots_due: BTreeSet<usize>,
    /// Guessed Tokens for the next pass to verify.
    pub draft: Draft,
    /// The logprobs of the Prompt's Tokens so far, if the Prompt is to be scored.
    pub scores: Vec<TokenLogprob>,
    /// How much of the Prompt the prefix cache supplied.
    cached_tokens: usize,
    /// The longest that the cache was at any preemption.
    reached: usize,
    /// The cache length at which the sequence has gained as many positions as it had to compute again. Until
    /// then no other tenant can preempt it.
    protected_until: usize,
    pub last_token: Option<Instant>,
    stats: AcceptanceStats,
    grammar: Option<Arc<Grammar>>,
    guide: Option<RefCell<Guide>>,
    choice: Choice,
    /// The next Tokens, whatever the Model says.
    forced: VecDeque<u32>,
    /// Tokens of reasoning generated so far.
    reasoned: usize,
    /// Whether the allowance has been charged for the next Token.
    has_paid: bool,
    /// Whether the sequence waits for its grammar or its allowance, and sits out the next pass.
    pub is_paused: bool,
    output: OutputProcessor,
    membership: Membership,
    /// `None` once the sequence has ended.
    permit: Option<Arc<Permit>>,
}

impl Sequence {
    pub fn new(
        request: ValidatedRequest,
        grammar: Option<Arc<Grammar>>,
        membership: Membership,
        permit: Arc<Permit>,
    ) -> Self {
        let Caller { events, wakeup, .. } = &*membership.caller;
        let output = OutputProcessor::new(
            Arc::clone(&request.prompt),
            Arc::clone(&request.params),
            Arc::clone(&request.reply),
            events.clone(),
            membership.index,
        );
        let guide = grammar.clone().map(|grammar| {
            let ends = [&request.end_tokens[..], &request.params.stop_tokens].concat();
            Guide::new(grammar, ends, wakeup.clone())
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
            snapshots_due: BTreeSet::new(),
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
            permit: Some(permit),
            membership,
            request,
            output,
        }
    }

    /// Whether the sequence has ended, or its caller has gone.
    pub fn is_finished(&self) -> bool {
        self.status == Status::Finished || self.membership.caller.events.is_closed()
    }

    /// Leaves the queue, with the cache to run in.
    pub fn started(mut self, cache: KvCache, snapshots_due: BTreeSet<usize>) -> Self {
        if self.status == Status::Waiting {
            let (waited, choice) = (self.membership.arrived.elapsed(), self.request.choice);
            let (prompt_tokens, cached_tokens) = (self.prompt_length(), cache.len());
            self.observe(Progress::Started { waited, choice, prompt_tokens, cached_tokens });
            self.cached_tokens = cached_tokens;
        }
        self.permit.iter().for_each(|permit| permit.keep());
        self.protected_until = self.reached + self.reached.saturating_sub(cache.len());
        (self.status, self.cache, self.snapshots_due) = (Status::Prefilling, cache, snapshots_due);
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

    /// Pauses the sequence unless its next Token can come now, and ends the sequence if no Token ever can.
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
        let Caller { allowance, wakeup, .. } = &*self.membership.caller;
        self.has_paid =
            self.has_paid || allowance.as_ref().map_or(Some(true), |left| left.take(wakeup))?;
        Some(self.has_paid)
    }

    fn finish(&mut self, reason: FinishReason, end_token: Option<u32>) {
        self.end();
        let (generated, seed) = (&self.tokens[self.prompt_length()..], self.request.seed);
        let (cached_tokens, took) = (self.cached_tokens, self.membership.arrived.elapsed());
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
        self.cache.drop_state();
        self.output.fail(error);
    }

    /// Call this before sending the last event, so that a caller who asks again at once finds the place free.
    fn end(&mut self) {
        (self.status, self.permit) = (Status::Finished, None);
    }

    fn observe(&self, progress: Progress) {
        if let Some(observer) = &self.membership.caller.observer {
            observer(progress);
        }
    }

    pub fn scope(&self) -> Scope {
        self.request.scope()
    }

    pub fn is_for(&self, caller: &Arc<Caller>) -> bool {
        Arc::ptr_eq(&self.membership.caller, caller)
    }

    pub fn expected_positions(&self) -> usize {
        self.request.expected_positions()
    }

    pub fn prompt_length(&self) -> usize {
        self.request.prompt.ids.len()
    }

    pub fn shared_start(&self) -> usize {
        self.request.shared_start
    }

    /// Where the Prompt has its first end Token, which in a chat closes the first message. 0 if it has none.
    pub fn first_turn_end(&self) -> usize {
        let ValidatedRequest { prompt, end_tokens, .. } = &self.request;
        prompt.ids.iter().position(|id| end_tokens.contains(id)).unwrap_or(0)
    }

    pub fn tenant(&self) -> &Tenant {
        &self.request.tenant
    }

    pub fn can_make_way(&self) -> bool {
        self.cache.len() >= self.protected_until
    }

    /// Fails the request if it has not started and `refusal` gives an error for its permit. Only a request's
    /// first sequence is checked, so that work which has begun is never undone.
    pub fn check_permit(&mut self, refusal: fn(&Permit) -> Option<InferenceError>) {
        let is_new = self.status == Status::Waiting && self.membership.index == 0;
        if let Some(error) = self.permit.as_deref().filter(|_| is_new).and_then(refusal) {
            self.fail(error);
        }
    }

    /// The Tokens before the first whose output is needed, which the prefix cache may supply.
    pub fn shareable(&self) -> &[u32] {
        &self.tokens[..if self.is_scoring() { self.scores.len() } else { self.tokens.len() } - 1]
    }

    /// How many alternatives each of the Prompt's logprobs has. `None` once no logprob is missing.
    pub fn wants_scores(&self) -> Option<usize> {
        self.request.params.scores.filter(|_| self.is_scoring())
    }

    /// Whether the Prompt is scored from its first Token, which is how the prefix cache keeps logprobs.
    pub fn shares_scores(&self) -> bool {
        self.request.params.unscored <= 1
    }

    pub fn is_decoding(&self) -> bool {
        self.status == Status::Decoding
    }

    /// A label's Tokens that the next pass computes after the sequence's own, to score the label.
    pub fn probe(&self) -> &[u32] {
        if let Choice::Searching(search) = &self.choice { &search.probe } else { &[] }
    }

    /// How many positions the cache needs for the next pass, without drafts.
    pub fn positions(&self) -> usize {
        self.tokens.len() + self.probe().len()
    }

    pub fn uncached(&self) -> usize {
        self.positions() - self.cache.len()
    }

    /// The most Tokens that the next pass of the prefill may have, so that a snapshot can serve the next position that is due.
    pub fn next_chunk(&self) -> usize {
        let allowed = self.snapshots_due.first().map(|due| due + MOST_UNSETTLED - self.cache.len());
        self.uncached().min(allowed.unwrap_or(usize::MAX))
    }

    /// Where a pass of `count` uncached Tokens leaves the state: after all that cannot be taken back, or where a snapshot is due.
    pub fn settles_at(&self, count: usize) -> usize {
        let certain = self.cache.len() + count - self.probe().len();
        self.snapshots_due.first().map_or(certain, |&due| due.min(certain))
    }

    /// Whether the first Token has been generated.
    fn has_begun(&self) -> bool {
        self.tokens.len() > self.prompt_length()
    }

    /// Whether the sequence is still in a Prompt whose every position needs output.
    fn is_scoring(&self) -> bool {
        self.request.params.scores_prompt() && !self.has_begun()
    }

    /// How many more Tokens may be generated.
    pub fn remaining(&self) -> usize {
        self.request.positions() - self.tokens.len()
    }

    /// The drafter's view of the sequence, while the sequence decodes.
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
