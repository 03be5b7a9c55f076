//! The screened head: the exact FP32 argmax, while reading about one byte per weight.
//!
//! Every Token is scored with int8 weights, each score's error is bounded, and only the Tokens that
//! could still win are scored in FP32. A few outlier dimensions of the hidden state would make the
//! bound useless, so they stay in FP32 throughout.
//!
//! Write `w` for a Token's weights and `h` for the hidden state; `ŵ` and `ĥ` for their rounded
//! forms; and `r` for the part outside the exact dimensions. The estimate misses `w·h` by
//! `(wᵣ - ŵᵣ)·hᵣ + ŵᵣ·(hᵣ - ĥᵣ)`. FP32 arithmetic over `n` inputs moves the true logit by at most
//! `n·u·‖w‖‖h‖`, with `u` = 2⁻²⁴, and the estimate by less. So by Cauchy-Schwarz, with
//! `e = ‖wᵣ - ŵᵣ‖` and `γ = 2(n + 64)u`:
//!
//! ```text
//! |logit - estimate| ≤ e·‖hᵣ‖ + (‖w‖ + e)·(‖hᵣ - ĥᵣ‖ + γ‖h‖)
//! ```
//!
//! Drafts need no guarantee, so they use 4-bit weights and rescore only the Tokens that are likely to win.

use super::Cpu;
use super::blocks::Blocks;
use super::matmul::Finish;
use super::panels::Panels;
use super::quantized::{Quantized, row_error};
use super::rounding::Rounding;
use super::simd::{LANES, Line, Simd, vectorize};
use crate::error::Result;
use crate::ops::TokenMask;

/// How many dimensions stay in FP32.
const EXACT_INPUTS: usize = 16;

/// Below this, no partial sum of a logit can overflow.
const LARGEST_LOGIT: f64 = 1e37;

/// An upper bound on what underflow can remove from a logit or an estimate.
const UNDERFLOW: f32 = 1e-30;

/// A sampled draft gets exact logits for up to `DRAFT_PANELS` panels, within `DRAFT_REACH` of the top logit.
const DRAFT_PANELS: usize = 12;
const DRAFT_REACH: f32 = 5.0;

/// How many standard deviations of error a draft allows for.
const DRAFT_DEVIATIONS: f64 = 3.0;

pub(super) struct Screen<C = Quantized> {
    exact_inputs: Vec<usize>,
    exact: Panels,
    rest: C,
    /// For each panel, `e` and `‖w‖ + e`.
    sizes: Vec<[Line; 2]>,
    /// The largest `‖w‖ + e`. Not finite if some weight is not.
    largest: f32,
    width: usize,
}

impl Screen {
    /// `samples` are hidden states of this Model, from which the exact dimensions are chosen.
    pub fn new(cpu: &Cpu, head: &Panels, samples: &[f32]) -> Result<Self> {
        let width = head.inputs();
        let energy = |input: usize| norm(samples.iter().skip(input).step_by(width));
        let mut exact_inputs: Vec<usize> = (0..width).collect();
        exact_inputs.sort_by(|&a, &b| energy(b).total_cmp(&energy(a)));
        exact_inputs.truncate(EXACT_INPUTS.min(width.div_ceil(2)));
        Self::keeping(cpu, head, exact_inputs)
    }

    /// The 4-bit screen with the same exact dimensions.
    pub fn coarser(&self, cpu: &Cpu, head: &Panels) -> Result<Screen<Blocks>> {
        Screen::keeping(cpu, head, self.exact_inputs.clone())
    }

    /// The approximate weights of one Token.
    pub fn output(&self, index: usize) -> Vec<f32> {
        let mut weights: Vec<f32> = self.rest.output(index).collect();
        self.exact_inputs.iter().zip(self.exact.output(index)).for_each(|(&k, w)| weights[k] = w);
        weights
    }

    /// For each row of `x`, the argmax of `x · head` within its mask, the lowest index on a tie. `None`
    /// if a row is beyond the bound's range, or leaves so many candidates that the whole head is
    /// cheaper.
    pub fn argmax(
        &self,
        cpu: &Cpu,
        x: &[f32],
        head: &Panels,
        masks: &[Option<&TokenMask>],
    ) -> Option<Vec<u32>> {
        self.rescore(cpu, x, head, masks, |x| self.factors(x))
    }
}

