//! One thread that owns an Encoder and turns texts into vectors or scores.

mod options;
mod prepared;
mod request;
mod scheduler;
mod validate;

use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, mpsc};
use std::thread;
use std::time::Instant;

use futures::executor::block_on;
use tokio::sync::watch;

pub use self::options::EncoderOptions;
pub use self::prepared::PreparedTexts;
use self::prepared::stopped;
pub use self::request::EncodeRequest;
use self::scheduler::{Job, Scheduled, Scheduler};
use self::validate::Validator;
use crate::error::{InferenceError, Result};
use crate::model::{Encoder, ModelKind};
use crate::ops::{Device, KvStore};
use crate::runtime::Seat;
use crate::runtime::{Places, Tenant};
use crate::text::Tokenizer;

/// A handle to the thread that runs an [`Encoder`]. Clones share that thread, which ends when the last
/// handle is dropped and the accepted requests are done.
///
/// With the tuned CPU kernels, a text's vector is the same bits whatever it runs beside.
///
/// ```
/// use vllm_inferencer::{EncoderEngine, EncoderOptions, ModelLoader};
///
/// let encoder = ModelLoader::new("sentence-transformers/all-MiniLM-L6-v2").load_encoder()?;
/// let engine = EncoderEngine::start(encoder, EncoderOptions::default())?;
/// let vectors = engine.embed(["A cat sleeps.", "Rates rose."])?;
/// assert_eq!(vectors[1].len(), 384);
/// # Ok::<(), vllm_inferencer::InferenceError>(())
/// ```
#[derive(Clone)]
pub struct EncoderEngine {
    jobs: mpsc::Sender<Job>,
    validator: Arc<Validator>,
    device: Device,
    places: Arc<Places>,
    tenant: Tenant,
    running: Arc<AtomicUsize>,
    /// Closes when the thread ends.
    alive: watch::Receiver<()>,
}

