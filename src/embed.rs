//! One thread that owns an Encoder and turns texts into vectors, scores or labels.

mod blocks;
mod classification;
mod group;
mod messages;
mod options;
mod prepared;
mod request;
mod scheduler;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod validate;

use std::ops::Deref;
use std::sync::{Arc, mpsc};

use futures::executor::block_on;

use self::blocks::BlockPool;
pub use self::classification::Classification;
use self::group::{PlacedText, RunningLong, TextGroup};
pub use self::options::EncoderOptions;
pub use self::prepared::PreparedTexts;
pub use self::request::EncodeRequest;
use self::scheduler::{Scheduler, Work};
use crate::error::{InferenceError, Result};
use crate::model::{Encoder, ModelKind, PoolingConfig, ProblemType};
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
            max_sequence_length: config.input.longest,
            vocabulary_size: encoder.vocabulary(),
        };
        let load = Load::new(Permits::new(max_batch.saturating_add(max_queue), queue_timeout), 0);
        let pool = BlockPool::new(encoder.kv_needs(), encoder.pass_rows(), config.input.longest);
        let blocks = pool.capacity;
        let (scheduler, (sender, inbox)) =
            (Scheduler::new(pool, max_batch, Arc::clone(&load)), mpsc::channel());
        let set_up = move || {
            let (store, seat) = (encoder.kv_store(blocks)?, encoder.seat());
            Ok(EncoderCore { encoder, store, inbox, scheduler, seat })
        };
        let handle = EngineHandle::spawn(facts, load, set_up, EncoderCore::run)?;
        Ok(Self { handle, inbox: sender, config })
    }

    /// As [`Engine::for_tenant`](crate::Engine::for_tenant).
    pub fn for_tenant(&self, tenant: &Tenant) -> Self {
        Self { handle: self.handle.for_tenant(tenant), ..self.clone() }
    }

    /// Never [`ModelKind::Generator`].
    pub fn kind(&self) -> ModelKind {
        self.config.kind
    }

    /// Whether the Model can do the work of this `kind`. A reranker with a classification head classifies too.
    pub fn serves(&self, kind: ModelKind) -> bool {
        self.config.serves(kind)
    }

    /// A classification head's labels, in the order of its probabilities. Empty without such a head.
    pub fn labels(&self) -> &[String] {
        &self.config.labels
    }

    /// What a classification head's numbers are.
    pub fn problem_type(&self) -> ProblemType {
        self.config.problem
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
        let (group, answer) = TextGroup::new(
            inputs,
            |input| self.config.first_pooled(input),
            request.wanted(),
            permit,
        );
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

    /// The label of each of the `texts`, with every label's probability.
    pub fn classify(
        &self,
        texts: impl IntoIterator<Item = impl Into<String>>,
    ) -> Result<Vec<Classification>> {
        let each = self.encode(&EncodeRequest::classify(texts))?;
        Ok(each.into_iter().map(|numbers| Classification::new(self.labels(), numbers)).collect())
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
            match self.scheduler.plan() {
                Work::Pass(pass) if pass.is_empty() => {}
                Work::Pass(pass) => self.execute(&pass),
                Work::Steps { group, tokens } => {
                    if let Err(error) = self.advance(group, tokens) {
                        self.scheduler.running[group].failure = Some(error);
                    }
                }
            }
            self.scheduler.retire();
        }
    }

    fn execute(&mut self, pass: &[(usize, PlacedText)]) {
        let texts: Vec<_> = pass.iter().map(|(_, text)| (&text.input, &text.slots)).collect();
        let outputs = match (self.encoder.run(&mut *self.store, &texts, &mut self.seat), pass) {
            (Ok(outputs), _) => outputs,
            (Err(error), [(group, _)]) => {
                return self.scheduler.running[*group].failure = Some(error);
            }
            // Each text is tried alone, so that only the requests at fault fail.
            (Err(_), _) => return pass.chunks(1).for_each(|one| self.execute(one)),
        };
        for ((group, text), output) in pass.iter().zip(outputs) {
            self.complete(*group, text.index, output);
            self.scheduler.running[*group].report(text.input.ids.len());
        }
    }

    /// Takes steps of a `group`'s long text: at least one, and as many as amount to these `tokens`.
    fn advance(&mut self, group: usize, tokens: usize) -> Result<()> {
        let Some(RunningLong { text, size_class, steps }) =
            self.scheduler.running[group].long.take()
        else {
            return Ok(());
        };
        let (rows, length) = (text.slots.positions.len(), text.input.ids.len());
        let Some(mut steps) = steps.or_else(|| self.encoder.long_text((&text.input, &text.slots)))
        else {
            self.scheduler.charge(group, rows);
            self.execute(&[(group, text)]);
            return Ok(());
        };
        let (charged, reported) = (steps.share_of(rows), steps.share_of(length));
        let output = loop {
            let output = self.encoder.step(&mut *self.store, &text.input, &mut steps)?;
            if output.is_some() || steps.share_of(rows) >= charged + tokens {
                break output;
            }
            self.seat.take_turn();
        };
        self.scheduler.charge(group, steps.share_of(rows) - charged);
        self.scheduler.running[group].report(steps.share_of(length) - reported);
        match output {
            Some(output) => self.complete(group, text.index, output),
            None => {
                self.scheduler.running[group].long =
                    Some(RunningLong { text, size_class, steps: Some(steps) })
            }
        }
        Ok(())
    }

    fn complete(&mut self, group: usize, index: usize, output: Vec<f32>) {
        let group = &mut self.scheduler.running[group];
        if !output.iter().all(|value| value.is_finite()) {
            let cause =
                format!("the output for text {index} is not finite: check the Model's weights");
            group.failure = Some(InferenceError::GenerationError(cause));
        }
        group.complete(index, self.encoder.config.finish(output, group.wanted));
    }
}
