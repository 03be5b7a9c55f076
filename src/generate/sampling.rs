//! Choosing the next Token from the logits.
//!
//! A draw is the Gumbel-max trick in its exponential form: each Token's time is noise divided by its
//! weight, and the least time wins.
//!
//! The noise depends only on seed, choice, position and Token, so slightly different logits
//! nearly always give the same winner. That is what lets sampled text be drafted.

pub(super) mod logprobs;

use std::borrow::Cow;
use std::collections::BTreeMap;

use rand_chacha::ChaCha8Rng;
use rand_chacha::rand_core::{RngCore, SeedableRng};

use self::logprobs::likeliest;
use crate::ops;

/// What the builders of [`Request`](super::Request) set. They apply in the order of the fields.
#[derive(Clone, Debug)]
pub(super) struct Sampling {
    pub logit_bias: BTreeMap<u32, f64>,
    pub repetition_penalty: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub seed: Option<u64>,
}

impl Default for Sampling {
    fn default() -> Self {
        Self {
            logit_bias: BTreeMap::new(),
            repetition_penalty: 1.0,
            presence_penalty: 0.0,
            frequency_penalty: 0.0,
            temperature: 0.0,
            top_k: 0,
            top_p: 1.0,
            seed: None,
        }
    }
}

/// Everything but the logits that a draw depends on.
#[derive(Clone, Copy)]
pub(super) struct Draw<'a> {
    pub seed: u64,
    pub choice: usize,
    /// The Prompt, then the completion so far.
    pub tokens: &'a [u32],
    pub prompt_length: usize,
}

impl Sampling {
    /// Whether the next Token is simply the argmax of the logits.
    pub fn is_plain(&self) -> bool {
        self.is_greedy() && !self.adjusts()
    }

    pub fn is_greedy(&self) -> bool {
        self.temperature == 0.0 || self.top_k == 1 || self.top_p == 0.0
    }

    fn adjusts(&self) -> bool {
        let penalties = (self.repetition_penalty, self.presence_penalty, self.frequency_penalty);
        !self.logit_bias.is_empty() || penalties != (1.0, 0.0, 0.0)
    }

    /// `None` if a logit is not finite.
    pub fn pick(&self, logits: &[f32], draw: Draw) -> Option<u32> {
        let logits = match self.adjusts() {
            true => Cow::Owned(self.adjust(logits.to_vec(), draw)),
            false => Cow::Borrowed(logits),
        };
        let best = ops::argmax(&logits);
        if self.is_greedy() || best.is_none() {
            return best;
        }
        let weights = ops::softmax_weights(&logits, self.temperature);
        match self.shortlist(&logits, &weights) {
            Some(ids) => gumbel_max(ids, &weights, draw),
            None => gumbel_max(0..weights.len() as u32, &weights, draw),
        }
    }

    fn adjust(&self, mut logits: Vec<f32>, draw: Draw) -> Vec<f32> {
        self.logit_bias.iter().for_each(|(&id, &bias)| logits[id as usize] += bias as f32);
        if self.repetition_penalty != 1.0 {
            let (mut seen, penalty) = (vec![false; logits.len()], self.repetition_penalty as f32);
            for &id in draw.tokens {
                if !std::mem::replace(&mut seen[id as usize], true) {
                    let logit = &mut logits[id as usize];
                    *logit = if *logit >= 0.0 { *logit / penalty } else { *logit * penalty };
                }
            }
        }
        let mut generated = draw.tokens[draw.prompt_length..].to_vec();
        generated.sort_unstable();
        for same in generated.chunk_by(u32::eq) {
            let penalty = self.presence_penalty + self.frequency_penalty * same.len() as f64;
            logits[same[0] as usize] -= penalty as f32;
        }
        logits
    }

    /// The Tokens that top-k and top-p leave, or `None` if that is all.
    fn shortlist(&self, logits: &[f32], weights: &[f32]) -> Option<Vec<u32>> {
        let weight = |id: u32| f64::from(weights[id as usize]);
        let top = (1..logits.len()).contains(&self.top_k).then(|| likeliest(logits, self.top_k));
        if self.top_p == 1.0 {
            return top;
        }
        let (total, mut ids): (f64, _) = match top {
            Some(top) => (top.iter().copied().map(weight).sum(), top),
            None => ((0..weights.len() as u32).map(weight).sum(), Vec::new()),
        };
        loop {
            let mut sum = 0.0;
            let enough = |&id: &u32| {
                sum += weight(id);
                sum >= self.top_p * total
            };
            match ids.iter().position(enough) {
                Some(last) => break ids.truncate(last + 1),
                None if ids.len() == logits.len() => break,
                // Sorting the whole vocabulary is seldom needed.
                None => ids = likeliest(logits, (8 * ids.len()).max(256)),
            }
        }
        Some(ids)
    }
}

