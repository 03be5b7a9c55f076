//! Building a Model's low-precision copies, a step at a time so that a request need not wait for them all.

use super::architecture::Architecture;
use super::decoder::Decoder;
use super::forward::ForwardBatch;
use crate::error::Result;
use crate::ops::{Backend, SlotMapping};

/// Positions whose hidden states show the head which dimensions are huge. One tile of the matmul.
const SAMPLES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QuantizeStep {
    /// The head's int8 copy. It comes first; the others serve only drafts.
    Screen,
    DraftHead,
    DraftLinear(usize),
}

/// What all the copies take: a third more than a byte a weight.
pub(super) fn bytes(decoder: &Decoder) -> u64 {
    (decoder.architecture.parameters() * 4.0 / 3.0) as u64
}

/// What to build, in order: the screen, and with `drafts` the rest, as far as they fit in `spare` bytes.
pub(super) fn plan(decoder: &mut Decoder, drafts: bool, spare: u64) -> Vec<QuantizeStep> {
    let mut steps = vec![QuantizeStep::Screen];
    if drafts {
        steps.push(QuantizeStep::DraftHead);
        steps.extend((0..decoder.linears_mut().len()).map(QuantizeStep::DraftLinear));
    }
    // A byte for each of the head's weights and a little more.
    let limits = decoder.architecture.limits;
    let screen = (limits.vocabulary * limits.width * 9 / 8) as u64;
    let fitting = if spare < bytes(decoder) { usize::from(spare >= screen) } else { steps.len() };
    if fitting < steps.len() {
        tracing::warn!(
            "too little memory for the int8 copies, so it is slower: add some, or lower \
             EngineOptions::kv_cache_mb"
        );
        steps.truncate(fitting);
    }
    steps
}

impl QuantizeStep {
    pub(super) fn run(self, decoder: &mut Decoder, backend: &dyn Backend) -> Result<()> {
        match self {
            Self::Screen => build_screen(decoder, backend),
            Self::DraftHead => decoder.head_mut().build_draft_copy(),
            Self::DraftLinear(index) => decoder.linears_mut()[index].build_copy(),
        }
    }
}

fn build_screen(decoder: &mut Decoder, backend: &dyn Backend) -> Result<()> {
    let Architecture { limits, shape, .. } = decoder.architecture;
    let count = SAMPLES.min(limits.context);
    let positions: Vec<u32> = (0..count as u32).collect();
    // Low ids are the frequent Tokens.
    let tokens = (0..count).rev().map(|at| ((limits.vocabulary - 1) >> (2 * at)) as u32).collect();
    let batch = ForwardBatch { tokens, wanted: positions.clone(), positions, ..Default::default() };
    let mut store = backend.kv_store(shape, 1)?;
    let mut pass = store.begin(vec![SlotMapping { positions: 0..count, blocks: vec![0] }])?;
    let samples = decoder.forward(&mut *pass, &batch)?;
    samples.map_or(Ok(()), |samples| decoder.head_mut().build_copy(&samples))
}
