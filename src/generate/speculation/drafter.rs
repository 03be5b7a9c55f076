//! Proposes drafts from the draft weights, from n-grams, and from Tokens that a grammar forces.

use std::cell::{Cell, RefCell};
use std::sync::Arc;
use std::time::Duration;

use super::ngram;
use super::policy::{AcceptanceStats, Draft, DraftSource, LONGEST_DRAFT, SpeculationPolicy, fit};
use crate::error::Result;
use crate::generate::grammar::guide::Guide;
use crate::generate::options::Drafts;
use crate::generate::scheduler::blocks::KvCache;
use crate::generate::validate::ValidatedRequest;
use crate::model::{Model, OutputKind, SequenceInput};
use crate::ops::{KvStore, TokenMask, Weights};

/// The total time that one pass may wait for the grammar masks of its drafts.
const GRAMMAR_PATIENCE: Duration = Duration::from_millis(20);

/// How often 4-bit draft weights are right about a Token that still wins with so much taken from its logit,
/// and then about any other Token. Counted on SmolLM2's chats.
const CHANCES: [(f32, f32); 3] = [(1.6, 0.998), (0.8, 0.95), (0.4, 0.87)];
const LEAST_CHANCE: f32 = 0.67;

/// A sequence that is past its prefill.
#[derive(Clone, Copy)]
pub(crate) struct Decoding<'a> {
    pub request: &'a ValidatedRequest,
    pub tokens: &'a [u32],
    pub cache: &'a KvCache,
    pub stats: &'a AcceptanceStats,
    pub guide: Option<&'a RefCell<Guide>>,
}

pub(crate) struct Drafter<'a> {
    pub sources: Drafts,
    pub policy: SpeculationPolicy,
    pub model: &'a Model,
    pub store: &'a mut dyn KvStore,
}

/// A sequence whose draft is being extended.
struct Growing<'a> {
    sequence: Decoding<'a>,
    /// The sequence's Tokens, then the drafts so far.
    tokens: Vec<u32>,
    /// The length of `tokens` at which drafting stops.
    goal: usize,
    /// How many leading drafts came from the draft weights or were forced by the grammar.
    by_model: usize,
    /// How many of the `tokens` have keys and values in the KV Cache.
    stored: usize,
    /// How likely it is that all the drafts are right.
    chance: f32,
    patience: &'a Cell<Duration>,
}

impl Growing<'_> {
    fn missing(&self) -> usize {
        self.goal.saturating_sub(self.tokens.len())
    }

    fn drafts(&self) -> &[u32] {
        &self.tokens[self.sequence.tokens.len()..]
    }

    /// The grammar's mask after the drafts and `more`. A Token may be drafted only if there is a mask after it.
    fn mask_after(&self, more: &[u32]) -> Option<Arc<TokenMask>> {
        self.sequence.guide?.borrow_mut().mask_after(&[self.drafts(), more].concat(), self.patience)
    }

    /// The longest prefix of `guess` that the grammar allows.
    fn allowed(&self, mut guess: Vec<u32>) -> Vec<u32> {
        let fits = |&count: &usize| {
            self.sequence.guide.is_none() || self.mask_after(&guess[..count]).is_some()
        };
        guess.truncate((1..=guess.len()).take_while(fits).count());
        guess
    }

    /// Appends `token`. If it is `None`, ends the Generation or is not allowed, stops drafting and returns false.
    fn push(&mut self, token: Option<u32>) -> bool {
        let token = token.filter(|&token| !self.sequence.request.ends_at(token));
        let allowed = self.allowed(token.into_iter().collect());
        self.tokens.extend(&allowed);
        match allowed.is_empty() {
            true => self.goal = 0,
            false => self.by_model = self.drafts().len(),
        }
        !allowed.is_empty()
    }

    /// How likely it is that the exact weights agree with a `token` that was picked from these draft `logits`.
    fn chance_of(&self, token: u32, logits: &[f32], mask: Option<&TokenMask>) -> f32 {
        let (request, mut lowered) = (self.sequence.request, logits.to_vec());
        let wins = |&(handicap, _): &(f32, f32)| {
            lowered[token as usize] = logits[token as usize] - handicap;
            request.params.sampling.pick(&lowered, mask, request.draw(&self.tokens)) == Some(token)
        };
        CHANCES.into_iter().find(wins).map_or(LEAST_CHANCE, |(_, chance)| chance)
    }

    /// Appends the Tokens that the grammar forces. They are certain, so they may exceed `goal`.
    fn push_forced(&mut self) {
        let Decoding { request, cache, .. } = self.sequence;
        while self.tokens.len() < cache.capacity().min(request.positions() - 1)
            && self.drafts().len() < LONGEST_DRAFT
            && let Some(token) = self.mask_after(&[]).and_then(|mask| mask.only)
            && self.push(Some(token))
        {}
    }
}

