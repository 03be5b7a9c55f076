//! The paged pool of keys and values, and a pass on it.

use candle_core::{DType, Tensor};

use super::exact::attention::{Role, Tiles};
use super::exact::recurrence::{Recurrent, Runs};
use super::gpu::{Fixed, Gpu, or_null};
use super::launch::{THREADS, Word, bucket, require, row_mappings, words};
use super::layers::{gather, require_exact};
use crate::error::Result;
use crate::ops::{
    Attention, AttentionMask, BlockDemand, CacheLayout, GateFunction, HostInput, KvShape, KvStore,
    Pass, RELEASED, SlotMapping,
};

/// A pass gets a graph if no sequence has more rows than this, which covers decoding with drafts.
const REPEATING_ROWS: usize = 17;

pub(super) struct KvPool {
    gpu: Gpu,
    serial: usize,
    layout: CacheLayout,
    blocks: usize,
    /// Block after block. If all blocks hold the same layers, layer after layer instead, as `kernels.cu` expects.
    memory: Fixed,
    recurrent: Vec<Recurrent>,
    bias: Option<Fixed>,
    /// The query heads that share a key head.
    group: usize,
}

impl KvPool {
    pub fn new(gpu: &Gpu, layout: &CacheLayout, blocks: usize) -> Result<Self> {
        let group_of = |shape: KvShape| shape.heads / shape.kv_heads;
        let group = layout.kv.first().map_or(1, |region| group_of(region.shape));
        for shape in layout.kv.iter().map(|region| region.shape) {
            require(shape.head_size <= gpu.largest_head() && group_of(shape) == group, "a head")?;
        }
        if layout.demand.window > 0 || layout.demand.state_blocks > 0 || layout.bias.is_some() {
            require_exact(gpu)?;
        }
        let memory = Tensor::zeros(blocks * layout.block_words, DType::F32, &gpu.plain.device)?;
        let recurrent = layout.states.iter().map(|region| Recurrent::load(gpu, region));
        let (memory, recurrent) = (gpu.fixed(memory)?, recurrent.collect::<Result<_>>()?);
        let serial = gpu.pass().new_serial();
        Ok(Self {
            gpu: gpu.clone(),
            serial,
            layout: layout.clone(),
            blocks,
            memory,
            recurrent,
            bias: layout.bias.as_ref().map(|bias| gpu.vector(bias.values.clone())).transpose()?,
            group,
        })
    }

    /// The address of a layer's part of block 0, and the words from there to its part of block 1.
    fn place(&self, layer: usize) -> (u64, usize) {
        let region = self.layout.kv[layer];
        let (offset, stride) = match self.layout.demand == BlockDemand::default() {
            true => (region.offset * self.blocks, region.words),
            false => (region.offset, self.layout.block_words),
        };
        (self.memory.address + (offset * size_of::<u32>()) as u64, stride)
    }
}

/// How a pass's sequences are described to attention: by row (tuned kernels) or by tile (exact kernels).
enum Layout {
    Rows(Word),
    Tiles(Tiles, Word),
}

impl KvStore for KvPool {
    fn copy(&mut self, from: u32, to: u32) -> Result<()> {
        require(self.layout.demand.state_blocks > 0, "a copy of a block")?;
        let (memory, words) = (&self.memory.tensor, self.layout.block_words);
        let block = memory.narrow(0, from as usize * words, words)?.force_contiguous()?;
        Ok(memory.slice_set(&block, 0, to as usize * words)?)
    }

    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        let (mut pass, (mappings, tables)) = (self.gpu.pass(), row_mappings(&sequences));
        let lengths = || sequences.iter().map(|sequence| sequence.positions.len());
        let (demand, mut tables) = (self.layout.demand, vec![tables]);
        for table in 1..=demand.windowed_tables {
            // The kernels may fetch from a released block, but use nothing of it.
            let all = sequences.iter().flat_map(|sequence| sequence.table(table));
            tables.push(all.map(|&block| if block == RELEASED { 0 } else { block }).collect());
        }
        let states = sequences.iter().flat_map(|sequence| &sequence.state.blocks);
        let mut used = tables.iter().flatten().chain(states);
        require(used.all(|&block| (block as usize) < self.blocks), "a KV block")?;
        // Pad the tables, so that the inputs after them seldom move as the sequences grow.
        let room = tables[0].len().next_power_of_two().max(1024);
        let tiles = self.gpu.is_exact.then(|| Tiles::of(&sequences, self.group));
        let [count, span] = tiles.as_ref().map_or([0; 2], Tiles::sizes);
        let runs = if demand.state_blocks > 0 { bucket(sequences.len()) } else { 0 };
        pass.begin(
            lengths().all(|rows| rows <= REPEATING_ROWS),
            &[self.serial, room, count, span, runs],
        );
        let layout = match tiles {
            None => Layout::Rows(pass.input(mappings.as_flattened(), 3 * mappings.len())),
            Some(tiles) => {
                let at = pass.input(tiles.words(), tiles.words().len());
                Layout::Tiles(tiles, at)
            }
        };
        Ok(Box::new(PoolPass {
            pool: self,
            rows: lengths().sum(),
            layout,
            tables: tables.iter().map(|table| pass.input(table, room)).collect(),
            runs: (runs > 0)
                .then(|| Runs::new(&mut pass, &sequences, demand.state_blocks))
                .transpose()?,
        }))
    }
}

