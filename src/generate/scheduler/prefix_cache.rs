//! The prefix cache: full blocks of earlier sequences, found again by their Tokens.

use std::collections::VecDeque;

use lru::LruCache;

use super::blocks::{Block, KvCache, Span};
use super::snapshots::{Hit, Snapshot};
use crate::generate::event::TokenLogprob;
use crate::generate::validate::Scope;
use crate::ops::{BLOCK_SIZE, BlockDemand};

#[derive(Clone, PartialEq, Eq, Hash)]
enum Parent {
    /// The parent of a sequence's first block.
    Root(Scope),
    /// The serial number of the previous block's entry.
    Entry(u64),
}

/// A block's keys and values depend on its Tokens and on all before them, which `parent` stands
/// for. The key holds the Tokens themselves, so a hash collision cannot cause a hit.
#[derive(Clone, PartialEq, Eq, Hash)]
struct Key {
    parent: Parent,
    tokens: [u32; BLOCK_SIZE],
}

struct Entry {
    /// Never reused, so the children of an evicted entry cannot match a new parent.
    serial: u64,
    /// When the entry was last used, on the cache's clock.
    used: u64,
    /// Its windowed blocks may be evicted before the entry is.
    span: Span,
    /// One logprob per Token of the block, or empty if they were not scored.
    scores: Vec<TokenLogprob>,
}

/// A parent is always more recently used than its children, so chains are evicted from their ends.
pub(super) struct PrefixCache {
    entries: LruCache<Key, Entry>,
    /// The least recently used first.
    snapshots: VecDeque<Snapshot>,
    demand: BlockDemand,
    last_serial: u64,
    clock: u64,
}

impl PrefixCache {
    pub fn new(demand: BlockDemand) -> Self {
        Self {
            entries: LruCache::unbounded(),
            snapshots: VecDeque::new(),
            demand,
            last_serial: 0,
            clock: 0,
        }
    }

    /// The entries for the longest cached prefix of `tokens`, in whole blocks.
    fn chain(&self, scope: Scope, tokens: &[u32]) -> impl Iterator<Item = &Entry> {
        let mut parent = Parent::Root(scope);
        tokens.as_chunks().0.iter().map_while(move |&tokens| {
            let entry = self.entries.peek(&Key { parent: parent.clone(), tokens })?;
            parent = Parent::Entry(entry.serial);
            Some(entry)
        })
    }

    /// The longest prefix of `tokens` that can be resumed.
    pub fn lookup(&mut self, scope: Scope, tokens: &[u32]) -> Hit {
        let chain = self.chain(scope, tokens).map(|entry| (entry.serial, entry.span.clone()));
        let (serials, mut spans): (Vec<u64>, Vec<Span>) = chain.unzip();
        let (matched, demand) = (spans.len() * BLOCK_SIZE, self.demand);
        let is_lacking = |span: &Span| span.windowed.len() < demand.windowed_tables;
        let (mut length, mut settled, mut to_copy) = (matched, 0, Vec::new());
        if demand.state_blocks == 0 {
            while let Some(at) =
                (demand.first_seen(length)..length / BLOCK_SIZE).rfind(|&at| is_lacking(&spans[at]))
            {
                length = at * BLOCK_SIZE;
            }
        } else {
            let served = |(index, snapshot): (usize, &Snapshot)| {
                let depth = Some(snapshot.depth())
                    .filter(|depth| serials.get(depth - 1) == Some(&snapshot.parent))?;
                let length = snapshot.serves(tokens)?;
                let all =
                    spans[..depth].iter().chain(&snapshot.spans).take(length.div_ceil(BLOCK_SIZE));
                (!all.skip(demand.first_seen(length)).any(is_lacking)).then_some((length, index))
            };
            let best = self.snapshots.iter().enumerate().filter_map(served).max();
            let Some((served, snapshot)) =
                best.and_then(|(length, at)| Some((length, self.snapshots.remove(at)?)))
            else {
                return Hit { matched, ..Hit::default() };
            };
            (length, settled) = (served, snapshot.settled);
            spans.splice(snapshot.depth().., snapshot.spans.iter().cloned());
            let partial =
                spans.get(length / BLOCK_SIZE).filter(|_| !length.is_multiple_of(BLOCK_SIZE));
            to_copy.extend(
                snapshot.state.iter().chain(partial.into_iter().flat_map(Span::blocks)).cloned(),
            );
            self.snapshots.push_back(Snapshot { used: self.clock, ..snapshot });
        }
        spans.truncate(length / BLOCK_SIZE);
        spans.iter_mut().take(demand.first_seen(length)).for_each(|span| span.windowed.clear());
        Hit { cache: KvCache::resuming(spans, length, settled), to_copy, matched }
    }

