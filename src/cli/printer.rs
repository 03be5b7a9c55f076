//! One answer on stdout, as it grows.

use std::time::Duration;

use futures::executor::block_on;
use serde::Serialize;
use vllm_inferencer::{
    Engine, Event, FinishReason, InferenceError, ModelKind, Prepared, ReplyPart, Request, Response,
    Result,
};

use super::args::Args;
use super::interrupt::Interrupts;
use super::labels;
use super::terminal::{print, say, speed};
use crate::api::generate::no_answer;
use crate::api::json::Rest;
use crate::service::loading::Hashing;
use crate::service::registry::ModelRegistry;

/// An Engine whose answers are printed.
pub struct Printer<'a> {
    pub engine: Engine,
    pub description: String,
    args: &'a Args,
}

impl<'a> Printer<'a> {
    /// Loads the Model. Checks the `sample` request first, so that a refusal need not wait for a download.
    pub fn start(args: &'a Args, sample: &Request) -> Result<Self> {
        let setup = args.models.one(ModelKind::Generator)?;
        sample.check_without_model(&setup.options)?;
        let models = ModelRegistry::load(setup, Hashing::None)?;
        Ok(Self {
            engine: models.find(args.models.default_adapter())?.generator()?.clone(),
            description: models.first().loaded()?.description.clone(),
            args,
        })
    }

    /// Prints `opening` and the completion as it grows, or the JSON response.
    pub fn answer(
        &self,
        prepared: Prepared,
        opening: &str,
        mut interrupts: Option<&mut Interrupts>,
    ) -> Result<Reply> {
        let is_json = self.args.json || self.args.logprobs;
        // With structured output, stdout must have nothing else.
        let is_structured = self.args.form.is_given();
        let context = prepared.prompt_ids().next().unwrap_or_default().to_vec();
        let (mut generation, mut text) = (prepared.start()?, String::new());
        let show = |text: &str| if is_json { Ok(()) } else { print(text) };
        show(opening)?;
        let response = loop {
            let next = match &mut interrupts {
                Some(interrupts) => interrupts.unless_interrupted(generation.next_event()),
                None => Some(generation.next()),
            };
            let Some(next) = next else {
                return show("\n").map(|()| Reply { text, response: None });
            };
            match next.unwrap_or_else(|| Err(no_answer())).map(|(_, event)| event) {
                Ok(Event::Part(ReplyPart::Content(piece))) if is_structured => show(&piece)?,
                Ok(Event::Text { text: piece, .. }) if is_structured => text += &piece,
                Ok(Event::Text { text: piece, .. }) => show(&piece).map(|()| text += &piece)?,
                Ok(Event::Done(response)) => break response,
                Ok(_) => {}
                Err(error) => return show("\n").and(Err(error)),
            }
        };

        let shares = |labels| {
            block_on(labels::probabilities(
                &self.engine,
                context,
                &response,
                &response.reply.content,
                labels,
            ))
        };
        let is_cut = is_structured && response.finish_reason == FinishReason::Length;
        let printed = Printed {
            response: &response,
            probabilities: self.args.labels().filter(|_| !is_cut).map(shares).transpose()?,
        };
        let json = if is_json { serde_json::to_string(&printed)? } else { String::new() };
        print(format_args!("{json}\n"))?;
        if is_cut {
            let message = "the answer was cut before its form was complete: raise --max-tokens, and check any --stop";
            return Err(InferenceError::refused(None, "form_cut", message));
        }
        let time = Duration::from_millis(response.time_ms);
        say(speed(&self.description, response.tokens_generated, time));
        Ok(Reply { text, response: Some(response) })
    }
}

pub struct Reply {
    pub text: String,
    /// `None` if Ctrl-C stopped the reply.
    pub response: Option<Response>,
}

#[derive(Serialize)]
struct Printed<'a> {
    #[serde(flatten)]
    response: &'a Response,
    #[serde(skip_serializing_if = "Option::is_none")]
    probabilities: Option<Rest>,
}
