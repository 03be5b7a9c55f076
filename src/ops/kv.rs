//! The interface to the paged KV store, and to one forward pass over it.

use std::ops::Range;

use candle_core::Tensor;

use super::Format;
use crate::error::Result;

/// Positions in one block of the KV Cache.
pub(crate) const BLOCK_SIZE: usize = 16;

/// In a windowed table, a block that has been given back.
pub(crate) const RELEASED: u32 = u32::MAX;

/// The contents of every block in the pool.
pub(crate) trait KvStore {
    /// Starts a pass whose rows are the `sequences`' new positions, one sequence after another.
    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>>;

    /// Overwrites the block `to` with the block `from`, between passes.
    fn copy(&mut self, from: u32, to: u32) -> Result<()>;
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

    /// An activation with these `values`, in rows of `width`.
    fn write(&mut self, values: Vec<f32>, width: usize) -> Result<Tensor>;

    /// Stores the keys and values in `qkv` (`[tokens, qkv_width]`) and attends with its queries. If `qkv` has
    /// only queries, they attend to what this pass has stored for the `layer` already.
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor>;

    /// Runs the recurrent layer with this number, and moves each sequence's state as its [`StateSlot`] says.
    fn recur(&mut self, layer: usize, x: &Tensor) -> Result<Tensor>;

    /// `x × function(gates)`. If `gates` is narrower than `x`, each gate serves consecutive columns.
    fn gate(&mut self, x: &Tensor, gates: &Tensor, function: GateFunction) -> Result<Tensor>;

    /// Drops all rows but these, which must be the last of their sequences, for layers that store nothing.
    /// Returns false, changing nothing, if the backend cannot.
    fn keep_rows(&mut self, _rows: &[u32]) -> bool {
        false
    }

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

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum GateFunction {
    Sigmoid,
    /// GELU in its tanh form.
    Gelu,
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
    /// The positions up to this far from the query's, on either side.
    TwoSidedWindow(usize),
}

impl AttentionMask {
    /// The positions that the query at `position` attends to, in a sequence of `length`.
    pub fn visible(self, position: usize, length: usize) -> Range<usize> {
        match self {
            Self::Causal => 0..position + 1,
            Self::SlidingWindow(size) => (position + 1).saturating_sub(size)..position + 1,
            Self::Bidirectional => 0..length,
            Self::TwoSidedWindow(radius) => {
                position.saturating_sub(radius)..length.min(position + radius + 1)
            }
        }
    }

    /// Whether no query sees a later position.
    pub fn is_causal(self) -> bool {
        matches!(self, Self::Causal | Self::SlidingWindow(_))
    }
}

/// What every layer adds to a scaled score, by the query's head and the key's position minus the query's.
#[derive(Debug)]
pub(crate) struct RelativeBias {
    /// `[head][2 × REACH]`, from the distance `−REACH` on. A farther key has the bias at its end of the row.
    pub values: Vec<f32>,
}

impl RelativeBias {
    /// The bias must be constant over the outermost block of distances on each side.
    pub const REACH: usize = 144;

    /// A `head`'s biases for a block of keys, of which the first is at `distance` from the query.
    #[inline(always)]
    pub fn block(&self, head: usize, distance: isize) -> &[f32] {
        let first = Self::REACH.saturating_add_signed(distance).min(2 * Self::REACH - BLOCK_SIZE);
        &self.values[head * 2 * Self::REACH + first..][..BLOCK_SIZE]
    }
}

/// Where one sequence's part of a pass lies in the pool.
#[derive(Clone, Debug, Default)]
pub(crate) struct SlotMapping {
    /// The positions that this pass writes. All earlier ones are only read.
    pub positions: Range<usize>,
    /// How many later positions earlier passes have stored, for a mask that sees them. Only for a backend
    /// that [`keeps_activations`](super::Profile::keeps_activations).
    pub stored_later: usize,
    /// The block table: position `p` is slot `p % BLOCK_SIZE` of `blocks[p / BLOCK_SIZE]`.
    pub blocks: Vec<u32>,
    /// Tables 1 and up. In that of layers with a window, blocks that no new position sees may be [`RELEASED`].
    pub windowed: Vec<Vec<u32>>,
    pub state: StateSlot,
}

impl SlotMapping {
    /// A sequence of a Model that has only table 0.
    pub fn new(positions: Range<usize>, blocks: Vec<u32>) -> Self {
        Self { positions, blocks, ..Self::default() }
    }

    /// The positions that have keys and values once the pass has stored its own.
    pub fn length(&self) -> usize {
        self.positions.end + self.stored_later
    }

    /// The part of a table that this pass uses. See [`KvRegion::table`](super::cache_layout::KvRegion).
    pub fn table(&self, index: usize) -> &[u32] {
        let table = index.checked_sub(1).map_or(&self.blocks, |index| &self.windowed[index]);
        &table[..self.length().div_ceil(BLOCK_SIZE)]
    }
}

/// A sequence's recurrent state, and what a pass does with it.
#[derive(Clone, Debug, Default)]
pub(crate) struct StateSlot {
    pub blocks: Vec<u32>,
    /// The settled position before the pass. At 0 the blocks are not read.
    pub from: usize,
    /// The settled position after the pass, from `from` up to the end of the new positions.
    pub to: usize,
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

    /// The most memory that any backend uses for one layer's keys and values of a block, in this `format`.
    pub fn layer_bytes(self, format: Format) -> usize {
        let padded_head = self.head_size.next_multiple_of(BLOCK_SIZE);
        2 * self.kv_heads * padded_head * BLOCK_SIZE * format.bytes()
    }
}
