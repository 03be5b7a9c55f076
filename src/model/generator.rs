//! A loaded language model, and the one call that runs it.

use std::fmt;
use std::sync::Arc;

use super::architecture::Limits;
use super::common::Common;
use super::decision_config::DecisionConfig;
use super::fingerprint::Origin;
use super::generation_config::RecommendedSampling;
use super::network::backbone::Backbone;
use super::network::forward::{ForwardBatch, SequenceInput};
use super::network::lm_head::{LmHead, Output};
use super::weights::draft::{DraftWeights, QuantizeStep};
use crate::error::Remedy::KvCacheMb;
use crate::error::{InferenceError, Result};
use crate::ops::{CacheLayout, Device, GpuMemory, KvStore, Precision, Profile, Weights};
use crate::runtime::Seat;
use crate::text::Tokenizer;

/// A language model on its device, with its Tokenizer. An [`Engine`](crate::Engine) runs it.
pub struct Model {
    pub(super) common: Common,
    pub(super) profile: Profile,
    /// About how many bits an exact pass reads for each weight.
    pub(crate) weight_bits: usize,
    pub(super) tokenizer: Arc<Tokenizer>,
    pub(super) backbone: Backbone,
    pub(super) head: LmHead,
    pub(crate) end_tokens: Vec<u32>,
    pub(crate) recommended_sampling: RecommendedSampling,
    /// The Model's, and then each adapter's.
    pub(crate) decision_configs: Vec<Result<DecisionConfig>>,
    /// Indexed by [`SequenceInput::adapter`].
    pub(super) adapters: Vec<Adapter>,
    /// Whether the Model was named by an adapter. That adapter comes first, and is the default for requests.
    pub(super) is_adapter: bool,
}

/// A LoRA adapter that a [`Model`] has. [`Engine::with_adapter`](crate::Engine::with_adapter) uses it.
pub struct Adapter {
    pub(super) name: String,
    pub(super) origin: Origin,
}

impl Adapter {
    /// The name that it was given.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// The commit on the Hub that it came from. `None` for a folder.
    pub fn revision(&self) -> Option<&str> {
        self.origin.revision.as_deref()
    }
}

