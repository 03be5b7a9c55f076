//! The binary: dispatches to the CLI or the HTTP Server.

mod api;
mod cli;
mod job;
mod logging;
mod server;
mod service;

use std::io::Write;
use std::process::ExitCode;

use clap::CommandFactory;
use vllm_inferencer::{InferenceError, ModelKind, Remedy, Result};

use crate::cli::{Args, Mode, hints};
use crate::logging::stderr::Stderr;
use crate::server::ServerOptions;

const EXAMPLES: &str = r#"Examples:
  vllm_inferencer -p "Once upon a time"
  vllm_inferencer -m HuggingFaceTB/SmolLM2-360M-Instruct --chat
  vllm_inferencer -m HuggingFaceTB/SmolLM2-360M-Instruct --chat \
      -p "Summarise:" --prompt-file notes.txt
  vllm_inferencer -m HuggingFaceTB/SmolLM2-1.7B-Instruct --questions questions.yaml \
      --input tickets.xlsx --prompt-column text --output answers.xlsx
  vllm_inferencer -m HuggingFaceTB/SmolLM2-1.7B-Instruct-GGUF:Q4_K_M --port 8080"#;

/// Runs a language model. With a Prompt it prints the continuation; without one it serves
/// POST /generate, GET /health, the OpenAI routes and a page to try it.
#[derive(clap::Parser)]
#[command(version, args_override_self = true, after_help = EXAMPLES)]
struct Command {
    #[command(flatten)]
    args: Args,

    #[command(flatten, next_help_heading = "Server")]
    server: ServerOptions,
}

fn main() -> ExitCode {
    // Leaked, so that a job's reader thread can borrow the flags.
    let Command { args, server } = &*Box::leak(Box::new(cli::read_flags()));
    Remedy::set_wording(api::flags::flag_for);
    size_candle_pools(args);
    let code = match run(args, server) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            cli::terminal::say_error(&error);
            hints::if_mistyped(&args.models.model);
            ExitCode::from(if matches!(error, InferenceError::InvalidInput { .. }) { 2 } else { 1 })
        }
    };
    let _ = Stderr.flush();
    code
}

fn run(args: &'static Args, server: &ServerOptions) -> Result<()> {
    let mode = args.mode();
    logging::start_logging(matches!(mode, Mode::Serve), args.log_format)?;
    match &mode {
        Mode::Generate(prompt) if prompt.file.is_none() => {
            hints::if_text_is_piped("add --prompt-file - to put it after the Prompt");
        }
        Mode::Serve => hints::if_text_is_piped(
            "this is a server. For an answer, use --prompt-file - or --input -",
        ),
        _ => {}
    }
    match mode {
        Mode::Download => cli::download(args),
        Mode::List => cli::list_models(),
        Mode::Completions(shell) => cli::completions(shell, Command::command()),
        Mode::Generate(prompt) if args.model_kind() != ModelKind::Generator => {
            cli::encode::run(args, prompt)
        }
        Mode::Generate(prompt) => match &args.questions {
            Some(questions) => cli::decide::run(args, questions, prompt),
            None => cli::generate(args, prompt),
        },
        Mode::Chat => cli::chat::run(args),
        Mode::Job(path) => job::run(args, path),
        Mode::Merge(input) => job::merge(args, input),
        Mode::Serve => server::serve(args.models.all()?, args.truncate, server),
    }
}

/// Makes `--threads` hold for the reference kernels too. Candle has no other way to size its pools,
/// and by default counts the host's cores whatever the container's quota.
fn size_candle_pools(args: &Args) {
    for variable in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
        // SAFETY: no other thread exists yet, so none is reading the environment.
        unsafe { std::env::set_var(variable, args.models.threads().to_string()) };
    }
}
