//! The tuned CUDA backend.
//!
//! An operation only notes its launch. The whole pass runs when its result is needed, as one graph if
//! the same launches have come before. All of that is written against a [`Driver`], so that tests can
//! run it on the host.

#[cfg(feature = "cuda")]
mod driver;
#[cfg(test)]
mod host;
mod launch;
mod layers;
mod pass;
#[cfg(test)]
mod tests;

use std::{
    fmt,
    sync::{Arc, Mutex, MutexGuard, PoisonError},
};

use candle_core::{DType, Tensor};

#[cfg(feature = "cuda")]
pub(super) use self::driver::open;

use self::{
    launch::{LARGEST_HEAD, Launch},
    layers::{Dense, KvPool, Rotation, RowNorm, Vectors},
    pass::Pass,
};
use super::{
    Attention, BLOCK_SIZE, Backend, Device, GpuMemory, HeadNorms, KvShape, Linear, Matrix, Norm,
    Rotary, Table, reference::Reference,
};
use crate::error::{InferenceError, Result};

/// What runs launches, in order, on the memory of Candle tensors.
trait Driver: Send {
    /// Where a contiguous tensor starts.
    fn address(&self, tensor: &Tensor) -> Result<u64>;

    /// Overwrites the start of `tensor`.
    fn write(&self, tensor: &Tensor, words: &[u32]) -> Result<()>;

    /// The first `count` words of `tensor`, once all launches are done.
    fn read(&self, tensor: &Tensor, count: usize) -> Result<Vec<u32>>;

    /// # Safety
    /// Whatever `launches` read or write must be allocated.
    unsafe fn run(&self, launches: &[Launch]) -> Result<()>;

    /// Records `launches` without running them.
    fn capture(&self, launches: &[Launch]) -> Result<Box<dyn Graph>>;
}

trait Graph: Send {
    /// # Safety
    /// As for [`Driver::run`].
    unsafe fn replay(&self) -> Result<()>;
}

#[derive(Clone)]
struct Gpu {
    /// Places the weights, which are FP32 and laid out as the reference kernels have them.
    plain: Reference,
    pass: Arc<Mutex<Pass>>,
}

impl Gpu {
    fn new(device: candle_core::Device, driver: Box<dyn Driver>, graphs: bool) -> Self {
        Self {
            pass: Arc::new(Mutex::new(Pass::new(device.clone(), driver, graphs))),
            plain: Reference::new(device),
        }
    }

    fn pass(&self) -> MutexGuard<'_, Pass> {
        self.pass.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn fixed(&self, tensor: Tensor) -> Result<Fixed> {
        Ok(Fixed { address: self.pass().address_of_fixed(&tensor)?, _tensor: tensor })
    }

    fn vector(&self, values: Vec<f32>) -> Result<Fixed> {
        self.fixed(self.plain.vector(values)?)
    }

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
        Ok(Box::new(RowNorm {
            gpu: self.clone(),
            width,
            weight: self.vector(weight)?,
            bias,
            epsilon,
        }))
    }
}

/// Device memory that lives as long as its layer.
struct Fixed {
    address: u64,
    _tensor: Tensor,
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

    fn gpu_memory(&self) -> Option<GpuMemory> {
        self.plain.gpu_memory()
    }

    fn fallback(&self, shape: KvShape) -> Option<Box<dyn Backend>> {
        (shape.head_size > LARGEST_HEAD).then(|| Box::new(self.plain.clone()) as _)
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

    fn attention(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn Attention>> {
        if shape.head_size > LARGEST_HEAD {
            return Err(InferenceError::invalid(
                "kernels",
                format!(
                    "the tuned CUDA kernels take heads of up to {LARGEST_HEAD}, not {}: use --kernels reference",
                    shape.head_size
                ),
            ));
        }
        let size = blocks * BLOCK_SIZE * 2 * shape.kv_width();
        let layer = |_| self.fixed(Tensor::zeros(size, DType::F32, &self.plain.device)?);
        let layers = (0..shape.layers).map(layer).collect::<Result<_>>()?;
        Ok(Box::new(KvPool { gpu: self.clone(), shape, blocks, layers, plan: None }))
    }
}
