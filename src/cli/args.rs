//! The flags, and the settings that they stand for.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};
use std::thread::available_parallelism;
use std::time::Duration;

use clap::builder::{BoolishValueParser, NonEmptyStringValueParser, RangedU64ValueParser};
use clap::error::{ContextKind, ContextValue};
use clap::{ArgGroup, Parser};
use vllm_inferencer::{
    DEFAULT_MODEL, Device, Drafts, EngineOptions, Kernels, ModelLoader, Precision, Request, Result,
};

use super::form::{Form, Setting};
use super::terminal;
use crate::api::flags::seconds;
use crate::api::sampling::{Given, Sampling};
use crate::logging::LogFormat;
use crate::setup::Setup;

/// What the arguments ask for.
pub enum Mode<'a> {
    Download,
    Generate(Prompt<'a>),
    Chat,
    Batch(&'a Path),
    Serve,
}

pub enum Prompt<'a> {
    Text(&'a str),
    File(&'a Path),
}

/// What a line of the file is.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A /generate body
    Jsonl,
    /// A Prompt
    Text,
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("generating").args(["prompt", "prompt_file", "input", "chat"]).multiple(true))]
pub struct Args {
    /// The text to continue, taken verbatim
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, group = "source")]
    prompt: Option<String>,

    /// Read the Prompt from a file, or from stdin with -
    #[arg(long, value_name = "PATH", group = "source")]
    prompt_file: Option<PathBuf>,

    /// Run a file of Prompts, or stdin with -: JSON Lines of /generate bodies, or one Prompt a line
    #[arg(long, value_name = "FILE", group = "source")]
    input: Option<PathBuf>,

    /// What a line of --input is [default: by the file's extension, else by its first line]
    #[arg(long, value_name = "FORMAT", requires = "input")]
    pub input_format: Option<Format>,

    /// Converse through the Model's chat template: a line of stdin a message, or one turn with a Prompt
    #[arg(long, conflicts_with = "input")]
    pub chat: bool,

    /// How many Tokens to generate at most [default: 50, or with --chat until the context is full]
    #[arg(long, value_name = "N", requires = "generating", allow_negative_numbers = true)]
    max_tokens: Option<usize>,

    /// Print the /generate response instead of the text
    #[arg(long, requires = "generating")]
    pub json: bool,

    /// Like --json, with the log-probability of each generated Token
    #[arg(long, requires = "generating")]
    pub logprobs: bool,

    /// Fetch and verify the Model, print its folder and exit
    #[arg(long, conflicts_with = "generating")]
    download_only: bool,

    /// How stderr is written
    #[arg(long, env = "INFERENCER_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    #[command(flatten)]
    pub setting: Setting,

    #[command(flatten, next_help_heading = "Structured output")]
    pub form: Form,

    #[command(flatten, next_help_heading = "Sampling")]
    sampling: Sampling,

    #[command(flatten, next_help_heading = "Model")]
    model: ModelArgs,

    #[command(flatten, next_help_heading = "Engine")]
    engine: EngineArgs,
}

#[derive(clap::Args)]
struct ModelArgs {
    /// A Hub id or a folder
    #[arg(long, env = "INFERENCER_MODEL", value_name = "ID_OR_FOLDER", default_value = DEFAULT_MODEL)]
    model: String,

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

    /// tuned or reference [default: tuned, if they can run the model]
    #[arg(long, env = "INFERENCER_KERNELS")]
    kernels: Option<Kernels>,

    /// Launch the tuned CUDA kernels one by one. The output is the same
    #[arg(long, env = "INFERENCER_NO_CUDA_GRAPHS", value_parser = BoolishValueParser::new())]
    no_cuda_graphs: bool,

    /// f32, which is exact, or int8, which is faster and smaller but changes the output
    #[arg(long, env = "INFERENCER_PRECISION", default_value = "f32")]
    precision: Precision,

    /// CPU threads [default: the cores that this process may use]
    #[arg(long, env = "INFERENCER_THREADS", value_name = "N", value_parser = count(1..=1024))]
    threads: Option<usize>,
}

#[derive(clap::Args)]
struct EngineArgs {
    /// The largest Max Tokens that a request may ask for [default: 512, but none for --chat and /v1]
    #[arg(long, env = "INFERENCER_MAX_TOKENS_LIMIT", value_name = "N", value_parser = count(1..=1 << 24))]
    max_tokens_limit: Option<usize>,

