//! The coordinator: one thread that owns the Model and turns requests into Generations.

mod batch;
mod copies;
mod draft;
mod generation;
mod ngram;
mod occupancy;
mod options;
mod prefix;
mod prepared;
mod report;
mod request;
mod rules;
mod sample;
mod schedule;
mod score;
mod sequence;
mod stop;
#[cfg(test)]
mod tests;
mod text;

use std::{
    sync::{
        Arc,
        mpsc::{self, RecvTimeoutError},
    },
    thread,
    time::Duration,
};

use tokio::sync::{Semaphore, watch};

pub use self::{
    batch::Batch,
    generation::{Event, FinishReason, Generation, Response},
    occupancy::Occupancy,
    options::{Drafts, EngineOptions},
    prepared::{Prepared, Progress},
    request::{Prompt, Request},
    score::Score,
};
use self::{
    copies::Copies,
    draft::Drafter,
    occupancy::Gauges,
    report::{Place, Report},
    rules::{Checked, Rules},
    schedule::{Scheduler, Turn},
    sequence::Sequence,
};
use crate::{
    error::{InferenceError, Result},
    model::{BlockPool, Model, Output, Span, Tokenizer},
    ops::{Attention, BLOCK_SIZE, Device, GpuMemory, Weights},
};

/// How long a new Engine waits for a request before it spends the time on building copies.
const IDLE_BEFORE_COPYING: Duration = Duration::from_millis(50);

/// The Inference Engine: a handle to the thread that runs the Model. Clones share that thread, which
/// ends when the last handle is dropped and the accepted requests are done.
#[derive(Clone)]
pub struct Engine {
    jobs: mpsc::Sender<Report>,
    /// One for each request that may be waiting or running. They bound `jobs`.
    places: Arc<Semaphore>,
    rules: Arc<Rules>,
    device: Device,
    gauges: Arc<Gauges>,
    gpu_memory: Option<GpuMemory>,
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
        let gauges = Arc::new(Gauges::default());
        let engine = Self {
            jobs,
            places: Arc::new(Semaphore::new(options.max_batch + options.max_queue)),
            rules: Arc::new(Rules::new(&model, &options, blocks * BLOCK_SIZE)),
            device: model.device(),
            gauges: Arc::clone(&gauges),
            gpu_memory: model.gpu_memory(),
            alive,
        };
        let (report, ready) = mpsc::channel();
        thread::Builder::new().name("engine".into()).spawn(move || {
            let _life = life;
            match Coordinator::new(model, BlockPool::new(blocks), &options, gauges) {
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

    /// The Model's Tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.rules.tokenizer
    }

    /// The longest Sequence Length that the Model and the KV pool both allow.
    pub fn max_sequence_length(&self) -> usize {
        self.rules.context()
    }

    /// The Model's Token ids lie below this.
    pub fn vocabulary_size(&self) -> usize {
        self.rules.limits.vocabulary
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
        let place = self.take_place()?;
        self.enqueue(self.rules.check(vec![request.prompt], request.settings)?.remove(0), place)
    }

    /// Runs `request` and waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Response> {
        futures::executor::block_on(self.submit(request)?.response())
    }

    fn places_taken(&self) -> usize {
        self.rules.options.max_batch + self.rules.options.max_queue
            - self.places.available_permits()
    }

    fn take_place(&self) -> Result<Place> {
        Arc::clone(&self.places).try_acquire_owned().map(Arc::new).map_err(|_| {
            let EngineOptions { max_batch, max_queue, .. } = self.rules.options;
            InferenceError::Overloaded(format!(
                "all {} places are taken (--max-batch plus --max-queue): try again shortly",
                max_batch + max_queue
            ))
        })
    }

    fn enqueue(&self, request: Checked, place: Place) -> Result<Generation> {
        let promise = self.gauges.promise(request.positions());
        let (job, generation) = Report::new(request, Some((place, promise)));
        self.jobs.send(job).map_err(|_| stopped())?;
        Ok(generation)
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
    copies: Copies,
}

impl Coordinator {
    fn new(
        mut model: Model,
        pool: BlockPool,
        options: &EngineOptions,
        gauges: Arc<Gauges>,
    ) -> Result<Self> {
        let kv_bytes = pool.free() * model.block_bytes();
        Ok(Self {
            storage: model.kv_storage(pool.free())?,
            copies: Copies::plan(&mut model, options, kv_bytes),
            scheduler: Scheduler::new(pool, options, gauges),
            model,
        })
    }

    fn run(mut self, inbox: mpsc::Receiver<Report>) {
        let mut patience = IDLE_BEFORE_COPYING;
        loop {
            if self.scheduler.is_idle() {
                let next = match self.copies.are_built() {
                    true => inbox.recv().map_err(RecvTimeoutError::from),
                    false => inbox.recv_timeout(patience),
                };
                patience = if next.is_ok() { IDLE_BEFORE_COPYING } else { Duration::ZERO };
                match next {
                    Ok(job) => self.accept(job),
                    Err(RecvTimeoutError::Timeout) => {}
                    Err(RecvTimeoutError::Disconnected) => return,
                }
            }
            inbox.try_iter().for_each(|job| self.accept(job));
            self.work();
        }
    }

    /// One piece of the copies if it is time for that, otherwise one step.
    fn work(&mut self) {
        if !self.copies.build_next(&mut self.model, &self.scheduler) {
            self.step();
        }
    }

    fn accept(&mut self, job: Report) {
        self.scheduler.enqueue(Sequence::new(job));
    }

    /// Plan, draft, forward, commit.
    fn step(&mut self) {
        let mut turns = self.scheduler.plan();
        if turns.is_empty() {
            return;
        }
        let (running, sources) = (&self.scheduler.running, self.copies.drafts());
        // A Prompt's rows already keep the arithmetic busy, and drafting would delay its first Token.
        if sources != Drafts::None && running.iter().all(Sequence::has_begun) {
            let storage = &mut *self.storage;
            Drafter { sources, model: &self.model, storage, running }.fill(&mut turns);
        }
        self.run_turns(&turns);
    }

    fn run_turns(&mut self, turns: &[Turn]) {
        let running = &self.scheduler.running;
        let span = |turn: &Turn| running[turn.index].span(turn.tokens, &turn.draft.tokens);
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
        match sequence.accept(outputs, &turn.draft.tokens, &self.model) {
            Ok(accepted) => {
                sequence.record.note(&turn.draft, accepted);
                let length = sequence.cache.len() + turn.tokens + accepted;
                self.scheduler.commit(turn.index, length);
            }
            Err(error) => sequence.fail(error),
        }
    }
}
