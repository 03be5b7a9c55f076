//! The command line: one Generation printed as it grows, or a download.

mod args;
mod input;
mod terminal;

use std::path::Path;

use vllm_inferencer::{Engine, Event, InferenceError, Request, Result};

use self::terminal::print;
pub use self::{
    args::Args,
    terminal::{say, start_logging},
};

/// What the arguments ask for.
pub enum Mode<'a> {
    Download,
    Generate(Prompt<'a>),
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
        Prompt::File(path) => input::read_prompt(path)?,
    };
    let mut request = Request::new(&prompt).logprobs(args.logprobs);
    if let Some(max_tokens) = args.max_tokens {
        request = request.max_tokens(max_tokens);
    }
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
                let (count, seconds) =
                    (response.tokens_generated, response.time_ms.max(1) as f64 / 1e3);
                let speed = count as f64 / seconds;
                let plural = if count == 1 { "" } else { "s" };
                say(format_args!(
                    "{description}: {count} Token{plural} in {seconds:.2} s, {speed:.1} Tokens/s"
                ));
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
