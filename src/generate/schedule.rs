//! The scheduler: who runs, and how many of their Tokens go into the next pass. It holds no tensors.

use std::{collections::VecDeque, sync::Arc, time::Duration};

use super::{
    EngineOptions, draft::Draft, occupancy::Gauges, prefix::PrefixCache, sequence::Sequence,
};
use crate::{error::InferenceError, model::BlockPool};

/// Prompt Tokens in a pass. This many rows run at full speed, and their activations stay in the
/// CPU's cache.
const PREFILL_ALONE: usize = 144;

/// Prompt Tokens in a pass that other streams are waiting on for their next Token.
const PREFILL_BESIDE_DECODING: usize = 48;

/// One running sequence's part of the next pass.
pub(super) struct Turn {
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
    gauges: Arc<Gauges>,
}

impl Scheduler {
    pub fn new(pool: BlockPool, options: &EngineOptions, gauges: Arc<Gauges>) -> Self {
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
            gauges,
        }
    }

    pub fn enqueue(&mut self, sequence: Sequence) {
        self.waiting.push_back(sequence);
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// How many sequences are running and about how many passes the work in hand needs. `None`
    /// while a request that can start now has not had its first Token.
    pub fn decoding_ahead(&self) -> Option<(usize, usize)> {
        let running = || self.running.iter().filter(|sequence| sequence.is_wanted());
        let streams = running().count();
        let none_can_start = self.waiting.is_empty() || self.full && streams == self.running.len();
        if !none_can_start || !running().all(Sequence::has_begun) {
            return None;
        }
        let longest = running().map(Sequence::remaining).max()?;
        Some((
            streams,
            longest + self.waiting.iter().map(Sequence::remaining).sum::<usize>() / streams,
        ))
    }

    /// Every sequence that has begun gets its next Token. Prompts share a budget, oldest first.
    pub fn plan(&mut self) -> Vec<Turn> {
        let before = self.running.len();
        self.retire();
        let kept = self.running.len();
        let decoding = self.running.iter().any(Sequence::has_begun);
        let mut budget = if decoding { PREFILL_BESIDE_DECODING } else { PREFILL_ALONE };
        let mut turns = Vec::new();
        let mut index = 0;
        while index < self.running.len() || budget > 0 && self.admit() {
            let sequence = &self.running[index];
            let mut tokens = sequence.uncached();
            if !sequence.has_begun() {
                tokens = tokens.min(budget);
                budget -= tokens;
            }
            turns.extend((tokens > 0).then_some(Turn { index, tokens, draft: Draft::default() }));
            index += 1;
        }
        self.full = budget > 0 && !self.waiting.is_empty();
        self.expire();
        if kept < before.max(self.running.len()) {
            self.gauges.show(&self.running);
        }
        turns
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
        self.waiting.retain(Sequence::is_wanted);
        for mut sequence in self.running.extract_if(.., |sequence| !sequence.is_wanted()) {
            if self.share_prefixes {
                self.prefixes.publish(sequence.owner(), &sequence.tokens, &mut sequence.cache);
            }
        }
    }

    fn expire(&mut self) {
        let Some(limit) = self.queue_timeout else { return };
        for late in self.waiting.iter_mut().filter(|sequence| sequence.is_late(limit)) {
            late.fail(InferenceError::Overloaded(format!(
                "the request waited {} s without starting (--queue-timeout): try again shortly",
                limit.as_secs_f64()
            )));
        }
        self.waiting.retain(Sequence::is_wanted);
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
