//! Draft weights of 4 bits: exact weights, rounded into the layout of a Q4_K file.

use half::f16;

use super::Blocks;
use super::layout::{BLOCK, GROUP_BLOCKS, Layout, QUADS, set_levels};
use crate::error::Result;
use crate::ops::Quantization;
use crate::ops::cpu::Cpu;
use crate::ops::cpu::matmul::{Finish, Multiply};
use crate::ops::cpu::panels::Panels;
use crate::ops::cpu::rounding::{ROUND, Rounding, SMALLEST_RANGE, Squares};
use crate::ops::cpu::simd::{LANES, Line, Simd, vectorize};
use crate::ops::cpu::widen::{F16, Widen, halves_mut};

/// The fraction of a block's range that the levels span. Finer steps outweigh clipping the extremes.
const SPAN: f32 = 0.97;

/// Draft weights whose inputs are divided by scales, and whose weights were multiplied by the same scales
/// before rounding. So large inputs meet small rounding errors (activation-aware quantisation).
pub(in crate::ops::cpu) struct Balanced {
    blocks: Blocks,
    inverses: Vec<f32>,
}

/// The scale of each of `width` inputs, about 1 on average, from typical rows `x`.
pub(in crate::ops::cpu) fn input_scales(x: &[f32], width: usize) -> Vec<f32> {
    let mut energies = vec![0.0; width];
    // A sequence's first position has activations unlike any other's.
    for row in x.chunks(width).skip(1) {
        energies.iter_mut().zip(row).for_each(|(energy, x)| *energy += x * x);
    }
    let mean = energies.iter().sum::<f32>() / width as f32;
    // The floor keeps the weights of inputs that happened to be small in the sample.
    let scale =
        |energy: &f32| if mean.is_normal() { (energy / mean + 0.1).sqrt().sqrt() } else { 1.0 };
    energies.iter().map(scale).collect()
}

impl Balanced {
    pub fn new(cpu: &Cpu, source: &Panels, scales: &[f32]) -> Result<Self> {
        let inverses = scales.iter().map(|scale| scale.recip()).collect();
        Ok(Self { blocks: Blocks::quantize(cpu, source, scales)?.0, inverses })
    }
}

impl Multiply for Balanced {
    fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32> {
        let mut x = x.to_vec();
        for row in x.chunks_mut(self.inverses.len()) {
            row.iter_mut().zip(&self.inverses).for_each(|(x, inverse)| *x *= inverse);
        }
        self.blocks.multiply(cpu, &x, finish)
    }
}

impl Rounding for Blocks {
    fn new(cpu: &Cpu, source: &Panels, left_out: &[usize]) -> Result<(Self, Vec<Squares>)> {
        let mut scales = vec![1.0; source.inputs()];
        left_out.iter().for_each(|&input| scales[input] = 0.0);
        Self::quantize(cpu, source, &scales)
    }
}

impl Blocks {
    /// Rounds each input's weights times its scale. Of the norms, drafts need only those of the errors.
    fn quantize(cpu: &Cpu, source: &Panels, scales: &[f32]) -> Result<(Self, Vec<Squares>)> {
        let layout = Layout::of(Quantization::Q4_K);
        let mut blocks = Self::zeroed(cpu, layout, source.inputs(), source.outputs())?;
        let (depth, length) = (blocks.depth, layout.panel_lines(blocks.depth));
        let mut squares = vec![Squares::default(); blocks.lines.len() / length];
        let mut panels: Vec<_> = blocks.lines.chunks_mut(length).zip(&mut squares).collect();
        cpu.pool.for_chunks(&mut panels, 1, |panel, one| {
            let [(lines, squares)] = one else { return };
            let mut weights = source.widened(cpu, panel).into_owned();
            weights.resize(depth * BLOCK, [0.0; LANES]);
            vectorize!(cpu.isa, |s| {
                for (line, &scale) in weights.iter_mut().zip(scales) {
                    *line = s.line(s.mul(s.load(line), s.splat(scale)));
                }
                let groups = weights.as_chunks().0.chunks(GROUP_BLOCKS);
                for (weights, lines) in groups.zip(lines.chunks_mut(layout.group_lines())) {
                    let (header, stored) = lines.split_at_mut(layout.scales.header_lines());
                    set_scales(s, weights, header);
                    for (block, stored) in stored.chunks_mut(layout.bits).enumerate() {
                        let factors = layout.scales.of_block(s, header, block);
                        round_block(s, &weights[block], factors, stored, &mut squares.errors);
                    }
                }
            });
        });
        Ok((blocks, squares))
    }
}

