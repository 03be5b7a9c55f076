//! The pool of blocks in plain Candle, and a pass on it.

use std::collections::HashMap;
use std::collections::hash_map::Entry;
use std::ops::Range;

use candle_core::{DType, Device, Tensor};
use candle_transformers::utils::build_causal_mask;

use super::recurrence::State;
use super::strict::{check_size, gather, index, matmul};
use crate::error::Result;
use crate::ops::cache_layout::KvRegion;
use crate::ops::{
    Attention, AttentionMask, BLOCK_SIZE, CacheLayout, GateFunction, KvShape, KvStore, Pass,
    RELEASED, RelativeBias, SlotMapping,
};

pub(super) struct KvPool {
    layout: CacheLayout,
    /// `[slots, 2 × kv_width]`: a position's keys, then its values. Layers of different tables share a tensor
    /// if they have the same [`place`] in their blocks.
    tensors: HashMap<[usize; 2], Tensor>,
    /// Each recurrent layer's state, by a sequence's first state block.
    states: HashMap<u32, Vec<State>>,
    device: Device,
}

fn place(region: &KvRegion) -> [usize; 2] {
    [region.offset, region.shape.kv_width()]
}

impl KvPool {
    pub fn new(device: &Device, layout: &CacheLayout, blocks: usize) -> Result<Self> {
        let (slots, mut tensors) = (blocks * BLOCK_SIZE, HashMap::new());
        for place @ [_, kv_width] in layout.kv.iter().map(place) {
            check_size(slots * 2 * kv_width)?;
            if let Entry::Vacant(entry) = tensors.entry(place) {
                entry.insert(Tensor::zeros((slots, 2 * kv_width), DType::F32, device)?);
            }
        }
        Ok(Self { layout: layout.clone(), tensors, states: HashMap::new(), device: device.clone() })
    }
}

struct PoolPass<'a>(&'a mut KvPool, Vec<Sequence>);

struct Sequence {
    mapping: SlotMapping,
    /// For each table, the pool slot of every stored or new position.
    slots: Vec<Tensor>,
    /// `[new positions, all positions]`: 1 where a query would see a later position.
    causal: Tensor,
}

impl Sequence {
    /// The positions whose scores are computed. A window on both sides leaves out those that no query sees.
    fn scored(&self, mask: AttentionMask) -> Range<usize> {
        let (new, length) = (&self.mapping.positions, self.mapping.length());
        match mask {
            AttentionMask::Causal | AttentionMask::SlidingWindow(_) => 0..new.end,
            _ => mask.visible(new.start, length).start..mask.visible(new.end - 1, length).end,
        }
    }

    /// `[new positions, scored positions]`: 1 where `mask` hides a position from a query.
    fn hidden(&self, mask: AttentionMask) -> Result<Tensor> {
        if mask == AttentionMask::Causal {
            return Ok(self.causal.clone());
        }
        let (new, scored) = (self.mapping.positions.clone(), self.scored(mask));
        let visible = new.clone().map(|position| mask.visible(position, self.mapping.length()));
        let hidden =
            visible.flat_map(|seen| scored.clone().map(move |at| u8::from(!seen.contains(&at))));
        Ok(Tensor::from_vec(hidden.collect(), (new.len(), scored.len()), self.causal.device())?)
    }

    /// `[heads, new positions, scored positions]`.
    fn biases(&self, bias: &RelativeBias, heads: usize, scored: Range<usize>) -> Result<Tensor> {
        let (device, reach) = (self.causal.device(), RelativeBias::REACH as isize);
        let column = |query: usize, key: usize| {
            (reach + key as isize - query as isize).clamp(0, 2 * reach - 1) as u32
        };
        let columns = self
            .mapping
            .positions
            .clone()
            .flat_map(|query| scored.clone().map(move |key| column(query, key)));
        let table = Tensor::from_slice(&bias.values, (heads, ()), device)?;
        Ok(table.index_select(&Tensor::from_iter(columns, device)?, 1)?.reshape((
            heads,
            (),
            scored.len(),
        ))?)
    }
}

impl KvStore for KvPool {
    fn copy(&mut self, from: u32, to: u32) -> Result<()> {
        for tensor in self.tensors.values() {
            let block =
                tensor.narrow(0, from as usize * BLOCK_SIZE, BLOCK_SIZE)?.force_contiguous()?;
            tensor.slice_set(&block, 0, to as usize * BLOCK_SIZE)?;
        }
        match self.states.get(&from).cloned() {
            Some(states) => self.states.insert(to, states),
            None => self.states.remove(&to),
        };
        Ok(())
    }

    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        let mut all = Vec::new();
        for mapping in sequences {
            let (new, mut slots) = (&mapping.positions, Vec::new());
            for table in (0..=mapping.windowed.len()).map(|table| mapping.table(table)) {
                // A released position is masked, so any slot with finite values can stand in for it.
                let held =
                    |at: usize| if table[at / BLOCK_SIZE] == RELEASED { new.start } else { at };
                let rows =
                    Vec::from_iter((0..mapping.length()).map(|at| slot(table, held(at)) as u32));
                slots.extend(
                    self.tensors.values().next().map(|pool| index(pool, &rows)).transpose()?,
                );
            }
            // A block that began a sequence's state may since have been given to another use.
            let tables = (0..=mapping.windowed.len()).flat_map(|table| mapping.table(table));
            for block in tables.chain(mapping.state.blocks.iter().skip(1)) {
                self.states.remove(block);
            }
            let causal = build_causal_mask(new.len(), new.start, &self.device)?;
            all.push(Sequence { slots, mapping, causal });
        }
        Ok(Box::new(PoolPass(self, all)))
    }
}

