//! The KV blocks of an encoder's texts.
//!
//! A block holds one layer's keys and values. A text's layers overwrite the same few blocks, since nothing reads a
//! layer's keys again. Only a prefix that texts share has blocks for every layer.

use std::sync::{Arc, Mutex, PoisonError};

use crate::model::KvNeeds;
use crate::ops::{BLOCK_SIZE, SlotMapping, StateSlot};

/// The positions of all shared prefixes together.
pub(super) const SHARED_POSITIONS: usize = 2048;

/// The most texts in a pass if each has a recurrent state, which can take tens of MB.
const TEXTS_WITH_STATES: usize = 8;

type FreeList = Arc<Mutex<Vec<u32>>>;

/// Blocks that go back to the pool on drop.
pub(super) struct Lease {
    blocks: Vec<u32>,
    free: FreeList,
}

impl Drop for Lease {
    fn drop(&mut self) {
        self.free.lock().unwrap_or_else(PoisonError::into_inner).extend(self.blocks.iter().rev());
    }
}

/// The keys and values of the Tokens with which all of a request's texts start.
pub(super) struct Prefix {
    /// A whole number of blocks.
    pub length: usize,
    /// False until the text that writes the blocks has finished.
    pub is_computed: bool,
    /// `[table][block]`.
    blocks: Lease,
}

/// Has room for one pass, one long text of each [`size_class`](Self::size_class), and the shared prefixes.
pub(super) struct BlockPool {
    needs: KvNeeds,
    /// The Token budget of a pass.
    pub pass_rows: usize,
    longest: usize,
    pub capacity: usize,
    free: FreeList,
}

impl BlockPool {
    pub fn new(needs: KvNeeds, pass_rows: usize, longest: usize) -> Self {
        let mut pool = Self { needs, pass_rows, longest, capacity: 0, free: FreeList::default() };
        let long = (0..).map(|class| longest >> class).take_while(|&length| length > pass_rows);
        // A pass takes the most blocks if each of its texts has one Token.
        pool.capacity = pool.most_texts() * pool.blocks_for(1)
            + pool.lanes() * pass_rows.div_ceil(BLOCK_SIZE)
            + long.map(|length| pool.blocks_for(length)).sum::<usize>()
            + pool.most_shared() / BLOCK_SIZE * pool.needs.lanes.len();
        pool.free = Arc::new(Mutex::new((0..pool.capacity as u32).rev().collect()));
        pool
    }

    pub fn most_texts(&self) -> usize {
        if self.needs.state_blocks > 0 { TEXTS_WITH_STATES } else { self.pass_rows }
    }

    pub fn most_shared(&self) -> usize {
        if self.needs.shares_prefixes { SHARED_POSITIONS } else { 0 }
    }

    /// Texts of one class are within a factor of two in their number of `rows`.
    pub fn size_class(&self, rows: usize) -> u32 {
        (self.longest / rows).ilog2()
    }

    /// See [`KvNeeds::lanes`].
    fn lanes(&self) -> usize {
        self.needs.lanes.iter().max().map_or(1, |last| last + 1)
    }

    fn blocks_for(&self, rows: usize) -> usize {
        self.lanes() * rows.div_ceil(BLOCK_SIZE) + self.needs.state_blocks
    }

    fn take(&self, count: usize) -> Lease {
        let mut free = self.free.lock().unwrap_or_else(PoisonError::into_inner);
        let rest =
            free.len().checked_sub(count).expect("the scheduler stays within the pool's room");
        Lease { blocks: free.drain(rest..).rev().collect(), free: Arc::clone(&self.free) }
    }

    pub fn prefix(&self, length: usize) -> Prefix {
        Prefix {
            length,
            is_computed: false,
            blocks: self.take(length / BLOCK_SIZE * self.needs.lanes.len()),
        }
    }

    /// The slots of a text of `length` Tokens. The text skips a `prefix` that is computed, and otherwise computes it.
    pub fn place(&self, length: usize, prefix: Option<&Prefix>) -> (SlotMapping, Lease) {
        let (shared, prefix_blocks) =
            prefix.map_or((0, &[][..]), |prefix| (prefix.length, &prefix.blocks.blocks));
        let (lease, kept, own) = (
            self.take(self.blocks_for(length - shared)),
            shared / BLOCK_SIZE,
            (length - shared).div_ceil(BLOCK_SIZE),
        );
        let table = |(index, lane): (usize, &usize)| {
            [&prefix_blocks[index * kept..][..kept], &lease.blocks[lane * own..][..own]].concat()
        };
        let mut tables = self.needs.lanes.iter().enumerate().map(table);
        let slots = SlotMapping {
            positions: prefix.filter(|prefix| prefix.is_computed).map_or(0, |_| shared)..length,
            stored_later: 0,
            // A Model without attention has a table all the same.
            blocks: tables.next().unwrap_or_else(|| lease.blocks[..own].into()),
            windowed: tables.collect(),
            state: StateSlot {
                blocks: lease.blocks[self.lanes() * own..].into(),
                from: 0,
                to: length,
            },
        };
        (slots, lease)
    }
}