struct PoolPass<'a> {
    pool: &'a KvPool,
    rows: usize,
    layout: Layout,
    tables: Vec<Word>,
    /// `None` if the Model has no recurrent layer.
    runs: Option<Runs>,
}

impl Pass for PoolPass<'_> {
    fn declare(&mut self, inputs: &[HostInput]) {
        self.pool.gpu.pass().declare(inputs);
    }

    fn recall(&mut self, rows: usize) -> Result<Option<Tensor>> {
        self.pool.gpu.pass().recall(rows)
    }

    fn remember(&mut self, hidden: &Tensor) -> Result<()> {
        self.pool.gpu.pass().remember(hidden)
    }

    fn read(&mut self, x: &Tensor) -> Result<Vec<f32>> {
        Ok(self.pool.gpu.pass().read(x)?.into_iter().map(f32::from_bits).collect())
    }

    fn write(&mut self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        let (mut pass, rows) = (self.pool.gpu.pass(), values.len() / width);
        let table = pass.input(bytemuck::cast_slice(&values), rows * width);
        gather(&mut pass, (table, None), [rows, width], &Vec::from_iter(0..rows as u32), None)
    }

    fn add_scaled(&mut self, x: &Tensor, scale: f32, onto: Option<&Tensor>) -> Result<Tensor> {
        require_exact(&self.pool.gpu)?;
        let (mut pass, (rows, width)) = (self.pool.gpu.pass(), x.dims2()?);
        let x = pass.operand(x, [rows, width])?;
        let onto = onto.map_or(Ok(0), |onto| pass.operand(onto, [rows, width]))?;
        let ((y, out), count) = (pass.output(rows, width)?, bucket(rows) * width);
        pass.kernel("add_scaled", count.div_ceil(THREADS), words![out, x, onto, scale, count]);
        Ok(y)
    }

    fn gate(&mut self, x: &Tensor, gates: &Tensor, function: GateFunction) -> Result<Tensor> {
        require_exact(&self.pool.gpu)?;
        let (mut pass, (rows, width), count) = (self.pool.gpu.pass(), x.dims2()?, gates.dim(1)?);
        require(width.is_multiple_of(count), "a gate")?;
        let (x, gates) = (pass.operand(x, [rows, width])?, pass.operand(gates, [rows, count])?);
        let ((y, out), all) = (pass.output(rows, width)?, bucket(rows) * width);
        let is_gelu = usize::from(function == GateFunction::Gelu);
        pass.kernel(
            "apply_gates",
            all.div_ceil(THREADS),
            words![out, x, gates, width / count, is_gelu, all],
        );
        Ok(y)
    }

    fn recur(&mut self, layer: usize, x: &Tensor) -> Result<Tensor> {
        let KvPool { gpu, layout, memory, recurrent, .. } = self.pool;
        let Some(runs) = self.runs else { unreachable!("a recurrent layer has state blocks") };
        recurrent[layer].launch(
            &mut gpu.pass(),
            (x, self.rows),
            runs,
            (memory.address, layout.block_words),
        )
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor> {
        let (gpu, rows, region) = (&self.pool.gpu, self.rows, self.pool.layout.kv[layer]);
        let (shape, tables, (pool, stride)) =
            (region.shape, self.tables[region.table], self.pool.place(layer));
        let (role, width) = match qkv.dim(1)? == shape.width() {
            true => (Role::OnlyScores, shape.width()),
            false => (Role::StoresAndScores, shape.qkv_width()),
        };
        if attention.mask != AttentionMask::Causal || width == shape.width() {
            require_exact(gpu)?;
        }
        let (mut pass, KvShape { heads, kv_heads, head_size, .. }) = (gpu.pass(), shape);
        let qkv = pass.operand(qkv, [rows, width])?;
        let (y, out) = pass.output(rows, shape.width())?;
        match self.layout {
            Layout::Rows(mappings) => {
                let words = words![
                    out,
                    qkv,
                    pool,
                    mappings,
                    tables,
                    heads,
                    kv_heads,
                    head_size,
                    attention.scale
                ];
                pass.kernel("attend", bucket(rows) * heads, words);
            }
            Layout::Tiles(ref tiles, at) => tiles.launch(
                &mut pass,
                [out, qkv, pool, or_null(&self.pool.bias)],
                [at, tables],
                (shape, stride),
                (attention, role),
            )?,
        }
        Ok(y)
    }

    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let (mut pass, shape) = (self.pool.gpu.pass(), x.dims2()?.into());
        let x = pass.operand(x, shape)?;
        gather(&mut pass, (x.into(), None), shape, rows, None)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.pool.gpu.pass().flush()
    }
}
