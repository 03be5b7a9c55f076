//! The tuned CPU backend: this crate's kernels as Candle custom operations.
//!
//! Every output is computed in one fixed order of correctly rounded operations, whatever the row
//! count, thread count or instruction set. That is what makes the logits the same bits.

mod attention;
mod custom;
mod integer;
mod layers;
mod matmul;
mod memory;
mod norm;
mod panels;
mod pool;
mod quantized;
mod reduce;
mod rotary;
mod screen;
mod simd;
mod tile;
mod widen;

use std::{fmt, sync::Arc};

use candle_core::Tensor;

use self::{
    attention::KvPool,
    custom::apply,
    layers::{Dense, Vectors},
    norm::RowNorm,
    pool::Pool,
    rotary::Rotation,
};
pub(crate) use self::{
    reduce::{argmax, log_sum_exp, softmax_weights},
    simd::{Isa, LANES},
};
use super::{
    Attention, Backend, Device, Format, HeadNorms, KvShape, Linear, Matrix, Norm, Placement,
    Precision, Rotary, Table,
};
use crate::error::Result;

/// An instruction set and the threads that run it.
#[derive(Clone)]
pub(super) struct Cpu {
    isa: Isa,
    pool: Arc<Pool>,
    precision: Precision,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        if isa.emulates_fma() {
            tracing::warn!("this CPU has no AVX2, so --kernels reference is likely to be faster");
        }
        memory::keep_freed_activations();
        Ok(Self { isa, pool: Arc::new(Pool::new(threads)?), precision: Precision::F32 })
    }

    pub fn at(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.pool.threads();
        let plural = if threads == 1 { "" } else { "s" };
        let precision = if self.precision == Precision::Int8 { ", int8" } else { "" };
        write!(f, "cpu ({}, {threads} thread{plural}{precision})", self.isa.name())
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn weight_bytes(&self, stored: Format) -> usize {
        match (self.precision, stored) {
            (Precision::Int8, _) => 1,
            (_, Format::Bf16 | Format::F16) => 2,
            (_, Format::F32) => 4,
        }
    }

    fn has_copies(&self) -> bool {
        true
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>> {
        Ok(Box::new(Vectors::load(self, rows)?))
    }

    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(On(self.clone(), RowNorm { weight, bias: Some(bias), epsilon })))
    }

    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(On(self.clone(), RowNorm { weight, bias: None, epsilon })))
    }

    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>> {
        let norms = norms.map(|HeadNorms { queries, keys, epsilon }| {
            [queries, keys].map(|weight| RowNorm { weight, bias: None, epsilon })
        });
        Ok(Box::new(On(self.clone(), Rotation { shape, norms })))
    }

    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(Dense::load(self, weight, bias)?))
    }

    fn attention(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn Attention>> {
        Ok(Box::new(On(self.clone(), KvPool::new(shape, blocks)?)))
    }
}

/// A layer's data, with the CPU that it runs on.
struct On<T>(Cpu, T);

impl Norm for On<RowNorm> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self(cpu, norm) = self;
        apply("norm", x, [norm.weight.len(); 2], |x| norm.forward(cpu, x))
    }
}

impl Rotary for On<Rotation> {
    fn forward(&self, qkv: &Tensor, angles: &[f32]) -> Result<Tensor> {
        let Self(cpu, rotation) = self;
        apply("rotary", qkv, [rotation.shape.qkv_width(); 2], |qkv| {
            rotation.forward(cpu, qkv, angles)
        })
    }
}

impl Attention for On<KvPool> {
    fn begin(&mut self, sequences: Vec<Placement>) -> Result<()> {
        self.1.begin(sequences)
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor, scale: f32) -> Result<Tensor> {
        let Self(cpu, pool) = self;
        let widths = [pool.shape().qkv_width(), pool.shape().width()];
        let pass = pool.layer(layer);
        apply("attention", qkv, widths, |qkv| pass.attend(cpu, qkv, scale))
    }
}
