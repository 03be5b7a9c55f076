//! The command line: one Generation printed as it grows, a file of them, or a download.

mod args;
pub mod batch;
mod input;
mod terminal;

use std::{path::Path, time::Duration};

use vllm_inferencer::{Engine, Event, InferenceError, Result};

pub use self::{
    args::Args,
    terminal::{say, start_logging},
};
use self::{input::TextFile, terminal::print};

/// What the arguments ask for.
pub enum Mode<'a> {
    Download,
    Generate(Prompt<'a>),
    Batch(&'a Path),
    Serve,
}

pub enum Prompt<'a> {
    Text(&'a str),
    File(&'a Path),
}

pub fn download(args: &Args) -> Result<()> {
    let folder = args.loader().download()?;
    print(format_args!("{}\n", folder.components().as_path().display()))
}

pub fn generate(args: &Args, prompt: Prompt) -> Result<()> {
    let prompt = match prompt {
        Prompt::Text(text) => text.to_owned(),
        Prompt::File(path) => TextFile::open(path)?.into_prompt()?,
    };
    let request = args.request(&prompt)?;
    // What needs no Model to be refused should not wait for a download.
    let options = args.engine_options();
    request.check_without_model(&options)?;

    let model = args.loader().load()?;
    let description = model.to_string();
    let generation = Engine::start(model, options)?.submit(request)?;

    let json = args.json || args.logprobs;
    if !json {
        print(&prompt)?;
    }
    for event in generation {
        match event {
            Ok(Event::Text { text, .. }) if !json => print(text)?,
            Ok(Event::Done(response)) => {
                let body = if json { to_json(&response)? } else { String::new() };
                print(format_args!("{body}\n"))?;
                let time = Duration::from_millis(response.time_ms);
                terminal::say_speed(&description, response.tokens_generated, time);
            }
            Ok(_) => {}
            Err(error) => {
                print(if json { "" } else { "\n" })?;
                return Err(error);
            }
        }
    }
    Ok(())
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| InferenceError::IoError(error.to_string()))
}
