//! The interface to the paged KV store, and to one forward pass over it.

use std::ops::Range;

use candle_core::Tensor;

use super::Format;
use crate::error::Result;

/// Positions in one block of the KV Cache.
pub(crate) const BLOCK_SIZE: usize = 16;

/// The keys and values of every block in the pool.
pub(crate) trait KvStore {
    /// Starts a pass whose rows are the `sequences`' new positions, one sequence after another.
    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>>;
}

/// One forward pass, which knows which rows belong to which sequence.
pub(crate) trait Pass {
    /// Declares every host input of the layers. They must then get these same slices, matched by address.
    fn declare(&mut self, _inputs: &[HostInput]) {}

    /// After [`declare`](Self::declare), replays on this pass's inputs what an earlier pass of the same
    /// shape did up to [`remember`](Self::remember), and returns `rows` hidden states. `None` if
    /// nothing is recorded. Indices are not checked again, so every declared index must be in range.
    fn recall(&mut self, _rows: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn remember(&mut self, _hidden: &Tensor) -> Result<()> {
        Ok(())
    }

    /// Copies an activation to the host, row-major.
    fn read(&mut self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(x.flatten_all()?.to_vec1()?)
    }

    /// An activation with the shape of `like`, and these `values`.
    fn write(&mut self, values: Vec<f32>, like: &Tensor) -> Result<Tensor> {
        Ok(Tensor::from_vec(values, like.shape(), like.device())?)
    }

    /// Stores the keys and values in `qkv` (`[tokens, qkv_width]`) and attends with its queries.
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor>;

    /// `x × scale`, added to `onto` if there is one.
    fn add_scaled(&mut self, x: &Tensor, scale: f32, onto: Option<&Tensor>) -> Result<Tensor>;

    /// Lets attention skip positions that had little weight earlier. Only for draft passes.
    fn allow_rough(&mut self) {}

    /// Gathers these `rows` of `x`. There must be at least one.
    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor>;

    /// Runs any work that the backend deferred and the head has not already forced.
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Host input: `rows` equal rows of `u32`, holding ids or the bits of floats.
#[cfg_attr(not(any(feature = "cuda", test)), expect(dead_code, reason = "only a GPU has a host"))]
pub(crate) struct HostInput<'a> {
    pub words: &'a [u32],
    pub rows: usize,
}

/// How one layer attends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// Multiplies each query-key dot product.
    pub scale: f32,
    pub mask: AttentionMask,
}

impl Attention {
    pub fn causal(scale: f32) -> Self {
        Self { scale, mask: AttentionMask::Causal }
    }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum AttentionMask {
    Causal,
    /// The window's size in positions, including the query's own.
    SlidingWindow(usize),
    Bidirectional,
}

impl AttentionMask {
    /// The positions that the query at `position` attends to, in a sequence of `length`.
    pub fn visible(self, position: usize, length: usize) -> Range<usize> {
        match self {
            Self::Causal => 0..position + 1,
            Self::SlidingWindow(size) => (position + 1).saturating_sub(size)..position + 1,
            Self::Bidirectional => 0..length,
        }
    }
}

/// Where one sequence's part of a pass lies in the pool.
#[derive(Clone, Debug)]
pub(crate) struct SlotMapping {
    /// The positions that this pass writes. All earlier ones are only read.
    pub positions: Range<usize>,
    /// The block table: position `p` is slot `p % BLOCK_SIZE` of `blocks[p / BLOCK_SIZE]`.
    pub blocks: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct KvShape {
    pub layers: usize,
    pub heads: usize,
    /// Each KV head serves `heads / kv_heads` consecutive query heads.
    pub kv_heads: usize,
    pub head_size: usize,
}

impl KvShape {
    /// The width of one position's queries.
    pub fn width(self) -> usize {
        self.heads * self.head_size
    }

    /// The width of one position's keys, and also of its values.
    pub fn kv_width(self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn qkv_width(self) -> usize {
        self.width() + 2 * self.kv_width()
    }

    /// The most memory that any backend uses for one block of keys and values in this `format`.
    pub fn block_bytes(self, format: Format) -> usize {
        let padded_head = self.head_size.next_multiple_of(BLOCK_SIZE);
        2 * self.layers * self.kv_heads * padded_head * BLOCK_SIZE * format.bytes()
    }
}
