//! The flags, and the settings that they stand for.

use std::io::{self, Write};
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgGroup, Parser};
use clap_complete::Shell;
use vllm_inferencer::{ModelKind, Request, Result};

use super::form::{Form, Setting};
use super::input::TextFile;
use super::job_flags::JobFlags;
use super::models::Models;
use super::questions::Questions;
use super::terminal;
use crate::api::embed::VectorSettings;
use crate::api::sampling::{Given, Sampling};
use crate::logging::LogFormat;

/// What the arguments ask for.
pub enum Mode<'a> {
    Download,
    Generate(Prompt<'a>),
    Chat,
    Job(&'a Path),
    /// With the job's input, if it is given.
    Merge(Option<&'a Path>),
    List,
    Completions(Shell),
    Serve,
}

/// An instruction, a document, or both.
#[derive(Clone, Copy)]
pub struct Prompt<'a> {
    text: Option<&'a str>,
    pub file: Option<&'a Path>,
}

impl Prompt<'_> {
    pub fn read(self) -> Result<String> {
        let document = self.file.map(|path| TextFile::open(path)?.into_prompt()).transpose()?;
        Ok(Vec::from_iter(self.text.into_iter().chain(document.as_deref())).join("\n\n"))
    }
}

#[derive(clap::Args)]
#[command(group = ArgGroup::new("generating").args(["prompt", "prompt_file", "input", "chat"]).multiple(true))]
#[command(group = ArgGroup::new("source").args(["prompt", "prompt_file", "input"]).multiple(true))]
#[command(group = ArgGroup::new("rows").args(["input", "merge"]).multiple(true))]
pub struct Args {
    /// The text to continue, taken verbatim
    #[arg(short, long, value_name = "TEXT", allow_hyphen_values = true)]
    prompt: Option<String>,

    /// Read the Prompt from a file, or from stdin with -. It follows any --prompt, after a blank line
    #[arg(long, value_name = "PATH")]
    prompt_file: Option<PathBuf>,

    /// Answer each row of a file, or of stdin with -: a table, .xlsx, Parquet, JSON, an OpenAI batch file, or a Prompt a line
    #[arg(long, value_name = "FILE", conflicts_with_all = ["prompt", "prompt_file"])]
    input: Option<PathBuf>,

    /// Go through the Model's chat template: one turn for each Prompt, or without one a conversation
    #[arg(long)]
    pub chat: bool,

    /// Ask the questions in this JSON or YAML file about the Prompt, or about each row of --input
    #[arg(long, value_name = "FILE", requires = "source", value_parser = |path: &str| Questions::read(path))]
    #[arg(conflicts_with_all = ["embed", "classify", "VectorSettings", "chat", "max_tokens", "logprobs", "Form", "Sampling"])]
    pub questions: Option<Questions>,

    /// How many Tokens to generate at most [default: 50, or with --chat until the context is full, up to 2048 for a row of --input]
    #[arg(long, value_name = "N", requires = "generating", allow_negative_numbers = true)]
    pub max_tokens: Option<usize>,

    /// Print the /generate response instead of the text
    #[arg(long, requires = "generating")]
    pub json: bool,

    /// Like --json, with the log-probability of each generated Token, and with --choice each label's probability
    #[arg(long, requires = "generating")]
    pub logprobs: bool,

    /// Fetch and verify the Models, print their folders or GGUF files, and exit
    #[arg(long, conflicts_with = "generating")]
    download_only: bool,

    /// Print the cached Models that can run, and exit
    #[arg(long, conflicts_with_all = ["generating", "download_only"])]
    list_models: bool,

    /// Print a script that completes these flags in a shell, and exit
    #[arg(long, value_name = "SHELL")]
    completions: Option<Shell>,

    /// How stderr is written
    #[arg(long, env = "INFERENCER_LOG_FORMAT", value_name = "FORMAT", default_value = "text")]
    pub log_format: LogFormat,

    #[command(flatten)]
    pub setting: Setting,

    #[command(flatten, next_help_heading = "Jobs")]
    pub job: JobFlags,

