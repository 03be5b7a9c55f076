//! Each operation as launches. Every index is checked here, since no kernel checks one.

use candle_core::Tensor;

use super::gpu::{Fixed, Gpu};
use super::launch::{NONE, THREADS, Then, WARPS, Word, bucket, places, split};
use super::recorder::Recorder;
use crate::error::{InferenceError, Result};
use crate::ops::{
    Attention, AttentionMask, Epilogue, KvShape, KvStore, Linear, LowRank, Norm, Pass, Rotary,
    SlotMapping, Table, Weights,
};

/// The words of a launch.
macro_rules! words {
    ($($word:expr),* $(,)?) => { &[$(Word::from($word)),*] };
}

fn or_null(memory: &Option<Fixed>) -> u64 {
    memory.as_ref().map_or(0, |memory| memory.address)
}

fn require(holds: bool, what: &str) -> Result<()> {
    holds
        .then_some(())
        .ok_or_else(|| InferenceError::GenerationError(format!("{what} is out of range")))
}

/// Loading picks other kernels for a Model that is not basic.
fn not_basic() -> InferenceError {
    InferenceError::GenerationError("the tuned CUDA kernels lack an operation".into())
}

/// The rows at `ids` of the matrix of this `shape` at `table`, added to `onto` if there is one.
fn gather(
    pass: &mut Recorder,
    table: u64,
    shape: [usize; 2],
    ids: &[u32],
    onto: Option<&Tensor>,
) -> Result<Tensor> {
    let ([count, width], rows) = (shape, ids.len());
    require(rows > 0 && ids.iter().all(|&id| (id as usize) < count), "a row")?;
    let onto = onto.map_or(Ok(0), |onto| pass.operand(onto, [rows, width]))?;
    let (ids, (y, out)) = (pass.input(ids, bucket(rows)), pass.output(rows, width)?);
    pass.kernel("gather", bucket(rows), words![out, table, ids, onto, width]);
    Ok(y)
}

pub(super) struct Dense {
    pub gpu: Gpu,
    /// Inputs and outputs.
    pub widths: [usize; 2],
    pub weight: Fixed,
    pub bias: Option<Fixed>,
}

impl Dense {
    fn multiply(
        &self,
        pass: &mut Recorder,
        x: &Tensor,
        then: Epilogue,
        is_head: bool,
    ) -> Result<Tensor> {
        let (rows, [inputs, outputs]) = (x.dim(0)?, self.widths);
        let x = pass.operand(x, [rows, inputs])?;
        let (then, second) = match then {
            Epilogue::Keep => (Then::Keep, 0),
            Epilogue::Gelu => (Then::Gelu, 0),
            Epilogue::Gate(gate) => (Then::Gate, pass.operand(gate, [rows, outputs])?),
            Epilogue::Add(residual) => (Then::Add, pass.operand(residual, [rows, outputs])?),
            Epilogue::ErfGelu | Epilogue::GeluGate(_) => return Err(not_basic()),
        };
        let (y, out) =
            if is_head { pass.wide_output(rows, outputs)? } else { pass.output(rows, outputs)? };
        let (rows, weights, bias) = (bucket(rows), self.weight.address, or_null(&self.bias));
        if let Some(split) = split(rows, inputs) {
            let (then, quads) = (then as usize, inputs / 4);
            let words = words![out, x, weights, bias, second, then, rows, quads, outputs, split];
            pass.kernel("few_rows", outputs.div_ceil(WARPS / split), words);
            return Ok(y);
        }
        pass.product([out, x, weights], rows, self.widths);
        if bias != 0 || then != Then::Keep {
            let count = rows * outputs;
            let words = words![out, bias, second, then as usize, outputs, count];
            pass.kernel("finish", count.div_ceil(THREADS), words);
        }
        Ok(y)
    }
}

impl Linear for Dense {
    fn forward_adapted(
        &self,
        x: &Tensor,
        then: Epilogue,
        _: Weights,
        _: &[Option<usize>],
    ) -> Result<Tensor> {
        self.multiply(&mut self.gpu.pass(), x, then, false)
    }

    fn add_adapter(&mut self, _: Option<LowRank>) -> Result<()> {
        Err(not_basic())
    }
}

pub(super) struct Vectors(pub Dense);

impl Table for Vectors {
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor> {
        let Dense { gpu, weight, widths: [width, count], .. } = &self.0;
        gather(&mut gpu.pass(), weight.address, [*count, *width], ids, onto)
    }

    fn logits(&self, x: &Tensor, _: Weights) -> Result<Vec<f32>> {
        let mut pass = self.0.gpu.pass();
        let logits = self.0.multiply(&mut pass, x, Epilogue::Keep, true)?;
        Ok(pass.read(&logits)?.into_iter().map(f32::from_bits).collect())
    }

