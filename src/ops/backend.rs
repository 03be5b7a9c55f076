//! What a backend offers: layers, a KV store, and its limits and costs.

use std::fmt;

use candle_core::Tensor;

use super::{Device, GpuMemory, Kernels, KvShape, KvStore, Precision, TokenMask};
use crate::error::Result;

/// Which weights a pass runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Weights {
    /// Those that define the output.
    #[default]
    Exact,
    /// The low-precision copies, where they have been built.
    Draft,
}

/// The time of a pass over so many rows, with weights of so many bits, in units of one FP32 row.
pub(crate) type PassCost = fn(bits: usize, rows: usize) -> f32;

/// A backend's limits and costs, by which passes are planned.
#[derive(Clone, Copy)]
pub(crate) struct Profile {
    /// Prompt Tokens in a pass.
    pub prefill_alone: usize,
    /// The same, while other streams are waiting on that pass for their next Token.
    pub prefill_beside_decoding: usize,
    /// How many of other tenants' streams share a pass with the tenant whose turn it is. More gain little speed.
    pub decoding_beside_others: usize,
    /// Up to so many rows, logits for all cost less than logits for some and an argmax for the rest.
    pub free_head_rows: usize,
    /// Whether `build_copy` does anything to its layers.
    pub has_copies: bool,
    /// From so many weights in its layers, a Model of 16 bits drafts in 4.
    pub four_bit_drafts_from: Option<usize>,
    /// Without one there is no speculation.
    pub pass_cost: Option<PassCost>,
    /// If not, it takes a request for one source of drafts.
    pub speculates_by_default: bool,
}

/// What a Model asks of its kernels.
#[derive(Clone, Copy)]
#[cfg_attr(not(any(feature = "cuda", test)), expect(dead_code, reason = "the CPU meets them all"))]
pub(crate) struct Needs {
    pub head_size: usize,
    /// Whether it does without adapters, `add_scaled`, any mask but the causal one, and any activation
    /// but GPT-2's and Llama's.
    pub is_basic: bool,
}

/// Builds layers, each with its weights laid out the way this backend wants them.
///
/// `Display` describes the device and the kernels for a log line.
pub(crate) trait Backend: fmt::Display + Send {
    fn device(&self) -> Device;

    fn profile(&self) -> Profile;

    fn kernels(&self) -> Kernels {
        Kernels::Tuned
    }

    /// Whether its results are promised to be those of the tuned CPU kernels, in any batch.
    fn has_cpu_bits(&self) -> bool {
        false
    }

    /// The bytes that its GPU has free. `None` on the CPU.
    fn free_memory(&self) -> Option<u64> {
        self.gpu_memory()?.free()
    }

    fn gpu_memory(&self) -> Option<GpuMemory> {
        None
    }

    /// Other kernels for the same device, if these cannot meet a Model's needs.
    fn fallback(&self, _needs: Needs) -> Option<Box<dyn Backend>> {
        None
    }

    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// How many bytes it keeps for each weight that is `stored` in this format.
    fn weight_bytes(&self, _stored: Format) -> usize {
        size_of::<f32>()
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>>;
    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>>;
    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>>;
    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>>;
    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>>;
    fn kv_store(&self, shape: KvShape, blocks: usize) -> Result<Box<dyn KvStore>>;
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

    /// What [`argmax`](super::argmax) gives for each row of the logits. With draft weights, it may rarely not.
    fn argmax(&self, x: &Tensor, weights: Weights) -> Result<Vec<Option<u32>>>;

    /// [`argmax`](Self::argmax) among the Tokens that each row's mask allows. A backend that gains nothing
    /// from the masks may ignore them.
    fn argmax_among(
        &self,
        x: &Tensor,
        weights: Weights,
        _masks: &[Option<&TokenMask>],
    ) -> Result<Vec<Option<u32>>> {
        self.argmax(x, weights)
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
    fn forward(&self, x: &Tensor, then: Epilogue, weights: Weights) -> Result<Tensor> {
        self.forward_adapted(x, then, weights, &[])
    }

    /// The same, with the update of each row's adapter added before the epilogue. `adapters` is empty
    /// if no row has one.
    fn forward_adapted(
        &self,
        x: &Tensor,
        then: Epilogue,
        weights: Weights,
        adapters: &[Option<usize>],
    ) -> Result<Tensor>;

    /// Takes the next adapter's update, if that has one for this layer. Adapters count from 0.
    fn add_adapter(&mut self, update: Option<LowRank>) -> Result<()>;

    /// Builds the copy that [`Weights::Draft`] runs on, with 4 or 8 `bits` a weight.
    fn build_copy(&mut self, _bits: usize) -> Result<()> {
        Ok(())
    }
}

/// What an adapter adds to a linear layer's result: `x · downᵀ · upᵀ`.
pub(crate) struct LowRank {
    pub rank: usize,
    /// `[rank, inputs]`.
    pub down: Vec<f32>,
    /// `[outputs, rank]`.
    pub up: Vec<f32>,
}

/// What a linear layer does to its result before storing it.
#[derive(Clone, Copy)]
pub(crate) enum Epilogue<'a> {
    Keep,
    /// GELU in its tanh form.
    Gelu,
    ErfGelu,
    /// Multiplies by the SiLU of these values, which makes SwiGLU.
    Gate(&'a Tensor),
    /// Multiplies by the tanh GELU of these values, which makes GeGLU.
    GeluGate(&'a Tensor),
    Add(&'a Tensor),
}
