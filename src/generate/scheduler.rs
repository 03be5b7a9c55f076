//! The scheduler: who runs, and how many of their Tokens go into the next pass. It holds no tensors.

mod prefix_cache;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::prefix_cache::PrefixCache;
use super::load::Load;
use super::options::EngineOptions;
use super::sequence::{Job, Sequence};
use super::speculation::policy::LONGEST_DRAFT;
use super::speculation::warmup::Demand;
use crate::error::InferenceError;
use crate::model::{BlockPool, KvCache};
use crate::ops::{BLOCK_SIZE, Profile};

/// One running sequence's part of the next pass.
pub(super) struct ScheduledSequence {
    /// Its place in [`Scheduler::running`].
    pub index: usize,
    /// How many of its uncached Tokens to compute.
    pub tokens: usize,
}

pub(super) struct Scheduler {
    waiting: VecDeque<Sequence>,
    /// In order of arrival.
    pub running: Vec<Sequence>,
    /// Whether the last plan had no room for the oldest waiting sequence.
    full: bool,
    pool: BlockPool,
    /// See [`PoolSize::reserve`](super::options::PoolSize::reserve).
    reserve: usize,
    prefixes: Option<PrefixCache>,
    keep_caches: bool,
    max_batch: usize,
    queue_timeout: Option<Duration>,
    profile: Profile,
    load: Arc<Load>,
}

