//! One thread that owns an Encoder and turns texts into vectors or scores.

mod options;
mod prepared;
mod request;
mod scheduler;
mod validate;

use std::ops::Deref;
use std::sync::{Arc, mpsc};

use futures::executor::block_on;

pub use self::options::EncoderOptions;
pub use self::prepared::PreparedTexts;
pub use self::request::EncodeRequest;
use self::scheduler::{ScheduledText, Scheduler, TextGroup};
use crate::error::{InferenceError, Result};
use crate::model::{Encoder, ModelKind, PoolingConfig};
use crate::ops::KvStore;
use crate::runtime::{EngineHandle, Load, ModelFacts, Permits, Seat, Tenant};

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
    handle: EngineHandle,
    inbox: mpsc::Sender<TextGroup>,
    config: Arc<PoolingConfig>,
}

impl Deref for EncoderEngine {
    type Target = EngineHandle;

    fn deref(&self) -> &EngineHandle {
        &self.handle
    }
}

impl EncoderEngine {
    /// Moves `encoder` to a new thread and returns once that thread is ready.
    pub fn start(encoder: Encoder, options: EncoderOptions) -> Result<Self> {
        let EncoderOptions { max_batch, max_queue, queue_timeout } = options;
        if max_batch == 0 {
            let message = "max_batch must be at least 1, not 0";
            return Err(InferenceError::invalid("max_batch", message));
        }
        let config = Arc::clone(&encoder.config);
        let facts = ModelFacts {
            device: encoder.device(),
            tokenizer: Arc::clone(&encoder.tokenizer),
            max_sequence_length: config.longest,
            vocabulary_size: encoder.vocabulary(),
        };
        let load = Load::new(Permits::new(max_batch.saturating_add(max_queue), queue_timeout), 0);
        let (scheduler, (sender, inbox)) =
            (Scheduler::new(max_batch, Arc::clone(&load)), mpsc::channel());
        let set_up = move || {
            let (store, seat) = (encoder.kv_store()?, encoder.seat());
            Ok(EncoderCore { encoder, store, inbox, scheduler, seat })
        };
        let handle = EngineHandle::spawn(facts, load, set_up, EncoderCore::run)?;
        Ok(Self { handle, inbox: sender, config })
    }

    /// As [`Engine::for_tenant`](crate::Engine::for_tenant).
    pub fn for_tenant(&self, tenant: &Tenant) -> Self {
        Self { handle: self.handle.for_tenant(tenant), ..self.clone() }
    }

    /// [`ModelKind::Embedder`] or [`ModelKind::Reranker`].
    pub fn kind(&self) -> ModelKind {
        self.config.kind
    }

    /// How many numbers a vector has.
    pub fn dimensions(&self) -> usize {
        self.config.dimensions
    }

    /// Checks and encodes `request`. Fails with [`InferenceError::Overloaded`] at once if the queue is
    /// full. Encoding many texts takes milliseconds, so asynchronous callers should do this on a
    /// blocking thread.
    pub fn prepare(&self, request: &EncodeRequest) -> Result<PreparedTexts> {
        let permit = self.admit()?;
        let inputs = validate::check(request, &self.handle, &self.config)?;
        let (group, answer) = TextGroup::new(inputs, request.dimensions, permit);
        Ok(PreparedTexts { inbox: self.inbox.clone(), group, answer })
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
}

/// The state of an encoder's engine thread.
struct EncoderCore {
    encoder: Encoder,
    store: Box<dyn KvStore>,
    inbox: mpsc::Receiver<TextGroup>,
    scheduler: Scheduler,
    seat: Seat,
}

impl EncoderCore {
    fn run(mut self) {
        loop {
            if self.scheduler.is_idle() {
                self.seat.rest();
                let Ok(group) = self.inbox.recv() else { return };
                self.scheduler.waiting.push(group);
            }
            self.seat.take_turn();
            self.scheduler.waiting.extend(self.inbox.try_iter());
            let pass = self.scheduler.plan(self.encoder.pass_rows());
            if !pass.is_empty() {
                self.execute(&pass);
            }
            self.scheduler.retire();
        }
    }

    fn execute(&mut self, pass: &[ScheduledText]) {
        let inputs: Vec<_> = pass.iter().map(|text| &text.input).collect();
        let outputs = match (self.encoder.run(&mut *self.store, &inputs, &mut self.seat), pass) {
            (Ok(outputs), _) => outputs,
            (Err(error), [text]) => {
                return self.scheduler.running[text.group].failure = Some(error);
            }
            // Each text is tried alone, so that only the requests at fault fail.
            (Err(_), _) => return pass.chunks(1).for_each(|one| self.execute(one)),
        };
        for (ScheduledText { group, index, input }, output) in pass.iter().zip(outputs) {
            let group = &mut self.scheduler.running[*group];
            if !output.iter().all(|value| value.is_finite()) {
                let cause =
                    format!("the output for text {index} is not finite: check the Model's weights");
                group.failure = Some(InferenceError::GenerationError(cause));
            }
            group.outputs[*index] = self.encoder.config.finish(output, group.dimensions);
            group.observer.iter().for_each(|observer| observer(input.ids.len()));
        }
    }
}
