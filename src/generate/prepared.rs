//! A request that has been checked but not started, so that a server can meter it or look it up.

use std::sync::Arc;
use std::time::Instant;

use sha2::{Digest, Sha256};

use super::allowance::Allowance;
use super::batch::Batch;
use super::event::{Observer, Progress};
use super::load::QueuePermit;
use super::output::EncodedPrompt;
use super::queue::Queue;
use super::request::{Length, Prompt, SamplingParams};
use super::validate::{ValidatedRequest, Validator};
use crate::error::{InferenceError, Result};
use crate::runtime::Tenant;
use crate::text::ReplyParser;

const MOST_SEQUENCES: usize = 2048;

/// Echoed Tokens, scores and alternatives in one answer.
const MOST_ENTRIES: usize = 1 << 18;

/// Encoded Prompts, with a place in the queue that is held for them until this is dropped.
#[must_use = "nothing runs until it is started"]
pub struct Prepared {
    queue: Queue,
    permit: QueuePermit,
    /// At least one.
    prompts: Vec<ValidatedRequest>,
    choices: usize,
}

impl Prepared {
    pub(super) fn new(
        validator: &Validator,
        queue: &Queue,
        tenant: &Tenant,
        prompts: Vec<Prompt>,
        choices: usize,
        params: SamplingParams,
    ) -> Result<Self> {
        check_counts(prompts.len(), choices)?;
        params.check(&validator.options)?;
        prompts.iter().try_for_each(Prompt::check)?;
        let permit = Arc::new(queue.load.places.take(tenant)?);
        let mut prompts = validator.check(prompts, params, tenant)?;
        bound_entries(&mut prompts, choices)?;
        Ok(Self { queue: queue.clone(), permit, prompts, choices })
    }

    /// Makes it share the prefix cache only with requests that are private to the same `owner`.
    pub fn private_to(mut self, owner: &str) -> Self {
        let owner = Arc::<str>::from(owner);
        self.prompts.iter_mut().for_each(|one| one.owner = Some(Arc::clone(&owner)));
        self
    }

    /// Makes [`EngineOptions::queue_timeout`](crate::EngineOptions::queue_timeout) and its times count from this `instant`.
    pub fn arrived_at(mut self, instant: Instant) -> Self {
        self.prompts.iter_mut().for_each(|one| one.arrived = instant);
        self
    }

    /// Calls `observer` on the engine thread, so it must not block or panic.
    pub fn on_progress(mut self, observer: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        let observer: Observer = Arc::new(observer);
        self.prompts.iter_mut().for_each(|one| one.observer = Some(Arc::clone(&observer)));
        self
    }

    /// Makes each Token that it generates come out of an `allowance`.
    pub fn drawing_on(mut self, allowance: &Allowance) -> Self {
        self.prompts.iter_mut().for_each(|one| one.allowance = Some(allowance.clone()));
        self
    }

    /// Waits until its grammars are compiled, and fails if one cannot be used. Otherwise
    /// [`start`](Self::start) blocks for that.
    pub async fn compiled(&self) -> Result<()> {
        for grammar in self.prompts.iter().filter_map(|one| one.grammar.as_ref()) {
            grammar.finished().await?;
        }
        Ok(())
    }

    /// The Tokens of each Prompt.
    pub fn prompt_ids(&self) -> impl Iterator<Item = &[u32]> {
        self.prompts.iter().map(|one| &one.prompt.ids[..])
    }

    /// What reads the completion of the sequence with this `index`, if there is such a one. Unless its Prompt
    /// is a chat, all of that is content.
    pub fn reply_parser(&self, index: usize) -> Option<ReplyParser> {
        self.prompts.get(index / self.choices).map(|one| ReplyParser::new(Arc::clone(&one.reply)))
    }

    /// Whether it has a [`ceiling`](crate::Request::ceiling) of `None`.
    pub fn is_open_ended(&self) -> bool {
        matches!(self.prompts[0].params.length, Length::Ceiling(None))
    }

    /// How many continuations each Prompt gets.
    pub fn choices(&self) -> usize {
        self.choices
    }