    fn argmax(&self, x: &Tensor, _: Weights) -> Result<Vec<Option<u32>>> {
        let (mut pass, rows, count) = (self.0.gpu.pass(), x.dim(0)?, self.0.widths[1]);
        let logits = self.0.multiply(&mut pass, x, Epilogue::Keep, true)?;
        let logits = pass.operand(&logits, [rows, count])?;
        let (winners, out) = pass.output(rows, 1)?;
        pass.kernel("argmax", bucket(rows), words![out, logits, count]);
        Ok(pass.read(&winners)?.into_iter().map(|id| (id != NONE).then_some(id)).collect())
    }
}

pub(super) struct RowNorm {
    pub gpu: Gpu,
    pub width: usize,
    pub weight: Fixed,
    pub bias: Option<Fixed>,
    pub epsilon: f32,
}

impl Norm for RowNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (mut pass, rows) = (self.gpu.pass(), x.dim(0)?);
        let (x, (y, out)) = (pass.operand(x, [rows, self.width])?, pass.output(rows, self.width)?);
        let words =
            words![out, x, self.weight.address, or_null(&self.bias), self.width, self.epsilon];
        pass.kernel("normalise", bucket(rows), words);
        Ok(y)
    }
}

pub(super) struct Rotation {
    pub gpu: Gpu,
    pub shape: KvShape,
    /// For the queries and for the keys.
    pub gains: [Option<Fixed>; 2],
    pub epsilon: f32,
}

impl Rotary for Rotation {
    fn forward(&self, qkv: &Tensor, angles: &[f32]) -> Result<Tensor> {
        let (mut pass, rows, width) = (self.gpu.pass(), qkv.dim(0)?, self.shape.qkv_width());
        let KvShape { heads, kv_heads, head_size, .. } = self.shape;
        let angles = pass.shared_input(bytemuck::cast_slice(angles), bucket(rows) * head_size);
        let (qkv, (y, out)) = (pass.operand(qkv, [rows, width])?, pass.output(rows, width)?);
        let [queries, keys] = self.gains.each_ref().map(or_null);
        let words =
            words![out, qkv, angles, queries, keys, heads, kv_heads, head_size, self.epsilon];
        pass.kernel("rotate", bucket(rows), words);
        Ok(y)
    }
}

pub(super) struct KvPool {
    pub gpu: Gpu,
    pub shape: KvShape,
    pub blocks: usize,
    /// `[slots, 2 × kv_width]` for each layer: a position's keys, then its values.
    pub layers: Vec<Fixed>,
}

impl KvStore for KvPool {
    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        let (mut pass, (places, tables)) = (self.gpu.pass(), places(&sequences));
        let rows = sequences.iter().map(|sequence| sequence.positions.len()).sum();
        require(tables.iter().all(|&block| (block as usize) < self.blocks), "a KV block")?;
        pass.begin(rows == sequences.len());
        // With room to spare, so that the inputs after the tables seldom move as the sequences grow.
        let room = tables.len().next_power_of_two().max(1024);
        let places = pass.input(places.as_flattened(), 3 * places.len());
        Ok(Box::new(PoolPass { pool: self, rows, places, tables: pass.input(&tables, room) }))
    }
}

struct PoolPass<'a> {
    pool: &'a KvPool,
    rows: usize,
    places: Word,
    tables: Word,
}

impl Pass for PoolPass<'_> {
    fn add_scaled(&mut self, _: &Tensor, _: f32, _: Option<&Tensor>) -> Result<Tensor> {
        Err(not_basic())
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor> {
        let Attention { scale, mask: AttentionMask::Causal } = attention else {
            return Err(not_basic());
        };
        let Self { pool: KvPool { gpu, shape, layers, .. }, rows, places, tables } = *self;
        let (mut pass, KvShape { heads, kv_heads, head_size, .. }) = (gpu.pass(), *shape);
        let qkv = pass.operand(qkv, [rows, shape.qkv_width()])?;
        let ((y, out), pool) = (pass.output(rows, shape.width())?, layers[layer].address);
        let words = words![out, qkv, pool, places, tables, heads, kv_heads, head_size, scale];
        pass.kernel("attend", bucket(rows) * heads, words);
        Ok(y)
    }

    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        let (mut pass, shape) = (self.pool.gpu.pass(), x.dims2()?.into());
        let x = pass.operand(x, shape)?;
        gather(&mut pass, x, shape, rows, None)
    }

    fn finish(self: Box<Self>) -> Result<()> {
        self.pool.gpu.pass().flush()
    }
}
