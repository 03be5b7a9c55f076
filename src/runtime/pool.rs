//! A fixed number of threads that tenants share.

use std::collections::{HashMap, VecDeque};
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::sync::{Arc, Condvar, Mutex, MutexGuard, PoisonError};
use std::thread;
use std::time::Instant;

use super::shares::FairShares;
use super::tenant::Tenant;
use crate::error::Result;

/// How many microseconds of work a newcomer is ahead of the busiest tenant.
const CREDIT: usize = 100_000;

type Task = Box<dyn FnOnce() + Send>;

/// Runs the oldest task of the tenant that has had the least time. A tenant starts a task only while it
/// has fewer threads than are idle, so no tenant holds them all. The threads end when the pool is dropped.
pub(crate) struct FairPool(Arc<Shared>);

struct Shared {
    queue: Mutex<Queue>,
    changed: Condvar,
}

struct Queue {
    waiting: VecDeque<(Tenant, Task)>,
    /// How many threads each tenant has.
    running: HashMap<Tenant, usize>,
    idle: usize,
    shares: FairShares,
    is_closed: bool,
}

impl FairPool {
    pub fn start(name: &str, threads: usize, stack_bytes: usize) -> Result<Self> {
        let queue = Mutex::new(Queue {
            waiting: VecDeque::new(),
            running: HashMap::new(),
            idle: threads,
            shares: FairShares::new(CREDIT),
            is_closed: false,
        });
        let pool = Self(Arc::new(Shared { queue, changed: Condvar::new() }));
        for _ in 0..threads {
            let shared = Arc::clone(&pool.0);
            let thread = thread::Builder::new().name(name.into()).stack_size(stack_bytes);
            thread.spawn(move || shared.work())?;
        }
        Ok(pool)
    }

    pub fn spawn(&self, tenant: &Tenant, task: impl FnOnce() + Send + 'static) {
        self.0.queue().waiting.push_back((tenant.clone(), Box::new(task)));
        self.0.changed.notify_one();
    }
}

impl Drop for FairPool {
    fn drop(&mut self) {
        self.0.queue().is_closed = true;
        self.0.changed.notify_all();
    }
}

impl Shared {
    fn queue(&self) -> MutexGuard<'_, Queue> {
        self.queue.lock().unwrap_or_else(PoisonError::into_inner)
    }

    fn work(&self) {
        let mut queue = self.queue();
        while !queue.is_closed {
            let Some((tenant, task)) = queue.start_next() else {
                queue = self.changed.wait(queue).unwrap_or_else(PoisonError::into_inner);
                continue;
            };
            if !queue.waiting.is_empty() {
                self.changed.notify_one();
            }
            drop(queue);
            let start = Instant::now();
            // A task that panics drops its channels, which tells its caller.
            let _ = catch_unwind(AssertUnwindSafe(task));
            queue = self.queue();
            queue.idle += 1;
            queue.running.entry(tenant.clone()).and_modify(|threads| *threads -= 1);
            queue.shares.charge(&tenant, 1 + start.elapsed().as_micros() as usize);
        }
    }
}

impl Queue {
    fn start_next(&mut self) -> Option<(Tenant, Task)> {
        let may_start = |tenant| self.running.get(tenant).is_none_or(|&held| held < self.idle);
        let tenants = self.waiting.iter().map(|(tenant, _)| tenant).enumerate();
        let eligible = tenants.filter(|&(_, tenant)| may_start(tenant));
        let (next, _) = eligible.min_by_key(|(_, tenant)| self.shares.served(tenant))?;
        let (tenant, task) = self.waiting.remove(next)?;
        *self.running.entry(tenant.clone()).or_default() += 1;
        self.idle -= 1;
        Some((tenant, task))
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