impl EncoderEngine {
    /// Moves `encoder` to a new thread and returns once that is ready.
    pub fn start(encoder: Encoder, options: EncoderOptions) -> Result<Self> {
        if options.max_batch == 0 {
            return Err(InferenceError::invalid(
                "max_batch",
                "max_batch must be at least 1, not 0",
            ));
        }
        let (tokenizer, recipe) = (Arc::clone(encoder.tokenizer()), Arc::clone(&encoder.config));
        let ((jobs, inbox), (life, alive)) = (mpsc::channel(), watch::channel(()));
        let engine = Self {
            jobs,
            validator: Arc::new(Validator { tokenizer, recipe, vocabulary: encoder.vocabulary() }),
            device: encoder.device(),
            places: Places::new(options.max_batch.saturating_add(options.max_queue)),
            tenant: Tenant::default(),
            running: Arc::default(),
            alive,
        };
        let ((report, ready), running) = (mpsc::channel(), Arc::clone(&engine.running));
        thread::Builder::new().name("encoder".into()).spawn(move || {
            let _life = life;
            match encoder.kv_store() {
                Ok(store) => {
                    let _ = report.send(Ok(()));
                    let (seat, scheduler) = (encoder.seat(), Scheduler::new(options));
                    Worker { encoder, store, seat, scheduler }.run(&inbox, &running);
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        ready.recv().unwrap_or_else(|_| Err(stopped())).map(|()| engine)
    }

    /// As [`Engine::for_tenant`](crate::Engine::for_tenant).
    pub fn for_tenant(&self, tenant: &Tenant) -> Self {
        Self { tenant: tenant.clone(), ..self.clone() }
    }

    /// [`ModelKind::Embedder`] or [`ModelKind::Reranker`].
    pub fn kind(&self) -> ModelKind {
        self.validator.recipe.kind
    }

    /// Where the Encoder runs.
    pub fn device(&self) -> Device {
        self.device
    }

    /// The Encoder's Tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.validator.tokenizer
    }

    /// The most Tokens in a text or a pair, special ones included.
    pub fn max_sequence_length(&self) -> usize {
        self.validator.recipe.longest
    }

    /// The Encoder's Token ids lie below this.
    pub fn vocabulary_size(&self) -> usize {
        self.validator.vocabulary
    }

    /// How many numbers a vector has.
    pub fn dimensions(&self) -> usize {
        self.validator.recipe.dimensions
    }

    /// How many requests have a place but have not started, and how many have. This never waits.
    pub fn occupancy(&self) -> (usize, usize) {
        let taken = self.places.taken();
        let running = self.running.load(Relaxed).min(taken);
        (taken - running, running)
    }

    /// As [`Engine::failure`](crate::Engine::failure).
    pub async fn failure(&self) -> InferenceError {
        let _ = self.alive.clone().changed().await;
        stopped()
    }

    /// Checks and encodes `request`. Fails with [`InferenceError::Overloaded`] at once if the queue is
    /// full. Encoding many texts takes milliseconds, so asynchronous callers should do this on a
    /// blocking thread.
    pub fn prepare(&self, request: &EncodeRequest) -> Result<PreparedTexts> {
        let (arrived, place) = (Instant::now(), self.places.take(&self.tenant)?);
        let inputs = self.validator.check(request)?;
        Ok(PreparedTexts {
            jobs: self.jobs.clone(),
            place,
            tenant: self.tenant.clone(),
            arrived,
            outputs: vec![Vec::new(); inputs.len()],
            inputs,
            dimensions: request.dimensions,
            observer: None,
        })
    }

    /// Runs `request` and waits for a vector for each of its inputs.
    pub fn encode(&self, request: &EncodeRequest) -> Result<Vec<Vec<f32>>> {
        block_on(self.prepare(request)?.start())
    }

    /// A vector for each of the `texts`.
    pub fn embed(
        &self,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Vec<Vec<f32>>> {
        self.encode(&EncodeRequest::embed(texts))
    }

    /// A score for each of the `documents`, in their order. The higher, the better it answers the `query`.
    pub fn rerank(
        &self,
        query: &str,
        documents: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Vec<f32>> {
        Ok(self.encode(&EncodeRequest::rerank(query, documents))?.concat())
    }
}

struct Worker {
    encoder: Encoder,
    store: Box<dyn KvStore>,
    seat: Seat,
    scheduler: Scheduler,
}

impl Worker {
    fn run(mut self, inbox: &mpsc::Receiver<Job>, running: &AtomicUsize) {
        loop {
            if self.scheduler.is_idle() {
                self.seat.rest();
                let Ok(job) = inbox.recv() else { return };
                self.scheduler.waiting.push(job);
            }
            self.seat.take_turn();
            self.scheduler.waiting.extend(inbox.try_iter());
            let pass = self.scheduler.plan(self.encoder.pass_rows());
            running.store(self.scheduler.running.len(), Relaxed);
            if !pass.is_empty() {
                self.execute(&pass);
            }
            self.scheduler.retire();
            running.store(self.scheduler.running.len(), Relaxed);
        }
    }

    fn execute(&mut self, pass: &[Scheduled]) {
        let inputs: Vec<_> = pass.iter().map(|(.., input)| input).collect();
        let outputs = match (self.encoder.run(&mut *self.store, &inputs, &mut self.seat), pass) {
            (Ok(outputs), _) => outputs,
            (Err(error), [(job, ..)]) => return self.scheduler.running[*job].failure = Some(error),
            // Each tries alone, so that only those at fault fail.
            (Err(_), _) => return pass.chunks(1).for_each(|one| self.execute(one)),
        };
        for ((job, index, input), output) in pass.iter().zip(outputs) {
            let job = &mut self.scheduler.running[*job];
            if !output.iter().all(|value| value.is_finite()) {
                let cause =
                    format!("the output for text {index} is not finite: check the Model's weights");
                job.failure = Some(InferenceError::GenerationError(cause));
            }
            job.outputs[*index] = self.encoder.config.finish(output, job.dimensions);
            job.observer.iter().for_each(|observer| observer(input.ids.len()));
        }
    }
}
