//! The CUDA backend, with the tuned kernels or the exact ones.
//!
//! An operation only records its launch. The whole pass runs when its result is needed, as one CUDA
//! graph if the same launches have run before. All of this goes through a [`Driver`](launch::Driver),
//! so that tests can run it on the host.

#[cfg(feature = "cuda")]
mod driver;
mod exact;
mod gpu;
#[cfg(test)]
mod host;
mod kv;
mod launch;
mod layers;
mod product;
mod recorder;
mod script;
#[cfg(test)]
mod testing;
#[cfg(test)]
mod tests;

use std::fmt;

#[cfg(feature = "cuda")]
pub(super) use self::driver::open;
use self::gpu::Gpu;
use self::kv::KvPool;
use self::launch::FEW_ROWS;
use self::layers::{Dense, Rotation, RowNorm, Vectors, require_exact};
use super::{
    Backend, CacheLayout, Device, Format, GpuMemory, HeadNorms, Kernels, KvShape, KvStore, Linear,
    Matrix, Needs, Norm, Profile, Rotary, Table,
};
use crate::error::Result;

impl Gpu {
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
        write!(f, "{} ({})", self.device(), if self.is_exact { "exact" } else { "tuned" })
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
            decoding_beside_others: 256,
            free_head_rows: FEW_ROWS,
            keeps_activations: false,
            has_copies: false,
            four_bit_drafts_from: None,
            // Fitted to the speeds of 1, 16 and 128 streams.
            pass_cost: Some(|_, rows| {
                f32::min(0.86 + 0.14 * rows as f32, 2.6 + 0.035 * rows as f32)
            }),
            // The tuned kernels' sums depend on the rows, so drafts could change their logits.
            speculates_by_default: self.is_exact,
        }
    }

    fn kernels(&self) -> Kernels {
        if self.is_exact { Kernels::Exact } else { Kernels::Tuned }
    }

    fn has_cpu_bits(&self) -> bool {
        self.is_exact
    }

    fn weight_bytes(&self, stored: Format) -> usize {
        if self.is_exact && stored != Format::F32 { 2 } else { 4 }
    }

    fn free_memory(&self) -> Option<u64> {
        self.pass().driver.free_memory()
    }

    fn gpu_memory(&self) -> Option<GpuMemory> {
        self.plain.gpu_memory()
    }

    fn fallback(&self, needs: Needs) -> Option<Box<dyn Backend>> {
        (needs.head_size > self.largest_head() || !needs.is_basic && !self.is_exact)
            .then(|| Box::new(self.plain.clone()) as _)
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>> {
        Ok(Box::new(Vectors(Dense::load(self, rows, None)?)))
    }

    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        self.norm(weight, Some(bias), epsilon)
    }

    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>> {
        self.norm(weight, None, epsilon)
    }

    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>> {
        Ok(Box::new(Dense::load(self, weight, bias)?))
    }

    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>> {
        let (gains, epsilon) = match norms {
            Some(HeadNorms { queries, keys, values, epsilon }) => {
                let values =
                    values.map(|gains| require_exact(self).and_then(|()| self.vector(gains)));
                (
                    [Some(self.vector(queries)?), Some(self.vector(keys)?), values.transpose()?],
                    epsilon,
                )
            }
            None => ([None, None, None], 0.0),
        };
        Ok(Box::new(Rotation { gpu: self.clone(), shape, gains, epsilon }))
    }

    fn kv_store(&self, layout: &CacheLayout, blocks: usize) -> Result<Box<dyn KvStore>> {
        Ok(Box::new(KvPool::new(self, layout, blocks)?))
    }
}
