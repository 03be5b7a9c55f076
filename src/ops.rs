//! The coarse operations that a Model is written against, and the choice of who computes them.
//!
//! Activations are contiguous `[tokens, width]` FP32 tensors. Only attention knows which rows
//! belong to which sequence.

mod cpu;
#[cfg(any(feature = "cuda", test))]
mod cuda;
mod device;
mod reference;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

use std::{fmt, ops::Range, str::FromStr};

use candle_core::Tensor;

pub(crate) use self::cpu::{argmax, log_sum_exp, softmax_weights};
pub use self::device::Device;
pub(crate) use self::device::GpuMemory;
use crate::error::{InferenceError, Result};

/// Positions in one block of the KV Cache.
pub(crate) const BLOCK_SIZE: usize = 16;

/// Which implementation of the operations runs the Model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// This crate's own kernels.
    Tuned,
    /// Plain Candle operations: the oracle for the tuned kernels.
    Reference,
}

impl FromStr for Kernels {
    type Err = InferenceError;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "tuned" => Ok(Self::Tuned),
            "reference" => Ok(Self::Reference),
            _ => Err(InferenceError::invalid("kernels", "expected tuned or reference")),
        }
    }
}

/// The form in which the weights are computed.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The Model's exact FP32 output.
    #[default]
    F32,
    /// 8-bit weights: faster and smaller, but the output differs. For the tuned CPU kernels only.
    Int8,
}

impl FromStr for Precision {
    type Err = InferenceError;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "f32" => Ok(Self::F32),
            "int8" => Ok(Self::Int8),
            _ => Err(InferenceError::invalid("precision", "expected f32 or int8")),
        }
    }
}

/// Which weights a pass runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Weights {
    /// Those that define the output.
    #[default]
    Exact,
    /// The int8 copies, where they have been built.
    Draft,
}

/// Picks the backend: the tuned kernels, unless others are asked for.
pub(crate) fn select(
    device: Device,
    kernels: Option<Kernels>,
    precision: Precision,
    threads: usize,
    graphs: bool,
) -> Result<Box<dyn Backend>> {
    let device = match (precision, kernels, device) {
        (Precision::F32, ..) => device,
        (_, Some(Kernels::Reference), _) | (_, _, Device::Cuda(_)) => {
            return Err(InferenceError::invalid(
                "precision",
                "int8 runs only on the tuned CPU kernels: drop --kernels and --device, or use f32",
            ));
        }
        _ => Device::Cpu,
    }
    .open()?;
    match (device.is_cpu(), kernels, graphs) {
        (true, None | Some(Kernels::Tuned), _) => {
            Ok(Box::new(cpu::Cpu::new(cpu::Isa::detect(), threads)?.at(precision)))
        }
        #[cfg(feature = "cuda")]
        (false, None | Some(Kernels::Tuned), graphs) => cuda::open(device, graphs),
        _ => Ok(Box::new(reference::Reference::new(device))),
    }
}

/// Builds layers, each with its weights laid out the way this backend wants them.
///
/// `Display` describes the device and the kernels for a log line.
pub(crate) trait Backend: fmt::Display + Send {
    fn device(&self) -> Device;

    fn kernels(&self) -> Kernels {
        Kernels::Tuned
    }

    fn gpu_memory(&self) -> Option<GpuMemory> {
        None
    }

    /// Other kernels for the same device, if these cannot run a Model of this shape.
    fn fallback(&self, _shape: KvShape) -> Option<Box<dyn Backend>> {
        None
    }

    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// How many bytes it keeps for each weight that is `stored` in this format.
    fn weight_bytes(&self, _stored: Format) -> usize {
        size_of::<f32>()
    }

    /// Whether `build_copy` does anything to its layers.
    fn has_copies(&self) -> bool {
        false
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>>;
    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>>;
    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>>;
    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>>;
    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>>;
    fn attention(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn Attention>>;
}

/// Values in a checkpoint, read in pieces so that no second copy of the Model is ever resident.
pub(crate) trait Stored: Sync {
    /// Fills `out` with the values from index `start` on, widened to FP32.
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()>;

    /// A format that holds all of them exactly.
    fn format(&self) -> Format;
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    F32,
    Bf16,
    F16,
}

/// A stored matrix that maps `inputs` values to `outputs` values.
#[derive(Clone, Copy)]
pub(crate) struct Matrix<'a> {
    pub values: &'a dyn Stored,
    pub inputs: usize,
    pub outputs: usize,
    pub order: Order,
}

/// The row-major shape that a matrix is stored in.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Order {
    InputsByOutputs,
    OutputsByInputs,
}

