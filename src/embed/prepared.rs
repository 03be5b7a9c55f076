//! Texts that have been checked but not started, so that a server can meter them or look them up.

use std::sync::{Arc, mpsc};
use std::time::Instant;

use sha2::{Digest, Sha256};
use tokio::sync::oneshot;

use super::scheduler::{Job, Observer};
use crate::error::{InferenceError, Result};
use crate::model::EncoderInput;
use crate::runtime::{Place, Tenant};

/// Encoded texts, with a place in the queue that is held for them until this is dropped.
#[must_use = "nothing runs until it is started"]
pub struct PreparedTexts {
    pub(super) jobs: mpsc::Sender<Job>,
    pub(super) place: Place,
    pub(super) tenant: Tenant,
    pub(super) arrived: Instant,
    pub(super) inputs: Vec<EncoderInput>,
    /// Empty for a text that must be computed.
    pub(super) outputs: Vec<Vec<f32>>,
    pub(super) dimensions: Option<usize>,
    pub(super) observer: Option<Observer>,
}

pub(super) fn stopped() -> InferenceError {
    InferenceError::GenerationError("the Encoder's thread has stopped: restart it".into())
}

impl PreparedTexts {
    /// How many Tokens each text has, after any truncation.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.inputs.iter().map(|input| input.ids.len())
    }

    /// For each text, a hash of all that can change its vector. It is comparable only for the same
    /// [`Encoder::fingerprint`](crate::Encoder::fingerprint).
    pub fn fingerprints(&self) -> impl Iterator<Item = [u8; 32]> {
        self.inputs
            .iter()
            .map(|input| Sha256::digest(format!("{:?}", (input, self.dimensions))).into())
    }

    /// Spares the text with this `index` from being computed, since its `vector` is known.
    pub fn supply(&mut self, index: usize, vector: Vec<f32>) {
        if let Some(output) = self.outputs.get_mut(index) {
            *output = vector;
        }
    }

    /// Makes [`EncoderOptions::queue_timeout`](crate::EncoderOptions::queue_timeout) count from this `instant`.
    pub fn arrived_at(self, instant: Instant) -> Self {
        Self { arrived: instant, ..self }
    }

    /// Calls `observer` with the length of each text that has been computed. That is on the Encoder's
    /// thread, so it must not block or panic.
    pub fn on_progress(mut self, observer: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.observer = Some(Arc::new(observer));
        self
    }

    /// Queues it at once. The future gives a vector for each text, and dropping it cancels them.
    pub fn start(self) -> impl Future<Output = Result<Vec<Vec<f32>>>> + Send + use<> {
        let Self { jobs, place, tenant, arrived, inputs, outputs, dimensions, observer } = self;
        let inputs =
            inputs.into_iter().enumerate().filter(|(at, _)| outputs[*at].is_empty()).collect();
        let (reply, answer) = oneshot::channel();
        let job = Job {
            inputs,
            outputs,
            dimensions,
            observer,
            arrived,
            place,
            tenant,
            turn: 0,
            reply,
            failure: None,
        };
        match job.inputs.is_empty() {
            true => job.answer(),
            false => _ = jobs.send(job),
        }
        async { answer.await.unwrap_or_else(|_| Err(stopped())) }
    }
}
