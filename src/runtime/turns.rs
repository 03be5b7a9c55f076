//! Models that share threads take turns on them, and each gets an equal share of the time.
//!
//! This is start-time fair queuing: the next turn goes to whoever has had the least time.

use std::collections::BTreeSet;
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

#[derive(Default)]
pub(crate) struct Turns {
    state: Mutex<State>,
    changed: Condvar,
}

#[derive(Default)]
struct State {
    is_taken: bool,
    /// The time that each has had, and its number.
    waiting: BTreeSet<(Duration, usize)>,
    /// The time that the latest to start had had. Nobody saves up beyond that by being idle.
    clock: Duration,
    seats: usize,
}

impl Turns {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn seat(self: &Arc<Self>) -> Seat {
        let mut state = self.state();
        state.seats += 1;
        Seat { turns: Arc::clone(self), number: state.seats, used: Duration::ZERO, since: None }
    }
}

/// One thread's place among the [`Turns`].
pub(crate) struct Seat {
    turns: Arc<Turns>,
    number: usize,
    used: Duration,
    /// While it has the turn.
    since: Option<Instant>,
}

impl Seat {
    /// Waits for the turn. One that it has, it keeps unless somebody waits who has had less time.
    pub fn take_turn(&mut self) {
        let (mut state, changed) = (self.turns.state(), &self.turns.changed);
        match self.since {
            Some(since) => (self.used, state.is_taken) = (self.used + since.elapsed(), false),
            None => self.used = self.used.max(state.clock),
        }
        let me = (self.used, self.number);
        state.waiting.insert(me);
        if state.waiting.first() != Some(&me) {
            changed.notify_all();
        }
        let must_wait = |state: &mut State| state.is_taken || state.waiting.first() != Some(&me);
        let mut state =
            changed.wait_while(state, must_wait).unwrap_or_else(PoisonError::into_inner);
        state.waiting.remove(&me);
        (state.is_taken, state.clock) = (true, state.clock.max(self.used));
        self.since = Some(Instant::now());
    }

    /// Gives the turn up. It must come before any wait.
    pub fn rest(&mut self) {
        if let Some(since) = self.since.take() {
            self.used += since.elapsed();
            self.turns.state().is_taken = false;
            self.turns.changed.notify_all();
        }
    }
}

impl Drop for Seat {
    fn drop(&mut self) {
        self.rest();
    }
}

#[cfg(test)]
mod tests {
    use std::sync::mpsc;
    use std::thread;

    use super::*;

    const HOUR: Duration = Duration::from_secs(3600);

    /// Who works when, if the `busy` one has the turn and the `other` comes for three steps.
    fn order(mut busy: Seat, mut other: Seat) -> Vec<&'static str> {
        let (log, order) = mpsc::channel();
        thread::scope(|scope| {
            scope.spawn(|| {
                for _ in 0..3 {
                    other.take_turn();
                    log.send("other").unwrap();
                }
                other.rest();
            });
            while busy.turns.state().waiting.is_empty() {
                thread::yield_now();
            }
            busy.take_turn();
            log.send("busy").unwrap();
            busy.rest();
        });
        order.try_iter().collect()
    }

    #[test]
    fn whoever_has_had_less_time_goes_first_and_keeps_the_turn() {
        let turns = Arc::<Turns>::default();
        let (mut busy, other) = (turns.seat(), turns.seat());
        busy.take_turn();
        busy.used = HOUR;
        assert_eq!(order(busy, other), ["other", "other", "other", "busy"]);

        let (mut busy, mut other) = (turns.seat(), turns.seat());
        other.used = 3 * HOUR;
        busy.take_turn();
        assert_eq!(order(busy, other), ["busy", "other", "other", "other"]);
    }

    #[test]
    fn idle_time_is_not_saved_up() {
        let turns = Arc::<Turns>::default();
        let (mut busy, mut idle) = (turns.seat(), turns.seat());
        busy.used = HOUR;
        busy.take_turn();
        busy.rest();
        idle.take_turn();
        assert!(idle.used >= HOUR);
    }
}
