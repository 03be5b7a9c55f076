//! `--questions` with one Prompt.

use std::time::Instant;

use serde_json::Value;
use vllm_inferencer::{Drafts, ModelKind, Result};

use super::args::{Args, Prompt};
use super::questions::{Decided, Questions};
use super::terminal::{print, say, speed};
use crate::service::loading::Hashing;
use crate::service::registry::ModelRegistry;

pub fn run(args: &Args, questions: &Questions, prompt: Prompt) -> Result<()> {
    let (state, mut setup) = (prompt.read()?, args.models.one(ModelKind::Generator)?);
    setup.options.drafts = Drafts::None;
    let hashing = if questions.is_calibrated() { Hashing::System } else { Hashing::None };
    let (models, start) = (ModelRegistry::load(setup, hashing)?, Instant::now());
    let Decided { fields, tokens, .. } =
        questions.decide(models.find(args.models.default_adapter())?, state)?;
    print(format_args!("{}\n", Value::Object(fields)))?;
    say(speed(&models.first().loaded()?.description, tokens, start.elapsed()));
    Ok(())
}
