//! The choices of kernels and precision.

use std::str::FromStr;

use super::Format;
use crate::error::{InferenceError, Result};

/// Which implementation of the operations runs the Model.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
#[non_exhaustive]
pub enum Kernels {
    /// This crate's own kernels.
    Tuned,
    /// Plain Candle operations: the oracle for the tuned kernels.
    Reference,
    /// Bit-identical to the tuned CPU kernels: those kernels on the CPU, and a port of them on a GPU.
    Exact,
}

impl FromStr for Kernels {
    type Err = InferenceError;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "tuned" => Ok(Self::Tuned),
            "exact" => Ok(Self::Exact),
            "reference" => Ok(Self::Reference),
            _ => Err(InferenceError::invalid("kernels", "expected tuned, exact or reference")),
        }
    }
}

/// The numeric precision of the weights.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Precision {
    /// The Model's exact FP32 output.
    #[default]
    F32,
    /// 8-bit weights: faster and smaller, but the output differs. For the tuned CPU kernels only.
    Int8,
    /// A quantised file's own weights, with 8-bit activations and 16-bit keys and values. The tuned CPU
    /// kernels run every such file at this precision. Asking for it is the same as asking for the default.
    Quantized,
}

impl Precision {
    /// How keys and values are stored.
    pub(crate) fn kv_format(self) -> Format {
        if self == Self::Quantized { Format::F16 } else { Format::F32 }
    }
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

impl std::fmt::Display for Precision {
    fn fmt(&self, f: &mut std::fmt::Formatter<'_>) -> std::fmt::Result {
        f.write_str(match self {
            Self::F32 => "f32",
            Self::Int8 => "int8",
            Self::Quantized => "quantized",
        })
    }
}
