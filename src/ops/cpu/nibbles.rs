//! 4-bit weights, and products with them. They are coarse, and serve only as draft weights.
//!
//! Each output has 16 evenly spaced levels per run of 64 inputs. Activations are rounded to 7 bits,
//! with one scale per run.

use super::Cpu;
use super::integer::{Integers, Quad};
use super::matmul::{Finish, GROUP, Multiply, Operand, matmul};
use super::memory::Buffer;
use super::panels::Panels;
use super::rounding::{ROUND, Rounding, SMALLEST_RANGE, Squares, range_of};
use super::simd::{LANES, Line, Simd, prefetch, vectorize};
use super::tile::Ahead;
use super::widen::{Bf16, Widen};
use crate::error::Result;

const RUN: usize = 64;
const LINES: usize = RUN / 8;

/// The largest rounded activation. Half a run's products sum to at most 32 × 15 × 63, within `i16`.
const LARGEST_ACTIVATION: f32 = 63.0;

/// The fraction of a run's range that the levels span. Finer steps outweigh clipping the extremes.
const SPAN: f32 = 0.96;

/// One run of a panel. Each line has 8 inputs: 4 in the low nibbles of a lane's bytes, then 4 in the
/// high nibbles. The last line has the lowest level and the step, as two BF16 values.
type Run = [Line; LINES + 1];

/// One run of a row of activations.
#[derive(Clone, Copy, Default)]
pub(super) struct Rounded {
    quads: [[Quad; 2]; LINES],
    scale: f32,
    /// The sum of the dequantised activations.
    sum: f32,
}

pub(super) struct Nibbles {
    /// `[panel][run]`.
    runs: Buffer<Run>,
    inputs: usize,
    outputs: usize,
}

impl Rounding for Nibbles {
    fn new(cpu: &Cpu, source: &Panels, left_out: &[usize]) -> Result<(Self, Vec<Squares>)> {
        let (inputs, outputs) = (source.inputs(), source.outputs());
        let (panels, depth) = (outputs.div_ceil(GROUP * LANES) * GROUP, inputs.div_ceil(RUN));
        let mut runs = Buffer::<Run>::resident(&cpu.pool, panels * depth)?;
        let mut squares = vec![Squares::default(); panels];
        let mut parts: Vec<_> = runs.chunks_mut(depth).zip(&mut squares).collect();
        cpu.pool.for_chunks(&mut parts, 1, |panel, part| {
            let [(runs, squares)] = part else { return };
            let mut lines = source.widened(cpu, panel).into_owned();
            lines.resize(depth * RUN, [0.0; LANES]);
            left_out.iter().for_each(|&input| lines[input] = [0.0; LANES]);
            vectorize!(
                cpu.isa,
                |s| for (lines, run) in lines.as_chunks().0.iter().zip(&mut **runs) {
                    round_weights(s, lines, run, squares);
                }
            );
        });
        Ok((Self { runs, inputs, outputs }, squares))
    }
}

impl Multiply for Nibbles {
    fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32> {
        let mut rounded = Vec::with_capacity(x.len() / self.inputs * self.depth());
        vectorize!(cpu.isa, |_s| for row in x.chunks(self.inputs) {
            for run in row.chunks(RUN) {
                rounded.push(round_activations(run));
            }
        });
        matmul(cpu, &rounded, self, finish)
    }
}

impl Nibbles {
    #[inline(always)]
    fn panel(&self, panel: usize) -> &[Run] {
        &self.runs[panel * self.depth()..][..self.depth()]
    }
}

impl Operand for Nibbles {
    type Input = Rounded;

    fn outputs(&self) -> usize {
        self.outputs
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        self.inputs.div_ceil(RUN)
    }

    #[inline(always)]
    fn step_bytes(&self) -> usize {
        size_of::<Run>()
    }

