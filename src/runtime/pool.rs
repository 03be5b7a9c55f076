//! A fixed number of threads that tenants share.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use super::queue::{FairQueue, Ticket, USUAL_CREDIT};
use super::tenant::Tenant;
use crate::error::Result;

type Task = Box<dyn FnOnce() + Send>;

/// Runs tasks in the order of a [`FairQueue`], in which no tenant holds all the threads. The threads end
/// when the pool is dropped.
pub(crate) struct FairPool(Arc<Shared>);

struct Shared {
    state: Mutex<State>,
    changed: Condvar,
}

struct State {
    tasks: FairQueue<Task>,
    is_closed: bool,
}

impl FairPool {
    pub fn start(name: &str, threads: usize, stack_bytes: usize) -> Result<Self> {
        let state = State { tasks: FairQueue::new(threads, USUAL_CREDIT), is_closed: false };
        let pool = Self(Arc::new(Shared { state: Mutex::new(state), changed: Condvar::new() }));
        for _ in 0..threads {
            let shared = Arc::clone(&pool.0);
            let thread = thread::Builder::new().name(name.into()).stack_size(stack_bytes);
            thread.spawn(move || shared.work())?;
        }
        Ok(pool)
    }

    pub fn spawn(&self, tenant: &Tenant, task: impl FnOnce() + Send + 'static) {
        let ticket = Ticket { tenant: tenant.clone(), party: Some(tenant.clone()) };
        self.0.state().tasks.push(ticket, Box::new(task));
        self.0.changed.notify_one();
    }
}

impl Drop for FairPool {
    fn drop(&mut self) {
        self.0.state().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn state(&self) -> MutexGuard<'_, State> {
        self.state.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut state = self.state();
        while !state.is_closed {
            let Some((ticket, task)) = state.tasks.start_next() else {
                state = self.changed.wait(state).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            if !state.tasks.is_empty() {
                self.changed.notify_one();
            }
            drop(state);
            let start = Instant::now();
            // A task that panics drops its channels, which tells its caller.
            let _ = catch_unwind(AssertUnwindSafe(task));
            state = self.state();
            state.tasks.finish(&ticket, start.elapsed());
        }
    }
}

#[cfg(test)]
mod tests {
    use std::sync::{RwLock, mpsc};

    use super::*;

    #[test]
    fn tenants_with_endless_tasks_leave_a_thread_for_the_next() {
        let (pool, gate) =
            (FairPool::start("test", 4, 1 << 20).unwrap(), Arc::new(RwLock::new(())));
        let (closed, (report, started)) = (gate.write().unwrap(), mpsc::channel());
        for (name, threads) in [("a", 2), ("b", 1), ("c", 1)] {
            for _ in 0..5 {
                let (gate, report) = (Arc::clone(&gate), report.clone());
                pool.spawn(&Tenant::new(name, 1), move || {
                    report.send(name).unwrap();
                    drop(gate.read());
                });
            }
            assert_eq!(Vec::from_iter(started.iter().take(threads)), vec![name; threads]);
        }
        drop((closed, report));
        assert_eq!(started.iter().count(), 11);
    }
}
