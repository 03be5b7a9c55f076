//! Loading a Model.

mod architecture;
mod cache;
mod chat;
mod checkpoint;
mod checksum;
mod config;
mod copies;
mod fingerprint;
mod forward;
mod gpt2;
mod hub;
mod llama;
mod memory;
#[cfg(test)]
mod quality;
mod rope;
mod source;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;
mod tokenizer;

use std::{
    fmt,
    num::NonZeroUsize,
    path::PathBuf,
    sync::Arc,
    thread::{self, available_parallelism},
};

pub(crate) use self::{
    architecture::Limits,
    cache::{Block, BlockPool, KvCache},
    copies::Piece,
    forward::{Output, Span, Want},
};
use self::{
    architecture::{Architecture, Network},
    checkpoint::Checkpoint,
    config::Config,
    fingerprint::Origin,
    forward::Rows,
    source::Source,
};
pub use self::{chat::Chat, hub::DownloadProgress, tokenizer::Tokenizer};
use crate::{
    error::{InferenceError, Result},
    ops::{self, Attention, Backend, Device, Format, GpuMemory, Kernels, Precision},
};

/// The Model that runs unless another is named: GPT-2 Small, at a pinned commit.
pub const DEFAULT_MODEL: &str = "openai-community/gpt2";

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
        Architecture::from_config(&Config::read(&path)?)?;
        let files = source.files()?;
        Checkpoint::open(&files.weights)?;
        Tokenizer::read(&files.tokenizer)?;
        Ok(path.with_file_name(""))
    }

    /// Loads the Model, downloading it first if it is not cached.
    pub fn load(&self) -> Result<Model> {
        let source = Source::open(&self.model, &self.hub)?;
        let threads = self.threads.or(available_parallelism().ok()).map_or(1, usize::from);
        self.load_on(
            &source,
            ops::select(self.device, self.kernels, self.precision, threads, self.graphs)?,
        )
    }

    fn load_on(&self, source: &Source, backend: Box<dyn Backend>) -> Result<Model> {
        let parts = match Self::read(source, &*backend) {
            // Hashing takes as long as loading, so cached files are checked only on suspicion.
            Err(_) if source.repair()? => Self::read(source, &*backend),
            parts => parts,
        };
        let Parts { network, format, tokenizer, end_tokens, origin } =
            parts.map_err(|error| match error {
                InferenceError::GenerationError(cause) => InferenceError::ModelLoadingError(cause),
                error => error,
            })?;
        if let (None, Some(fallback)) = (self.kernels, backend.fallback(network.kv_shape())) {
            drop((network, backend));
            return self.load_on(source, fallback);
        }
        let tokenizer = Arc::new(tokenizer);
        let mut model = Model {
            name: self.model.clone(),
            backend,
            network,
            format,
            tokenizer,
            end_tokens,
            origin,
        };
        if model.precision() == Precision::Int8 {
            // The layers made their own copies as they loaded. The head needs the whole Model first.
            model.build_copy(Piece::Screen)?;
        }
        Ok(model)
    }

    fn read(source: &Source, backend: &dyn Backend) -> Result<Parts> {
        // The configuration is judged first, so that a Model which cannot run is not downloaded.
        let path = source.config()?;
        let config = Config::read(&path)?;
        let architecture = Architecture::from_config(&config)?;
        memory::require_room(
            backend,
            architecture.parameters() * backend.weight_bytes(Format::Bf16) as f64,
        )?;
        let files = source.files()?;
        let origin = Origin::note(&path, &files);
        let checkpoint = Checkpoint::open(&files.weights)?;
        memory::require_room(backend, checkpoint.loaded_bytes(backend))?;
        let (network, tokenizer) = thread::scope(|scope| {
            let tokenizer = scope.spawn(|| Tokenizer::read(&files.tokenizer));
            (architecture.load(&checkpoint, backend), tokenizer.join())
        });
        let mut tokenizer =
            tokenizer.unwrap_or_else(|_| Err(Tokenizer::damaged(&files.tokenizer, "")))?;
        let end_tokens = config::end_tokens(&config, &files)?;
        tokenizer.configure(&files, config.get("bos_token_id").unwrap_or(None), &end_tokens)?;
        Ok(Parts { network: network?, format: checkpoint.format(), tokenizer, end_tokens, origin })
    }
}

/// What a Model's files hold.
struct Parts {
    network: Box<dyn Network>,
    format: Format,
    tokenizer: Tokenizer,
    end_tokens: Vec<u32>,
    origin: Origin,
}

/// A language model on its device, with its Tokenizer. An [`Engine`](crate::Engine) runs it.
pub struct Model {
    name: String,
    backend: Box<dyn Backend>,
    network: Box<dyn Network>,
    /// How most of its weights were stored.
    format: Format,
    pub(crate) tokenizer: Arc<Tokenizer>,
    pub(crate) end_tokens: Vec<u32>,
    origin: Origin,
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

    pub(crate) fn gpu_memory(&self) -> Option<GpuMemory> {
        self.backend.gpu_memory()
    }

    pub(crate) fn kernels(&self) -> Kernels {
        self.backend.kernels()
    }

    pub(crate) fn precision(&self) -> Precision {
        self.backend.precision()
    }

    /// The bytes that an exact pass reads for each weight.
    pub(crate) fn weight_bytes(&self) -> usize {
        self.backend.weight_bytes(self.format)
    }

    /// Whether extra rows in a pass are cheap enough to speculate with.
    pub(crate) fn suits_speculation(&self) -> bool {
        self.backend.has_copies()
    }

    pub(crate) fn limits(&self) -> Limits {
        self.network.limits()
    }

    pub(crate) fn block_bytes(&self) -> usize {
        self.network.kv_shape().block_bytes()
    }

    /// Storage for the keys and values of so many blocks.
    pub(crate) fn kv_storage(&self, blocks: usize) -> Result<Box<dyn Attention>> {
        self.backend.attention(self.network.kv_shape(), blocks).map_err(|error| {
            let cause = match error {
                InferenceError::InvalidInput { message, .. } => {
                    return InferenceError::ModelLoadingError(message);
                }
                InferenceError::GenerationError(cause) => cause,
                error => error.to_string(),
            };
            InferenceError::ModelLoadingError(format!(
                "no room for the KV Cache, so lower --kv-cache-mb ({cause})"
            ))
        })
    }

    /// What this process may still use of the memory that the KV Cache goes in, if that is known.
    pub(crate) fn spare_memory(&self) -> Option<u64> {
        memory::read()
            .filter(|_| self.device() == Device::Cpu)
            .map(|memory| memory.limit.saturating_sub(memory.used))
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

/// A loading error about one file.
fn file_error(path: &std::path::Path, problem: impl fmt::Display) -> InferenceError {
    InferenceError::ModelLoadingError(format!("{}: {problem}", path.display()))
}

/// A failure to open or read one of the Model's files, with its remedy.
fn unreadable(path: &std::path::Path, error: std::io::Error) -> InferenceError {
    let remedy = match error.kind() {
        std::io::ErrorKind::PermissionDenied => {
            "make it readable by this user (transformers saves weights with mode 0600)"
        }
        _ => "delete it and copy or download the Model again",
    };
    file_error(path, format!("{error}: {remedy}"))
}
