//! What the pool's blocks hold. All blocks have one size, so any block can serve any purpose.
//!
//! Table 0 of a sequence has a block for every 16 positions, with the keys and values of the layers that see
//! all positions. Layers with a sliding window share further tables, whose early blocks can be given
//! back. The state of the recurrent layers takes a fixed number of blocks.

use std::sync::Arc;

use super::recurrence::{Recurrence, RecurrentKind};
use super::{BLOCK_SIZE, Format, KvShape, RelativeBias};

/// The channels in one panel of a ring, which is `[ring row][channel]`.
pub(crate) const RING_PANEL: usize = 64;

/// The value dimensions in one panel of a delta net's state, which is `[key dimension][value dimension]`.
pub(crate) const STATE_PANEL: usize = 32;

/// If every layer has a window, one in this many keeps all its positions anyway: the prefix cache
/// finds a span by its block of table 0, which would otherwise be empty.
const KEPT_OF_ALL_WINDOWED: usize = 8;

/// Sizes are in words of 32 bits.
#[derive(Clone, Debug)]
pub(crate) struct CacheLayout {
    pub block_words: usize,
    /// One for each layer that stores keys and values.
    pub kv: Vec<KvRegion>,
    /// One for each recurrent layer.
    pub states: Vec<StateRegion>,
    pub demand: BlockDemand,
    pub bias: Option<Arc<RelativeBias>>,
}

/// What a sequence needs beside table 0.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) struct BlockDemand {
    /// Tables beyond table 0. They are for layers with a window, except in a layout [`by_layer`](CacheLayout::by_layer).
    pub windowed_tables: usize,
    /// The longest window of the layers in those tables.
    pub window: usize,
    pub state_blocks: usize,
}

/// Where one layer's keys and values are: in the blocks of which table, and where in each.
#[derive(Clone, Copy, Debug)]
pub(crate) struct KvRegion {
    pub shape: KvShape,
    pub table: usize,
    pub offset: usize,
    pub words: usize,
}

#[derive(Clone, Debug)]
pub(crate) struct StateRegion {
    pub layer: Arc<Recurrence>,
    pub ring: Panels,
    /// A delta net's panels, head by head.
    pub state: Panels,
}

/// Panels of equal size in a sequence's state blocks. None crosses the end of a block.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Panels {
    /// Where the panels start, counted in panels of this size: with 12 to a block, 14 is the third of the second block.
    pub first: usize,
    pub per_block: usize,
    pub words: usize,
}

impl Panels {
    /// Which of the state blocks has a `panel`, and at what offset.
    pub fn locate(self, panel: usize) -> (usize, usize) {
        let index = self.first + panel;
        (index / self.per_block, index % self.per_block * self.words)
    }

    /// Places `count` panels from the word `next` on, and moves `next` past them.
    fn place(next: &mut usize, block_words: usize, (count, words): (usize, usize)) -> Self {
        let per_block = block_words / words;
        let first =
            *next / block_words * per_block + (*next % block_words).div_ceil(words).min(per_block);
        let panels = Self { first, per_block, words };
        if count > 0 {
            let (block, offset) = panels.locate(count - 1);
            *next = block * block_words + offset + words;
        }
        panels
    }
}

/// The count and the size of a layer's ring panels, and of its state panels.
fn panel_sizes(layer: &Recurrence) -> [(usize, usize); 2] {
    let shape = layer.shape;
    let state = match shape.kind {
        RecurrentKind::ShortConvolution { .. } => (0, STATE_PANEL),
        RecurrentKind::GatedDelta(delta) => (
            delta.value_heads * delta.value_size.div_ceil(STATE_PANEL),
            delta.key_size * STATE_PANEL,
        ),
    };
    [(shape.channels().div_ceil(RING_PANEL), shape.ring_rows() * RING_PANEL), state]
}

impl CacheLayout {
    /// `layers` store keys and values in this `format`. Each has a window if older positions may be dropped.
    pub fn new(
        layers: &[(KvShape, Option<usize>)],
        recurrent: &[Arc<Recurrence>],
        format: Format,
    ) -> Self {
        let all_slide = layers.iter().all(|(_, window)| window.is_some());
        let kept = if all_slide { layers.len().div_ceil(KEPT_OF_ALL_WINDOWED) } else { 0 };
        let window = |index: usize| layers[index].1.filter(|_| index >= kept);
        let words = |index: usize| layers[index].0.layer_bytes(format) / size_of::<u32>();
        let whole: usize = (0..layers.len()).filter(|&at| window(at).is_none()).map(words).sum();
        let panels = recurrent.iter().flat_map(|layer| panel_sizes(layer)).map(|(_, words)| words);
        let block_words = (0..layers.len()).map(words).chain(panels).fold(whole, usize::max);

        let (mut demand, mut kv) = (BlockDemand::default(), Vec::new());
        let (mut whole_end, mut windowed_end) = (0, block_words);
        for (index, &(shape, _)) in layers.iter().enumerate() {
            let (words, mut table, mut end) = (words(index), 0, &mut whole_end);
            if let Some(window) = window(index) {
                if windowed_end + words > block_words {
                    (demand.windowed_tables, windowed_end) = (demand.windowed_tables + 1, 0);
                }
                demand.window = demand.window.max(window);
                (table, end) = (demand.windowed_tables, &mut windowed_end);
            }
            kv.push(KvRegion { shape, table, offset: *end, words });
            *end += words;
        }

        Self::with_states(block_words, kv, demand, recurrent)
    }

