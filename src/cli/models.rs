//! The flags that choose the Models and say how they run.

use std::num::NonZeroUsize;
use std::path::PathBuf;
use std::thread::available_parallelism;
use std::time::Duration;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser, RangedU64ValueParser};
use vllm_inferencer::{
    DEFAULT_MODEL, Device, Drafts, EngineOptions, InferenceError, Kernels, ModelKind, ModelLoader,
    Precision, Resources, Result,
};

use super::models_file::{self, Entry};
use super::terminal;
use crate::api::flags::seconds;
use crate::api::sampling::Given;
use crate::service::setup::Setup;

const MOST_MODELS: usize = 64;

#[derive(clap::Args)]
pub struct Models {
    /// A Hub id, a folder, a GGUF file or owner/name:Q4_K_M. A server takes several, of which the first is the default
    #[arg(short, long, env = "INFERENCER_MODEL", value_name = "ID_OR_FOLDER", default_value = DEFAULT_MODEL)]
    pub model: Vec<String>,

    /// A YAML file that lists Models, each with its own settings and adapters
    #[arg(long, env = "INFERENCER_MODELS", value_name = "FILE", conflicts_with_all = ["model", "revision"])]
    models: Option<PathBuf>,

    /// A LoRA adapter of the first Model that generates, which requests choose by its name. There may be several
    #[arg(long, env = "INFERENCER_LORA", value_name = "NAME=ID_OR_FOLDER", value_parser = named)]
    lora: Vec<(String, String)>,

    /// A branch, tag or commit on the Hub [default: a pinned commit for GPT-2, otherwise main]
    #[arg(long, env = "INFERENCER_REVISION", value_name = "REV")]
    #[arg(value_parser = NonEmptyStringValueParser::new())]
    revision: Option<String>,

    /// Use only cached files, as HF_HUB_OFFLINE=1 does
    #[arg(long, env = "INFERENCER_OFFLINE", value_parser = BoolishValueParser::new())]
    offline: bool,

    /// auto, cpu, cuda or cuda:N
    #[arg(long, env = "INFERENCER_DEVICE", default_value = "auto")]
    device: Device,

    /// tuned, exact or reference. exact gives the CPU's bits on a GPU too [default: tuned, if they can run the model]
    #[arg(long, env = "INFERENCER_KERNELS")]
    kernels: Option<Kernels>,

    /// Launch our CUDA kernels one by one. The output is the same
    #[arg(long, env = "INFERENCER_NO_CUDA_GRAPHS", value_parser = BoolishValueParser::new())]
    no_cuda_graphs: bool,

    /// f32, which is exact, or int8, which is faster and smaller but changes the output. A quantised GGUF file
    /// keeps its own precision
    #[arg(long, env = "INFERENCER_PRECISION", default_value = "f32")]
    precision: Precision,

    /// CPU threads [default: the cores that this process may use]
    #[arg(long, env = "INFERENCER_THREADS", value_name = "N", value_parser = count(1..=1024))]
    threads: Option<usize>,

    #[command(flatten, next_help_heading = "Engine")]
    engine: EngineArgs,
}

#[derive(clap::Args)]
struct EngineArgs {
    /// The largest Max Tokens that a request may ask for [default: 512, but none for --chat and /v1]
    #[arg(long, env = "INFERENCER_MAX_TOKENS_LIMIT", value_name = "N", value_parser = count(1..=1 << 24))]
    max_tokens_limit: Option<usize>,

    /// Compute the whole sequence again for each Token
    #[arg(long, env = "INFERENCER_NO_KV_CACHE", value_parser = BoolishValueParser::new())]
    no_kv_cache: bool,

    /// MiB for all of a Model's KV Caches [default: 768 or the Model's whole context, within half the spare memory]
    #[arg(long, env = "INFERENCER_KV_CACHE_MB", value_name = "N", value_parser = count(1..=1 << 24))]
    kv_cache_mb: Option<usize>,

    /// Never reuse the keys and values of earlier requests
    #[arg(long, env = "INFERENCER_NO_PREFIX_CACHE", value_parser = BoolishValueParser::new())]
    no_prefix_cache: bool,

    /// Generate one Token a pass. The output is the same
    #[arg(long, env = "INFERENCER_NO_SPECULATION", value_parser = BoolishValueParser::new())]
    no_speculation: bool,

    /// Where speculation gets its drafts: all, model, ngram or none [default: all]
    #[arg(long, env = "INFERENCER_DRAFTS")]
    drafts: Option<Drafts>,

    /// How many requests run at once; 1 is strictly one at a time
    #[arg(long, env = "INFERENCER_MAX_BATCH", value_name = "N", value_parser = count(1..=1 << 16))]
    #[arg(default_value_t = EngineOptions::default().max_batch)]
    max_batch: usize,

    /// How many more requests may wait; beyond that the server answers 503
    #[arg(long, env = "INFERENCER_MAX_QUEUE", value_name = "N", value_parser = count(0..=1 << 24))]
    #[arg(default_value_t = EngineOptions::default().max_queue)]
    max_queue: usize,

    /// How long a request may wait to start [default: 60]
    #[arg(long, env = "INFERENCER_QUEUE_TIMEOUT", value_name = "SECONDS", value_parser = seconds)]
    queue_timeout: Option<Duration>,
}