    /// Prompts times choices.
    pub fn sequences(&self) -> usize {
        self.prompts.len() * self.choices
    }

    /// The Tokens of each Prompt once, and Max Tokens for each sequence.
    pub fn most_tokens(&self) -> usize {
        self.prompts.iter().map(|one| one.prompt.ids.len() + self.choices * one.max_tokens).sum()
    }

    /// About how many bytes it holds while it waits.
    pub fn bytes(&self) -> usize {
        let each = |one: &ValidatedRequest| {
            let EncodedPrompt { text, ids, offsets, .. } = &*one.prompt;
            // A sequence has its own copy of the ids.
            text.capacity()
                + 2 * size_of_val(&ids[..])
                + size_of_val(&offsets[..])
                + 2 * self.choices * size_of_val(one)
        };
        let grammar = self.prompts[0].grammar.as_ref().map_or(0, |grammar| grammar.bytes);
        self.prompts.iter().map(each).sum::<usize>() + grammar
    }

    /// A hash of its owner and of all in it that can change the answer, or `None` if it samples
    /// without a seed. It is comparable only for the same build and
    /// [`Model::fingerprint`](crate::Model::fingerprint).
    pub fn fingerprint(&self) -> Option<[u8; 32]> {
        let ValidatedRequest { params, owner, .. } = &self.prompts[0];
        if !params.sampling.is_greedy() && params.sampling.seed.is_none() {
            return None;
        }
        // `Debug` is unambiguous, and leaves no setting out.
        let mut hash = Sha256::new_with_prefix(format!("{:?}", (owner, params, self.choices)));
        for one in &self.prompts {
            let EncodedPrompt { text, ids, offsets, is_chat, unfinished: _ } = &*one.prompt;
            let ending = (one.max_tokens, &one.end_tokens);
            hash.update(format!("{:?}", (text, ids, offsets, is_chat, ending, &one.reply)));
        }
        Some(hash.finalize().into())
    }

    /// Queues it.
    pub fn start(self) -> Result<Batch> {
        let Self { queue, permit, prompts, choices } = self;
        prompts
            .iter()
            .filter_map(|one| one.grammar.as_ref())
            .try_for_each(|one| one.wait().map(drop))?;
        let each = |one: ValidatedRequest| {
            (0..choices).map(move |choice| ValidatedRequest { choice, ..one.clone() })
        };
        Batch::start(queue, prompts.into_iter().flat_map(each), permit)
    }
}

fn check_counts(prompts: usize, choices: usize) -> Result<()> {
    if (1..=MOST_SEQUENCES).contains(&prompts.saturating_mul(choices)) {
        return Ok(());
    }
    let param = if (1..=MOST_SEQUENCES).contains(&prompts) { "n" } else { "prompt" };
    let message = format!(
        "Prompts times n must be from 1 to {MOST_SEQUENCES}, not {prompts} times {choices}"
    );
    Err(InferenceError::invalid(param, message))
}

/// An answer that names no length gets as many Tokens as it has room for.
fn bound_entries(checked: &mut [ValidatedRequest], choices: usize) -> Result<()> {
    let (mut total, share) = (0, MOST_ENTRIES / (checked.len() * choices));
    for ValidatedRequest { prompt, params, max_tokens, .. } in &mut *checked {
        let echoed = if params.echo { prompt.ids.len() } else { 0 };
        let Some(each) =
            params.scores.map(|likeliest| likeliest.max(params.scored_tokens.len()) + 1)
        else {
            total += echoed * choices;
            continue;
        };
        if let Length::Ceiling(None) = params.length {
            *max_tokens = (share / each).saturating_sub(echoed).clamp(1, *max_tokens);
        }
        total += (echoed + *max_tokens) * each * choices;
    }
    if total <= MOST_ENTRIES {
        return Ok(());
    }
    Err(InferenceError::invalid(
        if checked[0].params.scores.is_some() { "logprobs" } else { "echo" },
        format!(
            "the answer could have {total} entries for echoed or scored Tokens and their \
             alternatives, but may have {MOST_ENTRIES}: split the request"
        ),
    ))
}
