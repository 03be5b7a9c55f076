//! A place in a grammar, and the step to the next one.
//!
//! llguidance bounds most of its work, but has no clock. So each step runs on a thread of its own, and
//! whoever wants its result waits only as long as it can afford.

use std::sync::mpsc::{self, RecvTimeoutError};
use std::sync::{Arc, Mutex, OnceLock};
use std::thread;
use std::time::{Duration, Instant};

use llguidance::{CancellationHandle, Matcher};

use crate::ops::TokenMask;

/// Most steps take under a millisecond. One that takes longer than this is costly.
pub(super) const PATIENCE: Duration = Duration::from_millis(5);

/// llguidance's words for a place where no Token is allowed.
pub(super) const DEAD_END: &str = "NoExtensionBias";

const LONGEST_STEP: Duration = Duration::from_secs(2);

const STACK_BYTES: usize = 32 << 20;

/// Steps of costly grammars take turns, so that all of them together have at most one core.
static SLOW_LANE: Mutex<()> = Mutex::new(());

pub(crate) struct State {
    matcher: Matcher,
    vocabulary: usize,
    /// Whether other sequences have this state too, as they do a grammar's first.
    is_shared: bool,
    /// `None` once the text is complete.
    pub mask: Option<Arc<TokenMask>>,
    pub is_costly: bool,
}

/// A state that is being computed. Dropping it stops the work.
pub(super) struct Step {
    outcome: mpsc::Receiver<Result<State, String>>,
    /// When it got its turn.
    began: Arc<OnceLock<Instant>>,
    cancellation: Option<CancellationHandle>,
    /// Until when it is worth waiting for.
    pub due: Instant,
}

impl State {
    /// The step to a grammar's first state.
    pub(super) fn first(matcher: Matcher, vocabulary: usize) -> Step {
        Self { matcher, vocabulary, is_shared: false, mask: None, is_costly: false }.step(None)
    }

    /// The step over a Token that the mask allows.
    pub(super) fn after(&self, token: u32) -> Step {
        // Clones share a lexer, which grows with use.
        let matcher = if self.is_shared { self.matcher.deep_clone() } else { self.matcher.clone() };
        Self { matcher, mask: None, ..*self }.step(Some(token))
    }

    fn step(mut self, token: Option<u32>) -> Step {
        self.matcher = self.matcher.into_cancellable();
        let ((report, outcome), began) = (mpsc::channel(), Arc::<OnceLock<_>>::default());
        let due = Instant::now() + if self.is_costly { Duration::ZERO } else { PATIENCE };
        let step = Step {
            outcome,
            began: Arc::clone(&began),
            cancellation: self.matcher.cancellation_handle(),
            due,
        };
        // If no thread can start, the channel closes and says so.
        let _ = thread::Builder::new().name("grammar".into()).stack_size(STACK_BYTES).spawn(
            move || {
                let _turn = self.is_costly.then(|| SLOW_LANE.lock());
                let began = began.get_or_init(Instant::now);
                let next = self.advance(token);
                let _ = report
                    .send(next.map(|next| Self { is_costly: began.elapsed() > PATIENCE, ..next }));
            },
        );
        step
    }

    fn advance(mut self, token: Option<u32>) -> Result<Self, String> {
        let first_line =
            |error: &dyn ToString| error.to_string().lines().next().unwrap_or_default().to_owned();
        self.matcher.consume_tokens(token.as_slice()).map_err(|error| first_line(&error))?;
        self.mask = None;
        if !self.matcher.is_stopped() {
            let mut allowed = self.matcher.compute_mask().map_err(|error| first_line(&error))?;
            let may_end = self.matcher.is_accepting().map_err(|error| first_line(&error))?;
            if !may_end {
                // A Lark rule can take one as its own end, but it would end the whole Generation.
                let tokens = self.matcher.tok_env().map_err(|error| first_line(&error))?;
                tokens.tok_trie().eos_tokens().iter().for_each(|&end| allowed.disallow_token(end));
            }
            self.mask = TokenMask::new(allowed.as_slice(), self.vocabulary).map(Arc::new);
            if self.mask.is_none() && !may_end {
                return Err(DEAD_END.into());
            }
        }
        if let Some(error) = self.matcher.get_error() {
            return Err(first_line(&error));
        }
        Ok(Self { is_shared: token.is_none(), ..self })
    }
}

impl Step {
    /// The outcome, if that comes by the `deadline`. It is given only once.
    pub fn wait(&mut self, deadline: Instant) -> Option<Result<State, String>> {
        match self.outcome.recv_timeout(deadline.saturating_duration_since(Instant::now())) {
            Ok(outcome) => {
                self.cancellation = None;
                Some(outcome)
            }
            Err(RecvTimeoutError::Disconnected) => Some(Err("its thread failed".into())),
            Err(RecvTimeoutError::Timeout) => (self.began.get()?.elapsed() > LONGEST_STEP)
                .then(|| Err(format!("one Token takes it over {} s", LONGEST_STEP.as_secs()))),
        }
    }
}

impl Drop for Step {
    fn drop(&mut self) {
        self.cancellation.iter().for_each(CancellationHandle::cancel);
    }
}
