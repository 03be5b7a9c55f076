//! `--embed`: the vector of a Prompt, or of each line of a file.

use std::path::Path;
use std::time::Instant;

use futures::executor::block_on;
use futures::{FutureExt, TryFutureExt};
use serde::Serialize;
use vllm_inferencer::{EncodeRequest, EncoderEngine, InferenceError, ModelKind, Result};

use super::args::{Args, Format, Prompt};
use super::batch::{self, Running};
use super::input::TextFile;
use super::terminal::{self, to_json};
use crate::api::embed::{EmbeddingBody, Prompts};
use crate::api::json::{self, Rest};
use crate::setup::Setup;

#[derive(Serialize)]
struct Embedded {
    embedding: Vec<f32>,
    prompt_tokens: usize,
}

/// The Engine and its description. What would be wrong with any text is refused here.
fn start(args: &Args, setup: &Setup) -> Result<(EncoderEngine, String)> {
    let encoder = setup.loader.load_encoder()?;
    let (description, engine) = (encoder.to_string(), setup.start_encoder(encoder)?);
    engine.encode(&args.vectors.apply(EncodeRequest::embed([""; 0])))?;
    Ok((engine, description))
}

fn submit(engine: &EncoderEngine, request: &EncodeRequest) -> Result<Running<Embedded>> {
    let prepared = engine.prepare(request)?;
    let prompt_tokens = prepared.lengths().sum();
    let answer = move |vectors: Vec<Vec<f32>>| {
        (prompt_tokens, Embedded { embedding: vectors.concat(), prompt_tokens })
    };
    Ok(prepared.start().map_ok(answer).boxed())
}

pub fn one(args: &Args, prompt: Prompt) -> Result<()> {
    let request =
        args.vectors.apply(EncodeRequest::embed([prompt.read()?])).truncate(args.truncate);
    let (engine, description) = start(args, &args.models.one(ModelKind::Embedder)?)?;
    let start = Instant::now();
    let (tokens, answer) = block_on(submit(&engine, &request)?)?;
    let line = if args.json { to_json(&answer) } else { to_json(&answer.embedding) }?;
    terminal::print(format_args!("{line}\n"))?;
    terminal::say_speed(&description, tokens, start.elapsed());
    Ok(())
}

pub fn file(args: &Args, path: &Path) -> Result<()> {
    let (file, mut setup) = (TextFile::open(path)?, args.models.one(ModelKind::Embedder)?);
    let ahead = batch::read_ahead(&mut setup.options);
    let (engine, description) = start(args, &setup)?;
    let (defaults, truncates) = (args.vectors.clone(), args.truncate);

    batch::run(args, (file, path), (&description, ahead), move |format, text| {
        if format == Format::Text {
            return submit(
                &engine,
                &defaults.apply(EncodeRequest::embed([text])).truncate(truncates),
            );
        }
        let mut body: EmbeddingBody = json::read(text.as_bytes())?;
        body.model.iter().try_for_each(|name| setup.adapter_named(name).map(drop))?;
        body.input = body.input.or(other_name(&body.rest));
        if matches!(body.input, Some(Prompts::Texts(_) | Prompts::IdLists(_))) {
            return Err(InferenceError::invalid(
                "input",
                "input must be one text: give each its own line",
            ));
        }
        submit(&engine, &body.into_request(Some(&defaults), truncates)?)
    })
}

/// Files of Prompts and corpora have their own names for a line's text.
fn other_name(fields: &Rest) -> Option<Prompts> {
    ["prompt", "text"]
        .iter()
        .find_map(|name| Some(Prompts::Text(fields.get(*name)?.as_str()?.into())))
}