fn count(range: std::ops::RangeInclusive<u64>) -> RangedU64ValueParser<usize> {
    RangedU64ValueParser::new().range(range)
}

fn named(text: &str) -> Result<(String, String), &'static str> {
    let pair = text.split_once('=').filter(|(name, id)| !name.is_empty() && !id.is_empty());
    pair.map(|(name, id)| (name.into(), id.into()))
        .ok_or("expected NAME=ID_OR_FOLDER, such as sql=./my-adapter")
}

impl Models {
    pub fn threads(&self) -> NonZeroUsize {
        let chosen = self.threads.and_then(NonZeroUsize::new);
        chosen.or(available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
    }

    /// At least one setup. All have the same threads and memory plan.
    pub fn all(&self) -> Result<Vec<Setup>> {
        let mut entries = self.entries(&self.model)?;
        if entries.len() > 1 && self.revision.is_some() {
            let message = "--revision is for one Model: give each its own in --models";
            return Err(InferenceError::invalid("model", message));
        }
        if entries.len() > MOST_MODELS {
            let message = format!("there are {} Models, and may be {MOST_MODELS}", entries.len());
            return Err(InferenceError::invalid("model", message));
        }
        if !self.lora.is_empty() {
            let base = self.first_of(ModelKind::Generator, &entries)?;
            entries[base].adapters.extend_from_slice(&self.lora);
        }
        let resources = Resources::default();
        Ok(entries.iter().map(|entry| self.setup(entry, &resources)).collect())
    }

    /// For a command that runs one Model: the first of this `kind` in the file, or else, as with any flag, the last
    /// `--model`.
    pub fn one(&self, kind: ModelKind) -> Result<Setup> {
        let mut entries = self.entries(self.model.last().cloned().as_slice())?;
        let mut entry = entries.swap_remove(self.first_of(kind, &entries)?);
        entry.adapters.extend_from_slice(&self.lora);
        Ok(Setup { kind: Some(kind), ..self.setup(&entry, &Resources::default()) })
    }

    /// The index of the first entry of this `kind`. If there is none, 0: loading that Model then names its kind.
    fn first_of(&self, kind: ModelKind, entries: &[Entry]) -> Result<usize> {
        for (at, entry) in entries.iter().enumerate().filter(|_| entries.len() > 1) {
            if self.setup(entry, &Resources::default()).loader.kind()? == kind {
                return Ok(at);
            }
        }
        Ok(0)
    }

    /// Outside a server, `--lora` can only mean that its adapter is to answer.
    pub fn default_adapter(&self) -> Option<&str> {
        self.lora.last().map(|(name, _)| name.as_str())
    }

    /// The entries of the `--models` file, or else one for each distinct id.
    fn entries(&self, ids: &[String]) -> Result<Vec<Entry>> {
        if let Some(path) = &self.models {
            return models_file::read(path);
        }
        let distinct = ids.iter().enumerate().filter(|&(at, id)| !ids[..at].contains(id));
        let entry = |id| Entry { id, revision: self.revision.clone(), ..Entry::default() };
        Ok(distinct.map(|(_, id)| entry(id.clone())).collect())
    }

    fn setup(&self, entry: &Entry, resources: &Resources) -> Setup {
        let (engine, Entry { name, adapters, .. }) = (&self.engine, entry);
        let loader = ModelLoader::new(&entry.id)
            .offline(self.offline)
            .device(self.device)
            .precision(entry.precision.unwrap_or(self.precision))
            .cuda_graphs(!self.no_cuda_graphs)
            .threads(self.threads())
            .resources(resources)
            .on_progress(terminal::download_bar())
            .given(entry.revision.as_ref(), ModelLoader::revision)
            .given(self.kernels, ModelLoader::kernels);
        let loader = adapters.iter().fold(loader, |loader, (name, id)| loader.adapter(name, id));

        let mut options = EngineOptions::default();
        options.ceiling_limit = entry.max_tokens_limit.or(engine.max_tokens_limit);
        options.max_tokens_limit = options.ceiling_limit.unwrap_or(options.max_tokens_limit);
        options.kv_cache = !engine.no_kv_cache;
        options.kv_cache_mb = engine.kv_cache_mb;
        options.prefix_cache = !engine.no_prefix_cache;
        let drafts = engine.no_speculation.then_some(Drafts::None).or(engine.drafts);
        options.drafts = drafts.unwrap_or_default();
        options.max_batch = engine.max_batch;
        options.max_queue = engine.max_queue;
        options.queue_timeout = engine.queue_timeout.or(options.queue_timeout);
        Setup {
            name: name.clone(),
            loader,
            kind: None,
            adapters: adapters.clone(),
            options,
            drafts_chosen: drafts.is_some(),
        }
    }
}

#[cfg(test)]
mod tests {
    use clap::Parser;

    use super::*;

    /// These flags change only the speed, so no output can show that they arrive.
    #[test]
    fn speed_flags_reach_the_engine() {
        let options = |flag: &str| {
            crate::Command::parse_from(["binary", flag])
                .args
                .models
                .one(ModelKind::Generator)
                .unwrap()
                .options
        };
        assert_eq!(options("--offline").drafts, Drafts::All);
        assert_eq!(options("--no-speculation").drafts, Drafts::None);
        assert_eq!(options("--drafts=ngram").drafts, Drafts::Ngram);
        assert!(options("--offline").kv_cache && !options("--no-kv-cache").kv_cache);
    }
}
