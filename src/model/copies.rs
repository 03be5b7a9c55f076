//! Building a Model's int8 copies, a piece at a time so that a request need not wait for them all.

use std::ops::Range;

use super::{Model, Rows, memory};
use crate::{
    error::Result,
    ops::{Placement, Precision},
};

/// Positions whose hidden states show the head which dimensions are huge. One tile of the matmul.
const SAMPLES: usize = 6;

impl Model {
    /// The pieces for [`Self::build_copy`]: the head's copy, and with `drafts` the layers' too. None
    /// if the backend has no use for them, or they would not fit beside `kv_bytes` of KV Cache.
    pub(crate) fn missing_copies(&mut self, drafts: bool, kv_bytes: usize) -> Range<usize> {
        if !self.backend.has_copies() || self.precision() == Precision::Int8 {
            return 0..0;
        }
        // The copies take a little over a quarter of what the weights do.
        if memory::read().is_some_and(|memory| memory.used * 4 / 3 + kv_bytes as u64 > memory.limit)
        {
            tracing::warn!(
                "too little memory for int8 copies, so it is slower: lower --kv-cache-mb"
            );
            return 0..0;
        }
        0..1 + if drafts { self.network.layers_mut().1.len() } else { 0 }
    }

    pub(crate) fn build_copy(&mut self, piece: usize) -> Result<()> {
        if let Some(layer) = piece.checked_sub(1) {
            return self.network.layers_mut().1[layer].build_copy();
        }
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
