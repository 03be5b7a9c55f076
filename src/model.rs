//! Loading a Model, and the one call that runs it.

mod architecture;
mod cache;
mod chat;
mod checkpoint;
mod checksum;
mod config;
mod decoder;
mod families;
mod files;
mod fingerprint;
mod forward;
mod head;
mod hermes;
mod hub;
mod memory;
mod quantize;
mod rope;
mod source;
mod template;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod tojson;
mod tokenizer;
mod tools;

use std::fmt;
use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread::{self, available_parallelism};

pub(crate) use self::architecture::Limits;
pub(crate) use self::cache::{Block, BlockPool, KvCache};
pub use self::chat::Chat;
use self::checkpoint::Checkpoint;
use self::config::Config;
use self::decoder::Decoder;
use self::fingerprint::Origin;
use self::forward::ForwardBatch;
pub(crate) use self::forward::SequenceInput;
use self::head::Head;
pub(crate) use self::head::{Output, OutputKind};
pub use self::hub::{DEFAULT_MODEL, DownloadProgress};
pub(crate) use self::quantize::{Copies, QuantizeStep};
use self::source::Source;
pub use self::tokenizer::Tokenizer;
pub use self::tools::ToolChoice;
pub(crate) use self::tools::{CallFormat, Calling};
use crate::error::{InferenceError, Result};
use crate::ops::{
    self, Backend, Device, Format, GpuMemory, Kernels, KvStore, Precision, Profile, Weights,
};

/// Finds, fetches and loads a [`Model`].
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
}

impl Default for ModelLoader {
    fn default() -> Self {
        Self::new(DEFAULT_MODEL)
    }
}

impl ModelLoader {
    /// A loader for a folder or a Hub id. `gpt2` means [`DEFAULT_MODEL`].
    pub fn new(id_or_folder: impl Into<String>) -> Self {
        Self {
            model: source::resolve_alias(id_or_folder.into()),
            hub: hub::Options::default(),
            device: Device::Auto,
            kernels: None,
            precision: Precision::F32,
            threads: None,
            graphs: true,
        }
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

    /// Which kernels run it. By default the tuned ones, if they can run the Model.
    pub fn kernels(mut self, kernels: Kernels) -> Self {
        self.kernels = Some(kernels);
        self
    }

    /// The form in which the weights are computed. By default FP32, which is exact.
    pub fn precision(mut self, precision: Precision) -> Self {
        self.precision = precision;
        self
    }

    /// Threads for the tuned kernels. By default, the cores that this process may use.
    ///
    /// The reference kernels follow Candle's own `RAYON_NUM_THREADS` and `CANDLE_NUM_THREADS`.
    pub fn threads(mut self, threads: NonZeroUsize) -> Self {
        self.threads = Some(threads);
        self
    }

    /// Whether the tuned CUDA kernels overlap and run each decoding step as one graph, as they do by
    /// default.
    pub fn cuda_graphs(mut self, graphs: bool) -> Self {
        self.graphs = graphs;
        self
    }

    /// The Hub id or folder that will be loaded.
    pub fn name(&self) -> &str {
        &self.model
    }

    /// Brings the cached Model up to date with its branch, verifies its files and fetches damaged
    /// ones again. Returns the folder that holds them.
    pub fn download(&self) -> Result<PathBuf> {
        let source =
            Source::open(&self.model, &hub::Options { refresh: true, ..self.hub.clone() })?;
        // Fetching the configuration settles which commit is to be checked.
        source.config()?;
        source.repair()?;
        let path = source.config()?;
        families::architecture(&Config::read(&path)?)?;
        let files = source.files()?;
        Checkpoint::open(&files.weights)?;
        Tokenizer::read(&files.tokenizer)?;
        Ok(path.with_file_name(""))
    }

    /// Loads the Model, downloading it first if it is not cached.
    pub fn load(&self) -> Result<Model> {
        let source = Source::open(&self.model, &self.hub)?;
        let threads = self.threads.or(available_parallelism().ok()).map_or(1, usize::from);
        let backend = ops::select(self.device, self.kernels, self.precision, threads, self.graphs)?;
        self.load_on(&source, backend)
    }

    fn load_on(&self, source: &Source, backend: Box<dyn Backend>) -> Result<Model> {
        let parts = match Self::read(source, &*backend) {
            // Hashing takes as long as loading, so cached files are checked only on suspicion.
            Err(_) if source.repair()? => Self::read(source, &*backend),
            parts => parts,
        };
        let Parts { decoder, tokenizer, end_tokens, stored } =
            parts.map_err(|error| match error {
                InferenceError::GenerationError(cause) => InferenceError::ModelLoadingError(cause),
                error => error,
            })?;
        if let (None, Some(other)) = (self.kernels, backend.fallback(decoder.architecture.shape)) {
            drop((decoder, backend));
            return self.load_on(source, other);
        }
        let (name, tokenizer) = (self.model.clone(), Arc::new(tokenizer));
        let mut model = Model {
            name,
            profile: backend.profile(),
            backend,
            decoder,
            tokenizer,
            end_tokens,
            stored,
        };
        if model.precision() == Precision::Int8 {
            // The layers made their own copies as they loaded. The head needs the whole Model first.
            model.quantize(QuantizeStep::Screen)?;
        }
        Ok(model)
    }

    fn read(source: &Source, backend: &dyn Backend) -> Result<Parts> {
        // The configuration is judged first, so that a Model which cannot run is not downloaded.
        let path = source.config()?;
        let config = Config::read(&path)?;
        let architecture = families::architecture(&config)?;
        let least = architecture.parameters() * backend.weight_bytes(Format::Bf16) as f64;
        memory::require_room(backend, least)?;
        let files = source.files()?;
        let origin = Origin::note(&path, &files);
        let checkpoint = Checkpoint::open(&files.weights)?;
        let bytes = checkpoint.loaded_bytes(backend);
        memory::require_room(backend, bytes)?;
        let (decoder, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::read(&files.tokenizer));
            (Decoder::load(architecture, &checkpoint, backend), tokenizer.join())
        });
        let mut tokenizer =
            tokenizer.unwrap_or_else(|_| Err(Tokenizer::damaged(&files.tokenizer, "")))?;
        let end_tokens = config::end_tokens(&config, &files)?;
        tokenizer.configure(&files, config.get("bos_token_id").unwrap_or(None), &end_tokens)?;
        // The cache keeps each commit's files in a folder of that name.
        let folder =
            path.parent().and_then(Path::file_name).filter(|_| matches!(source, Source::Hub(_)));
        let revision = folder.map(|name| name.display().to_string());
        let stored =
            Stored { origin, revision, format: checkpoint.format(), loaded_bytes: bytes as u64 };
        Ok(Parts { decoder: decoder?, tokenizer, end_tokens, stored })
    }
}

