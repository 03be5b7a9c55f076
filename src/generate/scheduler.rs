//! The scheduler: who runs, and how many of their Tokens go into the next pass. It holds no tensors.

pub(crate) mod blocks;
pub(super) mod group;
mod policy;
mod prefix_cache;
mod snapshots;

use std::collections::VecDeque;
use std::sync::Arc;

use self::blocks::{Block, BlockPool, Extent, KvCache};
use self::group::SequenceGroup;
pub(super) use self::policy::ScheduledSequence;
use self::policy::{Policy, Room};
use self::prefix_cache::PrefixCache;
use self::snapshots::{Hit, common_length};
use super::options::EngineOptions;
use super::sequence::Sequence;
use super::speculation::policy::LONGEST_DRAFT;
use super::speculation::warmup::Demand;
use crate::error::InferenceError;
use crate::error::Remedy::KvCacheMb;
use crate::ops::{BLOCK_SIZE, Profile};
use crate::runtime::{FairShares, Load, Permit, Tenant};

/// A Prompt's snapshot is taken this many Tokens before its end, and serves any length from there on.
/// In its next turn, a chat's template may write the
/// last few Tokens of this turn's Prompt differently.
const PROMPT_TAIL: usize = 12;

pub(super) struct Scheduler {
    /// Requests with sequences that have not entered the queue yet.
    groups: Vec<SequenceGroup>,
    waiting: VecDeque<Sequence>,
    /// In the order in which they started.
    pub running: Vec<Sequence>,
    /// Whether the last plan had no room for the next waiting sequence.
    full: bool,
    shares: FairShares,
    pool: BlockPool,
    /// See [`PoolSize::reserve`](super::options::PoolSize::reserve).
    reserve: usize,
    prefixes: Option<PrefixCache>,
    /// Blocks that must be copied, in this order, before the next pass: each source and its target.
    pub copies: Vec<[Block; 2]>,
    keep_caches: bool,
    max_batch: usize,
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
            groups: Vec::new(),
            waiting: VecDeque::new(),
            running: Vec::new(),
            full: false,
            shares: FairShares::of_tokens(),
            prefixes: (options.prefix_cache && options.kv_cache)
                .then(|| PrefixCache::new(pool.demand())),
            copies: Vec::new(),
            pool,
            reserve,
            keep_caches: options.kv_cache,
            max_batch: options.max_batch,
            profile,
            load,
        }
    }

    pub fn enqueue(&mut self, group: SequenceGroup) {
        self.groups.push(group);
        self.draw_from_groups();
    }

    fn draw_from_groups(&mut self) {
        let Self { groups, waiting, running, load, max_batch, pool, .. } = self;
        groups.retain_mut(|group| {
            while let Some(next) = group.next_sequence(
                waiting.iter().chain(&*running),
                load,
                *max_batch,
                pool.demand(),
            ) {
                waiting.push_back(next);
            }
            !group.is_spent()
        });
    }

    pub fn is_idle(&self) -> bool {
        self.groups.is_empty() && self.waiting.is_empty() && self.running.is_empty()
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

    /// Makes room, starts what can start, and shares out the next pass.
    pub fn plan(&mut self) -> Vec<ScheduledSequence> {
        self.retire();
        self.grow_or_preempt();
        // Tenants whose next sequence waits for a prefix. A sequence that waits for room holds everybody up.
        let mut passed_over = Vec::new();
        self.full = false;
        while !self.full
            && let Some(next) = self.policy().next_in_line(&self.waiting, &passed_over)
        {
            let tenant = self.waiting[next].tenant().clone();
            if !self.admit(next, &tenant) {
                passed_over.push(tenant);
            }
        }
        self.fail_waiting(Permit::expired);
        let blocks = KvCache::distinct_blocks(self.running.iter().map(|sequence| &sequence.cache));
        self.load.publish(self.running.len(), blocks);
        self.policy().share_pass()
    }

    /// Declares the first `length` positions of a running sequence cached. The pass also computed
    /// `probed` more positions, which are not kept, and moved the state to the position `settled`.
    pub fn commit(&mut self, index: usize, length: usize, probed: usize, settled: usize) {
        let sequence = &mut self.running[index];
        let full = sequence.cache.full_spans().len();
        self.shares.charge(sequence.tenant(), length - sequence.cache.len() + probed);
        sequence.cache.commit(if self.keep_caches || !sequence.is_decoding() { length } else { 0 });
        sequence.cache.settle(settled);
        if sequence.cache.full_spans().len() > full {
            publish(&mut self.prefixes, sequence);
        }
        if sequence.snapshots_due.first().is_some_and(|&due| due <= length) {
            sequence.snapshots_due.retain(|&due| due > length);
            self.take_snapshot(index);
        }
        self.running[index].cache.leave_windows();
    }

    /// Copies a running sequence's state into the prefix cache, if the pool has room.
    fn take_snapshot(&mut self, index: usize) {
        let count = self.pool.demand().state_blocks;
        let state = self.make_room(count).then(|| self.pool.take(count)).flatten();
        if let (Some(prefixes), Some(state)) = (&mut self.prefixes, state) {
            let Sequence { tokens, cache, .. } = &self.running[index];
            self.copies.extend(
                cache.state.iter().zip(&state).map(|(from, to)| [from.clone(), to.clone()]),
            );
            prefixes.keep_snapshot(self.running[index].scope(), tokens, cache, state);
        }
    }

    /// Whether the Model has recurrent layers.
    pub fn has_states(&self) -> bool {
        self.pool.demand().state_blocks > 0
    }

    #[cfg(test)]
    pub fn charge(&mut self, tenant: &Tenant, tokens: usize) {
        self.shares.charge(tenant, tokens);
    }

    /// Empties the prefix cache of the blocks that no sequence holds.
    pub fn evict_all(&mut self) {
        self.copies.clear();
        self.prefixes.iter_mut().for_each(|prefixes| prefixes.evict(0, usize::MAX));
    }

    /// Drops the sequences that have ended or whose callers have gone, and lets their groups send more.
    fn retire(&mut self) {
        self.running.iter_mut().for_each(Sequence::poll);
        self.fail_waiting(Permit::lost);
        for mut sequence in self.running.extract_if(.., |sequence| sequence.is_finished()) {
            self.full = false;
            publish_with_state(&mut self.prefixes, &mut sequence);
        }
        self.draw_from_groups();
    }

    /// Gives each running sequence room for its Tokens, oldest first and at the cost of newer ones.
    /// The pool holds any one sequence whole, so the oldest always goes on.
    fn grow_or_preempt(&mut self) {
        for sequence in &mut self.running {
            sequence.cache.shrink(sequence.positions() + sequence.draft.tokens.len());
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
            } else if self.running.len() == 1 {
                // Only a label that is longer than a pass of a Prompt can need more than the pool has.
                let message =
                    format!("the KV Cache is too small for this request: raise {KvCacheMb}");
                self.running.remove(0).fail(InferenceError::GenerationError(message));
            } else {
                let victim = self.policy().victim_of_growth();
                self.preempt(victim);
                index -= usize::from(victim < index);
            }
        }
    }

    fn policy(&self) -> Policy<'_> {
        Policy { running: &self.running, shares: &self.shares, profile: self.profile }
    }

    /// Sends a running sequence back to the front of the queue.
    fn preempt(&mut self, index: usize) {
        let mut victim = self.running.remove(index);
        publish_with_state(&mut self.prefixes, &mut victim);
        self.waiting.push_front(victim.preempted());
    }

    /// Gives a running sequence room for its Tokens and `more` positions. False if the pool is too full.
    fn grow(&mut self, index: usize, more: usize) -> bool {
        let sequence = &self.running[index];
        let room = match sequence.is_decoding() {
            true => Extent::from(sequence.positions() + more),
            false => self.prefill_room(&sequence.cache, sequence.positions()),
        };
        self.make_room(self.pool.missing(&sequence.cache, room))
            && self.pool.grow(&mut self.running[index].cache, room)
    }

    fn prefill_room(&self, cache: &KvCache, positions: usize) -> Extent {
        Extent { positions, reach: positions.min(cache.len() + self.profile.prefill_alone) }
    }

    /// Evicts idle prefixes until `blocks` are free. False if that is not enough.
    fn make_room(&mut self, blocks: usize) -> bool {
        let (free, reserved) = (self.pool.free(), self.reserve.min(self.pool.untouched()));
        if let Some(prefixes) = &mut self.prefixes {
            prefixes.evict(blocks.saturating_sub(free), (blocks + reserved).saturating_sub(free));
        }
        self.pool.free() >= blocks
    }

    fn fail_waiting(&mut self, refusal: fn(&Permit) -> Option<InferenceError>) {
        self.waiting.iter_mut().for_each(|sequence| sequence.check_permit(refusal));
        self.waiting.retain(|sequence| !sequence.is_finished());
    }

    /// Starts the `tenant`'s sequence at index `at` of the queue, if the batch and the pool have room for it.
    fn admit(&mut self, mut at: usize, tenant: &Tenant) -> bool {
        self.full =
            self.running.len() >= self.max_batch && self.victim_for(tenant, Room::Place).is_none();
        if self.full {
            return false;
        }
        let (has_states, next, mut hit) =
            (self.has_states(), &mut self.waiting[at], Hit::default());
        if let Some(prefixes) = &mut self.prefixes {
            if let Some(alternatives) = next.wants_scores().filter(|_| next.shares_scores()) {
                let known = prefixes.scores(next.scope(), &next.tokens, alternatives);
                next.scores.extend(known.into_iter().skip(next.scores.len()));
            }
            hit = prefixes.lookup(next.scope(), next.shareable());
            if self
                .running
                .iter_mut()
                .any(|other| will_supply(other, next, hit.cache.len(), has_states))
            {
                return false;
            }
        }
        let (length, prompt_end) =
            (next.tokens.len(), next.prompt_length().saturating_sub(PROMPT_TAIL));
        let (first_turn, shared) = (next.first_turn_end(), next.shared_start().min(prompt_end));
        while let Some(lacking) = self.lack(&mut hit.cache, length) {
            if self.running.is_empty() && !hit.to_copy.is_empty() {
                // The pool cannot hold both the snapshot and its copy.
                hit = Hit::default();
                continue;
            }
            let Some(victim) = self.victim_for(tenant, lacking) else {
                self.full = true;
                return false;
            };
            self.preempt(victim);
            at += 1;
        }
        let Hit { cache, to_copy, matched } = hit;
        self.copies.extend(
            to_copy.into_iter().zip(cache.resumed_blocks()).map(|(from, to)| [from, to.clone()]),
        );
        // A snapshot is due where this Prompt parts from an earlier one, after any system message, and at its end.
        let is_due =
            |due: &usize| has_states && self.prefixes.is_some() && *due >= cache.len() + BLOCK_SIZE;
        let snapshots_due =
            [matched, first_turn, shared, prompt_end].into_iter().filter(is_due).collect();
        self.running
            .extend(self.waiting.remove(at).map(|sequence| sequence.started(cache, snapshots_due)));
        true
    }

    /// What keeps a sequence of this `length` from starting. If nothing does, the `cache` has grown to the `length`.
    fn lack(&mut self, cache: &mut KvCache, length: usize) -> Option<Room> {
        if self.running.len() >= self.max_batch {
            return Some(Room::Place);
        }
        // With a block to spare for each running sequence, or the newcomer would soon be preempted.
        let spare = self.running.len() * (1 + self.pool.demand().windowed_tables);
        let room = self.prefill_room(cache, length);
        // A long Prompt's windows fill up over several passes, and must fit then too.
        let full = Extent {
            reach: length
                .min(room.reach.max(self.pool.demand().window + self.profile.prefill_alone)),
            ..room
        };
        let fits =
            self.make_room(self.pool.missing(cache, full) + spare) && self.pool.grow(cache, room);
        (!fits).then_some(Room::Positions(length))
    }

    fn victim_for(&self, tenant: &Tenant, lacking: Room) -> Option<usize> {
        self.policy().victim_for(tenant, lacking).filter(|_| self.max_batch > 1)
    }
}

