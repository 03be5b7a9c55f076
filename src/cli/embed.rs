//! `--embed` with one Prompt.

use std::time::Instant;

use futures::executor::block_on;
use vllm_inferencer::{EncodeRequest, Encoder, EncoderEngine, ModelKind, Result};

use super::args::{Args, Prompt};
use super::terminal::{self, to_json};
use crate::api::embed::Embedded;
use crate::setup::Setup;

/// What would be wrong with any text is refused here.
pub fn start(args: &Args, setup: &Setup, encoder: Encoder) -> Result<EncoderEngine> {
    let engine = setup.start_encoder(encoder)?;
    engine.encode(&args.vectors.apply(EncodeRequest::embed([""; 0])))?;
    Ok(engine)
}

pub fn run(args: &Args, prompt: Prompt) -> Result<()> {
    let request =
        args.vectors.apply(EncodeRequest::embed([prompt.read()?])).truncate(args.truncate);
    let setup = args.models.one(ModelKind::Embedder)?;
    let encoder = setup.loader.load_encoder()?;
    let (description, engine) = (encoder.to_string(), start(args, &setup, encoder)?);
    let (start, prepared) = (Instant::now(), engine.prepare(&request)?);
    let answer = Embedded {
        prompt_tokens: prepared.lengths().sum(),
        embedding: block_on(prepared.start())?.concat(),
    };
    let line = if args.json { to_json(&answer) } else { to_json(&answer.embedding) }?;
    terminal::print(format_args!("{line}\n"))?;
    terminal::say_speed(&description, answer.prompt_tokens, start.elapsed());
    Ok(())
}