/// What a Model's files hold.
struct Parts {
    decoder: Decoder,
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    stored: Stored,
}

struct Stored {
    origin: Origin,
    revision: Option<String>,
    /// That of most of the weights.
    format: Format,
    loaded_bytes: u64,
}

/// A language model on its device, with its Tokenizer. An [`Engine`](crate::Engine) runs it.
pub struct Model {
    name: String,
    backend: Box<dyn Backend>,
    profile: Profile,
    decoder: Decoder,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) end_tokens: Vec<u32>,
    stored: Stored,
}

impl Model {
    /// The Hub id or folder that it came from.
    pub fn name(&self) -> &str {
        &self.name
    }

    /// Where it runs. Never [`Device::Auto`].
    pub fn device(&self) -> Device {
        self.backend.device()
    }

    /// A hash of the running program, the kind of device, the kernels, the precision, and the content
    /// of the weights, Tokenizer and configuration. It reads those again, and fails if one has changed.
    pub fn fingerprint(&self) -> Result<[u8; 32]> {
        let backend = (self.device() == Device::Cpu, self.kernels(), self.precision());
        self.stored.origin.fingerprint(&format!("{backend:?}"), true)
    }

    /// A short name for the Model's files, the precision and the kind of kernels. With the tuned CPU kernels,
    /// Models that have the same one give the same bits, on any machine and in any release. Other
    /// kernels promise less, so theirs changes with the program too.
    pub fn system_fingerprint(&self) -> Result<String> {
        if (self.device(), self.kernels()) != (Device::Cpu, Kernels::Tuned) {
            return Ok(format!("fp_{}", hex::encode(&self.fingerprint()?[..8])));
        }
        let hash = self.stored.origin.fingerprint(&self.precision().to_string(), false)?;
        Ok(format!("fp_{}", hex::encode(&hash[..8])))
    }

