//! The coordinator: one thread that owns the Model and turns requests into Generations.

mod generation;
mod options;
mod prefix;
mod request;
mod schedule;
mod sequence;
#[cfg(test)]
mod tests;
mod text;

use std::{
    sync::{Arc, mpsc},
    thread,
};

use tokio::sync::{Semaphore, watch};

pub use self::{
    generation::{Event, FinishReason, Generation, Response},
    options::EngineOptions,
    request::Request,
};
use self::{
    request::Rules,
    schedule::{Scheduler, Turn},
    sequence::{Job, Sequence},
};
use crate::{
    error::{InferenceError, Result},
    model::{BlockPool, Model, Output, Span},
    ops::{Attention, BLOCK_SIZE, Device},
};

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
}

impl Coordinator {
    fn new(model: Model, pool: BlockPool, options: &EngineOptions) -> Result<Self> {
        let storage = model.kv_storage(pool.free())?;
        Ok(Self { model, storage, scheduler: Scheduler::new(pool, options) })
    }

    fn run(mut self, inbox: mpsc::Receiver<Job>) {
        loop {
            if self.scheduler.is_idle() {
                let Ok(job) = inbox.recv() else { return };
                self.accept(job);
            }
            inbox.try_iter().for_each(|job| self.accept(job));
            self.step();
        }
    }

    fn accept(&mut self, job: Job) {
        self.scheduler.enqueue(Sequence::new(job, &self.model));
    }

    /// Plan, forward, commit.
    fn step(&mut self) {
        let turns = self.scheduler.plan();
        if !turns.is_empty() {
            self.run_turns(&turns);
        }
    }

    fn run_turns(&mut self, turns: &[Turn]) {
        let running = &self.scheduler.running;
        let spans: Vec<Span> =
            turns.iter().map(|turn| running[turn.index].span(turn.tokens)).collect();
        match (self.model.forward(&mut *self.storage, &spans), turns) {
            (Ok(outputs), _) => {
                turns.iter().zip(outputs).for_each(|(turn, outputs)| self.commit(*turn, outputs));
            }
            (Err(error), [turn]) => self.scheduler.running[turn.index].fail(error),
            // Nothing was committed, so each can try alone, and only those at fault fail.
            (Err(_), _) => turns.chunks(1).for_each(|turn| self.run_turns(turn)),
        }
    }

    fn commit(&mut self, turn: Turn, outputs: Vec<Output>) {
        let sequence = &mut self.scheduler.running[turn.index];
        let written = sequence.cache.len() + turn.tokens;
        match outputs.into_iter().try_for_each(|output| sequence.advance(output, &self.model)) {
            Ok(()) => self.scheduler.commit(turn.index, written),
            Err(error) => sequence.fail(error),
        }
    }
}
