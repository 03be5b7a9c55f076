//! The binary: dispatches to the CLI or the HTTP Server.

mod api;
mod cli;
mod logging;
mod server;
mod setup;

use std::process::ExitCode;

use vllm_inferencer::{InferenceError, Result};

use crate::cli::{Args, Mode};
use crate::server::ServerOptions;

/// Runs a language model. With a Prompt it prints the continuation; without one it serves
/// POST /generate, GET /health, the OpenAI routes and a page to try it.
#[derive(clap::Parser)]
#[command(version, args_override_self = true)]
struct Command {
    #[command(flatten)]
    args: Args,

    #[command(flatten, next_help_heading = "Server")]
    server: ServerOptions,
}

fn main() -> ExitCode {
    let Command { args, server } = cli::read_flags();
    size_candle_pools(&args);
    match run(&args, &server) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            cli::say_error(&error);
            ExitCode::from(if matches!(error, InferenceError::InvalidInput { .. }) { 2 } else { 1 })
        }
    }
}

fn run(args: &Args, server: &ServerOptions) -> Result<()> {
    let mode = args.mode();
    logging::start_logging(matches!(mode, Mode::Serve), args.log_format);
    match mode {
        Mode::Download => cli::download(args),
        Mode::Generate(prompt) if args.embed => cli::embed::one(args, prompt),
        Mode::Generate(prompt) => cli::generate(args, prompt),
        Mode::Chat => cli::chat::run(args),
        Mode::Batch(path) if args.embed => cli::embed::file(args, path),
        Mode::Batch(path) => cli::lines::run(args, path),
        Mode::Serve => server::serve(args.models.all()?, args.truncate, server),
    }
}

/// Makes `--threads` hold for the reference kernels too. Candle has no other way to size its pools,
/// and by default counts the host's cores whatever the container's quota.
fn size_candle_pools(args: &Args) {
    for variable in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
        // SAFETY: no other thread exists yet, so none is reading the environment.
        unsafe { std::env::set_var(variable, args.threads().to_string()) };
    }
}
