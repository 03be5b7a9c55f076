//! Rounding activations to 8 bits. Each block of a row has its own scale, so no row depends on another.

use super::layout::{BLOCK, Layout, QUADS, Scales};
use crate::ops::cpu::Cpu;
use crate::ops::cpu::integer::Quad;
use crate::ops::cpu::rounding::{ROUND, range_of};
use crate::ops::cpu::simd::vectorize;

const BLOCKS_PER_TASK: usize = 256;

/// One block of a row of activations.
#[derive(Clone, Copy, Default)]
pub(super) struct Rounded {
    pub quads: [Quad; QUADS],
    /// `−zero × Σ activations`, for each part of the block that has a scale of its own.
    pub starts: [i32; 2],
    /// Not finite if an activation is not.
    pub scale: f32,
    /// The sum of the rounded activations, times `scale`.
    pub sum: f32,
}

/// The blocks of `x`, for a product with weights of this `layout`.
pub(super) fn round(cpu: &Cpu, x: &[f32], layout: Layout) -> Vec<Rounded> {
    let blocks = x.as_chunks().0;
    let mut rounded = vec![Rounded::default(); blocks.len()];
    cpu.pool.for_chunks(&mut rounded, BLOCKS_PER_TASK, |task, rounded| {
        let blocks = &blocks[task * BLOCKS_PER_TASK..];
        vectorize!(cpu.isa, |_s| for (x, out) in blocks.iter().zip(rounded) {
            *out = round_block(x, layout);
        });
    });
    rounded
}

#[inline(always)]
fn round_block(x: &[f32; BLOCK], layout: Layout) -> Rounded {
    let scale = range_of(x) / f32::from(i8::MAX);
    let (inverse, mut bytes, mut sums) = (1.0 / scale, [0; BLOCK], [0; 2]);
    for at in 0..BLOCK {
        bytes[at] = (x[at] * inverse + ROUND).to_bits() as i8;
    }
    for (sum, half) in sums.iter_mut().zip(bytes.as_chunks::<{ BLOCK / 2 }>().0) {
        for &byte in half {
            *sum += i32::from(byte);
        }
    }
    let whole = sums[0] + sums[1];
    let first = if layout.scales == Scales::ByHalves { sums[0] } else { whole };
    let starts = [-layout.zero * first, -layout.zero * sums[1]];
    Rounded { quads: bytemuck::cast(bytes), starts, scale, sum: whole as f32 * scale }
}
