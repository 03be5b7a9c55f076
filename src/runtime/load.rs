//! How busy an engine is, readable without waiting for its thread.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::permits::Permits;
use crate::ops::BLOCK_SIZE;

/// How busy an engine is. The counts may lag by one pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Sequences, or an encoder's requests, that are accepted but have not started.
    pub waiting: usize,
    /// Sequences, or an encoder's requests, in the batch.
    pub running: usize,
    /// Positions in a block of the KV Cache.
    pub block_size: usize,
    /// Blocks in the KV pool. An encoder has none.
    pub blocks: usize,
    /// Blocks that running sequences hold. Blocks that only the prefix cache holds count as free.
    pub blocks_used: usize,
}

/// The counts that callers and the engine thread share.
pub(crate) struct Load {
    pub permits: Arc<Permits>,
    pub blocks: usize,
    running: AtomicUsize,
    blocks_used: AtomicUsize,
}

impl Load {
    pub fn new(permits: Arc<Permits>, blocks: usize) -> Arc<Self> {
        Arc::new(Self { permits, blocks, running: 0.into(), blocks_used: 0.into() })
    }

    pub fn publish(&self, running: usize, blocks_used: usize) {
        self.running.store(running, Relaxed);
        self.blocks_used.store(blocks_used, Relaxed);
    }

    pub fn occupancy(&self) -> Occupancy {
        let taken = self.permits.taken();
        // A sequence returns its permit a moment before the scheduler retires the sequence.
        let running = self.running.load(Relaxed).min(taken);
        Occupancy {
            waiting: taken - running,
            running,
            block_size: BLOCK_SIZE,
            blocks: self.blocks,
            blocks_used: self.blocks_used.load(Relaxed),
        }
    }
}
