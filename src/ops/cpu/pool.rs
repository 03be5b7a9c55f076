//! The thread pool of the tuned CPU kernels.
//!
//! A decode step is about 60 parallel regions of 10 to 300 µs, too short to wake a sleeping thread
//! for each. So workers spin briefly between regions and sleep when none follows. The caller works
//! too, and never waits for a worker that has not started: the HTTP threads share these cores.

use std::panic::{AssertUnwindSafe, catch_unwind};
use std::ptr;
use std::sync::atomic::Ordering::*;
use std::sync::atomic::{AtomicBool, AtomicPtr, AtomicUsize};
use std::sync::{Arc, Mutex, OnceLock, PoisonError};
use std::thread::{self, JoinHandle};
use std::time::{Duration, Instant};

use super::shared::Shared;
use crate::error::Remedy::ThreadCount;
use crate::error::{InferenceError, Result};

const SPIN_BEFORE_SLEEP: Duration = Duration::from_micros(500);

pub(super) struct Pool {
    board: Arc<Board>,
    workers: Vec<JoinHandle<()>>,
    /// Held for the length of a region.
    turn: Mutex<()>,
}

#[derive(Default)]
struct Board {
    /// The open region, or null. The lifetime is erased; `Pool::run` upholds it.
    region: AtomicPtr<Region<'static>>,
    /// How many regions have been opened.
    opened: AtomicUsize,
    /// Workers that may be looking at `region`.
    inside: AtomicUsize,
    /// The next unclaimed task of each thread's share.
    cursors: Vec<Cursor>,
    panicked: AtomicBool,
    stop: AtomicBool,
}

#[derive(Default)]
#[repr(align(128))]
struct Cursor(AtomicUsize);

struct Region<'a> {
    tasks: usize,
    body: &'a (dyn Fn(usize) + Sync),
}

impl Pool {
    pub fn new(threads: usize) -> Result<Self> {
        let cursors = (0..threads).map(|_| Cursor::default()).collect();
        let board = Arc::new(Board { cursors, ..Board::default() });
        let mut pool = Self { board, workers: Vec::new(), turn: Mutex::default() };
        for me in 1..threads {
            let board = Arc::clone(&pool.board);
            let worker =
                thread::Builder::new().name("kernels".into()).spawn(move || board.serve(me));
            pool.workers.push(worker.map_err(|error| {
                InferenceError::ModelLoadingError(format!(
                    "cannot start {threads} threads ({error}): lower {ThreadCount}"
                ))
            })?);
        }
        Ok(pool)
    }

    pub fn threads(&self) -> usize {
        self.workers.len() + 1
    }

    /// Calls `body` once for each task. A thread runs its own share in ascending order, so that it
    /// streams through memory, and then steals from other threads. `body` must not use the pool.
    pub fn run(&self, tasks: usize, body: impl Fn(usize) + Sync) {
        if tasks <= 1 || self.workers.is_empty() {
            return (0..tasks).for_each(body);
        }
        let _turn = self.turn.lock().unwrap_or_else(PoisonError::into_inner);
        let board = &*self.board;
        let region = Region { tasks, body: &body };
        for (share, cursor) in board.cursors.iter().enumerate() {
            cursor.0.store(share * tasks / self.threads(), Relaxed);
        }
        board.region.store(ptr::from_ref(&region).cast_mut().cast(), SeqCst);
        board.opened.fetch_add(1, SeqCst);
        self.wake();

        board.work(&region, 0);

        board.region.store(ptr::null_mut(), SeqCst);
        let mut spins = 0;
        while board.inside.load(SeqCst) != 0 {
            relax(&mut spins);
        }
        assert!(!board.panicked.swap(false, SeqCst), "a kernel panicked");
    }

    /// [`Self::run`] for tasks that can fail. Returns one of the errors.
    pub fn try_run(&self, tasks: usize, body: impl Fn(usize) -> Result<()> + Sync) -> Result<()> {
        self.try_for_chunks(&mut vec![(); tasks], 1, |task, _| body(task))
    }

