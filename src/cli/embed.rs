//! `--embed` with one Prompt.

use std::time::Instant;

use futures::executor::block_on;
use serde_json::to_string;
use vllm_inferencer::{EncodeRequest, EncoderEngine, ModelKind, Result};

use super::args::{Args, Prompt};
use super::terminal::{print, say, speed};
use crate::api::embed::Embedded;
use crate::service::loading::Hashing;
use crate::service::registry::ModelRegistry;

/// Refuses the flags if they would be wrong for any text.
pub fn check_flags(args: &Args, engine: &EncoderEngine) -> Result<()> {
    engine.encode(&args.vectors.apply(EncodeRequest::embed([""; 0]))).map(drop)
}

pub fn run(args: &Args, prompt: Prompt) -> Result<()> {
    let request =
        args.vectors.apply(EncodeRequest::embed([prompt.read()?])).truncate(args.truncate);
    let models = ModelRegistry::load(args.models.one(ModelKind::Embedder)?, Hashing::None)?;
    let (start, prepared) = (Instant::now(), models.first().encoder()?.prepare(&request)?);
    let answer = Embedded {
        prompt_tokens: prepared.lengths().sum(),
        embedding: block_on(prepared.start())?.concat(),
    };
    let line = if args.json { to_string(&answer) } else { to_string(&answer.embedding) }?;
    print(format_args!("{line}\n"))?;
    say(speed(&models.first().loaded()?.description, answer.prompt_tokens, start.elapsed()));
    Ok(())
}
