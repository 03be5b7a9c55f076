//! A request that has been checked but not started, so that a server can meter it or look it up.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use sha2::{Digest, Sha256};

use super::allowance::Allowance;
use super::event::{Generation, Observer, Progress};
use super::output::EncodedPrompt;
use super::request::{Length, Request};
use super::scheduler::group::SequenceGroup;
use super::sequence::Caller;
use super::validate::{ValidatedRequest, Validator};
use super::wakeup::Wakeup;
use crate::error::{InferenceError, Result};
use crate::runtime::{Permit, stopped};
use crate::text::ReplyParser;

/// The most echoed Tokens, logprobs and alternatives in one answer.
const MOST_ENTRIES: usize = 1 << 18;

/// The way to the engine thread, which ends when the last clone is gone and its work is done.
#[derive(Clone)]
pub(super) struct Inbox {
    /// The permits bound this channel.
    pub groups: mpsc::Sender<SequenceGroup>,
    pub wakeup: Wakeup,
}

impl Inbox {
    pub fn new() -> (Self, mpsc::Receiver<SequenceGroup>) {
        let (groups, arrivals) = mpsc::channel();
        (Self { groups, wakeup: Wakeup::default() }, arrivals)
    }
}

/// Encoded Prompts, which hold a place in the queue until they are dropped.
#[must_use = "nothing runs until it is started"]
pub struct Prepared {
    inbox: Inbox,
    permit: Permit,
    /// At least one.
    prompts: Vec<ValidatedRequest>,
    choices: usize,
    observer: Option<Observer>,
    allowance: Option<Allowance>,
}

impl Prepared {
    pub(super) fn new(
        request: Request,
        choices: usize,
        validator: &Validator,
        permit: Permit,
        inbox: &Inbox,
    ) -> Result<Self> {
        let mut prompts = validator.check(request.prompts, request.params, permit.tenant())?;
        bound_entries(&mut prompts, choices)?;
        note_shared_start(&mut prompts);
        Ok(Self { inbox: inbox.clone(), permit, prompts, choices, observer: None, allowance: None })
    }

    /// Makes [`EngineOptions::queue_timeout`](crate::EngineOptions::queue_timeout) and the reported times
    /// count from this `instant`.
    pub fn arrived_at(mut self, instant: Instant) -> Self {
        self.permit.arrived = instant;
        self
    }

    /// Calls `observer` on the engine thread, so the observer must not block or panic.
    pub fn on_progress(self, observer: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        Self { observer: Some(Box::new(observer)), ..self }
    }

    /// Takes each generated Token out of the `allowance`.
    pub fn drawing_on(self, allowance: &Allowance) -> Self {
        Self { allowance: Some(allowance.clone()), ..self }
    }

    /// Waits until the request's grammars are compiled, and fails if one cannot be used. Without this call,
    /// [`start`](Self::start) blocks until then.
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

    /// A parser that splits the completion of the sequence at `index` into the parts that
    /// [`Event::Part`](crate::Event::Part) carries. Unless the Prompt is a chat, the whole completion is content.
    pub fn reply_parser(&self, index: usize) -> Option<ReplyParser> {
        self.prompts.get(index / self.choices).map(|one| ReplyParser::new(Arc::clone(&one.reply)))
    }

    /// Whether the request has a [`ceiling`](crate::Request::ceiling) of `None`.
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

    /// About how many bytes the request holds while it waits.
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

    /// A hash of the tenant and of all that can change the answer, or `None` if the request samples
    /// without a seed. Hashes are comparable only for the same build and
    /// [`Model::fingerprint`](crate::Model::fingerprint).
    pub fn fingerprint(&self) -> Option<[u8; 32]> {
        let ValidatedRequest { params, tenant, .. } = &self.prompts[0];
        if !params.sampling.is_greedy() && params.sampling.seed.is_none() {
            return None;
        }
        // `Debug` is unambiguous, and leaves no setting out.
        let mut hash =
            Sha256::new_with_prefix(format!("{:?}", (tenant.name(), params, self.choices)));
        for one in &self.prompts {
            let EncodedPrompt { text, ids, offsets, is_chat, unfinished: _ } = &*one.prompt;
            let ending = (one.max_tokens, &one.end_tokens);
            hash.update(format!("{:?}", (text, ids, offsets, is_chat, ending, &one.reply)));
        }
        Some(hash.finalize().into())
    }

    /// Queues the request.
    pub fn start(self) -> Result<Generation> {
        let Inbox { groups, wakeup } = self.inbox.clone();
        let (group, generation) = self.into_group()?;
        groups.send(group).map_err(|_| stopped())?;
        wakeup.wake();
        Ok(generation)
    }

    pub(super) fn into_group(self) -> Result<(SequenceGroup, Generation)> {
        let (events, generation) = Generation::channel(self.sequences());
        let Self { inbox, permit, prompts, choices, observer, allowance } = self;
        let caller = Caller { events, observer, allowance, wakeup: inbox.wakeup };
        Ok((SequenceGroup::new(prompts, choices, caller, permit)?, generation))
    }
}

/// A long question runs before the next is queued, and must leave a snapshot where they part.
fn note_shared_start(checked: &mut [ValidatedRequest]) {
    let common = |pair: &[ValidatedRequest]| {
        pair[0].prompt.ids.iter().zip(&pair[1].prompt.ids).take_while(|(a, b)| a == b).count()
    };
    if checked[0].labels.is_some() {
        let shared = checked.windows(2).map(common).min().unwrap_or(0);
        checked.iter_mut().for_each(|one| one.shared_start = shared);
    }
}

/// Holds the answer to [`MOST_ENTRIES`]. A request without Max Tokens is shortened to fit, and any other is refused.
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
