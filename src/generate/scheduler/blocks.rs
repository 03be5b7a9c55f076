//! The KV Cache: one pool of blocks, and each request's table into it.
//!
//! Only block numbers live here. The keys and values themselves are in the backend's storage.

use std::cell::{Cell, RefCell};
use std::ops::Range;
use std::rc::Rc;

use crate::ops::{BLOCK_SIZE, BlockDemand, RELEASED, SlotMapping, StateSlot};

#[derive(Clone)]
pub(crate) struct BlockPool(Rc<RefCell<Free>>);

struct Free {
    /// A stack, so that memory already touched is used again first.
    blocks: Vec<u32>,
    /// How many blocks at the bottom of the stack have never been used.
    untouched: usize,
    demand: BlockDemand,
}

impl BlockPool {
    pub fn new(blocks: usize, demand: BlockDemand) -> Self {
        Self(Rc::new(RefCell::new(Free {
            blocks: (0..blocks as u32).rev().collect(),
            untouched: blocks,
            demand,
        })))
    }

    pub fn free(&self) -> usize {
        self.0.borrow().blocks.len()
    }

    /// How many free blocks have never been used, and so take no memory yet.
    pub fn untouched(&self) -> usize {
        self.0.borrow().untouched
    }

    pub fn demand(&self) -> BlockDemand {
        self.0.borrow().demand
    }

    /// `None` if fewer than `count` blocks are free.
    pub fn take(&self, count: usize) -> Option<Vec<Block>> {
        let kept = self.free().checked_sub(count)?;
        let mut free = self.0.borrow_mut();
        free.untouched = free.untouched.min(kept);
        let lease = |id| Block(Rc::new(Lease { id, pool: self.clone() }));
        Some(free.blocks.drain(kept..).rev().map(lease).collect())
    }

    /// The spans that need windowed blocks if a pass may go on from the end of the `cache` to `reach`.
    fn in_window(&self, cache: &KvCache, reach: usize) -> Range<usize> {
        let (demand, end) = (self.demand(), reach.div_ceil(BLOCK_SIZE));
        if demand.windowed_tables == 0 {
            0..0
        } else {
            demand.first_seen(cache.length).min(end)..end
        }
    }

    /// How many more blocks the `cache` needs for this much `room`.
    pub fn missing(&self, cache: &KvCache, room: Extent) -> usize {
        let BlockDemand { windowed_tables, state_blocks, .. } = self.demand();
        let lacks =
            |&index: &usize| cache.spans.get(index).is_none_or(|span| span.windowed.is_empty());
        room.positions.div_ceil(BLOCK_SIZE).saturating_sub(cache.spans.len())
            + self.in_window(cache, room.reach).filter(lacks).count() * windowed_tables
            + (state_blocks - cache.state.len())
    }

    /// Gives the `cache` this much `room`. Returns false, changing nothing, if the pool has too few blocks.
    #[must_use]
    pub fn grow(&self, cache: &mut KvCache, room: impl Into<Extent>) -> bool {
        let (room, demand) = (room.into(), self.demand());
        let Some(blocks) = self.take(self.missing(cache, room)) else { return false };
        let (mut blocks, in_window) = (blocks.into_iter(), self.in_window(cache, room.reach));
        let more = room.positions.div_ceil(BLOCK_SIZE).saturating_sub(cache.spans.len());
        cache
            .spans
            .extend(blocks.by_ref().take(more).map(|whole| Span { whole, windowed: Vec::new() }));
        for span in cache.spans[in_window].iter_mut().filter(|span| span.windowed.is_empty()) {
            span.windowed.extend(blocks.by_ref().take(demand.windowed_tables));
        }
        cache.state.extend(blocks);
        cache.demand = demand;
        true
    }
}

/// The room that a sequence needs.
#[derive(Clone, Copy)]
pub(crate) struct Extent {
    pub positions: usize,
    /// How many of the `positions` the next pass can reach. Layers with a window need no blocks beyond that yet.
    pub reach: usize,
}

impl From<usize> for Extent {
    fn from(positions: usize) -> Self {
        Self { positions, reach: positions }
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
    pub fn id(&self) -> u32 {
        self.0.id
    }

    pub fn is_shared(&self) -> bool {
        Rc::strong_count(&self.0) > 1
    }
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.pool.0.borrow_mut().blocks.push(self.id);
    }
}

