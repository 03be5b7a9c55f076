//! The Gumbel-max trick in its exponential form: each Token's time is noise divided by its weight,
//! and the least time wins.
//!
//! The noise depends only on seed, choice, position and Token, so slightly different logits nearly
//! always give the same winner. That is why speculation works for sampled text.

use std::ops::Range;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

/// Tokens per chunk of a branch-free loop, which the compiler vectorises.
const RUN: usize = 64;

/// The inputs of a random draw, other than the logits.
#[derive(Clone, Copy)]
pub(crate) struct Draw<'a> {
    pub seed: u64,
    pub choice: usize,
    /// The Prompt, then the completion so far.
    pub tokens: &'a [u32],
    pub prompt_length: usize,
}

/// One Gumbel-max draw. Tokens rank by descending logit, then by ascending id.
pub(super) struct Race<'a> {
    logits: &'a [f32],
    weights: &'a [f32],
    noise: Vec<[u8; 4]>,
}

/// The Token that is winning, and its time.
type Lead = (Option<u32>, f64);

impl<'a> Race<'a> {
    pub fn new(logits: &'a [f32], weights: &'a [f32], draw: Draw) -> Self {
        let key =
            [draw.seed, draw.choice as u64, draw.tokens.len() as u64, 0].map(u64::to_le_bytes);
        let mut noise = vec![[0; 4]; weights.len()];
        ChaCha8Rng::from_seed(bytemuck::cast(key)).fill_bytes(noise.as_flattened_mut());
        Self { logits, weights, noise }
    }

    pub fn gumbel_max(&self, ids: Vec<u32>) -> Option<u32> {
        ids.into_iter().fold((None, f64::MAX), |lead, id| self.enter(lead, id as usize)).0
    }

    fn enter(&self, lead: Lead, id: usize) -> Lead {
        let weight = f64::from(self.weights[id]);
        let uniform = (f64::from(u32::from_le_bytes(self.noise[id])) + 0.5) / 2_f64.powi(32);
        // The noise is at least `uniform`, so few Tokens need their logarithm.
        let time = (uniform < lead.1 * weight).then(|| -libm::log1p(-uniform) / weight);
        time.filter(|&time| time < lead.1).map_or(lead, |time| (Some(id as u32), time))
    }

    /// Chunks of ids, each with the lowest logit at which its Tokens outrank the Token `bound`.
    fn runs_before(&self, bound: Option<u32>) -> impl Iterator<Item = (Range<usize>, f32)> {
        let all = self.logits.len();
        let (id, logit) =
            bound.map_or((all, f32::MIN), |id| (id as usize, self.logits[id as usize]));
        [(0..id, logit), (id..all, logit.next_up())].into_iter().flat_map(|(ids, least)| {
            ids.clone().step_by(RUN).map(move |first| (first..ids.end.min(first + RUN), least))
        })
    }

    /// The winner among the Tokens that outrank `bound`, or among all Tokens if it is `None`.
    pub fn winner_before(&self, bound: Option<u32>) -> Option<u32> {
        let mut lead = (None, f64::MAX);
        for (ids, least) in self.runs_before(bound) {
            // A conservative form of the test in `enter`, on 24 bits of noise: it never skips a winner.
            let scale = (lead.1 * 1.001 * 2_f64.powi(24)).min(f32::MAX.into()) as f32;
            let each = self.logits[ids.clone()].iter().zip(&self.weights[ids.clone()]);
            let any = each.zip(&self.noise[ids.clone()]).fold(
                false,
                |any, ((&logit, weight), &noise)| {
                    any | (logit >= least)
                        & ((u32::from_le_bytes(noise) >> 8) as i32 as f32 <= scale * weight)
                },
            );
            if any {
                lead = ids
                    .filter(|&id| self.logits[id] >= least)
                    .fold(lead, |lead, id| self.enter(lead, id));
            }
        }
        lead.0
    }

    /// The total weight of the Tokens that outrank `bound` (all if `None`), not summed in rank order.
    pub fn weight_before(&self, bound: Option<u32>) -> f64 {
        let run = |(ids, least): (Range<usize>, f32)| {
            let mut kept = [0.0; RUN];
            for ((kept, &logit), &weight) in
                kept.iter_mut().zip(&self.logits[ids.clone()]).zip(&self.weights[ids])
            {
                *kept = if logit >= least { weight } else { 0.0 };
            }
            let add =
                |sums: [f32; 8], more: &[f32; 8]| std::array::from_fn(|at| sums[at] + more[at]);
            f64::from(kept.as_chunks().0.iter().fold([0.0; 8], add).iter().sum::<f32>())
        };
        self.runs_before(bound).map(run).sum()
    }

    pub fn tokens(&self) -> usize {
        self.logits.len()
    }

    /// The 0-based rank of the Token `id`.
    pub fn count_before(&self, id: u32) -> usize {
        let run = |(ids, least): (Range<usize>, f32)| {
            self.logits[ids].iter().map(|&logit| u32::from(logit >= least)).sum::<u32>() as usize
        };
        self.runs_before(Some(id)).map(run).sum()
    }

    /// The Token of 0-based rank `count`. `None` for rank 0, or for a rank beyond the vocabulary.
    pub fn ranked(&self, count: usize) -> Option<u32> {
        if !(1..self.logits.len()).contains(&count) {
            return None;
        }
        let logit = *self.logits.to_vec().select_nth_unstable_by(count, |a, b| b.total_cmp(a)).1;
        let above = self.logits.iter().filter(|&&other| other > logit).count();
        (0..)
            .zip(self.logits)
            .filter(|&(_, &other)| other == logit)
            .nth(count - above)
            .map(|(id, _)| id)
    }
}
