//! The operations in plain Candle, for any device.
//!
//! Candle's CPU backend accepts inputs that its CUDA backend refuses or silently misreads. [`matmul`]
//! and [`index`] enforce the stricter rules everywhere, so CPU tests catch a violation.

use std::fmt;

use candle_core::{DType, DeviceLocation, Tensor};
use candle_transformers::utils::build_causal_mask;

use super::{
    Attention, AttentionMask, BLOCK_SIZE, Backend, Device, Epilogue, GpuMemory, HeadNorms, Kernels,
    KvShape, KvStore, Linear, LowRank, Matrix, Norm, Order, Pass, Profile, Rotary, SlotMapping,
    Table, Weights, argmax,
};
use crate::error::{InferenceError, Result};

#[derive(Clone)]
pub(super) struct Reference {
    pub device: candle_core::Device,
}

impl Reference {
    pub fn new(device: candle_core::Device) -> Self {
        Self { device }
    }

    pub fn vector(&self, values: Vec<f32>) -> Result<Tensor> {
        let length = values.len();
        Ok(Tensor::from_vec(values, length, &self.device)?)
    }

    /// The matrix as `[outputs, inputs]`, packed.
    pub fn matrix(&self, matrix: Matrix) -> Result<Tensor> {
        let Matrix { inputs, outputs, .. } = matrix;
        let mut values = vec![0.0; inputs * outputs];
        matrix.values.read(0, &mut values)?;
        let values = self.vector(values)?;
        Ok(match matrix.order {
            Order::OutputsByInputs => values.reshape((outputs, inputs))?,
            Order::InputsByOutputs => values.reshape((inputs, outputs))?.t()?.contiguous()?,
        })
    }
}

impl fmt::Display for Reference {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (reference)", self.device())
    }
}

impl Backend for Reference {
    fn device(&self) -> Device {
        match self.device.location() {
            DeviceLocation::Cuda { gpu_id } => Device::Cuda(gpu_id),
            _ => Device::Cpu,
        }
    }

    fn profile(&self) -> Profile {
        // Candle's sums depend on the row count, so other chunk sizes, or drafts, would change the logits.
        Profile {
            prefill_alone: 144,
            prefill_beside_decoding: 48,
            decoding_beside_others: 32,
            free_head_rows: usize::MAX,
            has_copies: false,
            four_bit_drafts_from: None,
            pass_cost: None,
            speculates_by_default: false,
        }
    }

    fn kernels(&self) -> Kernels {
        Kernels::Reference
    }

    fn gpu_memory(&self) -> Option<GpuMemory> {
        self.device.is_cuda().then(|| GpuMemory(self.device.clone()))
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>> {
        Ok(Box::new(Rows(self.matrix(rows)?)))
    }

    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(LayerNorm { weight: self.vector(weight)?, bias: self.vector(bias)?, epsilon }))
    }

    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(RmsNorm { weight: self.vector(weight)?, epsilon }))
    }

    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>> {
        let bias = bias.map(|bias| self.vector(bias)).transpose()?;
        Ok(Box::new(Dense { weight: self.matrix(weight)?, bias, updates: Vec::new() }))
    }

    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>> {
        let norms = match norms {
            Some(HeadNorms { queries, keys, epsilon }) => {
                Some([self.rms_norm(queries, epsilon)?, self.rms_norm(keys, epsilon)?])
            }
            None => None,
        };
        Ok(Box::new(Rotation { shape, norms }))
    }

    fn kv_store(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn KvStore>> {
        let slots = blocks * BLOCK_SIZE;
        let layers = (0..shape.layers)
            .map(|_| {
                check_size(slots * 2 * shape.kv_width())?;
                Ok(Tensor::zeros((slots, 2 * shape.kv_width()), DType::F32, &self.device)?)
            })
            .collect::<Result<_>>()?;
        Ok(Box::new(KvPool { shape, layers }))
    }
}

struct Rows(Tensor);

impl Table for Rows {
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor> {
        let rows = gather(&self.0, ids)?;
        Ok(match onto {
            Some(onto) => (onto + rows)?,
            None => rows,
        })
    }

    fn logits(&self, x: &Tensor, _: Weights) -> Result<Vec<f32>> {
        Ok(matmul(x, &self.0.t()?)?.flatten_all()?.to_vec1()?)
    }

    fn argmax(&self, x: &Tensor, weights: Weights) -> Result<Vec<Option<u32>>> {
        Ok(self.logits(x, weights)?.chunks(self.0.dim(0)?).map(argmax).collect())
    }
}

struct LayerNorm {
    weight: Tensor,
    bias: Tensor,
    epsilon: f32,
}

