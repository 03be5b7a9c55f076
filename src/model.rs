//! Finding and loading a Model.

mod architecture;
mod common;
mod contents;
mod decision_config;
mod encoder;
mod families;
mod fingerprint;
mod generation_config;
mod generator;
mod gguf;
mod head;
mod kind;
mod load;
mod network;
mod pooling_config;
mod projections;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod weights;

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::sync::Arc;
use std::thread::available_parallelism;

pub(crate) use self::architecture::Limits;
pub(crate) use self::decision_config::DecisionConfig;
pub use self::encoder::Encoder;
pub(crate) use self::encoder::KvNeeds;
pub(crate) use self::generation_config::RecommendedSampling;
pub use self::generator::{Adapter, Model};
pub use self::kind::{ModelKind, ModelSummary};
use self::load::{ModelSources, NamedAdapter, Target};
pub(crate) use self::network::encoder_input::EncoderInput;
pub(crate) use self::network::forward::{OutputKind, SequenceInput};
pub(crate) use self::network::lm_head::Output;
pub(crate) use self::network::long_text::LongText;
pub use self::pooling_config::ProblemType;
pub(crate) use self::pooling_config::{MessageFormat, PoolingConfig, Wanted};
pub(crate) use self::weights::draft::QuantizeStep;
use crate::error::Result;
use crate::hub::{self, DownloadProgress, source};
use crate::ops::{self, Device, Kernels, Precision};
use crate::runtime::Resources;

/// Finds, fetches and loads a [`Model`] or an [`Encoder`].
#[derive(Clone)]
#[must_use]
pub struct ModelLoader {
    model: String,
    hub: hub::Options,
    device: Device,
    kernels: Option<Kernels>,
    precision: Precision,
    threads: Option<NonZeroUsize>,
    graphs: bool,
    adapters: Vec<NamedAdapter>,
    resources: Option<Resources>,
}

impl ModelLoader {
    /// A loader for a folder, a Hub id, a GGUF file or `owner/name:Q4_K_M`. `gpt2` means
    /// [`DEFAULT_MODEL`](crate::DEFAULT_MODEL), and a LoRA adapter brings its base.
    pub fn new(id_or_folder: impl Into<String>) -> Self {
        Self {
            model: source::resolve_alias(id_or_folder.into()),
            hub: hub::Options::default(),
            device: Device::Auto,
            kernels: None,
            precision: Precision::F32,
            threads: None,
            graphs: true,
            adapters: Vec::new(),
            resources: None,
        }
    }

    /// The Hub ids with files in Hugging Face's cache, whichever tool fetched them. A GGUF file has its tag.
    pub fn cached() -> Result<Vec<String>> {
        hub::cached_ids()
    }

    /// The branch, tag or commit on the Hub.
    pub fn revision(mut self, revision: impl Into<String>) -> Self {
        self.hub.revision = Some(revision.into());
        self
    }

    /// Whether to use only cached files. `HF_HUB_OFFLINE=1` has the same effect.
    pub fn offline(mut self, offline: bool) -> Self {
        self.hub.offline = offline;
        self
    }

    /// Calls `report` as each download advances.
    pub fn on_progress(
        mut self,
        report: impl Fn(DownloadProgress) + Send + Sync + 'static,
    ) -> Self {
        self.hub.report = Some(Arc::new(report));
        self
    }

    /// Where the Model runs.
    pub fn device(mut self, device: Device) -> Self {
        self.device = device;
        self
    }

    /// Which kernels run the Model. By default the tuned ones, if they can run the Model.
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels = Some(kernels);
        self
    }

    /// The precision that the Model runs at. By default FP32, which is exact.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = if precision == Precision::Quantized { Precision::F32 } else { precision };
        self
    }

    /// Threads for the tuned kernels. By default, the cores that this process may use.
    ///
    /// The reference kernels follow Candle's own `RAYON_NUM_THREADS` and `CANDLE_NUM_THREADS`.
    pub fn threads(mut self, threads: NonZeroUsize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Whether the tuned CUDA kernels overlap their launches and run each decoding step as one graph.
    /// On by default.
    pub fn cuda_graphs(mut self, graphs: bool) -> Self {
        self.graphs = graphs;
        self
    }

    /// Adds a LoRA adapter as PEFT saves it, which requests choose with
    /// [`Engine::with_adapter`](crate::Engine::with_adapter). A Model may have 256.
    /// A Hub id may end with `@revision`.
    pub fn adapter(mut self, name: impl Into<String>, id_or_folder: impl Into<String>) -> Self {
        self.adapters.push(NamedAdapter { name: name.into(), location: id_or_folder.into() });
        self
    }

    /// Shares threads and memory with other Models. The first Model to load sets the number of threads.
    pub fn resources(mut self, resources: &Resources) -> Self {
        self.resources = Some(resources.clone());
        self
    }

    /// The Hub id or folder that will be loaded.
    pub fn name(&self) -> &str {
        &self.model
    }

    /// Brings the cached Model up to date with its branch, verifies its files and fetches damaged
    /// ones again. Returns the folder that holds them, or the GGUF file.
    pub fn download(&self) -> Result<PathBuf> {
        let options = hub::Options { refresh: true, ..self.hub.clone() };
        ModelSources::open(&self.model, &self.adapters, &options)?.download()
    }

    /// What the Model is for, and so which call loads it. Only its configuration is fetched.
    pub fn kind(&self) -> Result<ModelKind> {
        let sources = ModelSources::open(&self.model, &self.adapters, &self.hub)?;
        sources.with_repair(|| sources.kind())
    }

    /// The kind, size and revision of a Model that is on this machine. Nothing is fetched.
    pub fn summary(&self) -> Result<ModelSummary> {
        let options = hub::Options { offline: true, ..self.hub.clone() };
        ModelSources::open(&self.model, &self.adapters, &options)?.summary()
    }

    /// Loads the Model, downloading it first if it is not cached.
    pub fn load(&self) -> Result<Model> {
        self.load_as(ModelSources::generator)
    }

    /// [`load`](Self::load) for an embedder, a reranker or a classifier.
    pub fn load_encoder(&self) -> Result<Encoder> {
        self.load_as(ModelSources::encoder)
    }

    fn load_as<T>(&self, load: fn(&ModelSources, Target) -> Result<T>) -> Result<T> {
        let sources = ModelSources::open(&self.model, &self.adapters, &self.hub)?;
        let resources = &self.resources.clone().unwrap_or_default();
        let threads = self.threads.or(available_parallelism().ok()).map_or(1, usize::from);
        sources.with_repair(|| {
            let threads = (&*resources.threads, threads);
            let backend =
                ops::select(self.device, self.kernels, self.precision, threads, self.graphs)?;
            load(&sources, Target { backend, may_fall_back: self.kernels.is_none(), resources })
        })
    }
}
