//! Building a Model's low-precision copies, a piece at a time so that a request need not wait for them all.

use super::{Model, Rows, memory};
use crate::{
    error::Result,
    ops::{Placement, Precision},
};

/// Positions whose hidden states show the head which dimensions are huge. One tile of the matmul.
const SAMPLES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Piece {
    /// The head's int8 copy. It comes first; the others serve only drafts.
    Screen,
    DraftHead,
    DraftLinear(usize),
}

impl Model {
    /// What to build, in order: the screen, and with `drafts` the rest. Left out is what the backend
    /// has no use for, and what would not fit beside `kv_bytes` of KV Cache.
    pub(crate) fn missing_copies(&mut self, drafts: bool, kv_bytes: usize) -> Vec<Piece> {
        if !self.backend.has_copies() || self.precision() == Precision::Int8 {
            return Vec::new();
        }
        let mut pieces = vec![Piece::Screen];
        if drafts {
            pieces.push(Piece::DraftHead);
            pieces.extend((0..self.network.layers_mut().1.len()).map(Piece::DraftLinear));
        }
        if let Some(memory) = memory::read() {
            let spare = memory.limit.saturating_sub(memory.used + kv_bytes as u64);
            // A byte for each of the head's weights and a little more; in all, a third more than a byte a weight.
            let screen = (self.limits().vocabulary * self.limits().width * 9 / 8) as u64;
            let fitting = if spare < screen {
                0
            } else if spare < memory.used * 4 / (3 * self.weight_bytes() as u64) {
                1
            } else {
                pieces.len()
            };
            if fitting < pieces.len() {
                tracing::warn!(
                    "too little memory for the int8 copies, so it is slower: add some, or lower --kv-cache-mb"
                );
                pieces.truncate(fitting);
            }
        }
        pieces
    }

    pub(crate) fn build_copy(&mut self, piece: Piece) -> Result<()> {
        match piece {
            Piece::Screen => self.build_screen(),
            Piece::DraftHead => self.network.layers_mut().0.build_draft_copy(),
            Piece::DraftLinear(index) => self.network.layers_mut().1[index].build_copy(),
        }
    }

    fn build_screen(&mut self) -> Result<()> {
        let limits = self.limits();
        let count = SAMPLES.min(limits.context);
        let positions: Vec<u32> = (0..count as u32).collect();
        // Low ids are the frequent Tokens.
        let tokens =
            (0..count).rev().map(|at| ((limits.vocabulary - 1) >> (2 * at)) as u32).collect();
        let rows = Rows { tokens, wanted: positions.clone(), positions, ..Rows::default() };
        let mut storage = self.kv_storage(1)?;
        storage.begin(vec![Placement { positions: 0..count, blocks: vec![0] }])?;
        let samples = self.network.hidden(&rows, &mut *storage)?;
        samples.map_or(Ok(()), |samples| self.network.layers_mut().0.build_copy(&samples))
    }
}
