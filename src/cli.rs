//! The command line: one Generation printed as it grows, a file of them, a chat, or a download.

mod args;
pub mod batch;
pub mod chat;
mod input;
mod logging;
mod terminal;

use std::{path::Path, time::Duration};

use vllm_inferencer::{Chat, Engine, Event, InferenceError, Request, Response, Result};

pub use self::{args::Args, logging::start_logging, terminal::say_error};
use self::{input::TextFile, terminal::print};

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

pub fn download(args: &Args) -> Result<()> {
    let folder = args.loader().download()?;
    print(format_args!("{}\n", folder.components().as_path().display()))
}

pub fn generate(args: &Args, prompt: Prompt) -> Result<()> {
    let prompt = match prompt {
        Prompt::Text(text) => text.to_owned(),
        Prompt::File(path) => TextFile::open(path)?.into_prompt()?,
    };
    let (request, opening) = match args.chat {
        true if !prompt.is_empty() => (args.request(Chat::new().message("user", &prompt))?, ""),
        _ => (args.request(&prompt)?, prompt.as_str()),
    };
    Speaker::start(args, &request)?.answer(request, opening).map(drop)
}

/// An Engine whose answers are printed.
struct Speaker {
    engine: Engine,
    description: String,
    json: bool,
}

impl Speaker {
    /// Loads the Model, unless a request `like` this can be refused without waiting for a download.
    fn start(args: &Args, like: &Request) -> Result<Self> {
        let options = args.engine_options();
        like.check_without_model(&options)?;
        let model = args.loader().load()?;
        let description = model.to_string();
        Ok(Self {
            engine: crate::start_engine(model, options)?,
            description,
            json: args.json || args.logprobs,
        })
    }

    /// Prints `opening` and the completion as it grows, or the JSON response.
    fn answer(&self, request: Request, opening: &str) -> Result<Response> {
        let generation = self.engine.submit(request)?;
        let show = |text: &str| if self.json { Ok(()) } else { print(text) };
        show(opening)?;
        for event in generation {
            match event {
                Ok(Event::Text { text, .. }) => show(&text)?,
                Ok(Event::Done(response)) => {
                    let body = if self.json { to_json(&response)? } else { String::new() };
                    print(format_args!("{body}\n"))?;
                    let time = Duration::from_millis(response.time_ms);
                    terminal::say_speed(&self.description, response.tokens_generated, time);
                    return Ok(response);
                }
                Ok(_) => {}
                Err(error) => return show("\n").and(Err(error)),
            }
        }
        Err(InferenceError::GenerationError("it ended without an answer".into()))
    }
}

fn to_json(value: &impl serde::Serialize) -> Result<String> {
    serde_json::to_string(value).map_err(|error| InferenceError::IoError(error.to_string()))
}