    /// Calls `body` with the index and contents of each `size`-element chunk of `items`.
    pub fn for_chunks<T: Send + Sync>(
        &self,
        items: &mut [T],
        size: usize,
        body: impl Fn(usize, &mut [T]) + Sync,
    ) {
        let length = items.len();
        let items = Shared::new(items);
        self.run(length.div_ceil(size), |chunk| {
            // SAFETY: each task runs once, and the chunks do not overlap.
            body(chunk, unsafe { items.get_mut(chunk * size, size.min(length - chunk * size)) });
        });
    }

    /// [`Self::for_chunks`] for tasks that can fail. Returns one of the errors.
    pub fn try_for_chunks<T: Send + Sync>(
        &self,
        items: &mut [T],
        size: usize,
        body: impl Fn(usize, &mut [T]) -> Result<()> + Sync,
    ) -> Result<()> {
        let failure = OnceLock::new();
        self.for_chunks(items, size, |index, chunk| {
            if let Err(error) = body(index, chunk) {
                failure.get_or_init(|| error);
            }
        });
        failure.into_inner().map_or(Ok(()), Err)
    }

    fn wake(&self) {
        self.workers.iter().for_each(|worker| worker.thread().unpark());
    }
}

impl Drop for Pool {
    fn drop(&mut self) {
        self.board.stop.store(true, SeqCst);
        self.wake();
        for worker in self.workers.drain(..) {
            let _ = worker.join();
        }
    }
}

impl Board {
    fn serve(&self, me: usize) {
        let mut seen = 0;
        while self.wait(&mut seen) {
            self.inside.fetch_add(1, SeqCst);
            // SAFETY: `run` clears the pointer and then waits for `inside` to reach zero before its
            // region goes out of scope, so a region seen from in here is alive.
            if let Some(region) = unsafe { self.region.load(SeqCst).as_ref() } {
                self.work(region, me);
            }
            self.inside.fetch_sub(1, SeqCst);
        }
    }

    /// Waits for a region newer than `seen`. False when the pool is closing.
    fn wait(&self, seen: &mut usize) -> bool {
        let idle_since = Instant::now();
        let mut spins = 0;
        while !self.stop.load(SeqCst) {
            let opened = self.opened.load(SeqCst);
            if opened != *seen {
                *seen = opened;
                return true;
            }
            if relax(&mut spins) && idle_since.elapsed() > SPIN_BEFORE_SLEEP {
                thread::park();
            }
        }
        false
    }

    fn work(&self, region: &Region, me: usize) {
        let threads = self.cursors.len();
        let claim_all = || {
            for share in (me..threads).chain(0..me) {
                let end = (share + 1) * region.tasks / threads;
                let claim = || Some(self.cursors[share].0.fetch_add(1, Relaxed));
                std::iter::from_fn(claim).take_while(|&task| task < end).for_each(region.body);
            }
        };
        if catch_unwind(AssertUnwindSafe(claim_all)).is_err() {
            self.panicked.store(true, SeqCst);
        }
    }
}

/// One step of a busy wait. Every 512th step yields the core and returns true.
fn relax(spins: &mut usize) -> bool {
    *spins += 1;
    let offer = spins.is_multiple_of(512);
    if offer {
        thread::yield_now();
    } else {
        std::hint::spin_loop();
    }
    offer
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_task_runs_exactly_once() {
        for threads in [1, 2, 5] {
            let pool = Pool::new(threads).unwrap();
            for tasks in (0..40).cycle().take(2000) {
                let mut runs = vec![0; tasks];
                pool.for_chunks(&mut runs, 1, |_, run| run[0] += 1);
                assert_eq!(runs, vec![1; tasks]);
            }
        }
    }

    #[test]
    fn a_panic_reaches_the_caller_and_leaves_the_pool_usable() {
        let pool = Pool::new(3).unwrap();
        let outcome = catch_unwind(AssertUnwindSafe(|| pool.run(9, |task| assert_ne!(task, 7))));
        assert!(outcome.is_err());
        let total = AtomicUsize::new(0);
        pool.run(9, |task| _ = total.fetch_add(task, SeqCst));
        assert_eq!(total.into_inner(), 36);
    }
}
