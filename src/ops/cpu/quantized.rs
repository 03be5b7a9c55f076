//! Int8 weights, which take less memory bandwidth, and products with them.
//!
//! Each output has one scale for every 128 inputs. Activations are rounded to 16 bits, one scale a
//! row: that costs the same instructions as 8 bits would, and survives GPT-2's huge outliers.

use super::Cpu;
use super::integer::{Integers, Pair, WeightPairs};
use super::matmul::{Finish, GROUP, Multiply, Operand, matmul};
use super::memory::Buffer;
use super::panels::Panels;
use super::rounding::{ROUND, Rounding, SMALLEST_RANGE, Squares, range_of};
use super::shared::Shared;
use super::simd::{LANES, Line, Simd, prefetch, vectorize};
use super::tile::Ahead;
use crate::error::Result;

/// Input pairs per scale. Their products sum to at most 128 × 127 × 32,767, within `i32`.
const RUN: usize = 64;

pub(super) struct Quantized {
    /// `[panel][step]`.
    pairs: Buffer<WeightPairs>,
    /// `[panel][run]`. NaN where a weight was not finite.
    scales: Vec<Line>,
    inputs: usize,
    outputs: usize,
}

/// Pairs in a row of `inputs`, padded to whole cache lines of weights.
fn depth_of(inputs: usize) -> usize {
    inputs.div_ceil(2).next_multiple_of(2)
}

impl Rounding for Quantized {
    fn new(cpu: &Cpu, source: &Panels, left_out: &[usize]) -> Result<(Self, Vec<Squares>)> {
        let (inputs, outputs) = (source.inputs(), source.outputs());
        let panels = outputs.div_ceil(GROUP * LANES) * GROUP;
        let (length, runs) = (depth_of(inputs), depth_of(inputs).div_ceil(RUN));
        let mut copied = vec![1.0; inputs];
        left_out.iter().for_each(|&input| copied[input] = 0.0);

        let mut pairs = Buffer::resident(&cpu.pool, panels * length)?;
        let mut scales = vec![[0.0; LANES]; panels * runs];
        let mut squares = vec![Squares::default(); panels];
        let (all_pairs, all_scales) = (Shared::new(&mut pairs), Shared::new(&mut scales));
        cpu.pool.for_chunks(&mut squares, 1, |panel, squares| {
            // SAFETY: only this task writes this panel.
            let (pairs, scales) = unsafe {
                (all_pairs.get_mut(panel * length, length), all_scales.get_mut(panel * runs, runs))
            };
            let lines = &source.widened(cpu, panel);
            squares[0] = vectorize!(cpu.isa, |s| round_panel(s, lines, &copied, pairs, scales));
        });
        Ok((Self { pairs, scales, inputs, outputs }, squares))
    }
}

impl Multiply for Quantized {
    fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32> {
        let mut pairs = vec![[0; 2]; x.len() / self.inputs * self.depth()];
        let rows = x.chunks(self.inputs).zip(pairs.chunks_mut(self.depth()));
        let scales: Vec<f32> = rows
            .map(|(x, pairs)| vectorize!(cpu.isa, |_s| round_row(x, pairs.as_flattened_mut())))
            .collect();
        matmul(cpu, &pairs, self, Finish { row_scales: Some(&scales), ..finish })
    }
}

impl Quantized {
    #[inline(always)]
    fn pairs(&self, panel: usize) -> &[WeightPairs] {
        &self.pairs[panel * self.depth()..][..self.depth()]
    }

    #[inline(always)]
    fn scales(&self, panel: usize) -> &[Line] {
        let runs = self.depth().div_ceil(RUN);
        &self.scales[panel * runs..][..runs]
    }

    /// The weights of one output, in input order.
    pub fn output(&self, index: usize) -> impl Iterator<Item = f32> {
        let (panel, lane) = (index / LANES, index % LANES);
        let (pairs, scales) = (self.pairs(panel), self.scales(panel));
        (0..self.inputs)
            .map(move |k| f32::from(pairs[k / 2][lane][k % 2]) * scales[k / 2 / RUN][lane])
    }
}

impl Operand for Quantized {
    type Input = Pair;

    fn outputs(&self) -> usize {
        self.outputs
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        depth_of(self.inputs)
    }

    #[inline(always)]
    fn step_bytes(&self) -> usize {
        size_of::<WeightPairs>()
    }

