//! Building a Model's low-precision copies, a step at a time so that a request need not wait for them all.

use crate::error::Remedy::KvCacheMb;
use crate::error::Result;
use crate::model::architecture::{Architecture, Limits};
use crate::model::network::backbone::Backbone;
use crate::model::network::forward::ForwardBatch;
use crate::model::network::lm_head::LmHead;
use crate::ops::{Backend, Profile, SlotMapping};

/// Positions whose hidden states show the head which dimensions are huge. One tile of the matmul.
const SAMPLES: usize = 6;

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum QuantizeStep {
    /// The head's int8 copy. It comes first; the others serve only drafts.
    Screen,
    DraftHead,
    DraftLinear {
        index: usize,
        bits: usize,
    },
}

/// The copies for drafts together add at most this share to the weights' memory.
const LARGEST_SHARE: f64 = 0.6;

/// Draft weights that take less than this always fit their share.
const FEW_BYTES: f64 = 1e6;

/// The low-precision copies of a Model whose weights have so many bytes each.
pub(crate) struct DraftWeights<'a> {
    pub(in crate::model) architecture: &'a Architecture,
    pub(in crate::model) weight_bytes: usize,
    pub(in crate::model) profile: Profile,
}

impl DraftWeights<'_> {
    /// The weights of the head, and of the layers.
    fn weights(&self) -> [f64; 2] {
        let Limits { vocabulary, width, .. } = self.architecture.limits;
        let head = (vocabulary * width) as f64;
        [head, self.architecture.parameters() - head]
    }

    /// Of each weight in the layers' copy.
    pub fn draft_bits(&self) -> usize {
        let pays = self
            .profile
            .four_bit_drafts_from
            .is_some_and(|least| self.weights()[1] >= least as f64);
        if pays && self.weight_bytes == 2 { 4 } else { 8 }
    }

    /// The bytes of the screen, and of the copies for drafts if those keep to their share. Scales and
    /// exact dimensions count.
    fn sizes(&self) -> (f64, Option<f64>) {
        let ([head, layers], beside) =
            (self.weights(), (self.architecture.limits.vocabulary * 72) as f64);
        let drafts = (head * 4.5 + layers * (self.draft_bits() as f64 + 0.5)) / 8.0 + beside;
        let most = (LARGEST_SHARE * (head + layers) * self.weight_bytes as f64).max(FEW_BYTES);
        (head * 8.25 / 8.0 + beside, (drafts <= most).then_some(drafts))
    }

    pub fn bytes(&self) -> u64 {
        let (screen, drafts) = self.sizes();
        if self.profile.has_copies { (screen + drafts.unwrap_or(0.0)) as u64 } else { 0 }
    }

    /// What to build, in order: the screen, and the copies of so many `linears` if drafts are wanted, as far
    /// as they fit in `spare` bytes.
    pub fn plan(&self, linears: Option<usize>, spare: u64) -> Vec<QuantizeStep> {
        let (screen, drafts) = self.sizes();
        let (linears, drafts) = linears.zip(drafts).unzip();
        if screen + drafts.unwrap_or(0.0) > spare as f64 {
            tracing::warn!(
                "too little memory for the low-precision copies, so it is slower: add some, or \
                 lower {KvCacheMb}"
            );
            return Vec::from_iter((screen <= spare as f64).then_some(QuantizeStep::Screen));
        }
        let bits = self.draft_bits();
        let layers =
            (0..linears.unwrap_or(0)).map(|index| QuantizeStep::DraftLinear { index, bits });
        let head = linears.map(|_| QuantizeStep::DraftHead);
        [QuantizeStep::Screen].into_iter().chain(head).chain(layers).collect()
    }
}

impl QuantizeStep {
    pub(in crate::model) fn run(
        self,
        backbone: &mut Backbone,
        head: &mut LmHead,
        backend: &dyn Backend,
    ) -> Result<()> {
        match self {
            Self::Screen => build_screen(backbone, head, backend),
            Self::DraftHead => head.table_mut(backbone).build_draft_copy(),
            Self::DraftLinear { index, bits } => backbone.linears_mut()[index].build_copy(bits),
        }
    }
}

fn build_screen(backbone: &mut Backbone, head: &mut LmHead, backend: &dyn Backend) -> Result<()> {
    let Architecture { limits, shape, .. } = backbone.architecture;
    let count = SAMPLES.min(limits.context);
    let positions: Vec<u32> = (0..count as u32).collect();
    // Low ids are the frequent Tokens.
    let tokens = (0..count).rev().map(|at| ((limits.vocabulary - 1) >> (2 * at)) as u32).collect();
    let batch = ForwardBatch { tokens, wanted: positions.clone(), positions, ..Default::default() };
    let mut store = backend.kv_store(shape, 1)?;
    let mut pass = store.begin(vec![SlotMapping { positions: 0..count, blocks: vec![0] }])?;
    let samples = backbone.forward_or_replay(&mut *pass, &batch)?;
    samples.map_or(Ok(()), |samples| head.table_mut(backbone).build_copy(&samples))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing;
    use crate::ops::testing::fastest;

    #[test]
    fn copies_keep_to_their_share_and_to_the_memory_that_is_left() {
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
            [
                QuantizeStep::Screen,
                QuantizeStep::DraftHead,
                QuantizeStep::DraftLinear { index: 0, bits },
            ]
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