/// One vector per id: an embedding when read by id, an output head when multiplied.
pub(crate) trait Table: Send {
    /// The vectors of `ids`, added to `onto` if there is one.
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor>;

    /// Every id's score for each row of `x`, row after row.
    fn logits(&self, x: &Tensor, weights: Weights) -> Result<Vec<f32>>;

    /// What [`argmax`] gives for each row of the logits. With draft weights, it may rarely not.
    fn argmax(&self, x: &Tensor, weights: Weights) -> Result<Vec<Option<u32>>> {
        let logits = self.logits(x, weights)?;
        Ok(logits.chunks(logits.len() / x.dim(0)?).map(argmax).collect())
    }

    /// Builds the int8 copy that makes `argmax` faster. `samples` are rows like those it will get.
    fn build_copy(&mut self, _samples: &Tensor) -> Result<()> {
        Ok(())
    }

    /// After `build_copy`, builds the smaller copy that [`Weights::Draft`] runs on.
    fn build_draft_copy(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) trait Norm: Send {
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

/// Rotary positions, in the form that pairs dimension `i` of a head with `i + head_size / 2`.
pub(crate) trait Rotary: Send {
    /// `qkv` with its queries and keys turned. A row of `angles` is that row's cosines, then its sines.
    fn forward(&self, qkv: &Tensor, angles: &[f32]) -> Result<Tensor>;
}

/// The gains of an RMS norm over each head, which comes before the rotation.
pub(crate) struct HeadNorms {
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub epsilon: f32,
}

pub(crate) trait Linear: Send {
    /// `x · weight + bias`, then the epilogue.
    fn forward(&self, x: &Tensor, then: Epilogue, weights: Weights) -> Result<Tensor>;

    /// Builds the int8 copy that [`Weights::Draft`] runs on.
    fn build_copy(&mut self) -> Result<()> {
        Ok(())
    }
}

/// What a linear layer does to its result before storing it.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue<'a> {
    Keep,
    /// GELU in its tanh form.
    Gelu,
    /// Multiplies by the SiLU of these values, which makes SwiGLU.
    Gate(&'a Tensor),
    Add(&'a Tensor),
}

/// Causal attention, with the keys and values of every block in the pool.
pub(crate) trait Attention {
    /// Starts a pass whose rows are the `sequences`' new positions, one sequence after another.
    fn begin(&mut self, sequences: Vec<Placement>) -> Result<()>;

    /// Stores the keys and values in `qkv` (`[tokens, qkv_width]`) and attends with its queries.
    fn attend(&mut self, layer: usize, qkv: &Tensor, scale: f32) -> Result<Tensor>;

    /// The pass's activation `x` with only these `rows`, of which there is at least one.
    fn keep_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        reference::gather(x, rows)
    }

    /// Ends the pass. A backend may put work off until here, or until the head needs it.
    fn end(&mut self) -> Result<()> {
        Ok(())
    }
}

/// Where one sequence's part of a pass lies in the pool.
#[derive(Clone, Debug)]
pub(crate) struct Placement {
    /// The positions that this pass writes. All earlier ones are only read.
    pub positions: Range<usize>,
    /// The block table: position `p` is slot `p % BLOCK_SIZE` of `blocks[p / BLOCK_SIZE]`.
    pub blocks: Vec<u32>,
}

#[derive(Clone, Copy, Debug)]
pub(crate) struct KvShape {
    pub layers: usize,
    pub heads: usize,
    /// Each serves as many consecutive query heads.
    pub kv_heads: usize,
    pub head_size: usize,
}

impl KvShape {
    /// The size of a position's queries.
    pub fn width(self) -> usize {
        self.heads * self.head_size
    }

    /// The size of its keys, and of its values.
    pub fn kv_width(self) -> usize {
        self.kv_heads * self.head_size
    }

    pub fn qkv_width(self) -> usize {
        self.width() + 2 * self.kv_width()
    }

    /// The most memory that any backend uses for one block.
    pub fn block_bytes(self) -> usize {
        let padded_head = self.head_size.next_multiple_of(cpu::LANES);
        2 * self.layers * self.kv_heads * padded_head * BLOCK_SIZE * size_of::<f32>()
    }
}
