//! Speculation: guessing a sequence's next Tokens, so that one exact pass can confirm several.
//!
//! Drafts decide only how much a pass gets done. Every Token still comes from the exact weights.

use super::{Drafts, ngram, schedule::Turn, sequence::Sequence};
use crate::{
    error::Result,
    model::{Model, Output, Span, Want},
    ops::{Attention, Precision, Weights},
};

/// With the Token before them, this many drafts fill two tiles of the matmul.
const MOST_DRAFTS: usize = 11;

/// Rows that an int8 pass takes in little more time than one, which n-gram guesses may fill.
const FREE_DRAFT_ROWS: usize = 5;

/// Drafts must promise this much more speed than none, since the costs below are rough.
const LEAST_GAIN: f32 = 1.1;

/// The time of a pass over `rows` rows, in units of one FP32 row. It is bound by memory until there
/// are enough rows to be bound by arithmetic. Measured on 2 cores: more cores make rows cheaper, so
/// there it errs towards too few drafts.
fn cost(precision: Precision, rows: usize) -> f32 {
    let rows = rows as f32;
    match precision {
        Precision::F32 => f32::max(0.96 + 0.04 * rows, 0.25 + 0.115 * rows),
        Precision::Int8 => f32::max(0.34 + 0.025 * rows, 0.08 + 0.095 * rows),
    }
}

/// How many drafts give the most Tokens for the time, when each of `streams` sequences has as many,
/// each is right with chance `rate`, and making one for all of them costs `drafting`.
fn best_length(precision: Precision, streams: usize, rate: f32, drafting: f32) -> usize {
    let (mut best, mut fastest) = (0, LEAST_GAIN / cost(precision, streams));
    let mut tokens = 1.0;
    for drafts in 1..=MOST_DRAFTS {
        tokens += rate.powi(drafts as i32);
        let speed = tokens / (drafts as f32 * drafting + cost(precision, streams * (drafts + 1)));
        if speed > fastest {
            (best, fastest) = (drafts, speed);
        }
    }
    best
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(super) enum Source {
    Model,
    Ngram,
}

/// Tokens that may follow a sequence.
#[derive(Debug)]
pub(super) struct Draft {
    pub tokens: Vec<u32>,
    pub source: Source,
}

/// One sequence's recent right and wrong drafts from each source.
#[derive(Default)]
pub(super) struct Record([(f32, f32); 2]);

impl Record {
    /// The chance that a draft is right if those before it were. It starts from what is usual.
    fn rate(&self, source: Source) -> f32 {
        let (right, wrong) = self.0[source as usize];
        let (usually_right, weight) = match source {
            Source::Model => (0.98, 12.0),
            Source::Ngram => (0.6, 4.0),
        };
        (right + usually_right * weight) / (right + wrong + weight)
    }

    /// Notes a step in which the first `accepted` Tokens of its draft were right. The past fades,
    /// so a source that was given up is tried again.
    pub fn note(&mut self, draft: Option<&Draft>, accepted: usize) {
        self.0 = self.0.map(|(right, wrong)| (right * 0.97, wrong * 0.97));
        if let Some(draft) = draft {
            let (right, wrong) = &mut self.0[draft.source as usize];
            *right += accepted as f32;
            *wrong += f32::from(accepted < draft.tokens.len());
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
}

impl Drafter<'_> {
    pub fn fill(mut self, turns: &mut [Turn]) {
        let (streams, precision) = (turns.len(), self.model.precision());
        let length = |sequence: &Sequence, source, drafting| {
            let best = best_length(precision, streams, sequence.record.rate(source), drafting);
            // The pass gives one Token beyond the drafts.
            best.min(sequence.remaining() - 1)
        };

        let mut growing = Vec::new();
        for sequence in turns.iter().map(|turn| &self.running[turn.index]) {
            let drafting = cost(Precision::Int8, streams);
            let wanted =
                if self.sources.by_model() { length(sequence, Source::Model, drafting) } else { 0 };
            let tokens = sequence.tokens.clone();
            growing.push(Growing { sequence, goal: tokens.len() + wanted, tokens });
        }
        // A pass that fails here has only cost its drafts.
        while let Ok(true) = self.extend(&mut growing) {}

        for (turn, Growing { sequence, mut tokens, .. }) in turns.iter_mut().zip(growing) {
            let mut draft =
                Draft { tokens: tokens.split_off(sequence.tokens.len()), source: Source::Model };
            if draft.tokens.is_empty() && self.sources.by_ngram() {
                let tokens = ngram::guess(&tokens, length(sequence, Source::Ngram, 0.0));
                draft = Draft { tokens, source: Source::Ngram };
            }
            turn.draft = Some(draft).filter(|draft| !draft.tokens.is_empty());
        }
    }

    /// One pass on the draft weights for the sequences that want more, with n-gram guesses as extra
    /// rows. It writes only beyond their committed positions. False if none wants more.
    fn extend(&mut self, all: &mut [Growing]) -> Result<bool> {
        let mut open: Vec<&mut Growing> =
            all.iter_mut().filter(|one| one.tokens.len() < one.goal).collect();
        if open.is_empty() {
            return Ok(false);
        }
        let spare = if self.sources.by_ngram() {
            (FREE_DRAFT_ROWS / open.len()).saturating_sub(1)
        } else {
            0
        };
        let spans: Vec<Span> = open
            .iter()
            .map(|one| {
                let start = one.tokens.len() - 1;
                let mut tokens = vec![one.tokens[start]];
                tokens
                    .extend(ngram::guess(&one.tokens, spare.min(one.goal - one.tokens.len() - 1)));
                let cache = &one.sequence.cache;
                Span { outputs: tokens.len(), tokens, cache, start, want: Want::Argmax }
            })
            .collect();
        let outputs = self.model.forward(self.storage, &spans, Weights::Draft)?;

        for ((one, span), outputs) in open.iter_mut().zip(&spans).zip(outputs) {
            for (output, fed) in outputs.into_iter().zip(&span.tokens) {
                if one.tokens.last() != Some(fed) {
                    break;
                }
                match output {
                    Output::Argmax(Some(token)) if !self.model.end_tokens.contains(&token) => {
                        one.tokens.push(token);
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
        best_length(Precision::F32, streams, rate, cost(Precision::Int8, streams))
    }

    #[test]
    fn drafts_shorten_with_load_and_stop_when_arithmetic_is_the_limit() {
        let lengths = [1, 2, 4, 16, 64].map(|streams| by_model(streams, 0.99));
        assert!(lengths.is_sorted_by(|a, b| a >= b), "{lengths:?}");
        assert_eq!((lengths[0], lengths[2] > 0, lengths[3]), (MOST_DRAFTS, true, 0));
        assert_eq!(best_length(Precision::F32, 16, 0.95, 0.0), 0);
    }

    #[test]
    fn a_source_that_keeps_missing_is_given_up_and_later_tried_again() {
        let miss = Draft { tokens: vec![1], source: Source::Model };
        let mut record = Record::default();
        let usual = by_model(1, record.rate(Source::Model));
        (0..3).for_each(|_| record.note(Some(&miss), 0));
        assert!((1..usual).contains(&by_model(1, record.rate(Source::Model))));
        (0..30).for_each(|_| record.note(Some(&miss), 0));
        assert_eq!(by_model(1, record.rate(Source::Model)), 0);
        (0..30).for_each(|_| record.note(None, 0));
        assert!(by_model(1, record.rate(Source::Model)) > 0);
    }
}
