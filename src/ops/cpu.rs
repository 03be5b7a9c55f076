//! The tuned CPU backend: this crate's kernels as Candle custom operations.
//!
//! Every output is computed in one fixed order of correctly rounded operations, whatever the row
//! count, thread count or instruction set. That is what makes the logits the same bits.

mod attention;
mod matmul;
mod memory;
mod norm;
mod panels;
mod pool;
mod reduce;
mod simd;
mod tile;

use std::{fmt, sync::Arc};

use candle_core::{CpuStorage, CustomOp1, CustomOp2, Layout, Shape, Tensor};

use self::{
    attention::KvPool,
    matmul::{Finish, matmul},
    norm::LayerNorm,
    panels::Panels,
    pool::Pool,
};
pub(crate) use self::{
    reduce::{argmax, log_sum_exp},
    simd::{Isa, LANES},
};
use super::{
    Attention, Backend, Device, Epilogue, KvShape, Linear, Matrix, Norm, Placement, Table,
};
use crate::error::Result;

/// An instruction set and the threads that run it.
#[derive(Clone)]
pub(super) struct Cpu {
    isa: Isa,
    pool: Arc<Pool>,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        if isa.emulates_fma() {
            tracing::warn!("this CPU has no AVX2, so --kernels reference is likely to be faster");
        }
        memory::keep_freed_activations();
        Ok(Self { isa, pool: Arc::new(Pool::new(threads)?) })
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.pool.threads();
        let plural = if threads == 1 { "" } else { "s" };
        write!(f, "cpu ({}, {threads} thread{plural})", self.isa.name())
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>> {
        Ok(Box::new(On(self.clone(), Panels::load(&self.pool, rows)?)))
    }

    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(On(self.clone(), LayerNorm { weight, bias, epsilon })))
    }

    fn linear(&self, weight: Matrix, bias: Vec<f32>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(On(self.clone(), Dense { weight: Panels::load(&self.pool, weight)?, bias })))
    }

    fn attention(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn Attention>> {
        Ok(Box::new(On(self.clone(), KvPool::new(shape, blocks)?)))
    }
}

/// A layer's data, with the CPU that it runs on.
struct On<T>(Cpu, T);

struct Dense {
    weight: Panels,
    bias: Vec<f32>,
}

impl Table for On<Panels> {
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor> {
        let Self(_, table) = self;
        let rows = || ids.iter().flat_map(|&id| table.output(id as usize));
        let width = table.inputs();
        Ok(match onto {
            Some(onto) => apply("embed", onto, [width, width], |onto| {
                onto.iter().zip(rows()).map(|(a, b)| a + b).collect()
            })?,
            None => {
                Tensor::from_vec(rows().collect(), (ids.len(), width), &candle_core::Device::Cpu)?
            }
        })
    }

    fn logits(&self, x: &Tensor) -> Result<Vec<f32>> {
        let Self(cpu, table) = self;
        let widths = [table.inputs(), table.outputs()];
        let logits = apply("head", x, widths, |x| matmul(cpu, x, table, Finish::default()))?;
        Ok(logits.flatten_all()?.to_vec1()?)
    }
}

impl Norm for On<LayerNorm> {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let Self(cpu, norm) = self;
        apply("layer-norm", x, [norm.weight.len(); 2], |x| norm.forward(cpu, x))
    }
}

impl Linear for On<Dense> {
    fn forward(&self, x: &Tensor, then: Epilogue) -> Result<Tensor> {
        let Self(cpu, Dense { weight, bias }) = self;
        let op = Op {
            name: "linear",
            widths: [weight.inputs(), weight.outputs()],
            kernel: |x: &[f32], residual: Option<&[f32]>| {
                let gelu = matches!(then, Epilogue::Gelu);
                matmul(cpu, x, weight, Finish { bias: Some(bias), gelu, residual })
            },
        };
        Ok(match then {
            Epilogue::Add(residual) => x.apply_op2_no_bwd(residual, &op)?,
            _ => x.apply_op1_no_bwd(&op)?,
        })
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

/// A kernel from `[rows, widths[0]]` to `[rows, widths[1]]` as a Candle operation. The optional
/// second operand has the shape of the result.
struct Op<F> {
    name: &'static str,
    widths: [usize; 2],
    kernel: F,
}

fn apply(
    name: &'static str,
    x: &Tensor,
    widths: [usize; 2],
    kernel: impl Fn(&[f32]) -> Vec<f32>,
) -> Result<Tensor> {
    let kernel = |x: &[f32], _: Option<&[f32]>| kernel(x);
    Ok(x.apply_op1_no_bwd(&Op { name, widths, kernel })?)
}

fn operand<'a>(
    storage: &'a CpuStorage,
    layout: &Layout,
    shape: [usize; 2],
) -> candle_core::Result<&'a [f32]> {
    match layout.contiguous_offsets() {
        Some((start, end)) if layout.dims() == shape => Ok(&storage.as_slice()?[start..end]),
        _ => candle_core::bail!("expected a contiguous {shape:?} tensor, got {layout:?}"),
    }
}

impl<F: Fn(&[f32], Option<&[f32]>) -> Vec<f32>> Op<F> {
    fn run(
        &self,
        (storage, layout): (&CpuStorage, &Layout),
        second: Option<(&CpuStorage, &Layout)>,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        let (rows, _) = layout.shape().dims2()?;
        let [input, output] = self.widths.map(|width| [rows, width]);
        let x = operand(storage, layout, input)?;
        let second =
            second.map(|(storage, layout)| operand(storage, layout, output)).transpose()?;
        Ok((CpuStorage::F32((self.kernel)(x, second)), Shape::from_dims(&output)))
    }
}

impl<F: Fn(&[f32], Option<&[f32]>) -> Vec<f32>> CustomOp1 for Op<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(&self, s: &CpuStorage, l: &Layout) -> candle_core::Result<(CpuStorage, Shape)> {
        self.run((s, l), None)
    }
}

impl<F: Fn(&[f32], Option<&[f32]>) -> Vec<f32>> CustomOp2 for Op<F> {
    fn name(&self) -> &'static str {
        self.name
    }

    fn cpu_fwd(
        &self,
        s1: &CpuStorage,
        l1: &Layout,
        s2: &CpuStorage,
        l2: &Layout,
    ) -> candle_core::Result<(CpuStorage, Shape)> {
        self.run((s1, l1), Some((s2, l2)))
    }
}
