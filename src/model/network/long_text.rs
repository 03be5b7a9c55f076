//! A long text's way through the backbone, in steps of one layer on one chunk of its Tokens.
//!
//! Other texts can run between two steps. Only one layer's keys and values exist at a time, and the wide
//! activations only for one chunk. The bits are those of a single pass.

use std::collections::VecDeque;
use std::ops::Range;

use candle_core::Tensor;

use super::backbone::Backbone;
use super::encoder_input::EncoderInput;
use super::forward::ForwardBatch;
use super::layer::apply;
use super::mixer::Projected;
use crate::error::Result;
use crate::ops::{BLOCK_SIZE, Pass, SlotMapping, StateSlot};

pub(crate) struct LongText {
    chunks: Vec<Chunk>,
    steps: VecDeque<Step>,
    all_steps: usize,
    /// The final hidden states of the wanted rows.
    pub(in crate::model) hidden: Vec<f32>,
}

struct Chunk {
    batch: ForwardBatch,
    slots: SlotMapping,
    angles: Vec<Vec<f32>>,
    /// The next layer's input. `None` before the first layer.
    x: Option<Tensor>,
    /// The projections of a step that only stored, kept for the step that attends.
    projected: Option<Projected>,
}

#[derive(Clone, Copy)]
struct Step {
    layer: usize,
    chunk: usize,
    /// A layer that sees later positions first stores every chunk's keys and values.
    only_stores: bool,
}

impl LongText {
    /// Cuts the new positions in `slots` into chunks of at most about `rows`.
    pub(in crate::model) fn new(
        backbone: &Backbone,
        (input, slots): (&EncoderInput, &SlotMapping),
        wanted: Range<usize>,
        rows: usize,
    ) -> Self {
        let (architecture, Range { start, end }) =
            (&backbone.architecture, slots.positions.clone());
        let size =
            (end - start).div_ceil((end - start).div_ceil(rows)).next_multiple_of(BLOCK_SIZE);
        let chunk = |from: usize| {
            let to = end.min(from + size);
            let mut batch = ForwardBatch::default();
            batch.add_text(input, from..to, wanted.clone(), &architecture.embeddings);
            let state = StateSlot { from, to, ..slots.state.clone() };
            let slots =
                SlotMapping { positions: from..to, stored_later: end - to, state, ..slots.clone() };
            Chunk {
                angles: backbone.angles(&batch.positions),
                batch,
                slots,
                x: None,
                projected: None,
            }
        };
        let (chunks, mut steps) =
            (Vec::from_iter((start..end).step_by(size).map(chunk)), VecDeque::new());
        for (layer, kind) in architecture.layers.iter().enumerate() {
            let sees_later = kind.attention().is_some_and(|own| !own.attention.mask.is_causal());
            for only_stores in [true, false].into_iter().skip(usize::from(!sees_later)) {
                steps.extend((0..chunks.len()).map(|chunk| Step { layer, chunk, only_stores }));
            }
        }
        Self { chunks, all_steps: steps.len(), steps, hidden: Vec::new() }
    }

    /// The share of `tokens` that the steps so far stand for.
    pub fn share_of(&self, tokens: usize) -> usize {
        tokens * (self.all_steps - self.steps.len()) / self.all_steps
    }

    pub(in crate::model) fn is_done(&self) -> bool {
        self.steps.is_empty()
    }

    /// The slots for the pass of the next step.
    pub(in crate::model) fn slots(&self) -> SlotMapping {
        self.chunks[self.steps[0].chunk].slots.clone()
    }

    pub(in crate::model) fn step(
        &mut self,
        backbone: &Backbone,
        pass: &mut dyn Pass,
    ) -> Result<()> {
        let Some(Step { layer: index, chunk, only_stores }) = self.steps.pop_front() else {
            return Ok(());
        };
        let (Chunk { batch, angles, x: kept, projected, .. }, layer) =
            (&mut self.chunks[chunk], &backbone.layers[index]);
        let x = kept.take().map_or_else(|| backbone.embed(pass, batch), Ok)?;
        let project = || layer.mixer.project(batch, &layer.around_mixer.input(&x)?, angles);
        let inputs = projected.take().map_or_else(project, Ok)?;
        if only_stores {
            layer.mixer.store(pass, &inputs)?;
            (*kept, *projected) = (Some(x), Some(inputs));
            return Ok(());
        }
        let (mixed, wanted) = (layer.mixer.mix(pass, &inputs)?, &batch.wanted);
        if index + 1 < backbone.layers.len() {
            let own_rows = backbone.own_rows(&batch.tokens)?;
            *kept = Some(backbone.after_mixer(pass, index, (batch, &own_rows), [x, mixed])?);
        } else if !wanted.is_empty() {
            let x = backbone.after_last_mixer(pass, batch, [x, mixed])?;
            self.hidden.extend(pass.read(&apply(backbone.final_norm.as_deref(), x)?)?);
        }
        Ok(())
    }
}
