//! The KV Cache: one pool of blocks, and each request's table into it.
//!
//! Only block numbers live here. The keys and values themselves are in the backend's storage.

use std::cell::RefCell;
use std::rc::Rc;

use crate::ops::BLOCK_SIZE;

#[derive(Clone)]
pub(crate) struct BlockPool(Rc<RefCell<Free>>);

struct Free {
    /// A stack, so that memory already touched is used again first.
    blocks: Vec<u32>,
    /// How many blocks at the bottom of the stack have never been used.
    untouched: usize,
}

impl BlockPool {
    pub fn new(blocks: usize) -> Self {
        Self(Rc::new(RefCell::new(Free {
            blocks: (0..blocks as u32).rev().collect(),
            untouched: blocks,
        })))
    }

    pub fn free(&self) -> usize {
        self.0.borrow().blocks.len()
    }

    /// How many free blocks have never been used, and so take no memory yet.
    pub fn untouched(&self) -> usize {
        self.0.borrow().untouched
    }

    /// Gives `cache` room for `positions`. Returns false, changing nothing, if the pool has too few blocks.
    #[must_use]
    pub fn grow(&self, cache: &mut KvCache, positions: usize) -> bool {
        let Some(kept) = self.free().checked_sub(cache.missing(positions)) else { return false };
        let mut free = self.0.borrow_mut();
        free.untouched = free.untouched.min(kept);
        let lease = |id| Block(Rc::new(Lease { id, pool: self.clone() }));
        cache.blocks.extend(free.blocks.drain(kept..).rev().map(lease));
        true
    }
}

/// A reference-counted block, which returns to its pool when the last reference is dropped.
#[derive(Clone)]
pub(crate) struct Block(Rc<Lease>);

struct Lease {
    id: u32,
    pool: BlockPool,
}

impl Block {
    pub fn is_shared(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.0.borrow_mut().blocks.push(self.id);
    }
}

/// One request's keys and values.
#[derive(Default)]
pub(crate) struct KvCache {
    blocks: Vec<Block>,
    length: usize,
}

impl KvCache {
    /// A cache that starts with blocks that are already full.
    pub fn sharing(blocks: Vec<Block>) -> Self {
        Self { length: blocks.len() * BLOCK_SIZE, blocks }
    }

    /// How many positions are committed.
    pub fn len(&self) -> usize {
        self.length
    }

    /// How many more blocks it needs to hold `positions`.
    pub fn missing(&self, positions: usize) -> usize {
        positions.div_ceil(BLOCK_SIZE).saturating_sub(self.blocks.len())
    }

    /// How many positions it has room for.
    pub fn capacity(&self) -> usize {
        self.blocks.len() * BLOCK_SIZE
    }

    /// Releases the blocks beyond the first `positions`.
    pub fn shrink(&mut self, positions: usize) {
        self.blocks.truncate(positions.div_ceil(BLOCK_SIZE));
    }

    /// Marks the keys and values of the first `length` positions as valid.
    pub fn commit(&mut self, length: usize) {
        self.length = length;
    }

    /// The blocks that are full and committed. They never change again, so they may be shared.
    pub fn full_blocks(&mut self) -> &mut [Block] {
        &mut self.blocks[..self.length / BLOCK_SIZE]
    }

    /// How many distinct blocks the `caches` hold.
    pub fn distinct_blocks<'a>(caches: impl Iterator<Item = &'a Self>) -> usize {
        let mut ids: Vec<u32> =
            caches.flat_map(|cache| &cache.blocks).map(|block| block.0.id).collect();
        ids.sort_unstable();
        ids.dedup();
        ids.len()
    }

    /// The block numbers, in the order of their positions.
    pub fn block_table(&self) -> Vec<u32> {
        self.blocks.iter().map(|block| block.0.id).collect()
    }
}