    /// The commit on the Hub that it came from. `None` for a folder.
    pub fn revision(&self) -> Option<&str> {
        self.stored.revision.as_deref()
    }

    /// One pass: the decoder, which writes each input's keys and values by position, and then the
    /// head. No cache grows longer; committing is the caller's choice.
    pub(crate) fn run(
        &self,
        store: &mut dyn KvStore,
        inputs: &[SequenceInput],
        weights: Weights,
    ) -> Result<Vec<Vec<Output>>> {
        let (batch, mappings) = ForwardBatch::new(inputs, weights);
        let kinds: Vec<_> = inputs.iter().flat_map(|input| &input.outputs).cloned().collect();
        let (table, free_rows) = (self.decoder.head(), self.profile().free_head_rows);
        let mut pass = store.begin(mappings)?;
        if weights == Weights::Draft {
            pass.allow_rough();
        }
        let outputs = match self.decoder.forward(&mut *pass, &batch)? {
            Some(hidden) => Head { table, free_rows, weights }.run(&mut *pass, &hidden, &kinds)?,
            None => Vec::new(),
        };
        pass.finish()?;
        let mut outputs = outputs.into_iter();
        let own = |input: &SequenceInput| outputs.by_ref().take(input.outputs.len()).collect();
        Ok(inputs.iter().map(own).collect())
    }

    /// The steps to the copies that the backend has a use for, and that fit beside `kv_bytes`.
    pub(crate) fn plan_copies(&mut self, drafts: bool, kv_bytes: usize) -> Vec<QuantizeStep> {
        if !self.profile().has_copies || self.precision() == Precision::Int8 {
            return Vec::new();
        }
        let spare = self.spare_memory().unwrap_or(u64::MAX).saturating_sub(kv_bytes as u64);
        let linears = drafts.then(|| self.decoder.linears_mut().len());
        self.copies().plan(linears, spare)
    }

    pub(crate) fn copies(&self) -> Copies<'_> {
        let (weight_bytes, profile) = (self.weight_bytes(), self.profile());
        Copies { architecture: &self.decoder.architecture, weight_bytes, profile }
    }

    pub(crate) fn quantize(&mut self, step: QuantizeStep) -> Result<()> {
        step.run(&mut self.decoder, &*self.backend)
    }

    pub(crate) fn gpu_memory(&self) -> Option<GpuMemory> {
        self.backend.gpu_memory()
    }

    pub(crate) fn kernels(&self) -> Kernels {
        self.backend.kernels()
    }

    /// The form in which its weights are computed.
    pub fn precision(&self) -> Precision {
        self.backend.precision()
    }

    /// The bytes that an exact pass reads for each weight.
    pub(crate) fn weight_bytes(&self) -> usize {
        self.backend.weight_bytes(self.stored.format)
    }

    pub(crate) fn profile(&self) -> Profile {
        self.profile
    }

    pub(crate) fn limits(&self) -> Limits {
        self.decoder.architecture.limits
    }

    pub(crate) fn block_bytes(&self) -> usize {
        self.decoder.architecture.shape.block_bytes()
    }

    /// Storage for the keys and values of so many blocks.
    pub(crate) fn kv_store(&self, blocks: usize) -> Result<Box<dyn KvStore>> {
        self.backend.kv_store(self.decoder.architecture.shape, blocks).map_err(|error| {
            let cause = match error {
                InferenceError::InvalidInput { message, .. } => {
                    return InferenceError::ModelLoadingError(message);
                }
                InferenceError::GenerationError(cause) => cause,
                error => error.to_string(),
            };
            InferenceError::ModelLoadingError(format!(
                "no room for the KV Cache, so lower EngineOptions::kv_cache_mb ({cause})"
            ))
        })
    }

    /// What the weights leave of the memory that the KV Cache goes in, if that is known.
    pub(crate) fn spare_memory(&self) -> Option<u64> {
        memory::spare(&*self.backend, self.stored.loaded_bytes)
    }
}

/// The Model's name, device and kernels, for a log line.
impl fmt::Display for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.backend)
    }
}

impl fmt::Debug for Model {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Model({self})")
    }
}
