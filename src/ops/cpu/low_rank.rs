//! LoRA updates of a linear layer: two thin products per row, with that row's own adapter.
//!
//! Both matrices are stored in strips that feed four independent FMA chains. A strip of `down` has four
//! ranks, with the inputs across the lanes. A strip of `up` has 64 outputs, and only the ranks that
//! affect them, since each part of a fused layer has ranks of its own.

use std::borrow::Cow;
use std::ops::Range;

use half::bf16;

use super::Cpu;
use super::shared::{Shared, Unwritten};
use super::simd::{LANES, Line, Simd, prefetch, vectorize};
use super::widen::{Bf16, F32, Widen, pack};
use crate::ops::{Format, LowRank, Weights};

const CHAINS: usize = 4;
const STRIP_OUTPUTS: usize = CHAINS * LANES;

/// The prefetch distance, in steps.
const LEAD: usize = 8;

#[derive(Clone, Copy, Default)]
#[repr(align(64))]
struct Step([Line; CHAINS]);

/// A matrix in FP32, and rounded to BF16 for drafts. Every strip has an even number of steps.
#[derive(Default)]
struct Strips {
    exact: Vec<Step>,
    rough: Vec<Step>,
    /// Each strip's start in `exact`, and the range of operands that it multiplies.
    strips: Vec<(usize, Range<usize>)>,
}

impl Strips {
    /// Appends a strip. `weight` takes an operand's index, and an index among a step's 64 lanes.
    fn push(&mut self, operands: Range<usize>, weight: impl Fn(usize, usize) -> f32) {
        self.strips.push((self.exact.len(), operands.clone()));
        for operand in operands {
            let (mut exact, at) = (Step::default(), self.exact.len() / 2);
            self.rough.resize(at + 1, Step::default());
            for (line, (exact, rough)) in exact.0.iter_mut().zip(&mut self.rough[at].0).enumerate()
            {
                *exact = std::array::from_fn(|lane| weight(operand, line * LANES + lane));
                pack(
                    Format::Bf16,
                    rough,
                    operand,
                    &exact.map(|value| bf16::from_f32(value).to_f32()),
                );
            }
            self.exact.push(exact);
        }
    }

    /// A strip's four sums. Each operand is `WIDTH` of the `values`: a vector, or a scalar to broadcast.
    #[inline(always)]
    fn sweep<S: Simd, const WIDTH: usize>(
        &self,
        s: S,
        strip: usize,
        values: &[f32],
        weights: Weights,
    ) -> [S::F; CHAINS] {
        let (start, operands) = &self.strips[strip];
        let values = &values.as_chunks::<WIDTH>().0[operands.clone()];
        match weights {
            Weights::Exact => chains::<S, F32, WIDTH>(s, &self.exact[*start..], values),
            Weights::Draft => chains::<S, Bf16, WIDTH>(s, &self.rough[start / 2..], values),
        }
    }
}

#[inline(always)]
fn chains<S: Simd, W: Widen, const WIDTH: usize>(
    s: S,
    steps: &[Step],
    operands: &[[f32; WIDTH]],
) -> [S::F; CHAINS] {
    let mut sums = [s.splat(0.0); CHAINS];
    for (step, operands) in steps.iter().zip(operands.chunks_exact(W::INPUTS_PER_LINE)) {
        for line in &step.0 {
            prefetch(line.as_ptr().cast::<u8>().wrapping_add(LEAD * size_of::<Step>()));
        }
        for (half, operand) in operands.iter().enumerate() {
            let x = if WIDTH == 1 { s.splat(operand[0]) } else { s.load_or(operand, 0.0) };
            for (sum, line) in sums.iter_mut().zip(&step.0) {
                *sum = s.fma(x, W::widen(s, line, half), *sum);
            }
        }
    }
    sums
}

struct Update {
    down: Strips,
    up: Strips,
}

/// One layer's update from each adapter.
pub(super) struct Updates {
    inputs: usize,
    outputs: usize,
    each: Vec<Option<Update>>,
}

