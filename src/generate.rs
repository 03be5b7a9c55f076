//! The coordinator: one thread that owns the Model and turns requests into Generations.

mod generation;
mod request;
mod sequence;
mod text;

use std::{
    sync::{Arc, mpsc},
    thread,
};

use tokio::sync::watch;

pub use self::{
    generation::{Event, FinishReason, Generation, Response},
    request::Request,
};
use self::{
    request::Rules,
    sequence::{Job, Sequence},
};
use crate::{
    error::{InferenceError, Result},
    model::{KvPool, Model},
    ops::{BLOCK_SIZE, Device},
};

/// How many requests may wait for their turn.
const QUEUE: usize = 256;

/// The most Tokens in one pass. This many rows already run at full speed, and their activations
/// stay in the CPU's cache.
const STEP_TOKENS: usize = 144;

/// How an [`Engine`] works. Start from the default and set fields.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The largest Max Tokens that a request may ask for. Default 512.
    pub max_tokens_limit: usize,
    /// Whether a Generation keeps a KV Cache. Without one, every step computes the whole sequence.
    pub kv_cache: bool,
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self { max_tokens_limit: 512, kv_cache: true }
    }
}

/// The Inference Engine: a handle to the thread that runs the Model. Clones share that thread, which
/// ends when the last handle is dropped and the accepted requests are done.
#[derive(Clone)]
pub struct Engine {
    jobs: mpsc::SyncSender<Job>,
    rules: Arc<Rules>,
    device: Device,
    /// Closes when the engine thread ends.
    alive: watch::Receiver<()>,
}

impl Engine {
    /// Moves `model` to a new thread and returns once that is ready.
    pub fn start(model: Model, options: EngineOptions) -> Result<Self> {
        if options.max_tokens_limit == 0 {
            return Err(InferenceError::invalid(
                "max_tokens_limit",
                "the limit must be at least 1",
            ));
        }
        let rules = Arc::new(Rules {
            tokenizer: Arc::clone(&model.tokenizer),
            limits: model.limits(),
            options: options.clone(),
        });
        let device = model.device();
        let (jobs, inbox) = mpsc::sync_channel(QUEUE);
        let (report, ready) = mpsc::channel();
        let (life, alive) = watch::channel(());
        thread::Builder::new().name("engine".into()).spawn(move || {
            let _life = life;
            match model.kv_pool(model.limits().context.div_ceil(BLOCK_SIZE)) {
                Ok(pool) => {
                    let _ = report.send(Ok(()));
                    Coordinator { model, pool, options }.run(&inbox);
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        ready.recv().unwrap_or_else(|_| Err(stopped()))?;
        Ok(Self { jobs, rules, device, alive })
    }

    /// Where the Model runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// Waits until the engine thread has died, which only a bug or a failed device causes. All
    /// requests fail from then on, so a server should exit.
    pub async fn failure(&self) -> InferenceError {
        let _ = self.alive.clone().changed().await;
        stopped()
    }

    /// Checks and encodes `request`, and queues it. Encoding a long Prompt takes milliseconds, so
    /// asynchronous callers should do this on a blocking thread.
    pub fn submit(&self, request: Request) -> Result<Generation> {
        let (job, generation) = Job::new(self.rules.check(request)?);
        match self.jobs.try_send(job) {
            Ok(()) => Ok(generation),
            Err(mpsc::TrySendError::Full(_)) => Err(InferenceError::Overloaded(format!(
                "{QUEUE} requests are already waiting: try again shortly"
            ))),
            Err(mpsc::TrySendError::Disconnected(_)) => Err(stopped()),
        }
    }

    /// Runs `request` and waits for the whole answer.
    pub fn generate(&self, request: Request) -> Result<Response> {
        futures::executor::block_on(self.submit(request)?.response())
    }
}

fn stopped() -> InferenceError {
    InferenceError::GenerationError("the Inference Engine has stopped".into())
}

struct Coordinator {
    model: Model,
    pool: KvPool,
    options: EngineOptions,
}

impl Coordinator {
    /// Serves one request at a time, first in, first out.
    fn run(mut self, inbox: &mpsc::Receiver<Job>) {
        for job in inbox {
            let mut sequence = Sequence::new(job, &self.model);
            while sequence.is_wanted() {
                if let Err(error) = self.step(&mut sequence) {
                    sequence.fail(error);
                }
            }
        }
    }

    /// Plan, forward, commit.
    fn step(&mut self, sequence: &mut Sequence) -> Result<()> {
        let known = sequence.tokens().len();
        if !self.pool.grow(&mut sequence.cache, known) {
            return Err(InferenceError::GenerationError("the KV Cache is full".into()));
        }
        let cached = sequence.cache.len();
        let count = (known - cached).min(STEP_TOKENS);
        let outputs = self.model.forward(&mut self.pool, &[sequence.span(count)])?;
        let forget = !self.options.kv_cache && cached + count == known;
        sequence.cache.commit(if forget { 0 } else { cached + count });
        outputs.into_iter().flatten().try_for_each(|output| sequence.advance(output, &self.model))
    }
}