    /// Compute the whole sequence again for each Token
    #[arg(long, env = "INFERENCER_NO_KV_CACHE", value_parser = BoolishValueParser::new())]
    no_kv_cache: bool,

    /// MiB for all KV Caches [default: 768 or the Model's whole context, within half the spare memory]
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

impl Args {
    pub fn mode(&self) -> Mode<'_> {
        match (&self.prompt, &self.prompt_file, &self.input) {
            (Some(text), _, _) => Mode::Generate(Prompt::Text(text)),
            (_, Some(path), _) => Mode::Generate(Prompt::File(path)),
            (_, _, Some(path)) => Mode::Batch(path),
            _ if self.chat => Mode::Chat,
            _ if self.download_only => Mode::Download,
            _ => Mode::Serve,
        }
    }

    pub fn request(&self, prompt: impl Into<vllm_inferencer::Prompt>) -> Result<Request> {
        let request = Request::new(prompt)
            .logprobs(self.logprobs)
            .given(self.form.read()?, Request::structured);
        self.sampling.apply(match self.chat {
            true => request.ceiling(self.max_tokens),
            false => request.given(self.max_tokens, Request::max_tokens),
        })
    }

    pub fn threads(&self) -> NonZeroUsize {
        let chosen = self.model.threads.and_then(NonZeroUsize::new);
        chosen.or(available_parallelism().ok()).unwrap_or(NonZeroUsize::MIN)
    }

    pub fn loader(&self) -> ModelLoader {
        let ModelArgs { model, revision, offline, device, kernels, precision, .. } = &self.model;
        let mut loader = ModelLoader::new(model)
            .offline(*offline)
            .device(*device)
            .precision(*precision)
            .cuda_graphs(!self.model.no_cuda_graphs)
            .threads(self.threads())
            .on_progress(terminal::download_bar());
        if let Some(revision) = revision {
            loader = loader.revision(revision);
        }
        if let Some(kernels) = kernels {
            loader = loader.kernels(*kernels);
        }
        loader
    }

    pub fn setup(&self) -> Setup {
        let mut options = EngineOptions::default();
        options.max_tokens_limit = self.engine.max_tokens_limit.unwrap_or(options.max_tokens_limit);
        options.ceiling_limit = self.engine.max_tokens_limit;
        options.kv_cache = !self.engine.no_kv_cache;
        options.kv_cache_mb = self.engine.kv_cache_mb;
        options.prefix_cache = !self.engine.no_prefix_cache;
        let drafts = self.engine.no_speculation.then_some(Drafts::None).or(self.engine.drafts);
        options.drafts = drafts.unwrap_or_default();
        options.max_batch = self.engine.max_batch;
        options.max_queue = self.engine.max_queue;
        options.queue_timeout = self.engine.queue_timeout.or(options.queue_timeout);
        Setup { loader: self.loader(), options, drafts_chosen: drafts.is_some() }
    }
}

/// Parses the command line and the environment, or exits with a usage error.
pub fn read_flags<C: Parser>() -> C {
    C::try_parse().unwrap_or_else(|error| {
        let _ = error.print();
        if let Some(variable) = variable_at_fault(&error, &C::command()) {
            terminal::say(format_args!("That value comes from {variable}: correct or unset it."));
        }
        std::process::exit(error.exit_code())
    })
}

/// The environment variable that holds the value clap refused. Its message names only the flag.
fn variable_at_fault(error: &clap::Error, command: &clap::Command) -> Option<String> {
    let (Some(ContextValue::String(flag)), Some(ContextValue::String(value))) =
        (error.get(ContextKind::InvalidArg), error.get(ContextKind::InvalidValue))
    else {
        return None;
    };
    let long = flag.trim_start_matches('-').split(' ').next();
    let variable = command.get_arguments().find(|arg| arg.get_long() == long)?.get_env()?;
    (std::env::var_os(variable)? == value.as_str()).then(|| variable.display().to_string())
}

#[cfg(test)]
mod tests {
    use super::*;

    /// These change only the speed, so no output can show that they arrive.
    #[test]
    fn speed_flags_reach_the_engine() {
        let options =
            |flag: &str| crate::Command::parse_from(["binary", flag]).args.setup().options;
        assert_eq!(options("--offline").drafts, Drafts::All);
        assert_eq!(options("--no-speculation").drafts, Drafts::None);
        assert_eq!(options("--drafts=ngram").drafts, Drafts::Ngram);
        assert!(options("--offline").kv_cache && !options("--no-kv-cache").kv_cache);
    }
}
