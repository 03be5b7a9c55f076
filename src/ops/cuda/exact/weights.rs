//! Weights as the exact kernels read them, in the format that they are stored in.

use half::f16;

use crate::error::{InferenceError, Result};
use crate::ops::{Format, Matrix, Order};

// These and the formats' numbers must equal those in `product.cuh`.
const PANEL: usize = 8;
const INPUTS_STEP: usize = 32;

/// Outputs are padded to a multiple of this, the width of the widest tiling.
pub(super) const OUTPUTS_STEP: usize = 64;

const QUAD_WORDS: usize = 4;

/// Stored rows that are read at once.
const PIECE: usize = 64;

pub(in crate::ops::cuda) fn number(format: Format) -> usize {
    match format {
        Format::F32 => 0,
        Format::Bf16 => 1,
        Format::F16 => 2,
    }
}

/// Lays weights out as `[panel][quad of inputs][output]`. At 16 bits, a word's low half has the even input.
pub(in crate::ops::cuda) fn lay_out(
    Matrix { values, inputs, outputs, order }: Matrix,
) -> Result<Vec<f32>> {
    let format = values.format();
    let halves = usize::from(format != Format::F32);
    let length = inputs.next_multiple_of(INPUTS_STEP) >> halves;
    let mut words = vec![0_u32; outputs.next_multiple_of(OUTPUTS_STEP) * length];
    let is_turned = order == Order::InputsByOutputs;
    let (rows, width) = if is_turned { (inputs, outputs) } else { (outputs, inputs) };
    let mut piece = vec![0.0; PIECE * width];
    for first in (0..rows).step_by(PIECE) {
        let piece = &mut piece[..PIECE.min(rows - first) * width];
        values.read(first * width, piece)?;
        if format == Format::F16 && !piece.iter().all(|value| value.is_finite()) {
            let problem =
                "its F16 weights hold NaN or infinity: save it as BF16 or F32, or copy it again";
            return Err(InferenceError::ModelLoadingError(problem.into()));
        }
        for (row, values) in (first..).zip(piece.chunks(width)) {
            for (column, &value) in values.iter().enumerate() {
                let (input, output) = if is_turned { (row, column) } else { (column, row) };
                let bits = match format {
                    Format::F32 => value.to_bits(),
                    Format::Bf16 => value.to_bits() >> 16,
                    Format::F16 => f16::from_f32(value).to_bits().into(),
                };
                let word = input >> halves;
                let quad = word / QUAD_WORDS * PANEL + output % PANEL;
                words[output / PANEL * PANEL * length + quad * QUAD_WORDS + word % QUAD_WORDS] |=
                    bits << (16 * (input & halves));
            }
        }
    }
    Ok(words.into_iter().map(f32::from_bits).collect())
}
