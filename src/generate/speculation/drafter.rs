//! Making drafts, with the Model's low-precision copy and from n-grams.

use super::ngram;
use super::policy::{AcceptanceStats, Draft, Policy, Source, fit};
use crate::error::Result;
use crate::generate::options::Drafts;
use crate::generate::validate::ValidatedRequest;
use crate::model::{KvCache, Model, OutputKind, SequenceInput};
use crate::ops::{KvStore, Weights};

/// A sequence that has had its first Token.
#[derive(Clone, Copy)]
pub(crate) struct Decoding<'a> {
    pub request: &'a ValidatedRequest,
    pub tokens: &'a [u32],
    pub cache: &'a KvCache,
    pub stats: &'a AcceptanceStats,
}

pub(crate) struct Drafter<'a> {
    pub sources: Drafts,
    pub policy: Policy,
    pub model: &'a Model,
    pub store: &'a mut dyn KvStore,
}

/// A sequence for which the Model is drafting.
struct Growing<'a> {
    sequence: Decoding<'a>,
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
    /// A draft, which may be empty, for each of the `sequences` of one pass. The Model stops
    /// drafting as soon as it is `interrupted`.
    pub fn propose(
        mut self,
        sequences: &[Decoding],
        mut interrupted: impl FnMut() -> bool,
    ) -> Vec<Draft> {
        let (sources, policy) = (self.sources, self.policy);
        let length = |sequence: Decoding, source| {
            let best = policy.best_length(source, sequence.stats, sequences.len());
            let (known, room) = (sequence.tokens.len(), sequence.cache.capacity());
            fit(best, sequence.request.positions() - known).min(room.saturating_sub(known))
        };
        let mut growing = Vec::new();
        for &sequence in sequences {
            let wanted = if sources.by_model() { length(sequence, Source::Model) } else { 0 };
            let tokens = sequence.tokens.to_vec();
            growing.push(Growing { sequence, goal: tokens.len() + wanted, tokens, by_model: 0 });
        }
        // A pass that fails here has only cost its drafts.
        while !interrupted() && self.extend(&mut growing) == Ok(true) {}

        let draft = |Growing { sequence, mut tokens, by_model, .. }| {
            let mut drafts = tokens.split_off(sequence.tokens.len());
            if drafts.is_empty() && sources.by_ngram() {
                drafts = ngram::guess(&tokens, length(sequence, Source::Ngram)).tokens;
            }
            Draft { tokens: drafts, by_model }
        };
        growing.into_iter().map(draft).collect()
    }

    /// One pass on the draft weights for the sequences that want more, with n-gram guesses as extra
    /// rows. It writes only beyond their committed positions. False if none wants more.
    fn extend(&mut self, all: &mut [Growing]) -> Result<bool> {
        let rows_each = self.policy.free_draft_rows()
            / all.iter().filter(|one| one.missing() > 0).count().max(1);
        let (mut open, mut inputs) = (Vec::new(), Vec::new());
        for one in all.iter_mut().filter(|one| one.missing() > 0) {
            let guess = self.sources.by_ngram().then(|| ngram::guess(&one.tokens, one.missing()));
            let guess = guess.unwrap_or_default();
            let kind = one.sequence.request.picks_from();
            // Sampled or penalised text leaves its loops.
            if guess.sure && kind == OutputKind::ARGMAX {
                one.tokens.extend(guess.tokens);
                continue;
            }
            let start = one.tokens.len() - 1;
            let mut tokens = [&one.tokens[start..], &guess.tokens].concat();
            tokens.truncate(rows_each.clamp(1, one.missing()));
            let (cache, outputs) = (one.sequence.cache, vec![kind; tokens.len()]);
            inputs.push(SequenceInput { tokens, cache, start, outputs });
            open.push(one);
        }
        if open.is_empty() {
            return Ok(false);
        }
        let outputs = self.model.run(self.store, &inputs, Weights::Draft)?;

        for ((one, input), outputs) in open.iter_mut().zip(&inputs).zip(outputs) {
            for (output, fed) in outputs.into_iter().zip(&input.tokens) {
                if one.tokens.last() != Some(fed) {
                    break;
                }
                match one.sequence.request.pick(&output, &one.tokens) {
                    Some(token) if !one.sequence.request.ends_at(token, self.model) => {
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
