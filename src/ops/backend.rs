//! What a backend offers: layers, a KV store, and its limits and costs.

use std::fmt;

use candle_core::Tensor;

use super::{
    CacheLayout, Device, Format, GpuMemory, Kernels, KvShape, KvStore, Precision, Quantization,
    TokenMask,
};
use crate::error::{InferenceError, Result};

/// Which weights a pass runs on.
#[derive(Clone, Copy, Debug, Default, PartialEq)]
pub(crate) enum Weights {
    /// The weights that define the output.
    #[default]
    Exact,
    /// The draft weights, in the layers that have built them.
    Draft,
}

/// The time of a pass over `rows` rows with `bits` bits per weight, relative to a one-row FP32 pass.
pub(crate) type PassCost = fn(bits: usize, rows: usize) -> f32;

/// A backend's limits and costs, by which passes are planned.
#[derive(Clone, Copy)]
pub(crate) struct Profile {
    /// The most Prompt Tokens in a pass.
    pub prefill_alone: usize,
    /// The same limit while decoding streams wait on that pass for their next Token.
    pub prefill_beside_decoding: usize,
    /// How many of other tenants' streams share a pass with the tenant whose turn it is. More gain little speed.
    pub decoding_beside_others: usize,
    /// Up to this many rows, full logits for all rows cost less than logits for some and argmax for the rest.
    pub free_head_rows: usize,
    /// Whether an activation stays valid after its pass has ended.
    pub keeps_activations: bool,
    /// Whether the backend has draft weights. If not, `build_copy` does nothing.
    pub has_copies: bool,
    /// A 16-bit Model with at least this many weights in its layers gets 4-bit draft weights.
    pub four_bit_drafts_from: Option<usize>,
    /// The cost model for speculation. `None` disables speculation.
    pub pass_cost: Option<PassCost>,
    /// If false, speculation runs only when the options name one draft source.
    pub speculates_by_default: bool,
}

/// What a Model asks of its kernels.
#[derive(Clone, Copy)]
#[cfg_attr(not(any(feature = "cuda", test)), expect(dead_code, reason = "the CPU meets them all"))]
pub(crate) struct Needs {
    pub head_size: usize,
    /// True if the Model has only causal attention and GPT-2's or Llama's activation, and uses no
    /// adapters, gates, norm of values or `add_scaled`.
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

    /// Whether results are guaranteed to be bit-identical to the tuned CPU kernels', in any batch.
    fn has_cpu_bits(&self) -> bool {
        false
    }

    /// Free GPU memory in bytes. `None` on the CPU.
    fn free_memory(&self) -> Option<u64> {
        self.gpu_memory()?.free()
    }

    fn gpu_memory(&self) -> Option<GpuMemory> {
        None
    }

    /// Another backend on the same device, if this one cannot meet a Model's needs.
    fn fallback(&self, _needs: Needs) -> Option<Box<dyn Backend>> {
        None
    }

    /// This backend at [`Precision::Quantized`]. `None` if it can only widen quantised weights to FP32.
    fn for_blocks(&self) -> Option<Box<dyn Backend>> {
        None
    }

    fn precision(&self) -> Precision {
        Precision::F32
    }

    /// Bytes in memory per weight, for a checkpoint in the `stored` format.
    fn weight_bytes(&self, _stored: Format) -> usize {
        size_of::<f32>()
    }

    fn table(&self, rows: Matrix) -> Result<Box<dyn Table>>;
    fn layer_norm(&self, weight: Vec<f32>, bias: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>>;
    fn rms_norm(&self, weight: Vec<f32>, epsilon: f32) -> Result<Box<dyn Norm>>;
    fn linear(&self, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Box<dyn Linear>>;
    fn rotary(&self, shape: KvShape, norms: Option<HeadNorms>) -> Result<Box<dyn Rotary>>;
    fn kv_store(&self, layout: &CacheLayout, blocks: usize) -> Result<Box<dyn KvStore>>;
}

/// Values in a checkpoint, read in pieces so that no second copy of the Model is ever resident.
pub(crate) trait Stored: Sync {
    /// Fills `out` with the values from index `start` on, widened to FP32.
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()>;

    /// A format that represents all the values exactly.
    fn format(&self) -> Format;

    /// The block type of a matrix's `row`, if that row is quantised. Such a matrix has a row for each output.
    fn quantization(&self, _row: usize) -> Option<Quantization> {
        None
    }

    /// Fills `out` with the stored blocks of whole rows from `first_row` on, which share a block type.
    fn read_blocks(&self, _first_row: usize, _out: &mut [u8]) -> Result<()> {
        Err(InferenceError::ModelLoadingError("these weights are not quantised".into()))
    }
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

    /// The logits for `x`, as row-major `[rows, ids]`.
    fn logits(&self, x: &Tensor, weights: Weights) -> Result<Vec<f32>>;

    /// The [`argmax`](super::argmax) of each row's logits. With draft weights it is occasionally wrong.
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

    /// Builds the screened head's int8 weights, which speed up `argmax`. `samples` are typical hidden states.
    fn build_copy(&mut self, _samples: &Tensor) -> Result<()> {
        Ok(())
    }

    /// Builds the head's draft weights. Call it after `build_copy`.
    fn build_draft_copy(&mut self) -> Result<()> {
        Ok(())
    }
}

pub(crate) trait Norm: Send {
    fn forward(&self, x: &Tensor) -> Result<Tensor>;
}

/// Rotary positions, in the form that pairs dimension `i` of a head with `i + head_size / 2`.
pub(crate) trait Rotary: Send {
    /// Rotates the queries and keys in `qkv`. `angles` is `[rows, head_size]`: cosines, then sines.
    fn forward(&self, qkv: &Tensor, angles: &[f32]) -> Result<Tensor>;
}

/// The gains of an RMS norm over each head, which comes before the rotation.
pub(crate) struct HeadNorms {
    pub queries: Vec<f32>,
    pub keys: Vec<f32>,
    pub values: Option<Vec<f32>>,
    pub epsilon: f32,
}

pub(crate) trait Linear: Send {
    /// `x · weight + bias`, then the epilogue.
    fn forward(&self, x: &Tensor, then: Epilogue, weights: Weights) -> Result<Tensor> {
        self.forward_adapted(x, then, weights, &[])
    }

    /// [`forward`](Self::forward) with each row's LoRA update added before the epilogue. `adapters` has
    /// an entry per row, or is empty if no row has an adapter.
    fn forward_adapted(
        &self,
        x: &Tensor,
        then: Epilogue,
        weights: Weights,
        adapters: &[Option<usize>],
    ) -> Result<Tensor>;

    /// Registers the next adapter, numbered from 0. `update` is `None` if it leaves this layer alone.
    fn add_adapter(&mut self, update: Option<LowRank>) -> Result<()>;

    /// Notes typical inputs, so that 4-bit draft weights can be finest where inputs are large.
    fn calibrate(&self, _x: &Tensor) -> Result<()> {
        Ok(())
    }

    /// Builds the draft weights, with 4 or 8 `bits` per weight.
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
    ErfGeluGate(&'a Tensor),
    Add(&'a Tensor),
}