    #[inline(always)]
    fn address(&self, panel: usize) -> *const u8 {
        self.pairs(panel).as_ptr().cast()
    }

    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        x: &[Pair],
        first_panel: usize,
        ahead: Ahead<P>,
    ) -> [[S::F; P]; R] {
        let n = s.integers();
        let mut totals = [[s.splat(0.0); P]; R];
        // Two steps at a time: a cache line of each panel.
        let x = &x.as_chunks::<R>().0.as_chunks::<2>().0[..self.depth() / 2];
        n.with_dot_products(
            #[inline(always)]
            |fused| {
                for (run, x) in x.chunks(RUN / 2).enumerate() {
                    let mut panels: [&[[WeightPairs; 2]]; P] = [&[]; P];
                    for (p, panel) in panels.iter_mut().enumerate() {
                        *panel = &self.pairs(first_panel + p)[run * RUN..].as_chunks().0[..x.len()];
                        prefetch(self.scales(first_panel + p)[run].as_ptr().cast());
                    }
                    let mut sums = [[n.no_sums(); P]; R];
                    for (line, x) in x.iter().enumerate() {
                        let distance =
                            (run * RUN).wrapping_add(line.wrapping_mul(2)).wrapping_mul(ahead.step);
                        for p in 0..P {
                            prefetch(ahead.from[p].wrapping_add(distance));
                            // SAFETY: each panel was cut to one of these for every `line`.
                            let stored = unsafe { panels[p].get_unchecked(line) };
                            for (stored, x) in stored.iter().zip(x) {
                                let weights = n.widen(stored);
                                for r in 0..R {
                                    sums[r][p] =
                                        n.add_dots(fused, sums[r][p], n.splat_pair(x[r]), weights);
                                }
                            }
                        }
                    }
                    for p in 0..P {
                        let scale = s.load(&self.scales(first_panel + p)[run]);
                        for r in 0..R {
                            totals[r][p] =
                                s.fma(s.load(&n.to_floats(sums[r][p])), scale, totals[r][p]);
                        }
                    }
                }
            },
        );
        totals
    }
}

/// An upper bound on the Euclidean norm of the error from rounding the row `x` to 16 bits.
pub(super) fn row_error(x: &[f32]) -> f64 {
    let range = x.iter().fold(SMALLEST_RANGE, |range, value| range.max(value.abs()));
    // Half a step for each value, and a little for the FP32 arithmetic that finds the step.
    0.51 * f64::from(range) / f64::from(i16::MAX) * (x.len() as f64).sqrt()
}

/// Rounds a row of activations to 16 bits and returns its scale, which is not finite if an activation is not.
#[inline(always)]
fn round_row(x: &[f32], rounded: &mut [i16]) -> f32 {
    let scale = range_of(x) / f32::from(i16::MAX);
    let inverse = 1.0 / scale;
    for (out, value) in rounded.iter_mut().zip(x) {
        *out = (value * inverse + ROUND).to_bits() as i16;
    }
    scale
}

/// Quantises one panel. `copied` is 1 for each input to keep, and 0 for each input to zero.
#[inline(always)]
fn round_panel<S: Simd>(
    s: S,
    lines: &[Line],
    copied: &[f32],
    pairs: &mut [WeightPairs],
    scales: &mut [Line],
) -> Squares {
    let (zero, largest) = (s.splat(0.0), f32::from(i8::MAX));
    let (mut weights, mut errors) = (zero, zero);
    for (run, lines) in lines.chunks(2 * RUN).enumerate() {
        let copied = &copied[run * 2 * RUN..];
        let (mut range, mut squares) = (s.splat(SMALLEST_RANGE), zero);
        for (line, &copied) in lines.iter().zip(copied) {
            let w = s.load(line);
            let size = s.mul(s.abs(w), s.splat(copied));
            (range, squares) = (s.if_less(range, size, size, range), s.fma(w, w, squares));
        }
        weights = s.add(weights, squares);
        // The difference is 0, or NaN if a weight is not finite.
        let scale = s.add(s.div(range, s.splat(largest)), s.sub(squares, squares));
        scales[run] = s.line(scale);

        let inverse = s.div(s.splat(1.0), scale);
        for (step, (lines, copied)) in (run * RUN..).zip(lines.chunks(2).zip(copied.chunks(2))) {
            prefetch(lines.as_ptr().wrapping_add(2 * RUN).cast());
            prefetch(lines.as_ptr().wrapping_add(2 * RUN + 1).cast());
            let mut rounded = [[0.0; LANES]; 2];
            for ((line, &copied), rounded) in lines.iter().zip(copied).zip(&mut rounded) {
                let w = s.mul(s.load(line), s.splat(copied));
                let shifted = s.fma(w, inverse, s.splat(ROUND));
                let error = s.fma(s.sub(s.splat(ROUND), shifted), scale, w);
                (errors, *rounded) = (s.fma(error, error, errors), s.line(shifted));
            }
            let mut packed = [0; LANES];
            for (lane, packed) in packed.iter_mut().enumerate() {
                let (first, second) = (rounded[0][lane].to_bits(), rounded[1][lane].to_bits());
                *packed = (first & 255 | second << 8) as u16;
            }
            pairs[step] = bytemuck::cast(packed);
        }
    }
    Squares { weights: s.line(weights), errors: s.line(errors) }
}
