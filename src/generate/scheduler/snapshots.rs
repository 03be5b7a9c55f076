//! Snapshots of recurrent states. A cached prefix can be resumed only where the state is known.

use super::blocks::{Block, KvCache, Span};
use crate::ops::BLOCK_SIZE;

/// A sequence's state, which serves any length from its settled position to the end of its `tokens`.
pub(super) struct Snapshot {
    /// The serial number of the prefix cache's entry for the last whole block before the settled position.
    pub parent: u64,
    /// When the snapshot was last used, on the prefix cache's clock.
    pub used: u64,
    pub settled: usize,
    /// The Tokens after that block, and their blocks.
    pub tokens: Vec<u32>,
    pub spans: Vec<Span>,
    pub state: Vec<Block>,
}

impl Snapshot {
    /// Whether no copy from the state, or into it, is still to be made.
    pub fn is_idle(&self) -> bool {
        !self.state[0].is_shared()
    }

    /// How many whole blocks come before the snapshot's own.
    pub fn depth(&self) -> usize {
        self.settled / BLOCK_SIZE
    }

    /// How many of `tokens`, which begin with the blocks before the snapshot, it can supply.
    pub fn serves(&self, tokens: &[u32]) -> Option<usize> {
        let start = self.depth() * BLOCK_SIZE;
        Some(start + common_length(&tokens[start..], &self.tokens))
            .filter(|&length| length >= self.settled)
    }
}

/// What a sequence starts from.
#[derive(Default)]
pub(super) struct Hit {
    pub cache: KvCache,
    /// Blocks that the sequence will write to, so that it needs copies: a snapshot's state, and then the blocks
    /// of the position at which the sequence goes on, if they are partly filled.
    pub to_copy: Vec<Block>,
    /// How far the Tokens equal an earlier sequence's, in whole blocks.
    pub matched: usize,
}

pub(super) fn common_length(a: &[u32], b: &[u32]) -> usize {
    a.iter().zip(b).take_while(|(a, b)| a == b).count()
}
