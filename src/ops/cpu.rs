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
mod screen;
mod simd;
mod tile;

use std::{fmt, sync::Arc};

use candle_core::Tensor;

use self::{
    attention::KvPool,
    custom::apply,
    layers::{Dense, Vectors},
    norm::LayerNorm,
    pool::Pool,
};
pub(crate) use self::{
    reduce::{argmax, log_sum_exp, softmax_weights},
    simd::{Isa, LANES},
};
use super::{
    Attention, Backend, Device, KvShape, Linear, Matrix, Norm, Placement, Precision, Table,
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

    fn has_copies(&self) -> bool {
        true
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>> {
        Ok(Box::new(Vectors::load(self, rows)?))
    }

    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(On(self.clone(), LayerNorm { weight, bias, epsilon })))
    }

    fn linear(&self, weight: Matrix, bias: Vec<f32>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(Dense::load(self, weight, bias)?))
    }

    fn attention(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn Attention>> {
        Ok(Box::new(On(self.clone(), KvPool::new(shape, blocks)?)))
    }
}

/// A layer's data, with the CPU that it runs on.
struct On<T>(Cpu, T);

impl Norm for On<LayerNorm> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self(cpu, norm) = self;
        apply("layer-norm", x, [norm.weight.len(); 2], |x| norm.forward(cpu, x))
    }
}

impl Attention for On<KvPool> {
    fn begin(&mut self, sequences: Vec<Placement>) -> Result<()> {
        self.1.begin(sequences)
    }

    fn attend(&mut self, layer: usize, qkv: &Tensor, scale: f32) -> Result<Tensor> {
        let Self(cpu, pool) = self;
        let width = pool.shape().width();
        let pass = pool.layer(layer);
        apply("attention", qkv, [3 * width, width], |qkv| pass.attend(cpu, qkv, scale))
    }
}
