//! The binary: dispatches to the CLI or the HTTP Server.

mod cli;
mod server;

use std::process::ExitCode;

use vllm_inferencer::{Engine, EngineOptions, InferenceError, Model, Result};

use crate::cli::{Args, Mode};

fn main() -> ExitCode {
    let args = Args::read();
    size_candle_pools(&args);
    match run(&args) {
        Ok(()) => ExitCode::SUCCESS,
        Err(error) => {
            cli::say_error(&error);
            ExitCode::from(if matches!(error, InferenceError::InvalidInput { .. }) { 2 } else { 1 })
        }
    }
}

fn run(args: &Args) -> Result<()> {
    let mode = args.mode();
    cli::start_logging(matches!(mode, Mode::Serve), args.log_format);
    match mode {
        Mode::Download => cli::download(args),
        Mode::Generate(prompt) => cli::generate(args, prompt),
        Mode::Chat => cli::chat::run(args),
        Mode::Batch(path) => cli::batch::run(args, path),
        Mode::Serve => server::serve(args.loader(), args.engine_options(), &args.server),
    }
}

/// An Engine that lives until the process ends. Freeing a Model on a GPU would race with CUDA's own
/// exit handlers.
fn start_engine(model: Model, options: EngineOptions) -> Result<Engine> {
    Engine::start(model, options).inspect(|engine| std::mem::forget(engine.clone()))
}

/// Makes `--threads` hold for the reference kernels too. Candle has no other way to size its pools,
/// and by default counts the host's cores whatever the container's quota.
fn size_candle_pools(args: &Args) {
    for variable in ["RAYON_NUM_THREADS", "CANDLE_NUM_THREADS"] {
        // SAFETY: no other thread exists yet, so none is reading the environment.
        unsafe { std::env::set_var(variable, args.threads().to_string()) };
    }
}