    #[inline(always)]
    fn address(&self, panel: usize) -> *const u8 {
        self.panel(panel).as_ptr().cast()
    }

    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        x: &[Rounded],
        first_panel: usize,
        ahead: Ahead<P>,
    ) -> [[S::F; P]; R] {
        let n = s.integers();
        let mut totals = [[s.splat(0.0); P]; R];
        // Prevents unrolling, which would regroup the sums so that they no longer fit in the registers.
        let lines = std::hint::black_box(LINES).min(LINES);
        let stride = ahead.step.div_ceil(LINES + 1);
        let mut panels: [&[Run]; P] = [&[]; P];
        for (p, panel) in panels.iter_mut().enumerate() {
            *panel = self.panel(first_panel + p);
        }
        let x = &x.as_chunks::<R>().0[..self.depth()];
        n.with_dot_products(
            #[inline(always)]
            |fused| {
                for (run, x) in x.iter().enumerate() {
                    let mut sums = [[n.no_sums(); P]; R];
                    #[expect(clippy::needless_range_loop, reason = "it indexes each panel and row")]
                    for line in 0..lines {
                        for p in 0..P {
                            prefetch(ahead.from[p].wrapping_add(run * ahead.step + line * stride));
                            let halves = n.nibbles(bytemuck::cast_ref(&panels[p][run][line]));
                            for (half, levels) in halves.into_iter().enumerate() {
                                for r in 0..R {
                                    sums[r][p] = n.add_quad_dots(
                                        fused,
                                        sums[r][p],
                                        levels,
                                        x[r].quads[line][half],
                                    );
                                }
                            }
                        }
                    }
                    for p in 0..P {
                        prefetch(ahead.from[p].wrapping_add(run * ahead.step + LINES * stride));
                        let levels = &panels[p][run][LINES];
                        let (least, step) = (Bf16::widen(s, levels, 0), Bf16::widen(s, levels, 1));
                        for r in 0..R {
                            let sum = s.load(&n.to_floats(n.fold(fused, sums[r][p])));
                            let total = s.fma(least, s.splat(x[r].sum), totals[r][p]);
                            totals[r][p] = s.fma(sum, s.mul(step, s.splat(x[r].scale)), total);
                        }
                    }
                }
            },
        );
        totals
    }
}

#[inline(always)]
fn round_activations(run: &[f32]) -> Rounded {
    let mut x = [0.0; RUN];
    x[..run.len()].copy_from_slice(run);
    let scale = range_of(&x) / LARGEST_ACTIVATION;
    let (inverse, mut bytes, mut sum) = (1.0 / scale, [0; RUN], 0);
    for at in 0..RUN {
        bytes[at] = (x[at] * inverse + ROUND).to_bits() as i8;
        sum += i32::from(bytes[at]);
    }
    Rounded { quads: bytemuck::cast(bytes), scale, sum: sum as f32 * scale }
}

/// Quantises `weights` into the zeroed `run`. Updates only `squares.errors`: drafts do not need the weights' norms.
#[inline(always)]
fn round_weights<S: Simd>(s: S, weights: &[Line; RUN], run: &mut Run, squares: &mut Squares) {
    const UPPER_HALF: u32 = 0xffff_0000;
    let (zero, top) = (s.splat(0.0), s.splat(15.0));
    let (mut least, mut most) = (s.load(&weights[0]), s.load(&weights[0]));
    for line in weights {
        let w = s.load(line);
        (least, most) = (s.if_less(w, least, w, least), s.if_less(most, w, w, most));
    }
    let step = s.fma(s.sub(most, least), s.splat(SPAN / 15.0), s.splat(SMALLEST_RANGE));
    let (least, step) = (s.and(s.mul(least, s.splat(SPAN)), UPPER_HALF), s.and(step, UPPER_HALF));
    run[LINES] = s.line(s.or(step, s.shift_right(least, 16)));

    let (inverse, mut errors) = (s.div(s.splat(1.0), step), s.load(&squares.errors));
    for (input, line) in weights.iter().enumerate() {
        let above = s.sub(s.load(line), least);
        let level = s.mul(above, inverse);
        let level = s.if_less(zero, level, s.if_less(level, top, level, top), zero);
        let shifted = s.add(level, s.splat(ROUND));
        let error = s.fma(s.sub(s.splat(ROUND), shifted), step, above);
        errors = s.fma(error, error, errors);
        let nibble = s.shift_left(s.and(shifted, 15), (input % 4 * 8 + input % 8 / 4 * 4) as u32);
        run[input / 8] = s.line(s.or(s.load(&run[input / 8]), nibble));
    }
    squares.errors = s.line(errors);
}
