//! Where keys and values are kept, and the pass that attends to them.

use std::ops::Range;

use candle_core::Tensor;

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
    /// Names all that the layers will be given from the host. These very slices must be passed to them.
    fn declare(&mut self, _inputs: &[HostInput]) {}

    /// After [`declare`](Self::declare), repeats what an earlier pass of the same shape did before
    /// [`remember`](Self::remember), on this one's inputs, and gives so many `rows` of its result. Nothing is
    /// checked again, so no declared index may be out of range.
    fn recall(&mut self, _rows: usize) -> Result<Option<Tensor>> {
        Ok(None)
    }

    fn remember(&mut self, _hidden: &Tensor) -> Result<()> {
        Ok(())
    }

    /// An activation's values, row after row.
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

    /// Lets attention pass over positions that mattered little before, as it may for drafts.
    fn allow_rough(&mut self) {}

    /// The activation `x` with only these `rows`, of which there is at least one.
    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor>;

    /// A backend may put work off until here, or until the head needs it.
    fn finish(self: Box<Self>) -> Result<()> {
        Ok(())
    }
}

/// Ids or the bits of numbers, as many for each of so many rows.
#[cfg_attr(not(any(feature = "cuda", test)), expect(dead_code, reason = "only a GPU has a host"))]
pub(crate) struct HostInput<'a> {
    pub words: &'a [u32],
    pub rows: usize,
}

/// How one layer attends.
#[derive(Clone, Copy, Debug)]
pub(crate) struct Attention {
    /// Of each product of a query and a key.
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
    /// So many positions, of which a query's own is the last.
    SlidingWindow(usize),
    Bidirectional,
}

impl AttentionMask {
    /// What the query at `position` sees of a sequence of this `length`.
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
    /// Each serves as many consecutive query heads.
    pub kv_heads: usize,
    pub head_size: usize,
}

impl KvShape {
    /// The size of a position's queries.
    pub fn width(self) -> usize {
        self.heads * self.head_size
    }

    /// The size of its keys, and of its values.
    pub fn kv_width(self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn qkv_width(self) -> usize {
        self.width() + 2 * self.kv_width()
    }

    /// The most memory that any backend uses for one block.
    pub fn block_bytes(self) -> usize {
        let padded_head = self.head_size.next_multiple_of(BLOCK_SIZE);
        2 * self.layers * self.kv_heads * padded_head * BLOCK_SIZE * size_of::<f32>()
    }
}