    /// A table for each of the `layers`, with one layer in a block. Tables may then list the same block, which
    /// each layer overwrites in turn: that suits keys and values that no later pass reads.
    pub fn by_layer(layers: &[KvShape], recurrent: &[Arc<Recurrence>], format: Format) -> Self {
        let region = |(table, &shape): (usize, &KvShape)| KvRegion {
            shape,
            table,
            offset: 0,
            words: shape.layer_bytes(format) / size_of::<u32>(),
        };
        let kv = Vec::from_iter(layers.iter().enumerate().map(region));
        let panels = recurrent.iter().flat_map(|layer| panel_sizes(layer)).map(|(_, words)| words);
        let block_words = kv.iter().map(|region| region.words).chain(panels).fold(0, usize::max);
        let demand =
            BlockDemand { windowed_tables: kv.len().saturating_sub(1), ..BlockDemand::default() };
        Self::with_states(block_words, kv, demand, recurrent)
    }

    fn with_states(
        block_words: usize,
        kv: Vec<KvRegion>,
        mut demand: BlockDemand,
        recurrent: &[Arc<Recurrence>],
    ) -> Self {
        let mut next = 0;
        let region = |layer: &Arc<Recurrence>| {
            let [ring, state] =
                panel_sizes(layer).map(|sizes| Panels::place(&mut next, block_words, sizes));
            StateRegion { layer: Arc::clone(layer), ring, state }
        };
        let states = recurrent.iter().map(region).collect();
        demand.state_blocks = next.div_ceil(block_words);
        Self { block_words, kv, states, demand, bias: None }
    }

    pub fn block_bytes(&self) -> usize {
        self.block_words * size_of::<u32>()
    }
}

impl BlockDemand {
    /// The most blocks that a sequence of `length` positions holds, if a pass has up to `reach` of them.
    pub fn blocks_for(self, length: usize, reach: usize) -> usize {
        let spans = length.div_ceil(BLOCK_SIZE);
        let in_window = spans.min((self.window + reach).div_ceil(BLOCK_SIZE) + 1);
        spans + self.windowed_tables * in_window + self.state_blocks
    }

    /// The longest sequence that `blocks` hold. The inverse of [`blocks_for`](Self::blocks_for).
    pub fn longest(self, blocks: usize, reach: usize) -> usize {
        let left = blocks.saturating_sub(self.state_blocks);
        let windowed = self.windowed_tables * ((self.window + reach).div_ceil(BLOCK_SIZE) + 1);
        (left / (1 + self.windowed_tables)).max(left.saturating_sub(windowed)) * BLOCK_SIZE
    }

    /// The first block of a windowed table that the position `next` and later ones can see.
    pub fn first_seen(self, next: usize) -> usize {
        (next + 1).saturating_sub(self.window) / BLOCK_SIZE
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn windowed_layers_fill_blocks_of_the_size_that_the_others_need() {
        let shape = |head_size| KvShape { layers: 1, heads: 8, kv_heads: 1, head_size };
        let (full, sliding) = ((shape(512), None), (shape(256), Some(512)));
        let layers = [sliding, sliding, sliding, sliding, full].repeat(3);
        let CacheLayout { demand, kv, .. } = CacheLayout::new(&layers, &[], Format::F32);
        assert_eq!(demand, BlockDemand { windowed_tables: 2, window: 512, state_blocks: 0 });
        assert_eq!(
            [3, 4, 7].map(|at| (kv[at].table, kv[at].offset)),
            [(1, 24_576), (0, 0), (2, 0)]
        );
        assert_eq!(demand.blocks_for(16_000, 144), 1000 + 2 * 42);
        for blocks in 0..400 {
            let longest = demand.longest(blocks, 144);
            assert!(demand.blocks_for(longest, 144) <= blocks);
            assert!(demand.blocks_for(longest + 1, 144) > blocks);
        }
    }
}
