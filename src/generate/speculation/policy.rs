//! How many drafts are worth making.

use crate::model::Model;
use crate::ops::{MOST_UNSETTLED, PassCost};

/// With the last committed Token, this many drafts fill two 6-row tiles of the matmul.
const MOST_DRAFTS: usize = 11;

/// The longest draft, after [`fit`] has stretched it to finish a Generation.
pub(crate) const LONGEST_DRAFT: usize = MOST_DRAFTS + MOST_DRAFTS / 2;

const _: () = assert!(LONGEST_DRAFT <= MOST_UNSETTLED, "accepted drafts are replayed");

/// The decay of a sequence's acceptance counts per step.
const FADING: f32 = 0.97;

/// The least predicted speedup at which to draft. It has a margin because the cost model is rough.
const LEAST_GAIN: f32 = 1.1;

#[derive(Clone, Copy)]
pub(crate) struct SpeculationPolicy {
    cost: PassCost,
    /// Bits per exact weight, and per draft weight.
    bits: usize,
    draft_bits: usize,
}

impl SpeculationPolicy {
    /// `None` if the Model's kernels do not speculate.
    pub fn of(model: &Model) -> Option<Self> {
        let (bits, draft_bits) = (model.weight_bits, model.draft_weights().draft_bits());
        Some(Self { cost: model.profile().pass_cost?, bits, draft_bits })
    }

    /// Rows for which a draft pass costs little more than for one. N-gram guesses fill the spare rows.
    pub(super) fn free_draft_rows(self) -> usize {
        if self.draft_bits == 4 { 3 } else { 5 }
    }

    /// The acceptance rate of a draft whose predecessors were accepted, smoothed by a prior per source.
    fn rate(self, source: DraftSource, stats: &AcceptanceStats) -> f32 {
        let (right, wrong) = stats.0[source as usize];
        let (usually_right, weight) = match (source, self.draft_bits) {
            (DraftSource::Model, 4) => (0.93, 24.0),
            (DraftSource::Model, _) => (0.993, 12.0),
            (DraftSource::Ngram, _) => (0.6, 4.0),
        };
        (right + usually_right * weight) / (right + wrong + weight)
    }

    /// The time to make `drafts` drafts from `source` for each of `streams` sequences, and to verify them.
    fn time(self, source: DraftSource, drafts: usize, streams: usize) -> f32 {
        let passes = if source == DraftSource::Model { drafts as f32 } else { 0.0 };
        passes * (self.cost)(self.draft_bits, streams)
            + (self.cost)(self.bits, streams * (drafts + 1))
    }

    /// The draft length that maximises Tokens per unit of time, and that speed.
    fn best(self, source: DraftSource, stats: &AcceptanceStats, streams: usize) -> (usize, f32) {
        let rate = self.rate(source, stats);
        let (mut best, mut tokens) = ((0, LEAST_GAIN / self.time(source, 0, streams)), 1.0);
        for drafts in 1..=MOST_DRAFTS {
            tokens += rate.powi(drafts as i32);
            let speed = tokens / self.time(source, drafts, streams);
            if speed > best.1 {
                best = (drafts, speed);
            }
        }
        best
    }

    /// The fastest draft length, if all `streams` sequences draft as many from `source`.
    pub(super) fn best_length(
        self,
        source: DraftSource,
        stats: &AcceptanceStats,
        streams: usize,
    ) -> usize {
        self.best(source, stats, streams).0
    }

    /// Whether the draft weights miss so often that a draft should end where they are in doubt.
    pub(super) fn heeds_doubt(self) -> bool {
        self.draft_bits == 4
    }

    /// Whether one more draft from the draft weights repays its time, after `drafts` drafts that are all
    /// right with this `chance`.
    pub(super) fn repays_another(
        self,
        drafts: usize,
        chance: f32,
        stats: &AcceptanceStats,
        streams: usize,
    ) -> bool {
        let source = DraftSource::Model;
        let time = self.time(source, drafts + 1, streams) - self.time(source, drafts, streams);
        chance * self.rate(source, stats) > time * self.best(source, stats, streams).1
    }
}

