//! A grammar state, and the step that computes the next state.
//!
//! Steps run on the grammar thread pools, and the engine waits only briefly for one. So timing decides
//! which pass a sequence joins, but never its output.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, PoisonError};
use std::time::{Duration, Instant};

use llguidance::CancellationHandle;

use super::compiled::Grammar;
use super::parser::{Next, Parser, Stuck};
use crate::generate::wakeup::Wakeup;
use crate::ops::TokenMask;
use crate::runtime::MemoryHold;

/// How long the engine waits for a step. Most take under 1 ms; one that exceeds this counts as costly.
const PATIENCE: Duration = Duration::from_millis(5);

/// A lexer caches every state that a mask has visited. Once a parser outgrows 1.5 times its size after
/// a replay, plus this many bytes, the sequence replays its Tokens on a fresh one.
const GROWTH: usize = 4 << 20;

/// What all the states of one sequence share.
pub(super) struct Walk {
    pub grammar: Arc<Grammar>,
    /// The Tokens that may come wherever the text may end.
    pub ends: Vec<u32>,
    pub wakeup: Wakeup,
}

pub(super) struct State {
    walk: Arc<Walk>,
    tokens: Vec<u32>,
    /// The cached parser. `None` at the start or when grammar memory runs out: the next step replays `tokens`.
    kept: Option<Kept>,
    /// `None` once the text is complete.
    pub mask: Option<Arc<TokenMask>>,
    pub may_end: bool,
    pub is_costly: bool,
}

#[derive(Clone)]
struct Kept {
    parser: Parser,
    /// The parser's memory charge, shared by the states that share a lexer.
    hold: Arc<MemoryHold>,
    /// The size at which the parser is replaced.
    ceiling: usize,
}

/// A state that is being computed. Dropping the step stops the work.
pub(super) struct Step {
    outcome: mpsc::Receiver<Result<State, Stuck>>,
    cancellation: Arc<Cancellation>,
    /// When the engine stops waiting for the outcome.
    due: Instant,
}

/// The handle of the parser that a step is using, or `None` once the step is dropped.
struct Cancellation(Mutex<Option<CancellationHandle>>);

impl Cancellation {
    /// Registers `parser` to be stopped by a later cancellation. Fails if already cancelled.
    fn watch(&self, parser: &mut Parser) -> Result<(), Stuck> {
        let mut handle = self.0.lock().unwrap_or_else(PoisonError::into_inner);
        *handle.as_mut().ok_or(Stuck::TooCostly("nobody waits for it".into()))? =
            parser.cancellation();
        Ok(())
    }

    fn take(&self) -> Option<CancellationHandle> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner).take()
    }
}

impl State {
    pub fn first(walk: Walk) -> Self {
        let next = walk.grammar.first.clone();
        Self::new(Arc::new(walk), Vec::new(), next)
    }

    fn new(walk: Arc<Walk>, tokens: Vec<u32>, Next { mask, may_end }: Next) -> Self {
        let mask = mask.map(|mask| Arc::new(if may_end { mask.with(&walk.ends) } else { mask }));
        Self { walk, tokens, kept: None, mask, may_end, is_costly: false }
    }

    /// Whether `token` would end the text here.
    pub fn ends_at(&self, token: u32) -> bool {
        self.may_end && self.walk.ends.contains(&token)
    }

    /// Starts computing the state after `token`, which the mask must allow.
    pub fn after(self: &Arc<Self>, token: u32) -> Step {
        let (report, outcome) = mpsc::channel();
        let cancellation = Arc::new(Cancellation(Mutex::new(Some(Default::default()))));
        let due = Instant::now() + if self.is_costly { Duration::ZERO } else { PATIENCE };
        let step = Step { outcome, cancellation: Arc::clone(&cancellation), due };
        let (state, Grammar { workers, tenant, .. }) = (Arc::clone(self), &*self.walk.grammar);
        let pool = if self.is_costly { &workers.slow } else { &workers.quick };
        pool.spawn(tenant, move || {
            let start = Instant::now();
            let next = state.advance(token, &cancellation);
            let _ = report
                .send(next.map(|next| Self { is_costly: start.elapsed() > PATIENCE, ..next }));
            state.walk.wakeup.wake();
        });
        step
    }

    fn advance(&self, token: u32, cancellation: &Cancellation) -> Result<Self, Stuck> {
        let Grammar { parser: first, vocabulary, workers, tenant, .. } = &*self.walk.grammar;
        let tokens = [&self.tokens[..], &[token]].concat();
        let feed = |parser: &mut Parser, tokens| {
            cancellation.watch(parser)?;
            parser.advance(tokens, vocabulary)
        };
        let go_on = |mut kept: Kept| {
            let next = feed(&mut kept.parser, &tokens[self.tokens.len()..]).ok()?;
            (kept.parser.bytes() <= kept.ceiling).then_some((kept, next))
        };
        // A lexer's cache depends on which drafts were tried. For determinism, only a fresh replay may fail.
        let (kept, next) = match self.kept.clone().and_then(go_on) {
            Some(advanced) => advanced,
            None => {
                let mut parser = first.detached();
                let next = feed(&mut parser, &tokens)?;
                let hold = workers.memory.hold(Some(tenant.clone()));
                (Kept { ceiling: parser.bytes() * 3 / 2 + GROWTH, parser, hold }, next)
            }
        };
        let (bytes, state) = (kept.parser.bytes(), Self::new(Arc::clone(&self.walk), tokens, next));
        Ok(Self { kept: kept.hold.resize(|_| bytes).is_ok().then_some(kept), ..state })
    }

    #[cfg(test)]
    pub fn keeps_its_parser(&self) -> bool {
        self.kept.is_some()
    }
}

impl Step {
    /// Waits until `due` for the outcome. `None` on timeout. The outcome is returned only once.
    pub fn wait(&mut self) -> Option<Result<State, Stuck>> {
        match self.outcome.recv_timeout(self.due.saturating_duration_since(Instant::now())) {
            Ok(outcome) => {
                // The new state has the parser now, and must not be cancelled with the step.
                self.cancellation.take();
                Some(outcome)
            }
            Err(RecvTimeoutError::Disconnected) => {
                Some(Err(Stuck::TooCostly("its thread failed".into())))
            }
            Err(RecvTimeoutError::Timeout) => None,
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.cancellation.take().inspect(CancellationHandle::cancel);
    }
}
