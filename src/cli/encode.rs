//! `--embed` and `--classify` with one Prompt.

use std::time::Instant;

use futures::executor::block_on;
use serde_json::to_string;
use vllm_inferencer::{EncodeRequest, EncoderEngine, Result};

use super::args::{Args, Prompt};
use super::terminal::{print, say, speed};
use crate::api::classify::Classified;
use crate::api::embed::Embedded;
use crate::service::loading::Hashing;
use crate::service::registry::ModelRegistry;

/// What the flags ask for each of the `texts`.
pub fn request(args: &Args, texts: Vec<String>) -> EncodeRequest {
    let request = if args.classify {
        EncodeRequest::classify(texts)
    } else {
        args.vectors.apply(EncodeRequest::embed(texts))
    };
    request.truncate(args.truncate)
}

/// Refuses the flags if they would be wrong for any text.
pub fn check_flags(args: &Args, engine: &EncoderEngine) -> Result<()> {
    engine.encode(&request(args, Vec::new())).map(drop)
}

pub fn run(args: &Args, prompt: Prompt) -> Result<()> {
    let request = request(args, vec![prompt.read()?]);
    let models = ModelRegistry::load(args.models.one(args.model_kind())?, Hashing::None)?;
    let (start, engine) = (Instant::now(), models.first().encoder()?);
    let prepared = engine.prepare(&request)?;
    let (prompt_tokens, numbers) = (prepared.lengths().sum(), block_on(prepared.start())?.concat());
    let line = match (args.classify, args.json) {
        (true, _) => to_string(&Classified::new(engine.labels(), numbers, prompt_tokens)),
        (_, true) => to_string(&Embedded { embedding: numbers, prompt_tokens }),
        _ => to_string(&numbers),
    }?;
    print(format_args!("{line}\n"))?;
    say(speed(&models.first().loaded()?.description, prompt_tokens, start.elapsed()));
    Ok(())
}
