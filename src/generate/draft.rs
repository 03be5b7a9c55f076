//! Speculation: guessing a sequence's next Tokens, so that one exact pass can confirm several.
//!
//! Drafts decide only how much a pass gets done. Every Token still comes from the exact weights.

use super::{Drafts, ngram, schedule::Turn, sequence::Sequence};
use crate::{
    error::Result,
    model::{Model, Span, Want},
    ops::{Attention, Weights},
};

/// With the Token before them, this many drafts fill two tiles of the matmul.
const MOST_DRAFTS: usize = 11;

/// Rows that an int8 pass takes in little more time than one, which n-gram guesses may fill.
const FREE_DRAFT_ROWS: usize = 5;

/// What is left of a sequence's record after each step.
const FADING: f32 = 0.97;

/// Drafts must promise this much more speed than none, since the costs below are rough.
const LEAST_GAIN: f32 = 1.1;

/// The bytes of a weight in the copy that drafts.
const DRAFT_BYTES: usize = 1;

const SIXTEEN_BITS: usize = size_of::<u16>();

/// The time of a pass over `rows` rows with weights of so many `bytes`, in units of one FP32 row. It
/// is bound by memory until there are enough rows to be bound by arithmetic. Measured on 2 cores: more
/// cores make rows cheaper, so there it errs towards too few drafts.
fn cost(bytes: usize, rows: usize) -> f32 {
    let rows = rows as f32;
    match bytes {
        DRAFT_BYTES => f32::max(0.3 + 0.03 * rows, 0.08 + 0.095 * rows),
        SIXTEEN_BITS => f32::max(0.55 + 0.06 * rows, 0.2 + 0.125 * rows),
        _ => f32::max(0.94 + 0.06 * rows, 0.25 + 0.115 * rows),
    }
}

/// How many drafts give the most Tokens for the time, when each of `streams` sequences has as many,
/// each is right with chance `rate`, and making one for all of them costs `drafting`.
fn best_length(bytes: usize, streams: usize, rate: f32, drafting: f32) -> usize {
    let (mut best, mut fastest) = (0, LEAST_GAIN / cost(bytes, streams));
    let mut tokens = 1.0;
    for drafts in 1..=MOST_DRAFTS {
        tokens += rate.powi(drafts as i32);
        let speed = tokens / (drafts as f32 * drafting + cost(bytes, streams * (drafts + 1)));
        if speed > fastest {
            (best, fastest) = (drafts, speed);
        }
    }
    best
}

/// The `best` number of drafts, for a sequence with `remaining` Tokens to go.
fn fit(best: usize, remaining: usize) -> usize {
    // The pass gives one Token beyond the drafts.
    let left = remaining - 1;
    // Half as many again is cheaper than a pass of their own for the last few.
    if left <= best + best / 2 { left } else { best }
}

/// Whether so many streams leave enough arithmetic idle for the Model's own drafts to pay.
pub(super) fn suits_model_drafts(model: &Model, streams: usize) -> bool {
    let rate = Record::default().rate(Source::Model);
    best_length(model.weight_bytes(), streams, rate, cost(DRAFT_BYTES, streams)) > 0
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Source {
    Model,
    Ngram,
}

/// Tokens that may follow a sequence.
#[derive(Debug, Default)]
pub(super) struct Draft {
    pub tokens: Vec<u32>,
    /// How many of them, from the first on, are the Model's. The rest are from n-grams.
    by_model: usize,
}

/// One sequence's recent right and wrong drafts from each source.
#[derive(Default)]
pub(super) struct Record([(f32, f32); 2]);

impl Record {
    /// The chance that a draft is right if those before it were. It starts from what is usual.
    fn rate(&self, source: Source) -> f32 {
        let (right, wrong) = self.0[source as usize];
        let (usually_right, weight) = match source {
            Source::Model => (0.993, 12.0),
            Source::Ngram => (0.6, 4.0),
        };
        (right + usually_right * weight) / (right + wrong + weight)
    }

    /// Notes a step in which the first `accepted` Tokens of its draft were right. The past fades,
    /// so a source that was given up is tried again.
    pub fn note(&mut self, draft: &Draft, accepted: usize) {
        let parts = [0..draft.by_model, draft.by_model..draft.tokens.len()];
        for ((right, wrong), part) in self.0.iter_mut().zip(parts) {
            *right = *right * FADING + (accepted.clamp(part.start, part.end) - part.start) as f32;
            *wrong = *wrong * FADING + f32::from(part.contains(&accepted));
        }
    }
}

/// Drafts for a pass in which every sequence is decoding.
pub(super) struct Drafter<'a> {
    pub sources: Drafts,
    pub model: &'a Model,
    pub storage: &'a mut dyn Attention,
    pub running: &'a [Sequence],
}

/// A sequence for which the Model is drafting.
struct Growing<'a> {
    sequence: &'a Sequence,
    /// The sequence's Tokens, then the drafts so far.
    tokens: Vec<u32>,
    /// The length at which it has enough.
    goal: usize,
    /// How many of the drafts are the Model's.
    by_model: usize,
}