fn gumbel_max(ids: impl IntoIterator<Item = u32>, weights: &[f32], draw: Draw) -> Option<u32> {
    let key = [draw.seed, draw.choice as u64, draw.tokens.len() as u64, 0].map(u64::to_le_bytes);
    let mut noise = vec![[0; 4]; weights.len()];
    ChaCha8Rng::from_seed(bytemuck::cast(key)).fill_bytes(noise.as_flattened_mut());
    let (mut winner, mut least) = (None, f64::MAX);
    for id in ids {
        let weight = f64::from(weights[id as usize]);
        let uniform = (f64::from(u32::from_le_bytes(noise[id as usize])) + 0.5) / 2_f64.powi(32);
        // The noise is at least `uniform`, so few Tokens need their logarithm.
        if uniform < least * weight {
            let time = -libm::log1p(-uniform) / weight;
            if time < least {
                (winner, least) = (Some(id), time);
            }
        }
    }
    winner
}

#[cfg(test)]
mod tests {
    use super::*;

    const SHARES: [f32; 5] = [0.1, 0.4, 0.05, 0.25, 0.2];

    fn draw(seed: u64, tokens: &[u32]) -> Draw<'_> {
        Draw { seed, choice: 0, tokens, prompt_length: 1 }
    }

    #[track_caller]
    fn assert_draws(set: impl FnOnce(&mut Sampling), weights: [f32; 5]) {
        const DRAWS: usize = 20_000;
        let mut sampling = Sampling { temperature: 1.0, ..Sampling::default() };
        set(&mut sampling);
        let mut counts = [0; 5];
        for seed in 0..DRAWS as u64 {
            let id = sampling.pick(&SHARES.map(f32::ln), draw(seed, &[0])).unwrap();
            counts[id as usize] += 1;
        }
        for (count, weight) in counts.into_iter().zip(weights) {
            let error = count as f32 / DRAWS as f32 - weight / weights.iter().sum::<f32>();
            assert!(error.abs() < 0.012 && (count == 0) == (weight == 0.0), "{counts:?}");
        }
    }

    #[test]
    fn draws_follow_the_filtered_distribution() {
        assert_draws(|_| {}, SHARES);
        assert_draws(|s| s.temperature = 0.5, SHARES.map(|share| share * share));
        assert_draws(|s| s.temperature = 1e-40, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_draws(|s| s.temperature = f64::MIN_POSITIVE / 8.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_draws(|s| s.top_k = 3, [0.0, 0.4, 0.0, 0.25, 0.2]);
        assert_draws(|s| s.top_k = usize::MAX, SHARES);
        assert_draws(|s| s.top_p = 0.6, [0.0, 0.4, 0.0, 0.25, 0.0]);
        assert_draws(|s| s.top_p = 1e-300, [0.0, 1.0, 0.0, 0.0, 0.0]);
        // 0.65 is over 0.7 of what top-k leaves.
        assert_draws(|s| (s.top_k, s.top_p) = (3, 0.7), [0.0, 0.4, 0.0, 0.25, 0.0]);
        assert_draws(|s| s.logit_bias = [(1, -100.0)].into(), [0.1, 0.0, 0.05, 0.25, 0.2]);
    }

    #[test]
    fn top_p_reaches_far_into_a_flat_distribution() {
        let sampling = Sampling { top_p: 0.9, ..Sampling::default() };
        assert_eq!(sampling.shortlist(&[0.0; 5000], &[1.0; 5000]), Some((0..4500).collect()));
    }

    #[test]
    fn repetition_counts_the_prompt_and_the_other_penalties_do_not() {
        let sampling = Sampling {
            repetition_penalty: 2.0,
            presence_penalty: 0.5,
            frequency_penalty: 0.25,
            ..Sampling::default()
        };
        let adjusted = sampling.adjust(vec![4.0, -4.0, 4.0, 4.0], draw(0, &[0, 2, 1, 2]));
        assert_eq!(adjusted, [2.0, -8.75, 1.0, 4.0]);
    }

    /// Users keep seeds, so these Tokens must never change.
    #[test]
    fn a_draw_depends_on_seed_choice_and_position() {
        let sampling = Sampling { temperature: 1.0, ..Sampling::default() };
        let first = draw(7, &[0]);
        let others = [draw(8, &[0]), Draw { choice: 1, ..first }, draw(7, &[0, 0]), draw(7, &[5])];
        let pick = |draw| sampling.pick(&[0.0; 50_000], draw).unwrap();
        assert_eq!((pick(first), others.map(pick)), (12680, [27260, 46418, 6291, 12680]));
    }
}