/// Whether waiting for the `other`'s prefill will spare `next` two blocks beyond its `cached` positions. If the
/// Model `has_states`, the `other` is then asked for a snapshot where the two part.
fn will_supply(other: &mut Sequence, next: &Sequence, cached: usize, has_states: bool) -> bool {
    if other.is_decoding()
        || other.scope() != next.scope()
        || other.wants_scores() < next.wants_scores()
    {
        return false;
    }
    let least = cached + 2 * BLOCK_SIZE;
    let common = common_length(&other.tokens, &next.tokens[..next.tokens.len() - 1]);
    // A Prompt that is being scored can go on only from where its logprobs are known.
    let common = match has_states && next.wants_scores().is_some() {
        true if next.shares_scores() => (common - common % BLOCK_SIZE).saturating_sub(1),
        true => common.min(next.shareable().len()),
        false => common,
    };
    let supplies = common >= least && other.cache.len() < if has_states { common } else { least };
    if supplies && has_states {
        other.snapshots_due.insert(common);
    }
    supplies
}

/// Publishes a sequence that stops running, and leaves its state to the prefix cache.
fn publish_with_state(prefixes: &mut Option<PrefixCache>, sequence: &mut Sequence) {
    publish(prefixes, sequence);
    let state = std::mem::take(&mut sequence.cache.state);
    if let Some(prefixes) = prefixes.as_mut().filter(|_| !state.is_empty()) {
        prefixes.keep_snapshot(sequence.scope(), &sequence.tokens, &sequence.cache, state);
    }
}

fn publish(prefixes: &mut Option<PrefixCache>, sequence: &mut Sequence) {
    if let Some(prefixes) = prefixes {
        let scores = if sequence.shares_scores() { &sequence.scores[..] } else { &[] };
        prefixes.publish(sequence.scope(), &sequence.tokens, scores, &mut sequence.cache);
    }
}
