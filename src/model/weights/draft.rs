//! A Model's low-precision weights: the head's screen and the draft weights.
//!
//! They are built a step at a time, so that a request need not wait for all of them.

use candle_core::Tensor;

use crate::error::Remedy::KvCacheMb;
use crate::error::Result;
use crate::model::architecture::{Architecture, Limits};
use crate::model::network::backbone::Backbone;
use crate::model::network::forward::ForwardBatch;
use crate::model::network::lm_head::LmHead;
use crate::ops::{BLOCK_SIZE, Backend, Profile, SlotMapping};
use crate::text::Tokenizer;

/// Hidden states sampled to find the outlier dimensions, which the screen keeps in FP32. One matmul tile.
const SAMPLES: usize = 6;

/// Ordinary text. Arbitrary Tokens would make the draft weights worse than no calibration does.
const SAMPLE_TEXT: &str = "Why did the old bridge close? It was built in 1924, and floods have weakened its \
    pillars.\n\nFirst, the town will ask engineers for a plan. Then you can take the ferry, which leaves every hour.";

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QuantizeStep {
    /// The head in int8, which screens candidates for an exact argmax. The other steps serve only drafts.
    Screen,
    DraftHead,
    /// A pass over [`SAMPLE_TEXT`], which shows each layer its typical inputs.
    Calibrate,
    DraftLinear {
        index: usize,
        bits: usize,
    },
}

/// Draft weights may add at most this share to the weights' memory.
const LARGEST_SHARE: f64 = 0.6;

/// Draft weights up to this size are allowed whatever their share.
const FEW_BYTES: f64 = 1e6;

/// Sizes and plans a Model's low-precision weights.
pub(crate) struct DraftWeights<'a> {
    pub(in crate::model) architecture: &'a Architecture,
    /// The bytes of each exact weight.
    pub(in crate::model) weight_bytes: usize,
    pub(in crate::model) profile: Profile,
}

impl DraftWeights<'_> {
    fn head_parameters(&self) -> f64 {
        let Limits { vocabulary, width, .. } = self.architecture.limits;
        (vocabulary * width) as f64
    }

    fn layer_parameters(&self) -> f64 {
        self.architecture.parameters() - self.head_parameters()
    }

    /// The bits of each draft weight in the layers.
    pub fn draft_bits(&self) -> usize {
        let least = self.profile.four_bit_drafts_from;
        let pays = least.is_some_and(|least| self.layer_parameters() >= least as f64);
        if pays && self.weight_bytes == 2 { 4 } else { 8 }
    }

    /// The bytes of a quantised head with `bits` a weight, its scales and its FP32 dimensions.
    fn head_bytes(&self, bits: f64) -> f64 {
        self.head_parameters() * bits / 8.0 + (self.architecture.limits.vocabulary * 72) as f64
    }

    fn screen_bytes(&self) -> f64 {
        self.head_bytes(8.25)
    }

    /// `None` if the draft weights would exceed [`LARGEST_SHARE`].
    fn draft_bytes(&self) -> Option<f64> {
        let layers = self.layer_parameters() * (self.draft_bits() as f64 + 0.5) / 8.0;
        let most = LARGEST_SHARE * self.architecture.parameters() * self.weight_bytes as f64;
        Some(self.head_bytes(4.5) + layers).filter(|&bytes| bytes <= most.max(FEW_BYTES))
    }

    pub fn bytes(&self) -> u64 {
        let bytes = self.screen_bytes() + self.draft_bytes().unwrap_or(0.0);
        if self.profile.has_copies { bytes as u64 } else { 0 }
    }

    /// The steps that fit in `spare` bytes, in order: the screen, then the draft weights of the head and of
    /// `linears` linear layers. `None` asks for no draft weights.
    pub fn plan(&self, linears: Option<usize>, spare: u64) -> Vec<QuantizeStep> {
        let screen = self.screen_bytes();
        let (linears, drafts) = linears.zip(self.draft_bytes()).unzip();
        if screen + drafts.unwrap_or(0.0) > spare as f64 {
            tracing::warn!(
                "too little memory for the low-precision weights, so Generation is slower: add \
                 memory, or lower {KvCacheMb}"
            );
            return Vec::from_iter((screen <= spare as f64).then_some(QuantizeStep::Screen));
        }
        let bits = self.draft_bits();
        let layers =
            (0..linears.unwrap_or(0)).map(|index| QuantizeStep::DraftLinear { index, bits });
        let head = linears.map(|_| QuantizeStep::DraftHead);
        let calibration = linears.filter(|_| bits == 4).map(|_| QuantizeStep::Calibrate);
        [QuantizeStep::Screen].into_iter().chain(head).chain(calibration).chain(layers).collect()
    }
}

