//! One answer on stdout, as it grows.

use std::time::Duration;

use vllm_inferencer::{Engine, Event, InferenceError, Request, Response, Result};

use super::args::Args;
use super::terminal::{self, print, to_json};

/// An Engine whose answers are printed.
pub struct Speaker {
    pub engine: Engine,
    pub description: String,
    json: bool,
}

impl Speaker {
    /// Loads the Model, unless a request `like` this can be refused without waiting for a download.
    pub fn start(args: &Args, like: &Request) -> Result<Self> {
        let setup = args.setup();
        like.check_without_model(&setup.options)?;
        let model = setup.loader.load()?;
        let description = model.to_string();
        let engine = setup.start_engine(model)?;
        Ok(Self { engine, description, json: args.json || args.logprobs })
    }

    /// Prints `opening` and the completion as it grows, or the JSON response.
    pub fn answer(&self, request: Request, opening: &str) -> Result<Response> {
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