impl Screen<Blocks> {
    /// Estimated logits for each row of `x`, with exact logits for its likeliest few Tokens.
    pub fn draft_logits(&self, cpu: &Cpu, x: &[f32], head: &Panels) -> Vec<f32> {
        let mut logits = self.estimates(cpu, x);
        for (x, logits) in x.chunks(self.width).zip(logits.chunks_mut(head.outputs())) {
            let mut near = Vec::new();
            vectorize!(cpu.isa, |s| {
                let floor = s.largest(logits) - DRAFT_REACH;
                for (panel, part) in logits.chunks_mut(LANES).enumerate() {
                    if part.iter().fold(false, |any, &logit| any | (logit > floor)) {
                        near.push((s.largest(part), panel, part));
                    }
                }
            });
            if near.len() > DRAFT_PANELS {
                near.select_nth_unstable_by(DRAFT_PANELS, |a, b| b.0.total_cmp(&a.0));
                near.truncate(DRAFT_PANELS);
            }
            cpu.pool.for_chunks(&mut near, 1, |_, one| {
                let [(_, panel, part)] = one else { return };
                vectorize!(cpu.isa, |s| s.store(s.load(&head.multiply_panel(s, x, *panel)), part));
            });
        }
        logits
    }

    /// Nearly always equals [`Screen::argmax`]. Its bound is statistical: it assumes that rounding errors cancel.
    pub fn likely_argmax(
        &self,
        cpu: &Cpu,
        x: &[f32],
        head: &Panels,
        masks: &[Option<&TokenMask>],
    ) -> Option<Vec<u32>> {
        self.rescore(cpu, x, head, masks, |x| {
            let typical = norm(&self.without_exact(x)) / (self.width as f64).sqrt();
            Some([(DRAFT_DEVIATIONS * typical) as f32, 0.0])
        })
    }
}

impl<C: Rounding> Screen<C> {
    fn keeping(cpu: &Cpu, head: &Panels, exact_inputs: Vec<usize>) -> Result<Self> {
        let width = head.inputs();
        let (rest, squares) = C::new(cpu, head, &exact_inputs)?;
        // Add back the most that underflow can have removed from the sum of squares.
        let root = |sum: f32| (sum + width as f32 * f32::MIN_POSITIVE).sqrt();
        let sizes: Vec<[Line; 2]> = squares
            .iter()
            .map(|squares| {
                let errors = squares.errors.map(root);
                [errors, std::array::from_fn(|lane| root(squares.weights[lane]) + errors[lane])]
            })
            .collect();
        let largest =
            sizes.iter().flat_map(|[_, all]| all).map(|size| size.abs()).max_by(f32::total_cmp);
        let exact = head.select_inputs(&cpu.pool, &exact_inputs)?;
        Ok(Self { exact_inputs, exact, rest, sizes, largest: largest.unwrap_or(0.0), width })
    }

    /// Approximate logits for each row of `x`.
    pub fn estimates(&self, cpu: &Cpu, x: &[f32]) -> Vec<f32> {
        let rows = || x.chunks(self.width);
        let huge: Vec<f32> =
            rows().flat_map(|row| self.exact_inputs.iter().map(|&k| row[k])).collect();
        let rest: Vec<f32> = rows().flat_map(|row| self.without_exact(row)).collect();
        let exact = self.exact.multiply(cpu, &huge, Finish::default());
        self.rest.multiply(cpu, &rest, Finish { residual: Some(&exact), ..Finish::default() })
    }