/// The blocks of 16 consecutive positions.
#[derive(Clone)]
pub(crate) struct Span {
    /// The block of the layers that see all positions.
    pub whole: Block,
    /// One for each windowed table, or none while no pass can see these positions through a window.
    pub windowed: Vec<Block>,
}

impl Span {
    pub fn blocks(&self) -> impl Iterator<Item = &Block> {
        [&self.whole].into_iter().chain(&self.windowed)
    }
}

/// One request's keys and values, and its recurrent state.
#[derive(Default)]
pub(crate) struct KvCache {
    pub(super) spans: Vec<Span>,
    length: usize,
    pub(super) state: Vec<Block>,
    /// How many Tokens the stored state has taken in: see [`StateSlot`]. A draft pass moves it too.
    settled: Cell<usize>,
    demand: BlockDemand,
}

impl KvCache {
    /// A cache of `length` positions that starts with `spans` that are already full. Once it has grown, any state
    /// and any partly filled block must be copied into it.
    pub fn resuming(spans: Vec<Span>, length: usize, settled: usize) -> Self {
        Self { length, spans, settled: settled.into(), ..Self::default() }
    }

    /// How many positions are committed.
    pub fn len(&self) -> usize {
        self.length
    }

    /// How many positions it has room for.
    pub fn capacity(&self) -> usize {
        self.spans.len() * BLOCK_SIZE
    }

    /// Releases the blocks beyond the first `positions`.
    pub fn shrink(&mut self, positions: usize) {
        self.spans.truncate(positions.div_ceil(BLOCK_SIZE));
    }

    /// Marks the keys and values of the first `length` positions as valid.
    pub fn commit(&mut self, length: usize) {
        self.length = length;
    }

    pub fn settled(&self) -> usize {
        self.settled.get()
    }

    /// Notes that a pass has moved the state to this `position`.
    pub fn settle(&self, position: usize) {
        self.settled.set(position.min(self.length));
    }

    /// Gives up a state that a failed pass may have left half moved.
    pub fn drop_state(&mut self) {
        self.state.clear();
    }

    /// Releases the windowed blocks that no later position sees.
    pub fn leave_windows(&mut self) {
        let passed = self.spans.iter_mut().take(self.demand.first_seen(self.length)).rev();
        passed.take_while(|span| !span.windowed.is_empty()).for_each(|span| span.windowed.clear());
    }

    /// The spans that are full and committed. They never change again, so they may be shared.
    pub fn full_spans(&mut self) -> &mut [Span] {
        &mut self.spans[..self.length / BLOCK_SIZE]
    }

    /// The blocks that the next pass changes although they are not empty: the state's, and a partly filled span's.
    pub(super) fn resumed_blocks(&self) -> impl Iterator<Item = &Block> {
        let partial = self.spans.get(self.length / BLOCK_SIZE);
        self.state.iter().chain(partial.into_iter().flat_map(Span::blocks))
    }

    /// How many distinct blocks the `caches` hold.
    pub fn distinct_blocks<'a>(caches: impl Iterator<Item = &'a Self>) -> usize {
        let blocks =
            caches.flat_map(|cache| cache.spans.iter().flat_map(Span::blocks).chain(&cache.state));
        let mut ids = Vec::from_iter(blocks.map(Block::id));
        ids.sort_unstable();
        ids.dedup();
        ids.len()
    }

    /// Where a pass puts these `positions`. The pass moves the state to the position `settle`.
    pub fn slots(&self, positions: Range<usize>, settle: usize) -> SlotMapping {
        let windowed = |table: usize| {
            self.spans
                .iter()
                .map(|span| span.windowed.get(table).map_or(RELEASED, Block::id))
                .collect()
        };
        SlotMapping {
            stored_later: 0,
            positions,
            blocks: self.spans.iter().map(|span| span.whole.id()).collect(),
            windowed: (0..self.demand.windowed_tables).map(windowed).collect(),
            state: StateSlot {
                blocks: self.state.iter().map(Block::id).collect(),
                from: self.settled(),
                to: settle,
            },
        }
    }
}
