//! What the low-precision copies of a matrix have in common.

use super::Cpu;
use super::matmul::Finish;
use super::panels::Panels;
use super::simd::Line;
use crate::error::Result;

/// Adding this to a small number leaves the nearest integer in the low bits, in two's complement.
pub(super) const ROUND: f32 = 12_582_912.0;

/// The least magnitude that is given a scale of its own, so that every scale has a reciprocal.
pub(super) const SMALLEST_RANGE: f32 = 1e-30;

/// For each output of one panel, squared Euclidean norms.
#[derive(Clone, Copy, Default)]
pub(super) struct Squares {
    /// Of all its weights.
    pub weights: Line,
    /// Of the rounding errors in the weights that were copied.
    pub errors: Line,
}

pub(super) trait Rounding: Send + Sync {
    /// Copies `source`, with zeros for the inputs in `left_out`.
    fn new(cpu: &Cpu, source: &Panels, left_out: &[usize]) -> Result<(Self, Vec<Squares>)>
    where
        Self: Sized;

    /// `x · self`, for `x` of `[rows, inputs]`.
    fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32>;
}

/// The largest magnitude in `x`, or [`SMALLEST_RANGE`]. It is not finite if a value is not.
#[inline(always)]
pub(super) fn range_of(x: &[f32]) -> f32 {
    // Without the sign, the bits of floats order as their magnitudes do, with NaN on top.
    let mut range = SMALLEST_RANGE.to_bits();
    for value in x {
        range = range.max(value.abs().to_bits());
    }
    f32::from_bits(range)
}
