//! Texts that have been checked but not started, so that a server can meter them or look them up.

use std::sync::mpsc;
use std::time::Instant;

use sha2::{Digest, Sha256};

use super::group::{Answer, TextGroup};
use crate::error::Result;
use crate::runtime::stopped;

/// Encoded texts, which hold a place in the queue until they are dropped.
#[must_use = "nothing runs until it is started"]
pub struct PreparedTexts {
    pub(super) inbox: mpsc::Sender<TextGroup>,
    pub(super) group: TextGroup,
    pub(super) answer: Answer,
}

impl PreparedTexts {
    /// How many Tokens each text has, after any truncation.
    pub fn lengths(&self) -> impl Iterator<Item = usize> {
        self.group.inputs.iter().map(|(_, input)| input.ids.len())
    }

    /// For each text, a hash of its tenant and of all that can change its vector. Hashes are comparable
    /// only for the same [`Encoder::fingerprint`](crate::Encoder::fingerprint).
    pub fn fingerprints(&self) -> impl Iterator<Item = [u8; 32]> {
        let TextGroup { inputs, wanted, permit, .. } = &self.group;
        let tenant = permit.tenant().name();
        inputs
            .iter()
            .map(move |(_, input)| Sha256::digest(format!("{:?}", (tenant, input, wanted))).into())
    }

    /// Gives the text at `index` a known `vector`, so that the text is not computed.
    pub fn supply(&mut self, index: usize, vector: Vec<f32>) {
        if let Some(output) = self.group.outputs.get_mut(index) {
            *output = vector;
        }
    }

    /// Makes [`EncoderOptions::queue_timeout`](crate::EncoderOptions::queue_timeout) count from this `instant`.
    pub fn arrived_at(mut self, instant: Instant) -> Self {
        self.group.permit.arrived = instant;
        self
    }

    /// Calls `observer` with the length of each computed text, or for a long text with each part of it. The observer runs on the engine thread,
    /// so it must not block or panic.
    pub fn on_progress(mut self, observer: impl Fn(usize) + Send + Sync + 'static) -> Self {
        self.group.observer = Some(Box::new(observer));
        self
    }

    /// Queues the texts at once. The future gives a vector for each text, and dropping it cancels them.
    pub fn start(self) -> impl Future<Output = Result<Vec<Vec<f32>>>> + Send + use<> {
        let Self { inbox, mut group, answer } = self;
        group.inputs.retain(|(index, _)| group.outputs[*index].is_empty());
        match group.inputs.is_empty() {
            true => group.answer(),
            false => _ = inbox.send(group),
        }
        async { answer.await.unwrap_or_else(|_| Err(stopped())) }
    }
}
