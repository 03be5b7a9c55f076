//! The prefix cache: full blocks of earlier sequences, found again by their Tokens.

use lru::LruCache;

use super::blocks::{Block, KvCache};
use crate::generate::event::TokenLogprob;
use crate::generate::validate::Scope;
use crate::ops::BLOCK_SIZE;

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
    block: Block,
    /// One logprob per Token of the block, or empty if they were not scored.
    scores: Vec<TokenLogprob>,
}

/// A parent is always more recently used than its children, so chains are evicted from their ends.
pub(super) struct PrefixCache {
    entries: LruCache<Key, Entry>,
    last_serial: u64,
}

impl PrefixCache {
    pub fn new() -> Self {
        Self { entries: LruCache::unbounded(), last_serial: 0 }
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

    /// A KV Cache that shares the longest cached prefix of `tokens`.
    pub fn lookup(&self, scope: Scope, tokens: &[u32]) -> KvCache {
        KvCache::sharing(self.chain(scope, tokens).map(|entry| entry.block.clone()).collect())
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
        for (block, &tokens) in cache.full_blocks().iter_mut().zip(tokens.as_chunks().0) {
            let key = Key { parent, tokens };
            let entry = self.entries.get_or_insert_mut(key.clone(), || {
                self.last_serial += 1;
                Entry { serial: self.last_serial, block: block.clone(), scores: Vec::new() }
            });
            if let Some(scores) = scores.next().filter(|new| detail(new) > detail(&entry.scores)) {
                entry.scores = scores.to_vec();
            }
            (*block, parent) = (entry.block.clone(), Parent::Entry(entry.serial));
            chain.push(key);
        }
        chain.iter().rev().for_each(|key| _ = self.entries.promote(key));
    }

    /// Frees up to `most` least recently used blocks that no sequence holds, or none if fewer than
    /// `least` are idle.
    pub fn evict(&mut self, least: usize, most: usize) {
        let idle = self.entries.iter().rev().filter(|(_, entry)| !entry.block.is_shared());
        let oldest: Vec<Key> = idle.map(|(key, _)| key.clone()).take(most).collect();
        if oldest.len() >= least {
            oldest.iter().for_each(|key| _ = self.entries.pop(key));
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

    fn hits(prefixes: &PrefixCache, fills: &[u32]) -> usize {
        prefixes.lookup(Scope::default(), &tokens(fills)).len() / BLOCK_SIZE
    }

    #[test]
    fn a_hit_needs_the_same_tokens_from_the_start() {
        let (mut prefixes, pool) = (PrefixCache::new(), BlockPool::new(8));
        store(&mut prefixes, &pool, &[1, 2, 3]);
        store(&mut prefixes, &pool, &[1, 2, 4]);
        assert_eq!(pool.free(), 4, "the common blocks are kept once");
        assert_eq!(hits(&prefixes, &[1, 2, 4, 5]), 3);
        assert_eq!(hits(&prefixes, &[1, 3]), 1);
        assert_eq!(hits(&prefixes, &[2, 3]), 0);
        assert_eq!(prefixes.lookup(Scope::default(), &tokens(&[1, 2])[..31]).len(), BLOCK_SIZE);
    }

    #[test]
    fn the_least_recently_used_idle_blocks_go_first_and_from_the_end() {
        let (mut prefixes, pool) = (PrefixCache::new(), BlockPool::new(9));
        let held = store(&mut prefixes, &pool, &[1]);
        store(&mut prefixes, &pool, &[2, 2]);
        store(&mut prefixes, &pool, &[3, 3]);
        store(&mut prefixes, &pool, &[2, 2]);
        let left = |prefixes: &_| [&[1][..], &[2, 2], &[3, 3]].map(|fills| hits(prefixes, fills));

        prefixes.evict(1, 1);
        assert_eq!(left(&prefixes), [1, 2, 1]);
        prefixes.evict(4, 4);
        assert_eq!(left(&prefixes), [1, 2, 1], "four cannot be freed, so none is");
        prefixes.evict(2, 2);
        assert_eq!(left(&prefixes), [1, 1, 0]);
        drop((held, prefixes));
        assert_eq!(pool.free(), 9);
    }
}