impl Pass for PoolPass<'_> {
    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        gather(x, rows)
    }

    fn write(&mut self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        Ok(Tensor::from_vec(values, ((), width), &self.0.device)?)
    }

    fn add_scaled(&mut self, x: &Tensor, scale: f32, onto: Option<&Tensor>) -> Result<Tensor> {
        let scaled = (x * f64::from(scale))?;
        Ok(onto.map_or(Ok(scaled.clone()), |onto| onto + &scaled)?)
    }

    fn gate(&mut self, x: &Tensor, gates: &Tensor, function: GateFunction) -> Result<Tensor> {
        let factors = match function {
            GateFunction::Sigmoid => candle_nn::ops::sigmoid(gates)?,
            GateFunction::Gelu => gates.gelu()?,
        };
        let (rows, count) = gates.dims2()?;
        Ok(x.reshape((rows, count, ()))?
            .broadcast_mul(&factors.unsqueeze(2)?)?
            .reshape(x.shape())?)
    }

    fn recur(&mut self, layer: usize, x: &Tensor) -> Result<Tensor> {
        let Self(KvPool { layout, states, .. }, sequences) = self;
        let (mut outputs, mut row) = (Vec::new(), 0);
        for Sequence { mapping, .. } in &*sequences {
            let own = states.entry(mapping.state.blocks[0]).or_default();
            own.resize_with(layout.states.len(), State::default);
            let rows = x.narrow(0, row, mapping.positions.len())?;
            outputs.push(own[layer].forward(&layout.states[layer].layer, mapping, &rows)?);
            row += mapping.positions.len();
        }
        Ok(Tensor::cat(&outputs, 0)?)
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor> {
        let Attention { scale, mask } = attention;
        let Self(KvPool { layout, tensors, .. }, sequences) = self;
        let region @ KvRegion { shape, table, .. } = layout.kv[layer];
        let KvShape { heads, kv_heads, head_size, .. } = shape;
        let (width, kv_width) = (shape.width(), shape.kv_width());
        let pool = &tensors[&place(&region)];
        // `width` columns of [tokens, _] to [heads, tokens, head_size].
        let split_heads = |x: &Tensor, start: usize, width: usize| {
            let x = x.narrow(1, start, width)?;
            x.reshape(((), width / head_size, head_size))?.transpose(0, 1)?.contiguous()
        };
        // The query heads that share a key head become more rows of one product.
        let regroup = |x: Tensor, groups: usize| x.reshape((groups, (), x.dim(2)?));
        let hidden = Tensor::new(f32::NEG_INFINITY, qkv.device())?;

        let mut outputs = Vec::new();
        let mut row = 0;
        for sequence @ Sequence { mapping, slots, .. } in &*sequences {
            let (new, scored, mask) =
                (&mapping.positions, sequence.scored(mask), sequence.hidden(mask)?);
            let own = qkv.narrow(0, row, new.len())?;
            row += new.len();

            let mut at = new.start;
            while at < new.end && own.dim(1)? > width {
                let run = (BLOCK_SIZE - at % BLOCK_SIZE).min(new.end - at);
                let fresh = own.narrow(0, at - new.start, run)?.narrow(1, width, 2 * kv_width)?;
                pool.slice_set(&fresh.contiguous()?, 0, slot(mapping.table(table), at))?;
                at += run;
            }

            let known =
                pool.index_select(&slots[table].narrow(0, scored.start, scored.len())?, 0)?;
            let (keys, values) =
                (split_heads(&known, 0, kv_width)?, split_heads(&known, kv_width, kv_width)?);
            let queries = regroup(split_heads(&own, 0, width)?, kv_heads)?;
            let mut scores = regroup((matmul(&queries, &keys.t()?)? * f64::from(scale))?, heads)?;
            if let Some(bias) = &layout.bias {
                scores = (scores + sequence.biases(bias, heads, scored)?)?;
            }
            let shape = scores.shape();
            let scores =
                mask.broadcast_as(shape)?.where_cond(&hidden.broadcast_as(shape)?, &scores)?;
            let shares = regroup(candle_nn::ops::softmax_last_dim(&scores)?, kv_heads)?;
            let mixed = regroup(matmul(&shares, &values)?, heads)?;
            outputs.push(mixed.transpose(0, 1)?.reshape((new.len(), width))?);
        }
        Ok(Tensor::cat(&outputs, 0)?)
    }
}

fn slot(table: &[u32], position: usize) -> usize {
    table[position / BLOCK_SIZE] as usize * BLOCK_SIZE + position % BLOCK_SIZE
}