impl Scheduler {
    pub fn new(
        pool: BlockPool,
        reserve: usize,
        options: &EngineOptions,
        profile: Profile,
        load: Arc<Load>,
    ) -> Self {
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            full: false,
            pool,
            reserve,
            prefixes: (options.prefix_cache && options.kv_cache).then(PrefixCache::new),
            keep_caches: options.kv_cache,
            max_batch: options.max_batch,
            queue_timeout: options.queue_timeout,
            profile,
            load,
        }
    }

    pub fn enqueue(&mut self, job: Job) {
        self.waiting.push_back(Sequence::new(job));
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Whether a request that arrives now might start at once.
    pub fn has_room(&self) -> bool {
        self.waiting.is_empty() && self.running.len() < self.max_batch
    }

    pub fn demand(&self) -> Demand {
        let running = || self.running.iter().filter(|sequence| !sequence.is_finished());
        let streams = running().count();
        let none_can_start = self.waiting.is_empty() || self.full && streams == self.running.len();
        match running().map(Sequence::remaining).max() {
            Some(longest) if none_can_start && running().all(Sequence::is_decoding) => {
                let queued: usize = self.waiting.iter().map(Sequence::remaining).sum();
                Demand::Decoding { streams, passes: longest + queued / streams }
            }
            _ if self.is_idle() => Demand::Idle,
            _ => Demand::Starting,
        }
    }

    /// Whether the next pass would only decode. If so, the sequences get what room there is for drafts.
    pub fn prepare_drafts(&mut self) -> bool {
        self.retire();
        // A Prompt's rows already keep the arithmetic busy, and drafting would delay its first Token.
        if !matches!(self.demand(), Demand::Decoding { .. }) {
            return false;
        }
        for index in 0..self.running.len() {
            let drafts = LONGEST_DRAFT.min(self.running[index].remaining().saturating_sub(1));
            let _ = self.grow(index, drafts);
        }
        true
    }

    /// Every sequence that is decoding gets its next Token. The others share a budget, oldest first.
    pub fn plan(&mut self) -> Vec<ScheduledSequence> {
        self.retire();
        self.grow_or_preempt();
        let decoding = self.running.iter().any(Sequence::is_decoding);
        let Profile { prefill_alone, prefill_beside_decoding, .. } = self.profile;
        let mut budget = if decoding { prefill_beside_decoding } else { prefill_alone };
        let (mut scheduled, mut index) = (Vec::new(), 0);
        self.full = false;
        while index < self.running.len() || budget > 0 && self.admit() {
            let sequence = &self.running[index];
            let mut tokens = if sequence.is_paused { 0 } else { sequence.uncached() };
            if !sequence.is_decoding() {
                tokens = tokens.min(budget);
                budget -= tokens;
            }
            scheduled.extend((tokens > 0).then_some(ScheduledSequence { index, tokens }));
            index += 1;
        }
        self.expire();
        self.load.show(self.running.iter().map(|sequence| &sequence.cache));
        scheduled
    }

    /// Declares the first `length` positions of a running sequence cached.
    pub fn commit(&mut self, index: usize, length: usize) {
        let sequence = &mut self.running[index];
        let full = sequence.cache.full_blocks().len();
        sequence.cache.commit(if self.keep_caches || !sequence.is_decoding() { length } else { 0 });
        if sequence.cache.full_blocks().len() > full {
            publish(&mut self.prefixes, sequence);
        }
    }

    /// Empties the prefix cache of all that no sequence holds.
    #[cfg(test)]
    pub fn evict_all(&mut self) {
        self.prefixes.iter_mut().for_each(|prefixes| prefixes.evict(0, usize::MAX));
    }

    /// Lets go of the sequences that have ended or whose callers have gone.
    fn retire(&mut self) {
        self.running.iter_mut().for_each(Sequence::poll);
        self.waiting.retain(|sequence| !sequence.is_finished());
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_finished()) {
            self.full = false;
            publish(&mut self.prefixes, &mut sequence);
        }
    }

    /// Gives each running sequence room for its Tokens, oldest first and at the cost of the newest.
    /// The pool holds any one sequence whole, so the oldest always goes on.
    fn grow_or_preempt(&mut self) {
        for sequence in &mut self.running {
            sequence.cache.shrink(sequence.tokens.len() + sequence.draft.tokens.len());
        }
        let mut index = 0;
        while index < self.running.len() {
            if self.grow(index, 0) {
                index += 1;
            } else if let Some(guessing) =
                self.running.iter_mut().rfind(|one| !one.draft.tokens.is_empty())
            {
                guessing.draft = Default::default();
                guessing.cache.shrink(guessing.tokens.len());
            } else if let Some(mut newest) = self.running.pop() {
                publish(&mut self.prefixes, &mut newest);
                self.waiting.push_front(newest.preempted());
            }
        }
    }

    /// Gives a running sequence room for its Tokens and so many `more`, if there is that.
    fn grow(&mut self, index: usize, more: usize) -> bool {
        let positions = self.running[index].tokens.len() + more;
        self.make_room(self.running[index].cache.missing(positions))
            && self.pool.grow(&mut self.running[index].cache, positions)
    }

    /// Whether so many `blocks` are free, if need be at the cost of idle prefixes.
    fn make_room(&mut self, blocks: usize) -> bool {
        let (free, reserved) = (self.pool.free(), self.reserve.min(self.pool.untouched()));
        if let Some(prefixes) = &mut self.prefixes {
            prefixes.evict(blocks.saturating_sub(free), (blocks + reserved).saturating_sub(free));
        }
        self.pool.free() >= blocks
    }

    fn expire(&mut self) {
        let Some(limit) = self.queue_timeout else { return };
        for late in self.waiting.iter_mut().filter(|sequence| sequence.is_late(limit)) {
            late.fail(InferenceError::Overloaded(format!(
                "the request waited {} s without starting (EngineOptions::queue_timeout): try \
                 again shortly",
                limit.as_secs_f64()
            )));
        }
        self.waiting.retain(|sequence| !sequence.is_finished());
    }

    /// Starts the oldest waiting sequence, if there is a place and room for the Tokens that it has.
    /// None is ever passed over.
    fn admit(&mut self) -> bool {
        self.full = self.running.len() >= self.max_batch;
        let Some(next) = self.waiting.front_mut().filter(|_| !self.full) else { return false };
        let mut cache = KvCache::default();
        if let Some(prefixes) = &self.prefixes {
            if let Some(alternatives) = next.wants_scores().filter(|_| next.shares_scores()) {
                let known = prefixes.scores(next.scope(), &next.tokens, alternatives);
                next.scores.extend(known.into_iter().skip(next.scores.len()));
            }
            cache = prefixes.lookup(next.scope(), next.shareable());
            if self.running.iter().any(|other| is_about_to_supply(other, next, cache.len())) {
                return false;
            }
        }
        // With a block to spare for each of the others, or it would soon be preempted for them.
        let length = next.tokens.len();
        self.full = !(self.make_room(cache.missing(length) + self.running.len())
            && self.pool.grow(&mut cache, length));
        if !self.full {
            self.running.extend(self.waiting.pop_front().map(|sequence| sequence.started(cache)));
        }
        !self.full
    }
}

/// Whether waiting for the `other`'s prefill will spare `next` two blocks beyond those it has `cached`.
fn is_about_to_supply(other: &Sequence, next: &Sequence, cached: usize) -> bool {
    let end = cached + 2 * BLOCK_SIZE;
    !other.is_decoding()
        && other.cache.len() < end
        && other.scope() == next.scope()
        && other.wants_scores() >= next.wants_scores()
        && next.tokens.len() > end
        && other.tokens.starts_with(&next.tokens[..end])
}

fn publish(prefixes: &mut Option<PrefixCache>, sequence: &mut Sequence) {
    if let Some(prefixes) = prefixes {
        let scores = if sequence.shares_scores() { &sequence.scores[..] } else { &[] };
        prefixes.publish(sequence.scope(), &sequence.tokens, scores, &mut sequence.cache);
    }
}
