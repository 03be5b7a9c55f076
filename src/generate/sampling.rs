//! Choosing the next Token from the logits.

mod gumbel;
pub(super) mod logprobs;

use std::borrow::Cow;
use std::cell::LazyCell;
use std::collections::BTreeMap;

pub(super) use self::gumbel::Draw;
use self::gumbel::Race;
use self::logprobs::likeliest;
use crate::model::RecommendedSampling;
use crate::ops::{self, TokenMask};

/// Up to this `top_k`, sorting is the fastest way to apply top-k.
const FEW: usize = 1024;

/// An upper bound on the relative error that summation order causes in a sum of weights.
const ROUNDING: f64 = 1e-5;

/// The sampling parameters of a [`Request`](super::Request). They apply in the order of the fields.
#[derive(Clone, Debug)]
pub(super) struct Sampling {
    pub logit_bias: BTreeMap<u32, f64>,
    pub repetition_penalty: f64,
    pub presence_penalty: f64,
    pub frequency_penalty: f64,
    pub temperature: f64,
    pub top_k: usize,
    pub top_p: f64,
    pub min_p: f64,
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
            min_p: 0.0,
            seed: None,
        }
    }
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

    /// Takes the settings that a checkpoint recommends.
    pub fn adopt(&mut self, recommended: &RecommendedSampling) {
        self.temperature = recommended.temperature.unwrap_or(self.temperature);
        self.top_k = recommended.top_k.unwrap_or(self.top_k);
        self.top_p = recommended.top_p.unwrap_or(self.top_p);
        self.min_p = recommended.min_p.unwrap_or(self.min_p);
        self.repetition_penalty = recommended.repetition_penalty.unwrap_or(self.repetition_penalty);
    }

    /// `logits` with the logit bias and the penalties applied.
    pub fn adjusted<'a>(&self, logits: &'a [f32], draw: Draw) -> Cow<'a, [f32]> {
        if self.adjusts() { self.adjust(logits.to_vec(), draw).into() } else { logits.into() }
    }

    /// Chooses the next Token. `None` if a logit is not finite.
    pub fn pick(&self, logits: &[f32], mask: Option<&TokenMask>, draw: Draw) -> Option<u32> {
        let mut logits = self.adjusted(logits, draw);
        mask.inspect(|mask| mask.apply(logits.to_mut()));
        let best = ops::argmax(&logits);
        if self.is_greedy() || best.is_none() {
            return best;
        }
        let weights = ops::softmax_weights(&logits, self.temperature);
        let race = Race::new(&logits, &weights, draw);
        let unsorted = (!(1..=FEW).contains(&self.top_k)).then(|| self.without_sorting(&race));
        let winner = unsorted.flatten().or_else(|| match self.shortlist(&logits, &weights) {
            Some(ids) => race.gumbel_max(ids),
            None => race.winner_before(None),
        })?;
        // Every filter keeps a prefix of the ranking, so if min-p rejects the winner it is the strictest filter.
        let is_kept = |id: &u32| f64::from(weights[*id as usize]) >= self.min_p;
        Some(winner)
            .filter(is_kept)
            .or_else(|| race.gumbel_max((0..weights.len() as u32).filter(is_kept).collect()))
    }

    /// The winner among the [`shortlist`](Self::shortlist), without building it. If the filters reject
    /// a winner, the race is rerun among the likelier Tokens, seldom more than once. `None` if a winner
    /// is so near top-p's cutoff that summation order could decide.
    fn without_sorting(&self, race: &Race) -> Option<u32> {
        let (all, mut winner) = (race.tokens(), race.winner_before(None)?);
        let kept = if self.top_k == 0 { all } else { self.top_k.min(all) };
        let share = |bound| self.top_p * race.weight_before(bound);
        // Top-k keeps the heaviest Tokens, so they hold at least `kept / all` of the total weight.
        let most = LazyCell::new(|| share(None));
        let enough = LazyCell::new(|| race.ranked(kept).map_or(*most, |edge| share(Some(edge))));
        loop {
            if kept == all || race.count_before(winner) < kept {
                let before = LazyCell::new(|| race.weight_before(Some(winner)));
                let is_under = |limit: f64| *before < limit * (1.0 - ROUNDING);
                let is_over = |limit: f64| *before > limit * (1.0 + ROUNDING);
                if self.top_p == 1.0 || is_under(*most * kept as f64 / all as f64) {
                    return Some(winner);
                }
                if !is_over(*most) && !is_over(*enough) {
                    return is_under(*enough).then_some(winner);
                }
            }
            winner = race.winner_before(Some(winner))?;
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

    /// The Tokens that top-k and top-p keep, or `None` if neither filter applies.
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
            let id = sampling.pick(&SHARES.map(f32::ln), None, draw(seed, &[0])).unwrap();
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
        assert_draws(|s| s.min_p = 0.3, [0.0, 0.4, 0.0, 0.25, 0.2]);
        assert_draws(|s| s.min_p = 1.0, [0.0, 1.0, 0.0, 0.0, 0.0]);
        assert_draws(|s| (s.min_p, s.top_p) = (0.3, 0.6), [0.0, 0.4, 0.0, 0.25, 0.0]);
        assert_draws(|s| (s.min_p, s.top_p) = (0.6, 0.9), [0.0, 0.4, 0.0, 0.25, 0.0]);
        // 0.65 is over 0.7 of what top-k leaves.
        assert_draws(|s| (s.top_k, s.top_p) = (3, 0.7), [0.0, 0.4, 0.0, 0.25, 0.0]);
        assert_draws(|s| s.logit_bias = [(1, -100.0)].into(), [0.1, 0.0, 0.05, 0.25, 0.2]);
    }

    #[test]
    fn a_draw_without_sorting_is_the_draw_from_the_sorted_shortlist() {
        let mut answered = 0;
        for seed in 0..600 {
            let choose = |options: &[f64], every| options[seed as usize / every % options.len()];
            // Rounded, so that there are ties.
            let logits = crate::ops::testing::noise(seed, 3001);
            let logits: Vec<f32> =
                logits.iter().map(|x| (x * x * x * 80.0).round() / 8.0).collect();
            let (top_k, top_p) =
                (choose(&[0.0, 1500.0, 3001.0], 1) as usize, choose(&[0.01, 0.5, 0.9, 1.0], 3));
            let sampling = Sampling { top_k, top_p, ..Sampling::default() };
            let weights = ops::softmax_weights(&logits, choose(&[0.3, 1.0, 2.0, 100.0], 12));
            let race = Race::new(&logits, &weights, draw(seed, &[0]));
            let ids = sampling.shortlist(&logits, &weights).unwrap_or((0..3001).collect());
            if let Some(winner) = sampling.without_sorting(&race) {
                assert_eq!(Some(winner), race.gumbel_max(ids), "seed {seed}");
                answered += 1;
            }
        }
        assert!(answered > 590, "{answered}");
    }

    #[test]
    fn a_winner_on_the_edge_of_top_p_is_left_to_the_sorted_sum() {
        let sampling = Sampling { top_p: 0.5, ..Sampling::default() };
        let pick = |seed| {
            sampling.without_sorting(&Race::new(
                &[0.0; 4],
                &[1.0, 1.0, 1.0, 1.000001],
                draw(seed, &[0]),
            ))
        };
        let picks: std::collections::BTreeSet<_> = (0..50).map(pick).collect();
        assert_eq!(picks, [None, Some(0), Some(1)].into());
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
        let pick = |draw| sampling.pick(&[0.0; 50_000], None, draw).unwrap();
        assert_eq!((pick(first), others.map(pick)), (12680, [27260, 46418, 6291, 12680]));
    }
}