impl Growing<'_> {
    fn missing(&self) -> usize {
        self.goal.saturating_sub(self.tokens.len())
    }
}

impl Drafter<'_> {
    pub fn fill(mut self, turns: &mut [Turn]) {
        let (streams, bytes) = (turns.len(), self.model.weight_bytes());
        let length = |sequence: &Sequence, source, drafting| {
            let best = best_length(bytes, streams, sequence.record.rate(source), drafting);
            fit(best, sequence.remaining())
        };

        let mut growing = Vec::new();
        for sequence in turns.iter().map(|turn| &self.running[turn.index]) {
            let drafting = cost(DRAFT_BYTES, streams);
            let wanted =
                if self.sources.by_model() { length(sequence, Source::Model, drafting) } else { 0 };
            let tokens = sequence.tokens.clone();
            growing.push(Growing { sequence, goal: tokens.len() + wanted, tokens, by_model: 0 });
        }
        // A pass that fails here has only cost its drafts.
        while let Ok(true) = self.extend(&mut growing) {}

        for (turn, Growing { sequence, mut tokens, by_model, .. }) in turns.iter_mut().zip(growing)
        {
            let mut drafts = tokens.split_off(sequence.tokens.len());
            if drafts.is_empty() && self.sources.by_ngram() {
                drafts = ngram::guess(&tokens, length(sequence, Source::Ngram, 0.0)).tokens;
            }
            turn.draft = Draft { tokens: drafts, by_model };
        }
    }

    /// One pass on the draft weights for the sequences that want more, with n-gram guesses as extra
    /// rows. It writes only beyond their committed positions. False if none wants more.
    fn extend(&mut self, all: &mut [Growing]) -> Result<bool> {
        let rows_each = FREE_DRAFT_ROWS / all.iter().filter(|one| one.missing() > 0).count().max(1);
        let (mut open, mut spans) = (Vec::new(), Vec::new());
        for one in all.iter_mut().filter(|one| one.missing() > 0) {
            let guess = self.sources.by_ngram().then(|| ngram::guess(&one.tokens, one.missing()));
            let guess = guess.unwrap_or_default();
            let want = one.sequence.picks_from();
            // Sampled or penalised text leaves its loops.
            if guess.sure && want == Want::Argmax {
                one.tokens.extend(guess.tokens);
                continue;
            }
            let start = one.tokens.len() - 1;
            let mut tokens = [&one.tokens[start..], &guess.tokens].concat();
            tokens.truncate(rows_each.clamp(1, one.missing()));
            let cache = &one.sequence.cache;
            spans.push(Span { outputs: tokens.len(), tokens, cache, start, want });
            open.push(one);
        }
        if open.is_empty() {
            return Ok(false);
        }
        let outputs = self.model.forward(self.storage, &spans, Weights::Draft)?;

        for ((one, span), outputs) in open.iter_mut().zip(&spans).zip(outputs) {
            for (output, fed) in outputs.into_iter().zip(&span.tokens) {
                if one.tokens.last() != Some(fed) {
                    break;
                }
                match one.sequence.pick(&output, &one.tokens)? {
                    Some(token) if !one.sequence.ends_at(token, self.model) => {
                        one.tokens.push(token);
                        one.by_model += 1;
                    }
                    _ => {
                        one.goal = 0;
                        break;
                    }
                }
            }
        }
        Ok(true)
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    fn by_model(streams: usize, rate: f32) -> usize {
        best_length(4, streams, rate, cost(DRAFT_BYTES, streams))
    }

    #[test]
    fn drafts_shorten_with_load_and_stop_when_arithmetic_is_the_limit() {
        let lengths = [1, 2, 4, 16, 64].map(|streams| by_model(streams, 0.99));
        assert!(lengths.is_sorted_by(|a, b| a >= b), "{lengths:?}");
        assert!(lengths[0] >= 8 && lengths[2] > 0 && lengths[3] == 0, "{lengths:?}");
        assert_eq!(best_length(4, 16, 0.95, 0.0), 0);
    }

    #[test]
    fn the_last_few_tokens_are_drafted_along_and_none_beyond_them() {
        assert_eq!([1, 5, 13, 14].map(|remaining| fit(8, remaining)), [0, 4, 12, 8]);
        assert_eq!(fit(0, 2), 0);
    }

    #[test]
    fn a_source_that_keeps_missing_is_given_up_and_later_tried_again() {
        let miss = Draft { tokens: vec![1], by_model: 1 };
        let mut record = Record::default();
        let usual = by_model(1, record.rate(Source::Model));
        (0..3).for_each(|_| record.note(&miss, 0));
        assert!((1..usual).contains(&by_model(1, record.rate(Source::Model))));
        (0..30).for_each(|_| record.note(&miss, 0));
        assert_eq!(by_model(1, record.rate(Source::Model)), 0);
        (0..30).for_each(|_| record.note(&Draft::default(), 0));
        assert!(by_model(1, record.rate(Source::Model)) > 0);
    }
}
