//! Turns at parsing and encoding, shared between tenants by the time that each has had.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use tokio::sync::oneshot;
use vllm_inferencer::{FairShares, Tenant};

/// Few, because a body takes many times its size until it is encoded.
pub const ENCODING_THREADS: usize = 2;

/// Larger bodies leave one thread to the others.
const LARGEST_QUICK: usize = 64 << 10;

/// In microseconds.
const CREDIT: usize = 100_000;

pub struct EncodingQueue(Mutex<State>);

struct State {
    /// In order of arrival.
    waiting: Vec<(Job, oneshot::Sender<EncodingTurn>)>,
    shares: FairShares,
    running: usize,
    running_large: usize,
}

struct Job {
    tenant: Tenant,
    is_large: bool,
}

/// Ends when it is dropped.
pub struct EncodingTurn {
    queue: Arc<EncodingQueue>,
    job: Job,
    since: Instant,
}

impl EncodingQueue {
    pub fn new() -> Arc<Self> {
        Arc::new(Self(Mutex::new(State {
            waiting: Vec::new(),
            shares: FairShares::new(CREDIT),
            running: 0,
            running_large: 0,
        })))
    }

    fn state(&self) -> MutexGuard<'_, State> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Asks for a turn for a body of so many `bytes`.
    pub fn turn(
        self: &Arc<Self>,
        tenant: &Tenant,
        bytes: usize,
    ) -> oneshot::Receiver<EncodingTurn> {
        let (grant, turn) = oneshot::channel();
        self.state()
            .waiting
            .push((Job { tenant: tenant.clone(), is_large: bytes > LARGEST_QUICK }, grant));
        self.dispatch();
        turn
    }

    fn dispatch(self: &Arc<Self>) {
        // The lock is free again by the time that a turn, which nobody may want any more, is dropped.
        let next = || self.state().start_next();
        while let Some((job, grant)) = next() {
            let _ =
                grant.send(EncodingTurn { queue: Arc::clone(self), job, since: Instant::now() });
        }
    }
}

impl State {
    fn start_next(&mut self) -> Option<(Job, oneshot::Sender<EncodingTurn>)> {
        (self.running < ENCODING_THREADS).then_some(())?;
        self.waiting.retain(|(_, grant)| !grant.is_closed());
        let may_start = |job: &Job| !job.is_large || self.running_large + 1 < ENCODING_THREADS;
        let jobs =
            self.waiting.iter().map(|(job, _)| job).enumerate().filter(|(_, job)| may_start(job));
        let (at, _) = jobs.min_by_key(|(_, job)| self.shares.served(&job.tenant))?;
        let next = self.waiting.remove(at);
        self.running += 1;
        self.running_large += usize::from(next.0.is_large);
        Some(next)
    }
}

impl Drop for EncodingTurn {
    fn drop(&mut self) {
        let mut state = self.queue.state();
        state.shares.charge(&self.job.tenant, 1 + self.since.elapsed().as_micros() as usize);
        state.running -= 1;
        state.running_large -= usize::from(self.job.is_large);
        drop(state);
        self.queue.dispatch();
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_small_body_never_waits_for_large_ones_and_another_tenants_goes_next() {
        let (queue, [a, b]) = (EncodingQueue::new(), ["a", "b"].map(|name| Tenant::new(name, 1)));
        let [mut first, mut second, mut other] =
            [&a, &a, &b].map(|tenant| queue.turn(tenant, 1 << 20));
        assert!(queue.turn(&a, 100).try_recv().is_ok() && other.try_recv().is_err());
        drop(first.try_recv().unwrap());
        assert!(second.try_recv().is_err());
        drop(other.try_recv().unwrap());
        assert!(second.try_recv().is_ok());
    }
}