impl Norm for LayerNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        // Candle computes the variance as E[x²] - E[x]², which cancels badly unless `x` is centred first.
        let centred = x.broadcast_sub(&x.mean_keepdim(1)?)?;
        Ok(candle_nn::ops::layer_norm(&centred, &self.weight, &self.bias, self.epsilon)?)
    }
}

struct RmsNorm {
    weight: Tensor,
    epsilon: f32,
}

impl Norm for RmsNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        Ok(candle_nn::ops::rms_norm(x, &self.weight, self.epsilon)?)
    }
}

struct Rotation {
    shape: KvShape,
    /// For the queries and for the keys.
    norms: Option<[Box<dyn Norm>; 2]>,
}

impl Rotary for Rotation {
    fn forward(&self, qkv: &Tensor, angles: &[f32]) -> Result<Tensor> {
        let (shape, rows, half) = (self.shape, qkv.dim(0)?, self.shape.head_size / 2);
        let angles = Tensor::from_slice(angles, (rows, shape.head_size), qkv.device())?;
        let (cosines, sines) =
            (angles.narrow(1, 0, half)?.contiguous()?, angles.narrow(1, half, half)?.contiguous()?);
        let turn = |part: usize, start: usize, width: usize| -> Result<Tensor> {
            let mut x =
                qkv.narrow(1, start, width)?.contiguous()?.reshape(((), shape.head_size))?;
            if let Some(norms) = &self.norms {
                x = norms[part].forward(&x)?;
            }
            let x = x.reshape((1, rows, (), shape.head_size))?;
            Ok(candle_nn::rotary_emb::rope_thd(&x, &cosines, &sines)?.reshape((rows, width))?)
        };
        let (width, kv_width) = (shape.width(), shape.kv_width());
        let values = qkv.narrow(1, width + kv_width, kv_width)?.contiguous()?;
        Ok(Tensor::cat(&[turn(0, 0, width)?, turn(1, width, kv_width)?, values], 1)?)
    }
}

struct Dense {
    weight: Tensor,
    bias: Option<Tensor>,
    /// Each adapter's `[down, up]` matrices.
    updates: Vec<Option<[Tensor; 2]>>,
}

impl Linear for Dense {
    fn forward_adapted(
        &self,
        x: &Tensor,
        then: Epilogue,
        _: Weights,
        adapters: &[Option<usize>],
    ) -> Result<Tensor> {
        let mut y = matmul(x, &self.weight.t()?)?;
        if let Some(bias) = &self.bias {
            y = y.broadcast_add(bias)?;
        }
        let (mut row, mut parts) = (0, Vec::new());
        for run in adapters.chunk_by(PartialEq::eq) {
            let (x, y) = (x.narrow(0, row, run.len())?, y.narrow(0, row, run.len())?);
            parts.push(match run[0].and_then(|index| self.updates[index].as_ref()) {
                Some([down, up]) => (y + matmul(&matmul(&x, &down.t()?)?, &up.t()?)?)?,
                None => y,
            });
            row += run.len();
        }
        if !parts.is_empty() {
            y = Tensor::cat(&parts, 0)?;
        }
        Ok(match then {
            Epilogue::Keep => y,
            Epilogue::Gelu => y.gelu()?,
            Epilogue::ErfGelu => y.gelu_erf()?,
            Epilogue::Gate(gate) => (y * gate.silu()?)?,
            Epilogue::GeluGate(gate) => (y * gate.gelu()?)?,
            Epilogue::Add(residual) => (y + residual)?,
        })
    }

    fn add_adapter(&mut self, update: Option<LowRank>) -> Result<()> {
        let device = self.weight.device();
        let place = |LowRank { rank, down, up }| -> Result<_> {
            Ok([
                Tensor::from_vec(down, (rank, ()), device)?,
                Tensor::from_vec(up, ((), rank), device)?,
            ])
        };
        self.updates.push(update.map(place).transpose()?);
        Ok(())
    }
}

struct KvPool {
    shape: KvShape,
    /// `[slots, 2 × kv_width]` for each layer: a position's keys, then its values.
    layers: Vec<Tensor>,
}

struct PoolPass<'a>(&'a KvPool, Vec<Sequence>);

struct Sequence {
    mapping: SlotMapping,
    /// The pool slot of every position up to the last new one.
    slots: Tensor,
    /// `[new positions, all positions]`: 1 where a query would see a later position.
    causal: Tensor,
}

impl Sequence {
    /// `[new positions, all positions]`: 1 where `mask` hides a position from a query.
    fn hidden(&self, mask: AttentionMask) -> Result<Tensor> {
        if mask == AttentionMask::Causal {
            return Ok(self.causal.clone());
        }
        let new = self.mapping.positions.clone();
        let visible = new.clone().map(|position| mask.visible(position, new.end));
        let hidden =
            visible.flat_map(|seen| (0..new.end).map(move |at| u8::from(!seen.contains(&at))));
        Ok(Tensor::from_vec(hidden.collect(), self.causal.shape(), self.causal.device())?)
    }
}

