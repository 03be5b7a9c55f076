//! The texts of one request, on their way through the engine.

use std::collections::VecDeque;

use tokio::sync::oneshot;

use super::blocks::{Lease, Prefix};
use crate::error::{InferenceError, Result};
use crate::model::{EncoderInput, LongText, Wanted};
use crate::ops::SlotMapping;
use crate::runtime::{Permit, Tenant};

pub(super) type Answer = oneshot::Receiver<Result<Vec<Vec<f32>>>>;

pub(super) struct TextGroup {
    /// The texts that have not started, each with its index in `outputs`.
    pub inputs: VecDeque<(usize, EncoderInput)>,
    /// A text's vector is empty until it is known.
    pub outputs: Vec<Vec<f32>>,
    pub wanted: Wanted,
    /// Is called with each number of Tokens that have been computed.
    pub observer: Option<Box<dyn Fn(usize) + Send + Sync>>,
    pub permit: Permit,
    pub failure: Option<InferenceError>,
    /// How many leading Tokens all the texts have in common, up to the first position that pooling reads.
    pub common: usize,
    pub prefix: Option<Prefix>,
    /// While a long text runs, the request's other texts wait.
    pub long: Option<RunningLong>,
    /// The scheduler's turn count when this request started, or last had a turn.
    pub last_turn: u64,
    reply: oneshot::Sender<Result<Vec<Vec<f32>>>>,
}

/// A text with its KV blocks.
pub(super) struct PlacedText {
    /// Its index in its request.
    pub index: usize,
    pub input: EncoderInput,
    pub slots: SlotMapping,
    pub _blocks: Lease,
}

/// A text that is longer than a pass.
pub(super) struct RunningLong {
    pub text: PlacedText,
    pub size_class: u32,
    /// `None` before the first step.
    pub steps: Option<LongText>,
}

impl TextGroup {
    /// `first_pooled` gives the first position of a text whose hidden state is needed.
    pub fn new(
        inputs: Vec<EncoderInput>,
        first_pooled: impl Fn(&EncoderInput) -> usize,
        wanted: Wanted,
        permit: Permit,
    ) -> (Self, Answer) {
        let (reply, answer) = oneshot::channel();
        let like_first = |input: &EncoderInput| {
            input.ids[..first_pooled(input)]
                .iter()
                .zip(&inputs[0].ids)
                .take_while(|(a, b)| a == b)
                .count()
        };
        let group = Self {
            outputs: vec![Vec::new(); inputs.len()],
            common: inputs.iter().map(like_first).min().unwrap_or(0),
            inputs: inputs.into_iter().enumerate().collect(),
            wanted,
            observer: None,
            permit,
            failure: None,
            prefix: None,
            long: None,
            last_turn: 0,
            reply,
        };
        (group, answer)
    }

    pub fn tenant(&self) -> &Tenant {
        self.permit.tenant()
    }

    pub fn is_over(&self) -> bool {
        self.inputs.is_empty() && self.long.is_none()
            || self.failure.is_some()
            || self.reply.is_closed()
    }

    pub fn report(&self, tokens: usize) {
        self.observer.iter().for_each(|observer| observer(tokens));
    }

    /// Takes the `output` of the text at `index`.
    pub fn complete(&mut self, index: usize, output: Vec<f32>) {
        self.outputs[index] = output;
        self.prefix.iter_mut().for_each(|prefix| prefix.is_computed = true);
    }

    pub fn answer(self) {
        // A caller who asks again at once must find the place free.
        drop(self.permit);
        let _ = self.reply.send(self.failure.map_or(Ok(self.outputs), Err));
    }
}
