//! How busy an Engine is, readable without waiting for its thread.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use super::options::EngineOptions;
use super::scheduler::blocks::KvCache;
use super::wakeup::Wakeup;
use crate::ops::BLOCK_SIZE;
use crate::runtime::{Place, Places};

/// How busy an [`Engine`](super::Engine) is. The counts may lag by one pass.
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

/// A place in the batch or the queue. A [`Batch`](super::Batch) hands it from one sequence to the next.
pub(super) type QueuePermit = Arc<Place>;

/// Positions of the KV pool that a waiting or running sequence may need, counted until this is dropped.
pub(super) struct KvReservation(Arc<Load>, usize);

impl KvReservation {
    /// The wakeup of the Engine that the positions are in.
    pub fn wakeup(&self) -> &Wakeup {
        &self.0.wakeup
    }
}

impl Drop for KvReservation {
    fn drop(&mut self) {
        self.0.reserved.fetch_sub(self.1, Relaxed);
    }
}

/// What callers and the engine thread tell each other of the load.
pub(super) struct Load {
    max_batch: usize,
    pub places: Arc<Places>,
    pub wakeup: Wakeup,
    blocks: usize,
    running: AtomicUsize,
    blocks_used: AtomicUsize,
    reserved: AtomicUsize,
}

impl Load {
    pub fn new(options: &EngineOptions, blocks: usize) -> Arc<Self> {
        let (max_batch, places) =
            (options.max_batch, Places::new(options.max_batch + options.max_queue));
        let [running, blocks_used, reserved] = Default::default();
        let wakeup = Wakeup::default();
        Arc::new(Self { max_batch, places, wakeup, blocks, running, blocks_used, reserved })
    }

    pub fn reserve(self: &Arc<Self>, positions: usize) -> KvReservation {
        self.reserved.fetch_add(positions, Relaxed);
        KvReservation(Arc::clone(self), positions)
    }

    /// Whether half of the batch and half of the KV pool stay free beside so many more `positions`.
    pub fn stays_half_free(&self, positions: usize) -> bool {
        self.places.taken() < self.max_batch / 2
            && self.reserved.load(Relaxed) + positions <= self.blocks * BLOCK_SIZE / 2
    }

    /// Takes the caches of the running sequences.
    pub fn show<'a>(&self, caches: impl ExactSizeIterator<Item = &'a KvCache>) {
        self.running.store(caches.len(), Relaxed);
        self.blocks_used.store(KvCache::distinct_blocks(caches), Relaxed);
    }

    pub fn occupancy(&self) -> Occupancy {
        let taken = self.places.taken();
        // A sequence gives up its place a moment before the scheduler lets go of it.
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