    #[command(flatten, next_help_heading = "Structured output")]
    pub form: Form,

    #[command(flatten, next_help_heading = "Sampling")]
    pub sampling: Sampling,

    /// Print the vector of the Prompt, or of each line of --input, instead of a continuation
    #[arg(long, help_heading = "Embedding and classifying", requires = "source")]
    #[arg(conflicts_with_all = ["chat", "max_tokens", "logprobs", "Form", "Sampling"])]
    pub embed: bool,

    /// Print a classifier's label and probabilities for the Prompt, or for each row of --input
    #[arg(long, help_heading = "Embedding and classifying", requires = "source")]
    #[arg(conflicts_with_all = ["embed", "VectorSettings", "chat", "max_tokens", "logprobs", "Form", "Sampling"])]
    pub classify: bool,

    /// Cut the end off texts that are too long for an embedder, a reranker or a classifier, instead of refusing them
    #[arg(long, help_heading = "Embedding and classifying", env = "INFERENCER_TRUNCATE", value_parser = BoolishValueParser::new())]
    pub truncate: bool,

    #[command(flatten, next_help_heading = "Embedding and classifying")]
    pub vectors: VectorSettings,

    #[command(flatten, next_help_heading = "Model")]
    pub models: Models,
}

impl Args {
    pub fn mode(&self) -> Mode<'_> {
        let prompt = Prompt { text: self.prompt.as_deref(), file: self.prompt_file.as_deref() };
        match (&self.input, self.completions) {
            (_, Some(shell)) => Mode::Completions(shell),
            (input, _) if !self.job.merge.is_empty() => Mode::Merge(input.as_deref()),
            (Some(path), _) => Mode::Job(path),
            _ if prompt.text.is_some() || prompt.file.is_some() => Mode::Generate(prompt),
            _ if self.list_models => Mode::List,
            _ if self.chat => Mode::Chat,
            _ if self.download_only => Mode::Download,
            _ => Mode::Serve,
        }
    }

    /// The kind of Model that answers a Prompt or a row.
    pub fn model_kind(&self) -> ModelKind {
        match (self.embed, self.classify) {
            (true, _) => ModelKind::Embedder,
            (_, true) => ModelKind::Classifier,
            _ => ModelKind::Generator,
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

    /// The labels whose probabilities are wanted.
    pub fn labels(&self) -> Option<&[String]> {
        self.form.choice.as_deref().filter(|_| self.logprobs)
    }
}

/// Parses the command line and the environment, or exits with a usage error.
pub fn read_flags<C: Parser>() -> C {
    C::try_parse().unwrap_or_else(|error| {
        let failure = error.print().and_then(|()| io::stdout().flush()).err();
        if let Some(failure) = failure
            .filter(|failure| !error.use_stderr() && failure.kind() != io::ErrorKind::BrokenPipe)
        {
            terminal::say(format_args!("error: cannot write to stdout: {failure}"));
            std::process::exit(1);
        }
        if let Some(variable) = variable_at_fault(&error, &C::command()) {
            terminal::say(format_args!("That value comes from {variable}: correct or unset it."));
        }
        std::process::exit(error.exit_code())
    })
}

/// The environment variable that holds the value clap refused, or that clashes with a flag. clap's message
/// names only flags.
fn variable_at_fault(error: &clap::Error, command: &clap::Command) -> Option<String> {
    let named = |kind| error.get(kind).map(ToString::to_string);
    let value = named(ContextKind::InvalidValue);
    let flags = [named(ContextKind::InvalidArg), named(ContextKind::PriorArg)];
    flags.into_iter().flatten().find_map(|flag| {
        let long = flag.trim_start_matches('-').split(' ').next();
        let variable = command.get_arguments().find(|arg| arg.get_long() == long)?.get_env()?;
        let held = std::env::var_os(variable)?;
        let clashes = error.kind() == ErrorKind::ArgumentConflict;
        (clashes || held == **value.as_ref()?).then(|| variable.display().to_string())
    })
}