impl Model {
    /// Where it runs. Never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.common.backend.device()
    }

    /// A hash of the running program, the precision, and the files of the weights, adapters, Tokenizer and
    /// configuration. Kernels that do not give the CPU's bits count too, with the kind of GPU. This
    /// reads the files again, and fails if one has changed.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        self.common
            .fingerprint(&Vec::from_iter(self.adapters.iter().map(|adapter| &adapter.origin)))
    }

    /// A short hash of the Model's files, the precision and the kind of kernels. With the tuned CPU kernels
    /// or the exact ones, equal fingerprints mean equal bits, on any machine and in any release. Other
    /// kernels promise less, so their fingerprint also changes with the program.
    pub fn system_fingerprint(&self) -> Result<String> {
        self.common.system_fingerprint(self.own_adapter().map(|own| &own.origin))
    }

    /// [`system_fingerprint`](Self::system_fingerprint) for the answers of one of its adapters.
    pub fn system_fingerprint_with(&self, adapter: &Adapter) -> Result<String> {
        self.common.system_fingerprint(Some(&adapter.origin))
    }

    /// The commit on the Hub that it came from. `None` for a folder.
    pub fn revision(&self) -> Option<&str> {
        self.own_adapter().map_or(self.common.origin.revision.as_deref(), Adapter::revision)
    }

    /// The adapters that [`ModelLoader::adapter`](crate::ModelLoader::adapter) added, in order.
    pub fn adapters(&self) -> &[Adapter] {
        &self.adapters[self.is_adapter.into()..]
    }

    fn own_adapter(&self) -> Option<&Adapter> {
        self.adapters.first().filter(|_| self.is_adapter)
    }

    /// Values for [`SequenceInput::adapter`]: the default, and each named adapter's.
    pub(crate) fn adapter_numbers(&self) -> (Option<usize>, Vec<(String, usize)>) {
        let names = self.adapters().iter().map(|adapter| adapter.name.clone());
        (self.is_adapter.then_some(0), names.zip(self.is_adapter.into()..).collect())
    }

    /// One pass: the backbone, which writes each input's keys and values by position, and then the
    /// head. No cache grows longer; committing is the caller's choice.
    pub(crate) fn run(
        &self,
        store: &mut dyn KvStore,
        inputs: &[SequenceInput],
        weights: Weights,
    ) -> Result<Vec<Vec<Output>>> {
        let (batch, mappings) = ForwardBatch::of_sequences(inputs, weights);
        let kinds: Vec<_> = inputs.iter().flat_map(|input| &input.outputs).cloned().collect();
        let (backbone, free_rows) = (&self.backbone, self.profile.free_head_rows);
        let mut pass = store.begin(mappings)?;
        if weights == Weights::Draft {
            pass.allow_rough();
        }
        let outputs = match backbone.forward(&mut *pass, &batch, || {})? {
            Some(hidden) => {
                self.head.run(backbone, &mut *pass, &hidden, &kinds, weights, free_rows)?
            }
            None => Vec::new(),
        };
        pass.finish()?;
        let mut outputs = outputs.into_iter();
        let own = |input: &SequenceInput| outputs.by_ref().take(input.outputs.len()).collect();
        Ok(inputs.iter().map(own).collect())
    }

    /// The steps that build the low-precision weights which the backend can use and which fit beside `kv_bytes`.
    pub(crate) fn plan_quantizing(&mut self, drafts: bool, kv_bytes: usize) -> Vec<QuantizeStep> {
        if !self.profile().has_copies || self.precision() == Precision::Int8 {
            return Vec::new();
        }
        let spare = self.spare_memory().unwrap_or(u64::MAX).saturating_sub(kv_bytes as u64);
        let linears = drafts.then(|| self.backbone.linears_mut().len());
        self.draft_weights().plan(linears, spare)
    }

    pub(crate) fn draft_weights(&self) -> DraftWeights<'_> {
        let (weight_bytes, profile) = (self.weight_bits / 8, self.profile);
        DraftWeights { architecture: &self.backbone.architecture, weight_bytes, profile }
    }

    pub(crate) fn quantize(&mut self, step: QuantizeStep) -> Result<()> {
        step.run(&mut self.backbone, &mut self.head, &self.tokenizer, &*self.common.backend)
    }

    pub(crate) fn tokenizer(&self) -> &Arc<Tokenizer> {
        &self.tokenizer
    }

    #[cfg(test)]
    pub(crate) fn kernels(&self) -> crate::ops::Kernels {
        self.common.backend.kernels()
    }

    pub(crate) fn seat(&self) -> Seat {
        self.common.turns.seat()
    }

    pub(crate) fn gpu_memory(&self) -> Option<GpuMemory> {
        self.common.backend.gpu_memory()
    }

    /// The precision that it runs at.
    pub fn precision(&self) -> Precision {
        self.common.backend.precision()
    }

    pub(crate) fn profile(&self) -> Profile {
        self.profile
    }

    pub(crate) fn limits(&self) -> Limits {
        self.backbone.architecture.limits
    }

    /// If `keeps_all`, positions that have left a window keep their blocks.
    pub(crate) fn cache_layout(&self, keeps_all: bool) -> CacheLayout {
        self.backbone.cached.layout(self.precision().kv_format(), keeps_all)
    }

    /// Storage for `blocks` blocks.
    pub(crate) fn kv_store(&self, layout: &CacheLayout, blocks: usize) -> Result<Box<dyn KvStore>> {
        self.common.backend.kv_store(layout, blocks).map_err(|error| {
            let cause = match error {
                InferenceError::InvalidInput { message, .. } => {
                    return InferenceError::ModelLoadingError(message);
                }
                InferenceError::GenerationError(cause) => cause,
                error => error.to_string(),
            };
            InferenceError::ModelLoadingError(format!(
                "no room for the KV Cache, so lower {KvCacheMb} ({cause})"
            ))
        })
    }

    /// The bytes that the weights leave for the KV Cache on this device, if known.
    pub(crate) fn spare_memory(&self) -> Option<u64> {
        self.common.share.spare()
    }

    /// Whether the KV Cache takes memory only as it is used.
    pub(crate) fn has_lazy_memory(&self) -> bool {
        self.common.share.is_lazy()
    }
}

/// The Model's name, device and kernels, for a log line.
impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        self.common.fmt(f)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({self})")
    }
}