impl Updates {
    pub fn new(inputs: usize, outputs: usize) -> Self {
        Self { inputs, outputs, each: Vec::new() }
    }

    fn padded_inputs(&self) -> usize {
        self.inputs.next_multiple_of(2 * LANES)
    }

    pub fn push(&mut self, update: Option<LowRank>) {
        self.each.push(update.map(|update| self.lay_out(&update)));
    }

    fn lay_out(&self, LowRank { rank, down, up }: &LowRank) -> Update {
        let at = |matrix: &[f32], width: usize, row: usize, column: usize| {
            matrix.get(row * width + column).filter(|_| column < width).copied().unwrap_or(0.0)
        };
        let mut update = Update { down: Strips::default(), up: Strips::default() };
        for first in (0..*rank).step_by(CHAINS) {
            update.down.push(0..self.padded_inputs() / LANES, |vector, place| {
                at(down, self.inputs, first + place / LANES, vector * LANES + place % LANES)
            });
        }
        for first in (0..self.outputs).step_by(STRIP_OUTPUTS) {
            let weight = |column, place| at(up, *rank, first + place, column);
            let is_used = |&column: &usize| (0..STRIP_OUTPUTS).any(|p| weight(column, p) != 0.0);
            let start = (0..*rank).find(is_used).unwrap_or(0);
            let end = (0..*rank).rfind(is_used).map_or(0, |last| last + 1);
            update.up.push(start / 2 * 2..end.next_multiple_of(2), weight);
        }
        update
    }

    /// The `[rows, outputs]` update to add to `x · weight`. `None` if no row's adapter changes this layer.
    pub fn of(
        &self,
        cpu: &Cpu,
        x: &[f32],
        adapters: &[Option<usize>],
        weights: Weights,
    ) -> Option<Vec<f32>> {
        let updates: Vec<_> = adapters.iter().map(|&index| self.each[index?].as_ref()).collect();
        let strips = updates.iter().flatten().map(|update| update.down.strips.len()).max()?;
        let (depth, ranks, outputs) = (self.padded_inputs(), strips * CHAINS, self.outputs);
        let padded = |row: &[f32]| [row, &[0.0; 2 * LANES][..depth - row.len()]].concat();
        let x: Cow<[f32]> = match depth == self.inputs {
            true => x.into(),
            false => x.chunks(self.inputs).flat_map(padded).collect(),
        };

        let mut thin = vec![0.0; updates.len() * ranks];
        let shared = Shared::new(&mut thin);
        cpu.pool.run(strips, |strip| {
            vectorize!(cpu.isa, |s| for (row, update) in updates.iter().enumerate() {
                if let Some(Update { down, .. }) = update
                    && strip < down.strips.len()
                {
                    let sums = down.sweep::<_, LANES>(s, strip, &x[row * depth..], weights);
                    // SAFETY: only this task has these ranks.
                    let out = unsafe { shared.get_mut(row * ranks + strip * CHAINS, CHAINS) };
                    for (out, sum) in out.iter_mut().zip(sums) {
                        *out = s.sum(sum);
                    }
                }
            })
        });

        let fill = |out: Unwritten| {
            cpu.pool.run(outputs.div_ceil(STRIP_OUTPUTS), |strip| {
                vectorize!(cpu.isa, |s| for (row, update) in updates.iter().enumerate() {
                    let sums = match update {
                        Some(one) => one.up.sweep::<_, 1>(s, strip, &thin[row * ranks..], weights),
                        // Adding -0.0 changes no value's bits, whereas 0.0 would turn -0.0 into 0.0.
                        None => [s.splat(-0.0); CHAINS],
                    };
                    for (column, sum) in (strip * STRIP_OUTPUTS..outputs).step_by(LANES).zip(sums) {
                        let count = LANES.min(outputs - column);
                        // SAFETY: only this task has these columns.
                        unsafe { out.write(row * outputs + column, &s.line(sum), count) };
                    }
                })
            });
        };
        // SAFETY: the strips cover every column of every row.
        Some(unsafe { Unwritten::fill(updates.len() * outputs, fill) })
    }
}
