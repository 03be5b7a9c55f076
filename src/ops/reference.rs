//! The operations in plain Candle, for any device.

mod kv;
mod recurrence;
pub(super) mod strict;

use std::fmt;

use candle_core::{DeviceLocation, Tensor};

use self::kv::KvPool;
use self::strict::{gather, matmul};
use super::{
    Backend, CacheLayout, Device, Epilogue, GpuMemory, HeadNorms, Kernels, KvShape, KvStore,
    Linear, LowRank, Matrix, Norm, Order, Profile, Rotary, Table, Weights, argmax,
};
use crate::error::Result;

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
            keeps_activations: true,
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
        let mut all = Vec::new();
        if let Some(HeadNorms { queries, keys, values, epsilon }) = norms {
            for gains in [queries, keys].into_iter().chain(values) {
                all.push(self.rms_norm(gains, epsilon)?);
            }
        }
        Ok(Box::new(Rotation { shape, norms: all }))
    }

    fn kv_store(&self, layout: &CacheLayout, blocks: usize) -> Result<Box<dyn KvStore>> {
        Ok(Box::new(KvPool::new(&self.device, layout, blocks)?))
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
    /// For the queries, the keys and the values, as far as they have one.
    norms: Vec<Box<dyn Norm>>,
}

impl Rotary for Rotation {
    fn forward(&self, qkv: &Tensor, angles: &[f32]) -> Result<Tensor> {
        let (shape, rows, half) = (self.shape, qkv.dim(0)?, self.shape.head_size / 2);
        let angles = Tensor::from_slice(angles, (rows, shape.head_size), qkv.device())?;
        let (cosines, sines) =
            (angles.narrow(1, 0, half)?.contiguous()?, angles.narrow(1, half, half)?.contiguous()?);
        let (mut parts, mut start) = (Vec::new(), 0);
        let widths = [shape.width(), shape.kv_width(), shape.kv_width()];
        for (part, width) in widths.into_iter().enumerate().filter(|&(_, width)| width > 0) {
            let mut x =
                qkv.narrow(1, start, width)?.contiguous()?.reshape(((), shape.head_size))?;
            if let Some(norm) = self.norms.get(part) {
                x = norm.forward(&x)?;
            }
            if part < 2 {
                let heads = x.reshape((1, rows, (), shape.head_size))?;
                x = candle_nn::rotary_emb::rope_thd(&heads, &cosines, &sines)?;
            }
            parts.push(x.reshape((rows, width))?);
            start += width;
        }
        Ok(Tensor::cat(&parts, 1)?)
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
            Epilogue::ErfGeluGate(gate) => (y * gate.gelu_erf()?)?,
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
