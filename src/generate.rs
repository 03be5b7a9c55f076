//! The coordinator: one thread that owns the Model and turns requests into Generations.

mod draft;
mod generation;
mod ngram;
mod options;
mod prefix;
mod request;
mod schedule;
mod sequence;
#[cfg(test)]
mod tests;
mod text;

use std::{
    ops::Range,
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use tokio::sync::{Semaphore, watch};

use self::{
    draft::Drafter,
    request::Rules,
    schedule::{Scheduler, Turn},
    sequence::{Job, Sequence},
};
pub use self::{
    generation::{Event, FinishReason, Generation, Response},
    options::{Drafts, EngineOptions},
    request::Request,
};
use crate::{
    error::{InferenceError, Result},
    model::{BlockPool, Model, Output, Span},
    ops::{Attention, BLOCK_SIZE, Device, Weights},
};

/// How long a new Engine waits for a request before it spends the time on building copies.
const IDLE_BEFORE_COPYING: Duration = Duration::from_millis(50);

/// Tokens still to be generated at which building the copies first is the faster way.
const TOKENS_THAT_REPAY_COPIES: usize = 16;

/// The Inference Engine: a handle to the thread that runs the Model. Clones share that thread, which
/// ends when the last handle is dropped and the accepted requests are done.
#[derive(Clone)]
pub struct Engine {
    jobs: mpsc::Sender<Job>,
    /// One for each request that may be waiting or running. They bound `jobs`.
    places: Arc<Semaphore>,
    rules: Arc<Rules>,
    device: Device,
    /// Closes when the engine thread ends.
    alive: watch::Receiver<()>,
}

impl Engine {
    /// Moves `model` to a new thread and returns once that is ready.
    pub fn start(model: Model, options: EngineOptions) -> Result<Self> {
        options.check()?;
        let blocks = options.kv_blocks(&model)?;
        let (jobs, inbox) = mpsc::channel();
        let (life, alive) = watch::channel(());
        let engine = Self {
            jobs,
            places: Arc::new(Semaphore::new(options.max_batch + options.max_queue)),
            rules: Arc::new(Rules::new(&model, &options, blocks * BLOCK_SIZE)),
            device: model.device(),
            alive,
        };
        let (report, ready) = mpsc::channel();
        thread::Builder::new().name("engine".into()).spawn(move || {
            let _life = life;
            match Coordinator::new(model, BlockPool::new(blocks), &options) {
                Ok(coordinator) => {
                    let _ = report.send(Ok(()));
                    coordinator.run(inbox);
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        ready.recv().unwrap_or_else(|_| Err(stopped()))?;
        Ok(engine)
    }

    /// Where the Model runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Waits until the engine thread has died, which only a bug causes. All requests fail from then
    /// on, so a server should exit.
    pub async fn failure(&self) -> InferenceError {
        let _ = self.alive.clone().changed().await;
        stopped()
    }

    /// Checks and encodes `request`, and queues it. Fails with [`InferenceError::Overloaded`] at
    /// once if the queue is full. Encoding a long Prompt takes milliseconds, so asynchronous
    /// callers should do this on a blocking thread.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        request.check_without_model(&self.rules.options)?;
        let place = Arc::clone(&self.places).try_acquire_owned().map_err(|_| {
            let EngineOptions { max_batch, max_queue, .. } = self.rules.options;
            InferenceError::Overloaded(format!(
                "all {} places are taken (--max-batch plus --max-queue): try again shortly",
                max_batch + max_queue
            ))
        })?;
        let (job, generation) = Job::new(self.rules.check(request)?, Some(place));
        self.jobs.send(job).map_err(|_| stopped())?;
        Ok(generation)
    }

    /// Runs `request` and waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Response> {
        futures::executor::block_on(self.submit(request)?.response())
    }
}

fn stopped() -> InferenceError {
    InferenceError::GenerationError("the Inference Engine has stopped: restart it".into())
}

struct Coordinator {
    model: Model,
    /// The keys and values in the scheduler's blocks.
    storage: Box<dyn Attention>,
    scheduler: Scheduler,
    /// The pieces of the Model's int8 copies that are still to be built.
    unbuilt: Range<usize>,
    /// The sources of drafts now, and once those are built.
    drafts: Drafts,
    drafts_when_built: Drafts,
}

impl Coordinator {
    fn new(mut model: Model, pool: BlockPool, options: &EngineOptions) -> Result<Self> {
        let speculate = options.kv_cache && model.suits_speculation();
        let drafts = if speculate { options.drafts } else { Drafts::None };
        Ok(Self {
            storage: model.kv_storage(pool.free())?,
            unbuilt: model.missing_copies(drafts.by_model(), pool.free() * model.block_bytes()),
            scheduler: Scheduler::new(pool, options),
            drafts: drafts.without_model(),
            drafts_when_built: drafts,
            model,
        })
    }

    fn run(mut self, inbox: mpsc::Receiver<Job>) {
        let mut quiet = false;
        loop {
            let idle = self.scheduler.is_idle();
            let first = match (idle, self.unbuilt.is_empty()) {
                (true, true) => inbox.recv().map_err(RecvTimeoutError::from),
                (true, false) if !quiet => inbox.recv_timeout(IDLE_BEFORE_COPYING),
                _ => inbox.recv_timeout(Duration::ZERO),
            };
            if idle && matches!(first, Err(RecvTimeoutError::Disconnected)) {
                return;
            }
            quiet = idle && first.is_err();
            first.into_iter().chain(inbox.try_iter()).for_each(|job| self.accept(job));
            if !((quiet || self.copies_would_repay()) && self.build_copy()) {
                self.step();
            }
        }
    }

    /// Whether nobody is waiting for a first Token, and enough Tokens are to come.
    fn copies_would_repay(&self) -> bool {
        let running = self.scheduler.running.iter().filter(|sequence| sequence.is_wanted());
        self.scheduler.all_begun()
            && running.map(Sequence::remaining).sum::<usize>() >= TOKENS_THAT_REPAY_COPIES
    }

    /// Builds the next piece of the copies. False if none is left.
    fn build_copy(&mut self) -> bool {
        let Some(piece) = self.unbuilt.next() else { return false };
        if let Err(error) = self.model.build_copy(piece) {
            tracing::warn!("going on without int8 copies, which is slower: {error}");
            self.unbuilt = 0..0;
        } else if self.unbuilt.is_empty() {
            self.drafts = self.drafts_when_built;
        }
        true
    }

    fn accept(&mut self, job: Job) {
        self.scheduler.enqueue(Sequence::new(job, &self.model));
    }

    /// Plan, draft, forward, commit.
    fn step(&mut self) {
        let mut turns = self.scheduler.plan();
        if turns.is_empty() {
            return;
        }
        let running = &self.scheduler.running;
        // A Prompt's rows already keep the arithmetic busy, and drafting would delay its first Token.
        if self.drafts != Drafts::None && running.iter().all(Sequence::has_begun) {
            let storage = &mut *self.storage;
            Drafter { sources: self.drafts, model: &self.model, storage, running }.fill(&mut turns);
        }
        self.run_turns(&turns);
    }

    fn run_turns(&mut self, turns: &[Turn]) {
        let running = &self.scheduler.running;
        let span = |turn: &Turn| running[turn.index].span(turn.tokens, turn.drafts());
        let spans: Vec<Span> = turns.iter().map(span).collect();
        match (self.model.forward(&mut *self.storage, &spans, Weights::Exact), turns) {
            (Ok(outputs), _) => {
                turns.iter().zip(outputs).for_each(|(turn, outputs)| self.commit(turn, outputs));
            }
            (Err(error), [turn]) => self.scheduler.running[turn.index].fail(error),
            // Nothing was committed, so each can try alone, and only those at fault fail.
            (Err(_), _) => turns.chunks(1).for_each(|turn| self.run_turns(turn)),
        }
    }

    fn commit(&mut self, turn: &Turn, outputs: Vec<Output>) {
        let sequence = &mut self.scheduler.running[turn.index];
        match sequence.accept(outputs, turn.drafts(), &self.model) {
            Ok(accepted) => {
                sequence.record.note(turn.draft.as_ref(), accepted);
                let length = sequence.cache.len() + turn.tokens + accepted;
                self.scheduler.commit(turn.index, length);
            }
            Err(error) => sequence.fail(error),
        }
    }
}
