//! The thread that runs a Model, and what callers can learn about the thread without waiting.

use std::sync::{Arc, mpsc};
use std::thread;

use tokio::sync::watch;

use super::load::{Load, Occupancy};
use super::permits::Permit;
use super::tenant::Tenant;
use crate::error::{InferenceError, Result};
use crate::ops::Device;
use crate::text::Tokenizer;

/// What an [`Engine`](crate::Engine) and an [`EncoderEngine`](crate::EncoderEngine) have in common. Both
/// dereference to their handle.
#[derive(Clone)]
pub struct EngineHandle {
    facts: ModelFacts,
    load: Arc<Load>,
    /// Whose requests come through this handle.
    pub(crate) tenant: Tenant,
    /// Closes when the engine thread ends.
    alive: watch::Receiver<()>,
}

#[derive(Clone)]
pub(crate) struct ModelFacts {
    pub device: Device,
    pub tokenizer: Arc<Tokenizer>,
    pub max_sequence_length: usize,
    pub vocabulary_size: usize,
}

pub(crate) fn stopped() -> InferenceError {
    InferenceError::GenerationError("the Inference Engine has stopped: restart it".into())
}

impl EngineHandle {
    /// Starts an engine thread that builds its core with `set_up` and then calls `run`. Returns once the
    /// core is built.
    pub(crate) fn spawn<Core: 'static>(
        facts: ModelFacts,
        load: Arc<Load>,
        set_up: impl FnOnce() -> Result<Core> + Send + 'static,
        run: fn(Core),
    ) -> Result<Self> {
        let ((life, alive), (report, ready)) = (watch::channel(()), mpsc::channel());
        thread::Builder::new().name("engine".into()).spawn(move || {
            let _life = life;
            match set_up() {
                Ok(core) => {
                    let _ = report.send(Ok(()));
                    run(core);
                }
                Err(error) => _ = report.send(Err(error)),
            }
        })?;
        ready.recv().unwrap_or_else(|_| Err(stopped()))?;
        Ok(Self { facts, load, tenant: Tenant::default(), alive })
    }

    pub(crate) fn for_tenant(&self, tenant: &Tenant) -> Self {
        Self { tenant: tenant.clone(), ..self.clone() }
    }

    /// Fails with [`InferenceError::Overloaded`] at once if the queue is full.
    pub(crate) fn admit(&self) -> Result<Permit> {
        self.load.permits.take(&self.tenant)
    }

    /// Where the Model runs.
    pub fn device(&self) -> Device {
        self.facts.device
    }

    /// The Model's Tokenizer.
    pub fn tokenizer(&self) -> &Tokenizer {
        &self.facts.tokenizer
    }

    /// The longest Sequence Length that the Model and the KV pool both allow. For an encoder, the most
    /// Tokens in a text or a pair, special Tokens included.
    pub fn max_sequence_length(&self) -> usize {
        self.facts.max_sequence_length
    }

    /// The Model's Token ids lie below this number.
    pub fn vocabulary_size(&self) -> usize {
        self.facts.vocabulary_size
    }

    /// How busy the engine is. This call never waits.
    pub fn occupancy(&self) -> Occupancy {
        self.load.occupancy()
    }

    /// Waits until the engine thread has died, which only a bug causes. All requests fail from then
    /// on, so a server should exit.
    pub async fn failure(&self) -> InferenceError {
        let _ = self.alive.clone().changed().await;
        stopped()
    }
}
