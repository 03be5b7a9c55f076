//! The tuned CPU backend: this crate's kernels as Candle custom operations.
//!
//! Every output is computed in one fixed order of correctly rounded operations, whatever the row
//! count, thread count or instruction set. That is what makes the logits the same bits.

mod attention;
mod blocks;
mod context;
mod custom;
mod gate;
mod integer;
mod kv;
mod layers;
mod low_rank;
mod matmul;
mod memory;
mod norm;
mod panels;
mod pool;
mod quantized;
mod recurrence;
mod reduce;
mod rotary;
mod rounding;
mod screen;
mod shared;
mod simd;
mod stack;
mod tile;
mod widen;

use candle_core::Tensor;

pub(crate) use self::context::{Cpu, Threads};
use self::custom::apply;
use self::kv::KvPool;
use self::layers::{Dense, StackTable, Vectors};
use self::norm::RowNorm;
pub(crate) use self::reduce::{argmax, log_sum_exp, soft_cap, softmax_weights};
use self::rotary::Rotation;
pub(crate) use self::simd::Isa;
use self::stack::Stack;
use super::{
    Backend, CacheLayout, Device, Format, HeadNorms, KvShape, KvStore, Linear, Matrix, Norm,
    Precision, Profile, Rotary, Table,
};
use crate::error::Result;

/// A pass is memory-bound until it has enough rows to be compute-bound. Fitted on 2 cores: more cores
/// make rows cheaper, so on larger machines this errs towards too few drafts.
fn pass_cost(bits: usize, rows: usize) -> f32 {
    let rows = rows as f32;
    match bits {
        4 => f32::max(0.22 + 0.01 * rows, 0.13 + 0.055 * rows),
        8 => f32::max(0.3 + 0.03 * rows, 0.08 + 0.095 * rows),
        16 => f32::max(0.55 + 0.06 * rows, 0.2 + 0.125 * rows),
        _ => f32::max(0.94 + 0.06 * rows, 0.25 + 0.115 * rows),
    }
}

/// [`pass_cost`] on AVX-512 with VNNI, whose arithmetic is about three times as fast.
fn wide_pass_cost(bits: usize, rows: usize) -> f32 {
    let rows = rows as f32;
    match bits {
        4 => f32::max(0.155 + 0.009 * rows, 0.03 + 0.024 * rows),
        8 => f32::max(0.27 + 0.008 * rows, 0.03 + 0.035 * rows),
        16 => f32::max(0.5 + 0.005 * rows, 0.1 + 0.04 * rows),
        _ => f32::max(0.99 + 0.01 * rows, 0.1 + 0.045 * rows),
    }
}

impl Backend for Cpu {
    fn device(&self) -> Device {
        Device::Cpu
    }

    fn has_cpu_bits(&self) -> bool {
        true
    }

    fn for_blocks(&self) -> Option<Box<dyn Backend>> {
        Some(Box::new(self.clone().at(Precision::Quantized)))
    }

    fn precision(&self) -> Precision {
        self.precision
    }

    fn weight_bytes(&self, stored: Format) -> usize {
        if self.precision == Precision::Int8 { 1 } else { stored.bytes() }
    }

    fn profile(&self) -> Profile {
        Profile {
            // This many rows run at full speed, and their activations stay in the CPU's cache.
            prefill_alone: 144,
            prefill_beside_decoding: 48,
            decoding_beside_others: 32,
            free_head_rows: tile::TILE_ROWS,
            keeps_activations: true,
            has_copies: self.precision != Precision::Quantized,
            // A smaller Model loses more accuracy at 4 bits, and spends less of a pass reading its layers.
            four_bit_drafts_from: self.isa.has_byte_products().then_some(200_000_000),
            pass_cost: Some(if self.isa.has_wide_dot_products() {
                wide_pass_cost
            } else {
                pass_cost
            }),
            speculates_by_default: true,
        }
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>> {
        Ok(match Stack::load(self, rows)? {
            Some(stack) => Box::new(StackTable { cpu: self.clone(), stack, width: rows.inputs }),
            None => Box::new(Vectors::load(self, rows)?),
        })
    }

    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(On(self.clone(), RowNorm { weight, bias: Some(bias), epsilon })))
    }

    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        Ok(Box::new(On(self.clone(), RowNorm { weight, bias: None, epsilon })))
    }

    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>> {
        let norms = norms.map(|HeadNorms { queries, keys, values, epsilon }| {
            let all = [queries, keys].into_iter().chain(values);
            all.map(|weight| RowNorm { weight, bias: None, epsilon }).collect()
        });
        Ok(Box::new(On(self.clone(), Rotation { shape, norms: norms.unwrap_or_default() })))
    }

    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(Dense::load(self, weight, bias)?))
    }

    fn kv_store(&self, layout: &CacheLayout, blocks: usize) -> Result<Box<dyn KvStore>> {
        Ok(Box::new(KvPool::new(self, layout, blocks)?))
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