    /// Keeps `state` as the state of `cache`, which holds `tokens` and has been published.
    pub fn keep_snapshot(
        &mut self,
        scope: Scope,
        tokens: &[u32],
        cache: &KvCache,
        state: Vec<Block>,
    ) {
        let (settled, length) = (cache.settled(), cache.len());
        let depth = settled / BLOCK_SIZE;
        let parent = depth.checked_sub(1).and_then(|last| self.chain(scope, tokens).nth(last));
        let Some(parent) = parent.map(|entry| entry.serial) else { return };
        let tokens = tokens[depth * BLOCK_SIZE..length].to_vec();
        let spans = cache.spans[depth..length.div_ceil(BLOCK_SIZE)].to_vec();
        self.snapshots
            .retain(|old| (old.parent, old.settled, &old.tokens) != (parent, settled, &tokens));
        self.snapshots.push_back(Snapshot {
            parent,
            used: self.clock,
            settled,
            tokens,
            spans,
            state,
        });
    }

    /// The cached logprobs of the longest prefix of `tokens` that has at least `alternatives` per Token.
    pub fn scores(&self, scope: Scope, tokens: &[u32], alternatives: usize) -> Vec<TokenLogprob> {
        let blocks = self.chain(scope, tokens).map(|entry| &entry.scores);
        let known = blocks.take_while(|scores| detail(scores) >= Some(alternatives));
        let mut scores: Vec<TokenLogprob> = known.flatten().cloned().collect();
        scores.iter_mut().for_each(|score| score.alternatives.truncate(alternatives));
        scores
    }

    /// Adds the full blocks of `cache`, which holds `tokens`, and marks them as just used. If an equal
    /// block is already cached, `cache` swaps its own for that one. `scores` are the logprobs of a
    /// prefix of `tokens`, possibly empty.
    pub fn publish(
        &mut self,
        scope: Scope,
        tokens: &[u32],
        scores: &[TokenLogprob],
        cache: &mut KvCache,
    ) {
        let mut parent = Parent::Root(scope);
        let (mut chain, mut scores) = (Vec::new(), scores.chunks_exact(BLOCK_SIZE));
        self.clock += 1;
        for (span, &tokens) in cache.full_spans().iter_mut().zip(tokens.as_chunks().0) {
            let key = Key { parent, tokens };
            let entry = self.entries.get_or_insert_mut(key.clone(), || {
                self.last_serial += 1;
                Entry { serial: self.last_serial, used: 0, span: span.clone(), scores: Vec::new() }
            });
            if let Some(scores) = scores.next().filter(|new| detail(new) > detail(&entry.scores)) {
                entry.scores = scores.to_vec();
            }
            if entry.span.windowed.is_empty() {
                entry.span.windowed.clone_from(&span.windowed);
            } else if !span.windowed.is_empty() {
                span.windowed.clone_from(&entry.span.windowed);
            }
            (span.whole, entry.used, parent) =
                (entry.span.whole.clone(), self.clock, Parent::Entry(entry.serial));
            chain.push(key);
        }
        chain.iter().rev().for_each(|key| _ = self.entries.promote(key));
    }