impl KvStore for KvPool {
    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        let pool = &self.layers[0];
        let sequence = |mapping: SlotMapping| {
            let new = &mapping.positions;
            let slots: Vec<u32> = (0..new.end).map(|at| slot(&mapping, at) as u32).collect();
            let causal = build_causal_mask(new.len(), new.start, pool.device())?;
            Ok(Sequence { slots: index(pool, &slots)?, mapping, causal })
        };
        Ok(Box::new(PoolPass(self, sequences.into_iter().map(sequence).collect::<Result<_>>()?)))
    }
}

impl Pass for PoolPass<'_> {
    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        gather(x, rows)
    }

    fn add_scaled(&mut self, x: &Tensor, scale: f32, onto: Option<&Tensor>) -> Result<Tensor> {
        let scaled = (x * f64::from(scale))?;
        Ok(onto.map_or(Ok(scaled.clone()), |onto| onto + &scaled)?)
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor> {
        let Attention { scale, mask } = attention;
        let Self(KvPool { shape, layers }, sequences) = self;
        let KvShape { heads, kv_heads, head_size, .. } = *shape;
        let (width, kv_width) = (shape.width(), shape.kv_width());
        let pool = &layers[layer];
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
            let (new, mask) = (&mapping.positions, sequence.hidden(mask)?);
            let own = qkv.narrow(0, row, new.len())?;
            row += new.len();

            let fresh = own.narrow(1, width, 2 * kv_width)?.contiguous()?;
            let mut at = new.start;
            while at < new.end {
                let run = (BLOCK_SIZE - at % BLOCK_SIZE).min(new.end - at);
                pool.slice_set(&fresh.narrow(0, at - new.start, run)?, 0, slot(mapping, at))?;
                at += run;
            }

            let known = pool.index_select(slots, 0)?;
            let (keys, values) =
                (split_heads(&known, 0, kv_width)?, split_heads(&known, kv_width, kv_width)?);
            let queries = regroup(split_heads(&own, 0, width)?, kv_heads)?;
            let scores = regroup((matmul(&queries, &keys.t()?)? * f64::from(scale))?, heads)?;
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

fn slot(mapping: &SlotMapping, position: usize) -> usize {
    mapping.blocks[position / BLOCK_SIZE] as usize * BLOCK_SIZE + position % BLOCK_SIZE
}

pub(super) fn gather(x: &Tensor, rows: &[u32]) -> Result<Tensor> {
    Ok(x.index_select(&index(x, rows)?, 0)?)
}

/// A contiguous `u32` index into the rows of `x`, checked here: on a GPU a bad one trips an assert.
fn index(x: &Tensor, rows: &[u32]) -> Result<Tensor> {
    check_size(rows.len())?;
    let count = x.dim(0)?;
    if let Some(row) = rows.iter().find(|&&row| row as usize >= count) {
        return Err(breach(format!("row {row} of {count} was asked for")));
    }
    Ok(Tensor::new(rows, x.device())?)
}

/// A matmul restricted to what cuBLAS takes: the last two dimensions packed or exactly transposed.
fn matmul(a: &Tensor, b: &Tensor) -> Result<Tensor> {
    for operand in [a, b] {
        check_size(operand.elem_count())?;
        if !operand.is_contiguous() && !operand.t()?.is_contiguous() {
            return Err(breach(format!("a matmul operand has strides {:?}", operand.stride())));
        }
    }
    let (inner, columns) = (b.dim(b.rank() - 2)?, b.dim(b.rank() - 1)?);
    check_size(a.elem_count() / inner * columns)?;
    Ok(a.matmul(b)?)
}

/// Candle's CUDA kernels index with 32 bits and cannot launch an empty grid.
fn check_size(elements: usize) -> Result<()> {
    if elements == 0 || elements >= 1 << 31 {
        return Err(breach(format!("a tensor has {elements} elements")));
    }
    Ok(())
}

fn breach(what: String) -> InferenceError {
    InferenceError::GenerationError(format!("{what}, which the reference kernels cannot take"))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn what_cuda_would_refuse_is_refused_on_the_cpu() {
        let x = Tensor::zeros((4, 6), DType::F32, &candle_core::Device::Cpu).unwrap();
        assert!(matmul(&x, &x.t().unwrap()).is_ok());
        let narrowed = x.narrow(1, 0, 4).unwrap();
        assert!(matmul(&narrowed, &x).unwrap_err().to_string().contains("strides"));
        assert!(gather(&x, &[4]).unwrap_err().to_string().contains("row 4 of 4"));
        assert!(gather(&x, &[]).unwrap_err().to_string().contains("0 elements"));
        assert!(check_size(1 << 31).is_err());
    }
}