/// The nearest integer from 0 to `top`, in the low bits of a float from which [`ROUND`] has to be taken.
#[inline(always)]
fn nearest<S: Simd>(s: S, x: S::F, top: f32) -> S::F {
    let (zero, top) = (s.splat(0.0), s.splat(top));
    s.add(s.if_less(zero, x, s.if_less(x, top, x, top), zero), s.splat(ROUND))
}

/// A block's step, and how far its lowest level is below zero. Levels that span the block's range give each weight
/// its level, and least squares then give the step and the lowest level that suit those levels best.
#[inline(always)]
fn fit<S: Simd>(s: S, weights: &[Line; BLOCK]) -> [S::F; 2] {
    let (zero, count) = (s.splat(0.0), s.splat(BLOCK as f32));
    let (mut least, mut most, mut total) = (zero, zero, zero);
    for line in weights {
        let w = s.load(line);
        (least, most, total) = (s.if_less(w, least, w, least), s.larger(most, w), s.add(total, w));
    }
    let rough = s.fma(s.sub(most, least), s.splat(SPAN / 15.0), s.splat(SMALLEST_RANGE));
    let (inverse, least) = (s.div(s.splat(1.0), rough), s.mul(least, s.splat(SPAN)));
    let (mut levels, mut squares, mut products) = (zero, zero, zero);
    for line in weights {
        let w = s.load(line);
        let level = s.sub(nearest(s, s.mul(s.sub(w, least), inverse), 15.0), s.splat(ROUND));
        (levels, squares) = (s.add(levels, level), s.fma(level, level, squares));
        products = s.fma(level, w, products);
    }
    let spread = s.sub(s.mul(count, squares), s.mul(levels, levels));
    let step = s.div(s.sub(s.mul(count, products), s.mul(levels, total)), spread);
    let depth = s.div(s.sub(s.mul(step, levels), total), count);
    // The fit is of no use if all the levels are equal, or if the lowest level would be above zero.
    let depth = s.if_less(zero, spread, depth, zero);
    [s.if_less(zero, depth, step, rough), s.if_less(zero, depth, depth, s.abs(least))]
}

/// Fills a group's zeroed `header` with each block's step and lowest level.
#[inline(always)]
fn set_scales<S: Simd>(s: S, blocks: &[[Line; BLOCK]], header: &mut [Line]) {
    let zero = s.splat(0.0);
    // For each block, the step, and how far the lowest level is below zero.
    let (mut sizes, mut largest) = ([[zero; 2]; GROUP_BLOCKS], [zero; 2]);
    for (weights, sizes) in blocks.iter().zip(&mut sizes) {
        *sizes = fit(s, weights);
        largest = [s.larger(largest[0], sizes[0]), s.larger(largest[1], sizes[1])];
    }
    for (which, sign) in [1.0, -1.0].into_iter().enumerate() {
        for (half, size) in halves_mut(&mut header[0])[which].iter_mut().zip(s.line(largest[which]))
        {
            // The next F16 value away from zero, so that no block needs a byte above 255.
            *half = f16::from_f32(sign * size / 255.0).to_bits().wrapping_add(1);
        }
        let unit = s.abs(F16::widen(s, &header[0], which));
        for (block, sizes) in sizes.iter().enumerate() {
            let byte = s.and(nearest(s, s.div(sizes[which], unit), 255.0), 255);
            let byte = s.shift_left(byte, 8 * (block % 2 * 2 + which) as u32);
            header[1 + block / 2] = s.line(s.or(s.load(&header[1 + block / 2]), byte));
        }
    }
}

/// Puts the levels of `weights` into the zeroed `stored`, and adds the squares of their errors to `errors`.
#[inline(always)]
fn round_block<S: Simd>(
    s: S,
    weights: &[Line; BLOCK],
    [step, least]: [S::F; 2],
    stored: &mut [Line],
    errors: &mut Line,
) {
    let inverse = s.div(s.splat(1.0), s.add(step, s.splat(SMALLEST_RANGE)));
    let mut sum = s.load(errors);
    for quad in 0..QUADS {
        let mut levels = s.splat(0.0);
        for byte in 0..4 {
            let above = s.sub(s.load(&weights[4 * quad + byte]), least);
            let level = nearest(s, s.mul(above, inverse), 15.0);
            let error = s.fma(s.sub(s.splat(ROUND), level), step, above);
            sum = s.fma(error, error, sum);
            levels = s.or(levels, s.shift_left(s.and(level, 15), 8 * byte as u32));
        }
        set_levels(s, 4, stored, quad, levels);
    }
    *errors = s.line(sum);
}