    /// Each row's best Token by exact logit, among those that the bound with these `factors` cannot exclude.
    fn rescore(
        &self,
        cpu: &Cpu,
        x: &[f32],
        head: &Panels,
        masks: &[Option<&TokenMask>],
        factors: impl Fn(&[f32]) -> Option<[f32; 2]> + Sync,
    ) -> Option<Vec<u32>> {
        let mut estimates = self.estimates(cpu, x);
        for (estimates, mask) in estimates.chunks_mut(head.outputs()).zip(masks) {
            mask.inspect(|mask| mask.apply(estimates));
        }
        let mut winners = vec![None; x.len() / self.width];
        cpu.pool.for_chunks(&mut winners, 1, |row, winner| {
            let x = &x[row * self.width..][..self.width];
            let estimates = &estimates[row * head.outputs()..][..head.outputs()];
            winner[0] = factors(x).and_then(|factors| {
                let mask = masks.get(row).copied().flatten();
                let rescore = Rescore { sizes: &self.sizes, factors, head, x, estimates, mask };
                vectorize!(cpu.isa, |s| rescore.run(s))
            });
        });
        winners.into_iter().collect()
    }

    /// The bound's coefficients of `e` and `‖w‖ + e` for the hidden state `x`. `None` if a logit could overflow.
    fn factors(&self, x: &[f32]) -> Option<[f32; 2]> {
        let (rest, whole) = (self.without_exact(x), norm(x));
        let gamma = (self.width + 64) as f64 * f64::from(f32::EPSILON);
        // The weights' norms and the bound itself are FP32 sums too, so allow for their rounding.
        let slack = 1.0 + 2.0 * gamma;
        let factors = [norm(&rest), row_error(&rest) + gamma * whole];
        let factors = factors.map(|factor| ((factor * slack) as f32).next_up());
        (whole < LARGEST_LOGIT && whole * f64::from(self.largest) < LARGEST_LOGIT)
            .then_some(factors)
    }

    fn without_exact(&self, x: &[f32]) -> Vec<f32> {
        let mut rest = x.to_vec();
        self.exact_inputs.iter().for_each(|&input| rest[input] = 0.0);
        rest
    }
}

fn norm<'a>(values: impl IntoIterator<Item = &'a f32>) -> f64 {
    values.into_iter().map(|&value| f64::from(value).powi(2)).sum::<f64>().sqrt()
}

/// Finds one row's winner from its estimates.
struct Rescore<'a> {
    sizes: &'a [[Line; 2]],
    factors: [f32; 2],
    head: &'a Panels,
    x: &'a [f32],
    estimates: &'a [f32],
    mask: Option<&'a TokenMask>,
}

impl Rescore<'_> {
    #[inline(always)]
    fn run<S: Simd>(&self, s: S) -> Option<u32> {
        let favourite = s.position(self.estimates, s.largest(self.estimates))?;
        let mut best = (f32::NEG_INFINITY, 0);
        self.score(s, favourite / LANES, &mut best);

        let mut allowed = (self.sizes.len() / 16).max(16);
        let [by_error, by_size] = [s.splat(self.factors[0]), s.splat(self.factors[1])];
        for (panel, (estimates, [errors, sizes])) in
            self.estimates.chunks(LANES).zip(self.sizes).enumerate()
        {
            let bound =
                s.fma(s.load(errors), by_error, s.fma(s.load(sizes), by_size, s.splat(UNDERFLOW)));
            let ceilings = s.line(s.add(s.load_or(estimates, f32::NEG_INFINITY), bound));
            let mut could_win = false;
            for ceiling in ceilings {
                could_win |= ceiling >= best.0;
            }
            if could_win && panel != favourite / LANES {
                allowed = allowed.checked_sub(1)?;
                self.score(s, panel, &mut best);
            }
        }
        Some(best.1 as u32)
    }

    /// Improves `best`, a logit and its Token, with the true logits of one panel.
    #[inline(always)]
    fn score<S: Simd>(&self, s: S, panel: usize, best: &mut (f32, usize)) {
        let logits = self.head.multiply_panel(s, self.x, panel);
        for (token, logit) in (panel * LANES..self.head.outputs()).zip(logits) {
            let is_better = logit > best.0 || logit == best.0 && token < best.1;
            if is_better && self.mask.is_none_or(|mask| mask.allows(token as u32)) {
                *best = (logit, token);
            }
        }
    }
}

#[cfg(test)]
mod tests;
