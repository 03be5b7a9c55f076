//! The KV Cache: one pool of blocks, and each request's table into it.

use std::{cell::RefCell, ops::Range, rc::Rc};

use crate::ops::{Attention, BLOCK_SIZE, Placement};

type FreeList = Rc<RefCell<Vec<u32>>>;

/// The keys and values of all requests.
pub(crate) struct KvPool {
    storage: Box<dyn Attention>,
    /// A stack, so that memory already touched is used again first.
    free: FreeList,
}

impl KvPool {
    pub(super) fn new(storage: Box<dyn Attention>, blocks: usize) -> Self {
        Self { storage, free: Rc::new(RefCell::new((0..blocks as u32).rev().collect())) }
    }

    pub(super) fn attention(&mut self) -> &mut dyn Attention {
        &mut *self.storage
    }

    /// Gives `cache` room for `positions`, if the pool has enough.
    #[must_use]
    pub fn grow(&self, cache: &mut KvCache, positions: usize) -> bool {
        let missing = positions.div_ceil(BLOCK_SIZE).saturating_sub(cache.blocks.len());
        let mut free = self.free.borrow_mut();
        let Some(kept) = free.len().checked_sub(missing) else { return false };
        let taken = free.drain(kept..).rev();
        cache.blocks.extend(taken.map(|id| Block { id, home: Rc::clone(&self.free) }));
        true
    }
}

/// A block of the pool, returned when dropped.
struct Block {
    id: u32,
    home: FreeList,
}

impl Drop for Block {
    fn drop(&mut self) {
        self.home.borrow_mut().push(self.id);
    }
}

/// One request's keys and values.
#[derive(Default)]
pub(crate) struct KvCache {
    blocks: Vec<Block>,
    length: usize,
}

impl KvCache {
    /// How many positions are committed.
    pub fn len(&self) -> usize {
        self.length
    }

    /// Declares the first `length` positions written and right.
    pub fn commit(&mut self, length: usize) {
        self.length = length;
    }

    pub(super) fn placement(&self, positions: Range<usize>) -> Placement {
        Placement { positions, blocks: self.blocks.iter().map(|block| block.id).collect() }
    }
}
