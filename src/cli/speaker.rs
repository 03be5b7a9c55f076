//! One answer on stdout, as it grows.

use std::time::Duration;

use futures::executor::block_on;
use vllm_inferencer::{
    Engine, Event, FinishReason, InferenceError, ModelKind, ReplyPart, Request, Response, Result,
};

use super::args::Args;
use super::terminal::{self, print, to_json};

/// An Engine whose answers are printed.
pub struct Speaker {
    pub engine: Engine,
    pub description: String,
    json: bool,
    /// Whether stdout must have nothing but the structured output.
    is_structured: bool,
}

impl Speaker {
    /// Loads the Model, unless a request `like` this can be refused without waiting for a download.
    pub fn start(args: &Args, like: &Request) -> Result<Self> {
        let setup = args.models.one(ModelKind::Generator)?;
        like.check_without_model(&setup.options)?;
        let model = setup.loader.load()?;
        let description = model.to_string();
        let engine = args.models.default_engine(&setup.start_engine(model)?)?;
        Ok(Self {
            engine,
            description,
            json: args.json || args.logprobs,
            is_structured: args.form.is_given(),
        })
    }

    /// Prints `opening` and the completion as it grows, or the JSON response.
    pub fn answer(&self, request: Request, opening: &str) -> Result<Response> {
        let prepared = self.engine.prepare(request, 1)?;
        let mut parser = prepared.reply_parser(0).filter(|_| self.is_structured);
        let mut batch = prepared.start()?;
        let show = |text: &str| if self.json { Ok(()) } else { print(text) };
        show(opening)?;
        let show_content =
            |part| if let ReplyPart::Content(text) = part { show(&text) } else { Ok(()) };
        while let Some(event) = block_on(batch.next_event()) {
            match event.map(|(_, event)| event) {
                Ok(Event::Text { text, .. }) => match &mut parser {
                    Some(parser) => parser.push(&text).into_iter().try_for_each(show_content)?,
                    None => show(&text)?,
                },
                Ok(Event::Done(response)) => {
                    parser.and_then(|mut parser| parser.finish()).map_or(Ok(()), show_content)?;
                    let body = if self.json { to_json(&response)? } else { String::new() };
                    print(format_args!("{body}\n"))?;
                    if self.is_structured && response.finish_reason == FinishReason::Length {
                        tracing::warn!(
                            "the answer was cut, and may not have its form: raise --max-tokens or drop --stop"
                        );
                    }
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