/// Adjusts the `best` draft length for a sequence with `remaining` Tokens to generate.
pub(super) fn fit(best: usize, remaining: usize) -> usize {
    // The pass gives one Token beyond the drafts.
    let left = remaining - 1;
    // Up to 50% more drafts cost less than another pass for the last few Tokens.
    if left <= best + best / 2 { left } else { best }
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum DraftSource {
    Model,
    Ngram,
}

/// Guessed next Tokens of a sequence, for an exact pass to verify.
#[derive(Debug, Default)]
pub(crate) struct Draft {
    pub tokens: Vec<u32>,
    /// How many leading Tokens came from the draft weights or the grammar. The rest are from n-grams.
    pub(super) by_model: usize,
}

/// One sequence's decayed counts of (accepted, rejected) drafts, indexed by [`DraftSource`].
#[derive(Default)]
pub(crate) struct AcceptanceStats([(f32, f32); 2]);

impl AcceptanceStats {
    /// Records a step that accepted the first `accepted` Tokens of `draft`. Old counts decay, so an
    /// abandoned source is eventually retried.
    pub fn note(&mut self, draft: &Draft, accepted: usize) {
        let parts = [0..draft.by_model, draft.by_model..draft.tokens.len()];
        for ((right, wrong), part) in self.0.iter_mut().zip(parts) {
            *right = *right * FADING + (accepted.clamp(part.start, part.end) - part.start) as f32;
            *wrong = *wrong * FADING + f32::from(part.contains(&accepted));
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn length(source: DraftSource, stats: &AcceptanceStats, streams: usize) -> usize {
        let cost = crate::ops::testing::fastest().profile().pass_cost.unwrap();
        SpeculationPolicy { cost, bits: 32, draft_bits: 8 }.best_length(source, stats, streams)
    }

    #[test]
    fn drafts_shorten_with_load_and_stop_when_arithmetic_is_the_limit() {
        let lengths = [1, 2, 4, 16, 64]
            .map(|streams| length(DraftSource::Model, &Default::default(), streams));
        assert!(lengths.is_sorted_by(|a, b| a >= b), "{lengths:?}");
        assert!(lengths[0] >= 8 && lengths[2] > 0 && lengths[3] == 0, "{lengths:?}");
        assert_eq!(length(DraftSource::Ngram, &AcceptanceStats([(30.0, 0.0); 2]), 64), 0);
    }

    #[test]
    fn four_bit_drafts_are_short() {
        let cost = crate::ops::testing::fastest().profile().pass_cost.unwrap();
        let policy = SpeculationPolicy { cost, bits: 16, draft_bits: 4 };
        let best = |streams| policy.best_length(DraftSource::Model, &Default::default(), streams);
        assert!((3..=7).contains(&best(1)) && best(16) == 0, "{}", best(1));
    }

    #[test]
    fn a_sure_draft_goes_on_and_a_doubtful_one_ends() {
        let cost = crate::ops::testing::fastest().profile().pass_cost.unwrap();
        let policy = SpeculationPolicy { cost, bits: 16, draft_bits: 4 };
        let goes_on =
            |drafts, chance| policy.repays_another(drafts, chance, &Default::default(), 1);
        assert!(goes_on(2, 1.0) && goes_on(7, 1.0) && !goes_on(2, 0.45));
    }

    #[test]
    fn the_last_few_tokens_are_drafted_along_and_none_beyond_them() {
        assert_eq!([1, 5, 13, 14].map(|remaining| fit(8, remaining)), [0, 4, 12, 8]);
        assert_eq!(fit(0, 2), 0);
    }

    #[test]
    fn a_source_that_keeps_missing_is_given_up_and_later_tried_again() {
        let miss = Draft { tokens: vec![1], by_model: 1 };
        let mut stats = AcceptanceStats::default();
        let usual = length(DraftSource::Model, &stats, 1);
        (0..3).for_each(|_| stats.note(&miss, 0));
        assert!((1..usual).contains(&length(DraftSource::Model, &stats, 1)));
        (0..30).for_each(|_| stats.note(&miss, 0));
        assert_eq!(length(DraftSource::Model, &stats, 1), 0);
        (0..30).for_each(|_| stats.note(&Draft::default(), 0));
        assert!(length(DraftSource::Model, &stats, 1) > 0);
    }
}
