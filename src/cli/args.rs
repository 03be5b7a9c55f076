//! The flags, and the settings that they stand for.

use std::num::NonZeroUsize;
use std::path::{Path, PathBuf};

use clap::builder::BoolishValueParser;
use clap::error::{ContextKind, ErrorKind};
use clap::{ArgGroup, Parser};
use vllm_inferencer::{Request, Result};

use super::form::{Form, Setting};
use super::input::TextFile;
use super::models::Models;
use super::terminal;
use crate::api::embed::VectorSettings;
use crate::api::sampling::{Given, Sampling};
use crate::logging::LogFormat;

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

impl Prompt<'_> {
    pub fn read(self) -> Result<String> {
        match self {
            Self::Text(text) => Ok(text.to_owned()),
            Self::File(path) => TextFile::open(path)?.into_prompt(),
        }
    }
}

/// What a line of the file is.
#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A /generate body, or with --embed a /v1/embeddings body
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

    /// Fetch and verify the Models, print their folders and exit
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

    /// Print the vector of the Prompt, or of each line of --input, instead of a continuation
    #[arg(long, help_heading = "Embedding", requires = "source")]
    #[arg(conflicts_with_all = ["chat", "max_tokens", "logprobs", "Form", "Sampling"])]
    pub embed: bool,

    /// Cut the end off texts that are too long for an embedder or a reranker, instead of refusing them
    #[arg(long, help_heading = "Embedding", env = "INFERENCER_TRUNCATE", value_parser = BoolishValueParser::new())]
    pub truncate: bool,

    #[command(flatten, next_help_heading = "Embedding")]
    pub vectors: VectorSettings,

    #[command(flatten)]
    pub models: Models,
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
        self.models.threads()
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

/// The environment variable that holds the value clap refused, or that clashes with a flag. Its message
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