impl QuantizeStep {
    pub(in crate::model) fn run(
        self,
        backbone: &mut Backbone,
        head: &mut LmHead,
        tokenizer: &Tokenizer,
        backend: &dyn Backend,
    ) -> Result<()> {
        match self {
            Self::Screen => build_screen(backbone, head, backend),
            Self::DraftHead => head.table_mut(backbone).build_draft_copy(),
            Self::Calibrate => {
                let Limits { vocabulary, context, .. } = backbone.architecture.limits;
                let mut tokens = tokenizer.encode(SAMPLE_TEXT, true)?;
                tokens.retain(|&id| (id as usize) < vocabulary);
                tokens.truncate(context);
                sample_pass(backbone, backend, tokens, true).map(drop)
            }
            Self::DraftLinear { index, bits } => backbone.linears_mut()[index].build_copy(bits),
        }
    }
}

fn build_screen(backbone: &mut Backbone, head: &mut LmHead, backend: &dyn Backend) -> Result<()> {
    let Limits { vocabulary, context, .. } = backbone.architecture.limits;
    // Low ids are the frequent Tokens.
    let tokens = (0..SAMPLES.min(context)).rev().map(|at| ((vocabulary - 1) >> (2 * at)) as u32);
    let samples = sample_pass(backbone, backend, tokens.collect(), false)?;
    samples.map_or(Ok(()), |samples| head.table_mut(backbone).build_copy(&samples))
}

/// The final hidden states of `tokens`, from a pass with a KV Cache of its own.
fn sample_pass(
    backbone: &Backbone,
    backend: &dyn Backend,
    tokens: Vec<u32>,
    calibrates: bool,
) -> Result<Option<Tensor>> {
    let (count, blocks) = (tokens.len(), tokens.len().div_ceil(BLOCK_SIZE));
    let positions = Vec::from_iter(0..count as u32);
    let batch = ForwardBatch {
        tokens,
        wanted: positions.clone(),
        positions,
        calibrates,
        ..Default::default()
    };
    let layout = backbone.cached.layout(backend.precision().kv_format(), true);
    let all = blocks + layout.demand.state_blocks;
    let mut store = backend.kv_store(&layout, all)?;
    let mut mapping = SlotMapping::new(0..count, (0..blocks as u32).collect());
    mapping.state.blocks = (blocks as u32..all as u32).collect();
    backbone.forward(&mut *store.begin(vec![mapping])?, &batch, || {})
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing;
    use crate::ops::testing::fastest;

    #[test]
    fn draft_weights_keep_to_their_share_and_to_the_memory_that_is_left() {
        let mut architecture = testing::variant("qwen3", fastest()).backbone.architecture;
        architecture.limits.vocabulary = 150_000;
        let profile = Profile { four_bit_drafts_from: Some(200_000_000), ..fastest().profile() };
        let mut plan = |[width, inner]: [usize; 2], weight_bytes, share: f64| {
            (architecture.limits.width, architecture.inner) = (width, inner);
            let spare = share * architecture.parameters() * weight_bytes as f64;
            DraftWeights { architecture: &architecture, weight_bytes, profile }
                .plan(Some(1), spare as u64)
        };
        let all = |bits| {
            let mut steps = vec![QuantizeStep::Screen, QuantizeStep::DraftHead];
            steps.extend((bits == 4).then_some(QuantizeStep::Calibrate));
            steps.push(QuantizeStep::DraftLinear { index: 0, bits });
            steps
        };
        let (large, small, narrow) = ([1024, 70_000], [1024, 7000], [64, 100]);
        assert_eq!(plan(large, 2, 0.6), all(4));
        assert_eq!(plan(large, 4, 0.6), all(8));
        assert_eq!(plan(small, 2, 1.0), all(8));
        assert_eq!(plan(large, 2, 0.3), [QuantizeStep::Screen]);
        assert_eq!(plan(large, 2, 0.01), []);
        assert_eq!(plan(narrow, 2, 9.0), [QuantizeStep::Screen]);
    }
}
