//! How weights are stored: as floats, or as the blocks of a GGUF file.

use candle_core::quantized::GgmlDType;
use candle_core::quantized::ggml_file::qtensor_from_ggml;

use crate::error::Result;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Format {
    F32,
    Bf16,
    F16,
}

impl Format {
    pub fn bytes(self) -> usize {
        if self == Self::F32 { 4 } else { 2 }
    }
}

/// How a row of weights is cut into blocks of small integers with scales. The names are llama.cpp's.
#[derive(Clone, Copy, Debug, PartialEq)]
#[expect(non_camel_case_types, reason = "users know these names from their files")]
pub(crate) enum Quantization {
    Q4_0,
    Q4_1,
    Q5_0,
    Q5_1,
    Q8_0,
    Q4_K,
    Q5_K,
    Q6_K,
}

impl Quantization {
    pub fn dtype(self) -> GgmlDType {
        match self {
            Self::Q4_0 => GgmlDType::Q4_0,
            Self::Q4_1 => GgmlDType::Q4_1,
            Self::Q5_0 => GgmlDType::Q5_0,
            Self::Q5_1 => GgmlDType::Q5_1,
            Self::Q8_0 => GgmlDType::Q8_0,
            Self::Q4_K => GgmlDType::Q4K,
            Self::Q5_K => GgmlDType::Q5K,
            Self::Q6_K => GgmlDType::Q6K,
        }
    }

    /// The weights that a file stores together. A row holds a whole number of these.
    pub fn unit(self) -> usize {
        self.dtype().block_size()
    }

    /// The bytes that a file has for `weights` weights.
    pub fn bytes(self, weights: usize) -> usize {
        weights / self.unit() * self.dtype().type_size()
    }

    /// The weights that `blocks` stand for, in FP32.
    pub fn widen(self, blocks: &[u8]) -> Result<Vec<f32>> {
        let (count, cpu) =
            (blocks.len() / self.bytes(self.unit()) * self.unit(), &candle_core::Device::Cpu);
        // Candle casts the bytes to blocks, which must be aligned.
        let mut aligned = vec![0_u32; blocks.len().div_ceil(4)];
        let bytes = &mut bytemuck::cast_slice_mut(&mut aligned)[..blocks.len()];
        bytes.copy_from_slice(blocks);
        Ok(qtensor_from_ggml(self.dtype(), bytes, vec![count], cpu)?.dequantize(cpu)?.to_vec1()?)
    }
}
