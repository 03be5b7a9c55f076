//! The scheduler: who runs, and how many of their Tokens go into the next pass. It holds no tensors.

mod prefix_cache;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::prefix_cache::PrefixCache;
use super::load::Load;
use super::options::EngineOptions;
use super::sequence::{Job, Sequence};
use super::speculation::policy::Draft;
use super::speculation::warmup::Demand;
use crate::error::InferenceError;
use crate::model::BlockPool;
use crate::ops::Profile;

/// One running sequence's part of the next pass.
pub(super) struct ScheduledSequence {
    /// Its place in [`Scheduler::running`].
    pub index: usize,
    /// How many of its uncached Tokens to compute.
    pub tokens: usize,
    /// Guessed Tokens to verify after those.
    pub draft: Draft,
}

pub(super) struct Scheduler {
    waiting: VecDeque<Sequence>,
    /// In order of arrival.
    pub running: Vec<Sequence>,
    /// Whether the last plan had no room for the oldest waiting sequence.
    full: bool,
    pool: BlockPool,
    prefixes: PrefixCache,
    share_prefixes: bool,
    keep_caches: bool,
    max_batch: usize,
    queue_timeout: Option<Duration>,
    profile: Profile,
    load: Arc<Load>,
}

impl Scheduler {
    pub fn new(
        pool: BlockPool,
        options: &EngineOptions,
        profile: Profile,
        load: Arc<Load>,
    ) -> Self {
        Self {
            waiting: VecDeque::new(),
            running: Vec::new(),
            full: false,
            pool,
            prefixes: PrefixCache::new(),
            share_prefixes: options.prefix_cache && options.kv_cache,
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

    pub fn demand(&self) -> Demand {
        let running = || self.running.iter().filter(|sequence| !sequence.is_finished());
        let streams = running().count();
        let none_can_start = self.waiting.is_empty() || self.full && streams == self.running.len();
        match running().map(Sequence::remaining).max() {
            Some(longest) if none_can_start && running().all(Sequence::has_begun) => {
                let queued: usize = self.waiting.iter().map(Sequence::remaining).sum();
                Demand::Decoding { streams, passes: longest + queued / streams }
            }
            _ if self.is_idle() => Demand::Idle,
            _ => Demand::Starting,
        }
    }

    /// Every sequence that has begun gets its next Token. Prompts share a budget, oldest first.
    pub fn plan(&mut self) -> Vec<ScheduledSequence> {
        let before = self.running.len();
        self.retire();
        let kept = self.running.len();
        let decoding = self.running.iter().any(Sequence::has_begun);
        let Profile { prefill_alone, prefill_beside_decoding, .. } = self.profile;
        let mut budget = if decoding { prefill_beside_decoding } else { prefill_alone };
        let mut scheduled = Vec::new();
        let mut index = 0;
        while index < self.running.len() || budget > 0 && self.admit() {
            let sequence = &self.running[index];
            let mut tokens = sequence.uncached();
            if !sequence.has_begun() {
                tokens = tokens.min(budget);
                budget -= tokens;
            }
            let draft = Draft::default();
            scheduled.extend((tokens > 0).then_some(ScheduledSequence { index, tokens, draft }));
            index += 1;
        }
        self.full = budget > 0 && !self.waiting.is_empty();
        self.expire();
        if kept < before.max(self.running.len()) {
            self.load.show(self.running.iter().map(|sequence| &sequence.cache));
        }
        scheduled
    }

    /// Declares the first `length` positions of a running sequence cached.
    pub fn commit(&mut self, index: usize, length: usize) {
        let sequence = &mut self.running[index];
        let full = sequence.cache.full_blocks().len();
        sequence.cache.commit(length);
        if !self.keep_caches && sequence.has_begun() {
            sequence.cache.commit(0);
        }
        if self.share_prefixes && sequence.cache.full_blocks().len() > full {
            self.prefixes.publish(sequence.owner(), &sequence.tokens, &mut sequence.cache);
        }
    }

    /// Empties the prefix cache of all that no sequence holds.
    #[cfg(test)]
    pub fn evict_all(&mut self) {
        (0..1000).for_each(|_| self.prefixes.evict(1));
    }

    /// Lets go of the sequences that have ended or whose callers have gone.
    fn retire(&mut self) {
        self.waiting.retain(|sequence| !sequence.is_finished());
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_finished()) {
            if self.share_prefixes {
                self.prefixes.publish(sequence.owner(), &sequence.tokens, &mut sequence.cache);
            }
        }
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

    /// Starts the oldest waiting sequence, if there is a place and all the blocks it can come to
    /// need. So a running sequence never runs short, and none is ever passed over.
    fn admit(&mut self) -> bool {
        let Some(next) = self.waiting.front().filter(|_| self.running.len() < self.max_batch)
        else {
            return false;
        };
        let mut cache = self.prefixes.lookup(next.owner(), next.shareable());
        self.prefixes.evict(cache.missing(next.most_positions()).saturating_sub(self.pool.free()));
        if !self.pool.grow(&mut cache, next.most_positions()) {
            return false;
        }
        self.running.extend(self.waiting.pop_front().map(|sequence| sequence.started(cache)));
        true
    }
}
