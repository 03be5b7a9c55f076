//! The options and actions that a message may recommend.

use std::fmt;
use std::sync::OnceLock;

/// Something that the reader of an error or a warning can change or do.
///
/// A message names a remedy as this library's API does. A program whose users know other names, such as
/// flags, supplies those names with [`set_wording`](Self::set_wording).
#[derive(Clone, Copy, Debug)]
#[expect(missing_docs, reason = "the wording below says what each variant stands for")]
pub enum Remedy {
    AdapterOption,
    CpuDevice,
    DeviceOption,
    DownloadOnly,
    ExactKernels,
    KernelsOption,
    KvCacheMb,
    MainRevision,
    MaxBatch,
    MaxQueue,
    MaxTokensLimit,
    ModelOption,
    Offline,
    PlainPrompt,
    QueueTimeout,
    ReferenceKernels,
    RevisionOption,
    RunAsEncoder,
    ThreadCount,
    Truncate,
}

static WORDING: OnceLock<fn(Remedy) -> &'static str> = OnceLock::new();

impl Remedy {
    /// Words the remedies in all later messages of this process. Only the first call counts.
    pub fn set_wording(wording: fn(Self) -> &'static str) {
        WORDING.get_or_init(|| wording);
    }

    fn library_wording(self) -> &'static str {
        match self {
            Self::AdapterOption => "ModelLoader::adapter",
            Self::CpuDevice => "Device::Cpu",
            Self::DeviceOption => "ModelLoader::device",
            Self::DownloadOnly => "ModelLoader::download",
            Self::ExactKernels => "Kernels::Exact",
            Self::KernelsOption => "ModelLoader::kernels",
            Self::KvCacheMb => "EngineOptions::kv_cache_mb",
            Self::MainRevision => "set ModelLoader::revision to main",
            Self::MaxBatch => "the option max_batch",
            Self::MaxQueue => "the option max_queue",
            Self::MaxTokensLimit => "EngineOptions::max_tokens_limit",
            Self::ModelOption => "ModelLoader::new",
            Self::Offline => "ModelLoader::offline",
            Self::PlainPrompt => "a Prompt::Text",
            Self::QueueTimeout => "the option queue_timeout",
            Self::ReferenceKernels => "Kernels::Reference",
            Self::RevisionOption => "ModelLoader::revision",
            Self::RunAsEncoder => "use ModelLoader::load_encoder",
            Self::ThreadCount => "ModelLoader::threads",
            Self::Truncate => "EncodeRequest::truncate",
        }
    }
}

impl fmt::Display for Remedy {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(WORDING.get().map_or(self.library_wording(), |wording| wording(*self)))
    }
}
