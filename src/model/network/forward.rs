//! The inputs of a forward pass.

use std::ops::Range;
use std::sync::Arc;

use candle_core::Tensor;

use super::encoder_input::EncoderInput;
use crate::error::Result;
use crate::model::architecture::Embeddings;
use crate::ops::{Epilogue, Linear, SlotMapping, TokenMask, Weights};

/// One sequence's part of a generator's pass.
pub(crate) struct SequenceInput {
    /// Tokens that are not cached yet.
    pub tokens: Vec<u32>,
    /// Their positions, and the sequence's blocks.
    pub slots: SlotMapping,
    /// The output wanted for each of the last `outputs.len()` Tokens.
    pub outputs: Vec<OutputKind>,
    pub adapter: Option<usize>,
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) enum OutputKind {
    /// The likeliest of the allowed Tokens.
    Argmax { allowed: Option<Arc<TokenMask>> },
    /// Every Token's logit, unmasked, as logprobs need them.
    Logits,
    /// The logits of only these Tokens.
    Labels(Arc<[u32]>),
}

/// The inputs of a pass, flattened to a row for each Token.
#[derive(Default)]
pub(in crate::model) struct ForwardBatch {
    pub tokens: Vec<u32>,
    pub positions: Vec<u32>,
    /// Each row's segment. Empty for a generator.
    pub segments: Vec<u32>,
    /// The rows whose hidden state is needed.
    pub wanted: Vec<u32>,
    /// Each row's adapter. Empty if no row has one.
    pub adapters: Vec<Option<usize>>,
    pub weights: Weights,
    /// Whether a wanted row is followed, in its sequence, by one that is not wanted.
    pub wants_inner_rows: bool,
    /// Whether each linear layer is to [`calibrate`](crate::ops::Linear::calibrate) on its input.
    pub calibrates: bool,
}

impl ForwardBatch {
    /// A `linear` layer's output for the batch's rows `x`, with the batch's weights and adapters.
    pub(super) fn project(
        &self,
        linear: &dyn Linear,
        x: &Tensor,
        then: Epilogue,
    ) -> Result<Tensor> {
        if self.calibrates {
            linear.calibrate(x)?;
        }
        linear.forward_adapted(x, then, self.weights, &self.adapters)
    }

    /// The batch of the wanted rows alone.
    pub(super) fn only_wanted(&self) -> Self {
        fn pick<T: Copy>(values: &[T], rows: &[u32]) -> Vec<T> {
            rows.iter().filter_map(|&row| values.get(row as usize).copied()).collect()
        }
        Self {
            tokens: pick(&self.tokens, &self.wanted),
            positions: pick(&self.positions, &self.wanted),
            segments: pick(&self.segments, &self.wanted),
            wanted: (0..self.wanted.len() as u32).collect(),
            adapters: pick(&self.adapters, &self.wanted),
            ..*self
        }
    }

    pub fn of_sequences(inputs: &[SequenceInput], weights: Weights) -> (Self, Vec<SlotMapping>) {
        let (mut batch, mut mappings) = (Self { weights, ..Self::default() }, Vec::new());
        if inputs.iter().any(|input| input.adapter.is_some()) {
            let each = inputs.iter().flat_map(|input| input.tokens.iter().map(|_| input.adapter));
            batch.adapters = each.collect();
        }
        for input in inputs {
            batch.tokens.extend(&input.tokens);
            batch.positions.extend(input.slots.positions.clone().map(|position| position as u32));
            let end = batch.tokens.len() as u32;
            batch.wanted.extend(end - input.outputs.len() as u32..end);
            mappings.push(input.slots.clone());
        }
        (batch, mappings)
    }

    /// Adds the `rows` of a text, with no padding. The head reads its `wanted` positions.
    pub fn add_text(
        &mut self,
        input: &EncoderInput,
        rows: Range<usize>,
        wanted: Range<usize>,
        embeddings: &Embeddings,
    ) {
        let last_segment = embeddings.segment_count.saturating_sub(1) as u32;
        let mut next = embeddings.first_position() as u32..;
        let position =
            |&id: &u32| if embeddings.padding == Some(id) { Some(id) } else { next.next() };
        let here = wanted.start.max(rows.start)..wanted.end.min(rows.end);
        self.wanted.extend(here.map(|at| (self.tokens.len() + at - rows.start) as u32));
        self.wants_inner_rows |= wanted.end < rows.end;
        self.positions.extend(input.ids[..rows.end].iter().filter_map(position).skip(rows.start));
        self.tokens.extend(&input.ids[rows.clone()]);
        self.segments
            .extend(input.segments[rows].iter().map(|&segment| last_segment.min(segment.into())));
    }
}
