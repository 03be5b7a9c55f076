//! A fair queue whose callers wait for a turn and then do the work themselves.

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::{Duration, Instant};

use futures::executor::block_on;
use tokio::sync::oneshot;

use super::queue::{FairQueue, Ticket, USUAL_CREDIT};
use super::tenant::Tenant;

/// Limits how many callers work at once, and shares the time between tenants by their weights.
pub struct Turns(Mutex<FairQueue<oneshot::Sender<Turn>>>);

/// The right to work, until the turn is dropped.
pub struct Turn {
    turns: Arc<Turns>,
    ticket: Ticket,
    since: Instant,
}

/// One turn at a time and no credit, as Models that share threads need.
impl Default for Turns {
    fn default() -> Self {
        Self(Mutex::new(FairQueue::new(1, Duration::ZERO)))
    }
}

impl Turns {
    /// Up to `slots` turns at a time.
    pub fn new(slots: usize) -> Arc<Self> {
        Arc::new(Self(Mutex::new(FairQueue::new(slots, USUAL_CREDIT))))
    }

    fn queue(&self) -> MutexGuard<'_, FairQueue<oneshot::Sender<Turn>>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Joins the queue at once. Long turns never hold all the slots, so a short turn does not wait for them.
    pub fn ask(self: &Arc<Self>, tenant: &Tenant, is_long: bool) -> oneshot::Receiver<Turn> {
        let (grant, turn) = oneshot::channel();
        let ticket = Ticket { tenant: tenant.clone(), party: is_long.then(Tenant::default) };
        self.queue().push(ticket, grant);
        self.dispatch();
        turn
    }

    fn dispatch(self: &Arc<Self>) {
        // The lock must be free at `send`, which drops the turn if the caller has just left.
        let next = || {
            let mut queue = self.queue();
            queue.retain(|grant| !grant.is_closed());
            queue.start_next()
        };
        while let Some((ticket, grant)) = next() {
            let _ = grant.send(Turn { turns: Arc::clone(self), ticket, since: Instant::now() });
        }
    }

    pub(crate) fn seat(self: &Arc<Self>) -> Seat {
        static SEATS: AtomicUsize = AtomicUsize::new(0);
        let owner = Tenant::new(&SEATS.fetch_add(1, Relaxed).to_string(), 1);
        Seat { turns: Arc::clone(self), owner, turn: None }
    }
}

impl Drop for Turn {
    fn drop(&mut self) {
        self.turns.queue().finish(&self.ticket, self.since.elapsed());
        self.turns.dispatch();
    }
}

/// An engine thread's claim on [`Turns`]. Busy seats get equal shares of the time.
pub(crate) struct Seat {
    turns: Arc<Turns>,
    owner: Tenant,
    turn: Option<Turn>,
}

impl Seat {
    /// Blocks until this seat has the turn. A seat that has the turn yields only to one that has used less time.
    pub fn take_turn(&mut self) {
        let next = self.turns.ask(&self.owner, false);
        self.rest();
        self.turn = block_on(next).ok();
    }

    /// Gives the turn up. Call this before any wait.
    pub fn rest(&mut self) {
        self.turn = None;
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_short_turn_never_waits_for_long_ones_and_another_tenants_goes_next() {
        let (turns, [a, b]) = (Turns::new(2), ["a", "b"].map(|name| Tenant::new(name, 1)));
        let [mut first, mut second, mut other] = [&a, &a, &b].map(|tenant| turns.ask(tenant, true));
        assert!(turns.ask(&a, false).try_recv().is_ok() && other.try_recv().is_err());
        drop(first.try_recv().unwrap());
        assert!(second.try_recv().is_err());
        drop(other.try_recv().unwrap());
        assert!(second.try_recv().is_ok());
    }

    #[test]
    fn a_seat_keeps_the_turn_from_a_rival_that_has_used_more_time_until_it_rests() {
        let (turns, rival) = (Arc::<Turns>::default(), Tenant::new("rival", 1));
        let mut seat = turns.seat();
        let mut long = turns.ask(&rival, false).try_recv().unwrap();
        long.since -= Duration::from_secs(10);
        drop(long);
        seat.take_turn();
        let mut wanted = turns.ask(&rival, false);
        seat.take_turn();
        assert!(wanted.try_recv().is_err());
        seat.rest();
        assert!(wanted.try_recv().is_ok());
    }
}
