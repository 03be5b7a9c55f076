//! A request that has been checked but not started, so that a server can meter it or look it up.

use std::{sync::Arc, time::Duration};

use sha2::{Digest, Sha256};

use super::{
    Batch, Engine, Prompt, Request,
    report::Place,
    rules::{Checked, Encoded},
};
use crate::error::{InferenceError, Result};

const MOST_SEQUENCES: usize = 2048;

/// Echoed Tokens, scores and alternatives in one answer.
const MOST_ENTRIES: usize = 1 << 18;

/// Encoded Prompts, with a place in the queue that is held for them until this is dropped.
#[must_use = "nothing runs until it is started"]
pub struct Prepared {
    engine: Engine,
    place: Place,
    /// At least one.
    prompts: Vec<Checked>,
    choices: usize,
}

/// What the Engine has just done for one sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress {
    /// It left the queue.
    #[non_exhaustive]
    Started {
        /// How long it was there.
        waited: Duration,
        /// Which of its Prompt's continuations it is.
        choice: usize,
        /// The Prompt's length.
        prompt_tokens: usize,
        /// How many of those the prefix cache supplied.
        cached_tokens: usize,
    },
    /// It got a Token, which may be an end-of-text one.
    #[non_exhaustive]
    Token {
        /// Whether it is the first.
        first: bool,
        /// The time since the last one, or for the first since it was queued.
        after: Duration,
    },
    /// A pass verified guesses at its next Tokens.
    #[non_exhaustive]
    Drafts {
        /// How many.
        proposed: usize,
        /// How many were right.
        accepted: usize,
    },
}

pub(super) type Observer = Arc<dyn Fn(Progress) + Send + Sync>;

impl Engine {
    /// Asks for `choices` continuations of each of the `prompts`, with the settings of `like`, whose
    /// own Prompt is not used. Choice `c` of Prompt `p` has the index `p × choices + c`.
    ///
    /// All are checked before any starts, as in [`submit`](Self::submit). There may be 2,048, and they
    /// need only one free place.
    pub fn submit_batch(
        &self,
        prompts: Vec<Prompt>,
        choices: usize,
        like: Request,
    ) -> Result<Batch> {
        self.prepare_batch(prompts, choices, like)?.start()
    }

    /// [`submit_batch`](Self::submit_batch), up to where it would start.
    pub fn prepare_batch(
        &self,
        prompts: Vec<Prompt>,
        choices: usize,
        like: Request,
    ) -> Result<Prepared> {
        check_counts(prompts.len(), choices)?;
        like.settings.check(&self.rules.options)?;
        prompts.iter().try_for_each(Prompt::check)?;
        let place = self.take_place()?;
        let prompts = self.rules.check(prompts, like.settings)?;
        check_entries(&prompts, choices)?;
        Ok(Prepared { engine: self.clone(), place, prompts, choices })
    }

    /// [`prepare_batch`](Self::prepare_batch) for `choices` continuations of the request's own Prompt.
    pub fn prepare(&self, mut request: Request, choices: usize) -> Result<Prepared> {
        let prompt = std::mem::replace(&mut request.prompt, Prompt::Tokens(Vec::new()));
        self.prepare_batch(vec![prompt], choices, request)
    }
}

impl Prepared {
    /// Makes it share the prefix cache only with requests that are private to the same `owner`.
    pub fn private_to(mut self, owner: &str) -> Self {
        let owner = Arc::<str>::from(owner);
        self.prompts.iter_mut().for_each(|one| one.owner = Some(Arc::clone(&owner)));
        self
    }

    /// Calls `observer` on the engine thread, so it must not block or panic.
    pub fn on_progress(mut self, observer: impl Fn(Progress) + Send + Sync + 'static) -> Self {
        let observer: Observer = Arc::new(observer);
        self.prompts.iter_mut().for_each(|one| one.observer = Some(Arc::clone(&observer)));
        self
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

    /// A hash of its owner and of all in it that can change the answer, or `None` if it samples
    /// without a seed. It is comparable only for the same build and
    /// [`Model::fingerprint`](crate::Model::fingerprint).
    pub fn fingerprint(&self) -> Option<[u8; 32]> {
        let Checked { settings, owner, .. } = &self.prompts[0];
        if !settings.sampling.is_greedy() && settings.sampling.seed.is_none() {
            return None;
        }
        // `Debug` is unambiguous, and leaves no setting out.
        let mut hash = Sha256::new_with_prefix(format!("{:?}", (owner, settings, self.choices)));
        for one in &self.prompts {
            let Encoded { text, ids, offsets, is_chat, unfinished: _ } = &*one.prompt;
            hash.update(format!("{:?}", (text, ids, offsets, is_chat, one.max_tokens)));
        }
        Some(hash.finalize().into())
    }

    /// Queues it.
    pub fn start(self) -> Result<Batch> {
        let Self { engine, place, prompts, choices } = self;
        let each = |one: Checked| (0..choices).map(move |choice| Checked { choice, ..one.clone() });
        Batch::start(engine, prompts.into_iter().flat_map(each), place)
    }
}

fn check_counts(prompts: usize, choices: usize) -> Result<()> {
    if (1..=MOST_SEQUENCES).contains(&prompts.saturating_mul(choices)) {
        return Ok(());
    }
    Err(InferenceError::invalid(
        if (1..=MOST_SEQUENCES).contains(&prompts) { "n" } else { "prompt" },
        format!(
            "Prompts times n must be from 1 to {MOST_SEQUENCES}, not {prompts} times {choices}"
        ),
    ))
}

fn check_entries(checked: &[Checked], choices: usize) -> Result<()> {
    let entries = |Checked { prompt, settings, max_tokens, .. }: &Checked| {
        let echoed = if settings.echo { prompt.ids.len() } else { 0 };
        settings.scores.map_or(echoed, |alternatives| (echoed + max_tokens) * (alternatives + 1))
    };
    let total = checked.iter().map(entries).sum::<usize>().saturating_mul(choices);
    if total <= MOST_ENTRIES {
        return Ok(());
    }
    Err(InferenceError::invalid(
        if checked[0].settings.scores.is_some() { "logprobs" } else { "echo" },
        format!(
            "the answer could have {total} entries for echoed or scored Tokens and their \
             alternatives, but may have {MOST_ENTRIES}: split the request"
        ),
    ))
}