impl Drafter<'_> {
    /// A draft, possibly empty, for each of the `sequences` of one pass. Draft passes stop as soon as
    /// `interrupted` returns true.
    pub fn propose(
        mut self,
        sequences: &[Decoding],
        mut interrupted: impl FnMut() -> bool,
    ) -> Result<Vec<Draft>> {
        let (sources, policy) = (self.sources, self.policy);
        let length = |sequence: Decoding, source| {
            let mut best = policy.best_length(source, sequence.stats, sequences.len());
            if source == DraftSource::Model && policy.heeds_doubt() {
                // Doubt ends most drafts earlier.
                best = LONGEST_DRAFT.min(best * 5 / 2);
            }
            let (known, room) = (sequence.tokens.len(), sequence.cache.capacity());
            let best = fit(best, sequence.request.positions() - known);
            best.min(LONGEST_DRAFT).min(room.saturating_sub(known))
        };
        let (patience, mut growing) = (&Cell::new(GRAMMAR_PATIENCE), Vec::new());
        for &sequence in sequences {
            let wanted = if sources.by_model() { length(sequence, DraftSource::Model) } else { 0 };
            let (tokens, known) = (sequence.tokens.to_vec(), sequence.tokens.len());
            let mut one = Growing {
                sequence,
                goal: known + wanted,
                tokens,
                by_model: 0,
                stored: known - 1,
                chance: 1.0,
                patience,
            };
            one.push_forced();
            growing.push(one);
        }
        while !interrupted() && self.extend(&mut growing)? {}

        let draft = |one: Growing| {
            let mut tokens = one.drafts().to_vec();
            if tokens.is_empty() && sources.by_ngram() {
                tokens = one.allowed(
                    ngram::guess(&one.tokens, length(one.sequence, DraftSource::Ngram)).tokens,
                );
            }
            Draft { tokens, by_model: one.by_model }
        };
        Ok(growing.into_iter().map(draft).collect())
    }

    /// Runs one pass on the draft weights for the sequences short of their goal, with n-gram guesses as extra
    /// rows. It writes only beyond committed positions. Returns false if no sequence needed the pass.
    fn extend(&mut self, all: &mut [Growing]) -> Result<bool> {
        let (policy, streams) = (self.policy, all.len());
        let wanting = all.iter().filter(|one| one.missing() > 0).count();
        let rows_each = policy.free_draft_rows() / wanting.max(1);
        let (mut open, mut inputs) = (Vec::new(), Vec::new());
        for one in all.iter_mut().filter(|one| one.missing() > 0) {
            let guess = self.sources.by_ngram().then(|| ngram::guess(&one.tokens, one.missing()));
            let (ngram::Guess { tokens: mut guess, sure }, request) =
                (guess.unwrap_or_default(), one.sequence.request);
            // Sampled or penalised text breaks out of repetition, so its guesses are never sure.
            let sure = sure && request.params.sampling.is_plain();
            if !sure {
                guess.truncate(rows_each.clamp(1, one.missing()) - 1);
            }
            let guess = one.allowed(guess);
            if sure && !guess.is_empty() {
                one.tokens.extend(guess);
                one.goal = 0;
                continue;
            }
            let masks: Vec<_> =
                (0..=guess.len()).map(|count| one.mask_after(&guess[..count])).collect();
            let kind = |mask: &Option<Arc<TokenMask>>| match policy.heeds_doubt() {
                true => OutputKind::Logits,
                false => request.picks_from(mask.clone()),
            };
            let outputs = masks.iter().map(kind).collect();
            let tokens = [&one.tokens[one.stored..], &guess].concat();
            let cache = one.sequence.cache;
            inputs.push(SequenceInput {
                slots: cache.slots(one.stored..one.stored + tokens.len(), cache.len()),
                tokens,
                outputs,
                adapter: request.params.adapter,
            });
            open.push((one, guess, masks));
        }
        if open.is_empty() {
            return Ok(false);
        }
        let outputs = self.model.run(self.store, &inputs, Weights::Draft)?;

        for ((one, guess, masks), outputs) in open.into_iter().zip(outputs) {
            one.sequence.cache.settle(one.sequence.cache.len());
            for (row, (output, mask)) in outputs.iter().zip(masks).enumerate() {
                one.stored = one.tokens.len();
                let token = one.sequence.request.pick(output, mask.as_deref(), &one.tokens);
                if let Some((token, logits)) =
                    token.zip(output.logits()).filter(|_| policy.heeds_doubt())
                {
                    one.chance *= one.chance_of(token, logits, mask.as_deref());
                }
                if !one.push(token) || token.as_ref() != guess.get(row) {
                    break;
                }
            }
            one.push_forced();
            let (drafts, stats) = (one.drafts().len(), one.sequence.stats);
            if policy.heeds_doubt() && !policy.repays_another(drafts, one.chance, stats, streams) {
                one.goal = 0;
            }
        }
        Ok(true)
    }
}
