//! The tuned CUDA backend.
//!
//! An operation only notes its launch. The whole pass runs when its result is needed, as one graph if
//! the same launches have come before. All of that is written against a [`Driver`](launch::Driver), so that tests can
//! run it on the host.

#[cfg(feature = "cuda")]
mod driver;
mod gpu;
#[cfg(test)]
mod host;
mod launch;
mod layers;
mod recorder;
#[cfg(test)]
mod tests;

use std::fmt;

use candle_core::{DType, Tensor};

#[cfg(feature = "cuda")]
pub(super) use self::driver::open;
use self::gpu::Gpu;
use self::launch::{FEW_ROWS, LARGEST_HEAD};
use self::layers::{Dense, KvPool, Rotation, RowNorm, Vectors};
use super::{
    BLOCK_SIZE, Backend, Device, GpuMemory, HeadNorms, KvShape, KvStore, Linear, Matrix, Needs,
    Norm, Profile, Rotary, Table,
};
use crate::error::{InferenceError, Result};

impl Gpu {
    fn dense(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Dense> {
        Ok(Dense {
            gpu: self.clone(),
            widths: [weight.inputs, weight.outputs],
            weight: self.fixed(self.plain.matrix(weight)?)?,
            bias: bias.map(|bias| self.vector(bias)).transpose()?,
        })
    }

    fn norm(
        &self,
        weight: Vec<f32>,
        bias: Option<Vec<f32>>,
        epsilon: f32,
    ) -> Result<Box<dyn Norm>> {
        let (width, bias) = (weight.len(), bias.map(|bias| self.vector(bias)).transpose()?);
        let (gpu, weight) = (self.clone(), self.vector(weight)?);
        Ok(Box::new(RowNorm { gpu, width, weight, bias, epsilon }))
    }
}

impl fmt::Display for Gpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} (tuned)", self.device())
    }
}

impl Backend for Gpu {
    fn device(&self) -> Device {
        self.plain.device()
    }

    fn profile(&self) -> Profile {
        Profile {
            prefill_alone: 512,
            prefill_beside_decoding: 128,
            free_head_rows: FEW_ROWS,
            has_copies: false,
            four_bit_drafts_from: None,
            // Fitted to the speeds of 1, 16 and 128 streams.
            pass_cost: Some(|_, rows| {
                f32::min(0.86 + 0.14 * rows as f32, 2.6 + 0.035 * rows as f32)
            }),
            // A pass with drafts runs outside the graphs.
            speculates_by_default: false,
        }
    }

    fn gpu_memory(&self) -> Option<GpuMemory> {
        self.plain.gpu_memory()
    }

    fn fallback(&self, needs: Needs) -> Option<Box<dyn Backend>> {
        (needs.head_size > LARGEST_HEAD || !needs.is_basic)
            .then(|| Box::new(self.plain.clone()) as _)
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>> {
        Ok(Box::new(Vectors(self.dense(rows, None)?)))
    }

    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        self.norm(weight, Some(bias), epsilon)
    }

    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        self.norm(weight, None, epsilon)
    }

    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(self.dense(weight, bias)?))
    }

    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>> {
        let (gains, epsilon) = match norms {
            Some(HeadNorms { queries, keys, epsilon }) => {
                ([Some(self.vector(queries)?), Some(self.vector(keys)?)], epsilon)
            }
            None => ([None, None], 0.0),
        };
        Ok(Box::new(Rotation { gpu: self.clone(), shape, gains, epsilon }))
    }

    fn kv_store(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn KvStore>> {
        if shape.head_size > LARGEST_HEAD {
            return Err(InferenceError::invalid(
                "kernels",
                format!(
                    "the tuned CUDA kernels take heads of up to {LARGEST_HEAD}, not {}: use Kernels::Reference",
                    shape.head_size
                ),
            ));
        }
        let size = blocks * BLOCK_SIZE * 2 * shape.kv_width();
        let layer = |_| self.fixed(Tensor::zeros(size, DType::F32, &self.plain.device)?);
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        Ok(Box::new(KvPool { gpu: self.clone(), shape, blocks, layers }))
    }
}
