//! The paged pool of keys and values, and a pass on it.

use candle_core::{DType, Tensor};

use super::exact::attention::Tiles;
use super::gpu::{Fixed, Gpu};
use super::launch::{LARGEST_HEAD, THREADS, Word, bucket, require, row_mappings, words};
use super::layers::{gather, require_exact};
use crate::error::Result;
use crate::ops::{Attention, AttentionMask, HostInput, KvShape, KvStore, Pass, SlotMapping};

/// A pass gets a graph if no sequence has more rows than this, which covers decoding with drafts.
const REPEATING_ROWS: usize = 17;

pub(super) struct KvPool {
    gpu: Gpu,
    serial: usize,
    shape: KvShape,
    blocks: usize,
    /// One buffer per layer, laid out as `kernels.cu` or `exact/attention.cuh` describes.
    layers: Vec<Fixed>,
}

impl KvPool {
    pub fn new(gpu: &Gpu, shape: KvShape, blocks: usize) -> Result<Self> {
        require(shape.head_size <= LARGEST_HEAD, "a head's size")?;
        let size =
            blocks * shape.block_bytes(crate::ops::Format::F32) / shape.layers / size_of::<f32>();
        let layer = |_| gpu.fixed(Tensor::zeros(size, DType::F32, &gpu.plain.device)?);
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        Ok(Self { gpu: gpu.clone(), serial: gpu.pass().new_serial(), shape, blocks, layers })
    }
}

/// How a pass's sequences are described to attention: by row (tuned kernels) or by tile (exact kernels).
enum Layout {
    Rows(Word),
    Tiles(Tiles, Word),
}

impl KvStore for KvPool {
    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        let (mut pass, (mappings, tables)) = (self.gpu.pass(), row_mappings(&sequences));
        let lengths = || sequences.iter().map(|sequence| sequence.positions.len());
        require(tables.iter().all(|&block| (block as usize) < self.blocks), "a KV block")?;
        // Pad the tables, so that the inputs after them seldom move as the sequences grow.
        let room = tables.len().next_power_of_two().max(1024);
        let tiles = self.gpu.is_exact.then(|| Tiles::of(&sequences, self.shape));
        let [count, span] = tiles.as_ref().map_or([0; 2], Tiles::sizes);
        pass.begin(lengths().all(|rows| rows <= REPEATING_ROWS), &[self.serial, room, count, span]);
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
            tables: pass.input(&tables, room),
        }))
    }
}

struct PoolPass<'a> {
    pool: &'a KvPool,
    rows: usize,
    layout: Layout,
    tables: Word,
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

    fn write(&mut self, values: Vec<f32>, like: &Tensor) -> Result<Tensor> {
        let (mut pass, (rows, width)) = (self.pool.gpu.pass(), like.dims2()?);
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

    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor> {
        let Self { pool: KvPool { gpu, shape, layers, .. }, rows, tables, .. } = *self;
        if attention.mask != AttentionMask::Causal {
            require_exact(gpu)?;
        }
        let (mut pass, KvShape { heads, kv_heads, head_size, .. }) = (gpu.pass(), *shape);
        let qkv = pass.operand(qkv, [rows, shape.qkv_width()])?;
        let ((y, out), pool) = (pass.output(rows, shape.width())?, layers[layer].address);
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
            Layout::Tiles(ref tiles, at) => {
                tiles.launch(&mut pass, [out, qkv, pool], [at, tables], attention)?
            }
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