    /// Frees the least recently used blocks that no sequence holds, until `most` are freed. Frees none if
    /// surely fewer than `least` are idle.
    pub fn evict(&mut self, least: usize, most: usize) {
        let idle = |span: &Span| span.blocks().filter(|block| !block.is_shared()).count();
        let is_hopeless = || {
            let cached = self.entries.iter().flat_map(|(_, entry)| entry.span.blocks());
            let sole = cached.filter(|block| !block.is_shared()).map(|_| 1);
            // A snapshot's spans may be shared with entries alone, so they all count.
            let size =
                |one: &Snapshot| one.state.len() + one.spans.iter().flat_map(Span::blocks).count();
            let mut sizes = self.snapshots.iter().filter(|one| one.is_idle()).map(size).chain(sole);
            least > 0
                && sizes
                    .try_fold(0, |sum, size| Some(sum + size).filter(|&sum| sum < least))
                    .is_some()
        };
        if most == 0 || is_hopeless() {
            return;
        }
        let (mut freed, mut gone, snapshots) = (0, Vec::new(), self.snapshots.len());
        let mut entries = self.entries.iter_mut().rev().peekable();
        while freed < most {
            let next = entries.peek().map_or(u64::MAX, |(_, entry)| entry.used);
            // A snapshot goes before the entries that it was last used with, since it may hold their blocks.
            let oldest = self
                .snapshots
                .iter()
                .position(Snapshot::is_idle)
                .filter(|&at| self.snapshots[at].used <= next);
            if let Some(snapshot) = oldest.and_then(|at| self.snapshots.remove(at)) {
                freed += snapshot.state.len() + snapshot.spans.iter().map(idle).sum::<usize>();
                continue;
            }
            let Some((key, Entry { span, .. })) = entries.next() else { break };
            freed += idle(span);
            if !span.whole.is_shared() {
                gone.push(key.clone());
            } else if !span.windowed.iter().any(Block::is_shared) {
                span.windowed.clear();
            }
        }
        gone.iter().for_each(|key| _ = self.entries.pop(key));
        // An entry that was passed over may have been held only by a snapshot that has gone since.
        if freed < most && self.snapshots.len() < snapshots {
            self.evict(least.saturating_sub(freed), most - freed);
        }
    }
}

/// The alternatives per Token in a block's `scores`. `None` if the block is unscored.
fn detail(scores: &[TokenLogprob]) -> Option<usize> {
    scores.last().map(|score| score.alternatives.len())
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::generate::scheduler::blocks::BlockPool;

    /// One block of each of the `fills`.
    fn tokens(fills: &[u32]) -> Vec<u32> {
        fills.iter().flat_map(|&fill| [fill; BLOCK_SIZE]).collect()
    }

    fn store(prefixes: &mut PrefixCache, pool: &BlockPool, fills: &[u32]) -> KvCache {
        let (tokens, mut cache) = (tokens(fills), KvCache::default());
        assert!(pool.grow(&mut cache, tokens.len()));
        cache.commit(tokens.len());
        prefixes.publish(Scope::default(), &tokens, &[], &mut cache);
        cache
    }

    fn hits(prefixes: &mut PrefixCache, fills: &[u32]) -> usize {
        prefixes.lookup(Scope::default(), &tokens(fills)).cache.len() / BLOCK_SIZE
    }

    #[test]
    fn a_hit_needs_the_same_tokens_from_the_start() {
        let (mut prefixes, pool) =
            (PrefixCache::new(Default::default()), BlockPool::new(8, Default::default()));
        store(&mut prefixes, &pool, &[1, 2, 3]);
        store(&mut prefixes, &pool, &[1, 2, 4]);
        assert_eq!(pool.free(), 4, "the common blocks are kept once");
        assert_eq!(hits(&mut prefixes, &[1, 2, 4, 5]), 3);
        assert_eq!(hits(&mut prefixes, &[1, 3]), 1);
        assert_eq!(hits(&mut prefixes, &[2, 3]), 0);
        assert_eq!(
            prefixes.lookup(Scope::default(), &tokens(&[1, 2])[..31]).cache.len(),
            BLOCK_SIZE
        );
    }

    #[test]
    fn the_least_recently_used_idle_blocks_go_first_and_from_the_end() {
        let (mut prefixes, pool) =
            (PrefixCache::new(Default::default()), BlockPool::new(9, Default::default()));
        let held = store(&mut prefixes, &pool, &[1]);
        store(&mut prefixes, &pool, &[2, 2]);
        store(&mut prefixes, &pool, &[3, 3]);
        store(&mut prefixes, &pool, &[2, 2]);
        let left =
            |prefixes: &mut _| [&[1][..], &[2, 2], &[3, 3]].map(|fills| hits(prefixes, fills));

        prefixes.evict(1, 1);
        assert_eq!(left(&mut prefixes), [1, 2, 1]);
        prefixes.evict(4, 4);
        assert_eq!(left(&mut prefixes), [1, 2, 1], "four cannot be freed, so none is");
        prefixes.evict(2, 2);
        assert_eq!(left(&mut prefixes), [1, 1, 0]);
        drop((held, prefixes));
        assert_eq!(pool.free(), 9);
    }
}
