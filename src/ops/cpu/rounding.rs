//! What the 4-bit and 8-bit weight formats have in common.

use super::Cpu;
use super::matmul::Multiply;
use super::panels::Panels;
use super::simd::Line;
use crate::error::Result;

/// Adding this to a small number leaves the nearest integer in the low bits, in two's complement.
pub(super) const ROUND: f32 = 12_582_912.0;

/// The floor on a quantisation range, so that every scale has a finite reciprocal.
pub(super) const SMALLEST_RANGE: f32 = 1e-30;

/// For each output of one panel, squared Euclidean norms.
#[derive(Clone, Copy, Default)]
pub(super) struct Squares {
    /// The squared norm of all the output's weights.
    pub weights: Line,
    /// The squared norm of the rounding errors, excluding the inputs that were left out.
    pub errors: Line,
}

pub(super) trait Rounding: Multiply {
    /// Quantises `source`, with zeros for the inputs in `left_out`. Also returns each panel's norms.
    fn new(cpu: &Cpu, source: &Panels, left_out: &[usize]) -> Result<(Self, Vec<Squares>)>
    where
        Self: Sized;
}

/// The largest magnitude in `x`, and at least [`SMALLEST_RANGE`]. Not finite if any value is not.
#[inline(always)]
pub(super) fn range_of(x: &[f32]) -> f32 {
    // Without the sign, the bits of floats order as their magnitudes do, with NaN on top.
    let mut range = SMALLEST_RANGE.to_bits();
    for value in x {
        range = range.max(value.abs().to_bits());
    }
    f32::from_bits(range)
}
