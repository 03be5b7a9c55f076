//! Tracks one sequence's grammar state, and gives the masks for its next Token and its drafts.

use std::cell::Cell;
use std::collections::VecDeque;
use std::sync::Arc;
use std::time::{Duration, Instant};

use super::compiled::Grammar;
use super::parser::Stuck;
use super::state::{State, Step, Walk};
use crate::error::{InferenceError, Result};
use crate::generate::wakeup::Wakeup;
use crate::ops::TokenMask;

/// Whether a sequence can take its next Token.
#[derive(Debug, PartialEq)]
pub(crate) enum Guidance {
    /// The next mask is still being computed. Other sequences go ahead meanwhile.
    Pending,
    Ready,
    Complete,
}

enum StateFuture {
    Computing(Step),
    Known(Arc<State>),
    Failed(Stuck),
}

pub(crate) struct Guide {
    /// The state after the sequence's committed Tokens.
    here: StateFuture,
    /// The latest draft Tokens, each with the state after it.
    ahead: VecDeque<(u32, StateFuture)>,
}

impl StateFuture {
    fn state(&mut self) -> Option<&Arc<State>> {
        if let Self::Computing(step) = self {
            *self = step.wait()?.map_or_else(Self::Failed, |state| Self::Known(state.into()));
        }
        if let Self::Known(state) = self { Some(state) } else { None }
    }
}

impl Guide {
    /// `ends` are the Tokens allowed wherever the text may end. Each finished step signals `wakeup`.
    pub fn new(grammar: Arc<Grammar>, ends: Vec<u32>, wakeup: Wakeup) -> Self {
        let first = State::first(Walk { grammar, ends, wakeup });
        Self { here: StateFuture::Known(Arc::new(first)), ahead: VecDeque::new() }
    }

    /// Whether the grammar accepts the text so far as complete.
    pub fn may_end(&self) -> bool {
        matches!(&self.here, StateFuture::Known(state) if state.may_end)
    }

    #[cfg(test)]
    pub fn keeps_its_parser(&self) -> bool {
        matches!(&self.here, StateFuture::Known(state) if state.keeps_its_parser())
    }

    pub fn poll(&mut self) -> Result<Guidance> {
        let is_complete = self.here.state().map(|state| state.mask.is_none());
        if let StateFuture::Failed(cause) = &self.here {
            let message = match cause {
                Stuck::DeadEnd => {
                    "the grammar reached a dead end where no Token can follow, so a part of it allows no text".into()
                }
                Stuck::TooCostly(cause) => {
                    format!("the grammar is too costly to follow here: use fewer options or simpler patterns ({cause})")
                }
            };
            return Err(InferenceError::refused(None, "invalid_grammar", message));
        }
        Ok(is_complete.map_or(Guidance::Pending, |done| {
            if done { Guidance::Complete } else { Guidance::Ready }
        }))
    }

    /// The mask after `drafts`. `None` if they break or complete the grammar, or if computing the mask
    /// would stall the pass: waits are deducted from `patience`, which all sequences share.
    pub fn mask_after(
        &mut self,
        drafts: &[u32],
        patience: &Cell<Duration>,
    ) -> Option<Arc<TokenMask>> {
        let mut state = Arc::clone(self.here.state()?);
        for (at, &token) in drafts.iter().enumerate() {
            if self.ahead.get(at).is_none_or(|(tried, _)| *tried != token) {
                let may_wait =
                    !state.is_costly && !state.ends_at(token) && !patience.get().is_zero();
                state.mask.as_ref().filter(|mask| may_wait && mask.allows(token))?;
                let start = Instant::now();
                let mut future = StateFuture::Computing(state.after(token));
                future.state();
                patience.set(patience.get().saturating_sub(start.elapsed()));
                self.ahead.truncate(at);
                self.ahead.push_back((token, future));
            }
            state = Arc::clone(self.ahead[at].1.state()?);
        }
        state.mask.clone()
    }

    /// Advances by a Token that the mask allowed.
    pub fn commit(&mut self, token: u32) {
        let tried = self.ahead.pop_front().filter(|(tried, _)| *tried == token);
        match (tried, &self.here) {
            (Some((_, future)), _) => self.here = future,
            (None, StateFuture::Known(state)) => {
                self.ahead.clear();
                self.here = StateFuture::Computing(state.after(token));
            }
            (None, _) => unreachable!("a Token was picked without its mask"),
        }
    }
}
