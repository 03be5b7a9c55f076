//! How busy an Engine is, readable without waiting for its thread.

use std::sync::{
    Arc,
    atomic::{AtomicUsize, Ordering::Relaxed},
};

use super::{Engine, sequence::Sequence};
use crate::{model::KvCache, ops::BLOCK_SIZE};

/// How busy an [`Engine`] is. The counts may lag by one pass.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub struct Occupancy {
    /// Sequences that have a place but have not started.
    pub waiting: usize,
    /// Sequences in the batch.
    pub running: usize,
    /// Positions in a block of the KV Cache.
    pub block_size: usize,
    /// Blocks in the pool.
    pub blocks: usize,
    /// Blocks that running sequences hold. Those that only the prefix cache holds count as free.
    pub blocks_used: usize,
}

/// What callers and the engine thread tell each other of the load.
#[derive(Default)]
pub(super) struct Gauges {
    running: AtomicUsize,
    blocks_used: AtomicUsize,
    promised: AtomicUsize,
}

/// Positions of the KV pool that a waiting or running sequence may need, counted until this is dropped.
pub(super) struct Promise(Arc<Gauges>, usize);

impl Drop for Promise {
    fn drop(&mut self) {
        self.0.promised.fetch_sub(self.1, Relaxed);
    }
}

impl Gauges {
    pub fn promise(self: &Arc<Self>, positions: usize) -> Promise {
        self.promised.fetch_add(positions, Relaxed);
        Promise(Arc::clone(self), positions)
    }

    pub fn promised(&self) -> usize {
        self.promised.load(Relaxed)
    }

    pub fn show(&self, running: &[Sequence]) {
        self.running.store(running.len(), Relaxed);
        let caches = running.iter().map(|sequence| &sequence.cache);
        self.blocks_used.store(KvCache::distinct_blocks(caches), Relaxed);
    }
}

impl Engine {
    /// How busy it is. This never waits.
    pub fn occupancy(&self) -> Occupancy {
        let taken = self.places_taken();
        // A sequence gives up its place a moment before the scheduler lets go of it.
        let running = self.gauges.running.load(Relaxed).min(taken);
        Occupancy {
            waiting: taken - running,
            running,
            block_size: BLOCK_SIZE,
            blocks: self.rules.pool / BLOCK_SIZE,
            blocks_used: self.gauges.blocks_used.load(Relaxed),
        }
    }

    /// The bytes in use on its GPU, by any process. `None` on the CPU.
    pub fn gpu_memory_used(&self) -> Option<u64> {
        self.gpu_memory.as_ref()?.used()
    }
}
