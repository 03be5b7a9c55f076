//! The dialect of `POST /generate`, which a line of `--input` has too.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vllm_inferencer::{Engine, Event, InferenceError, Prepared, Prompt, Request, Response, Result};

use super::dialect::{CellWriter, Defaults, Dialect, Heading, Routing, Writer};
use super::error::ApiError;
use super::frames::Frames;
use super::json::{self, Rest};
use super::sampling::{Given, Sampling};
use super::structured::StructuredOutputs;

/// Null means absent, and an unknown field is an error.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"prompt": "Once upon a time", "max_tokens": 3})))]
pub struct GenerateBody {
    /// A Model or an adapter. By default the first Model that generates.
    model: Option<String>,
    /// The text to continue.
    #[schema(value_type = String, required, min_length = 1)]
    prompt: Option<String>,
    /// By default 50, or the room that the context leaves.
    #[schema(minimum = 1)]
    max_tokens: Option<usize>,
    /// Adds the log-probability of each generated Token.
    logprobs: Option<bool>,
    /// Answers with server-sent events: deltas, then the usual response.
    stream: Option<bool>,
    /// Only requests with the same salt share cached Prompts, grammars and answers.
    cache_salt: Option<String>,
    structured_outputs: Option<StructuredOutputs>,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl Dialect for GenerateBody {
    type Writer = GenerateWriter;

    fn routing(&self) -> Routing<'_> {
        let (model, is_streamed) = (self.model.as_deref(), self.stream == Some(true));
        Routing { model, is_streamed, form_field: "structured_outputs" }
    }

    fn prepare(
        self,
        engine: &Engine,
        defaults: &Defaults,
        _: Heading,
    ) -> Result<(Prepared, GenerateWriter), ApiError> {
        json::refuse_unknown::<Self>(&self.rest)?;
        let prompt: Prompt = match (json::required("prompt", self.prompt)?, &defaults.chat) {
            (text, Some(chat)) if !text.is_empty() => chat.clone().message("user", text).into(),
            (text, _) => text.into(),
        };
        let form = self.structured_outputs.map(|form| form.read()).transpose()?;
        let request = (defaults.request.clone().prompt(prompt))
            .given(self.max_tokens, Request::max_tokens)
            .given(self.cache_salt.as_deref(), Request::cache_salt)
            .given(self.logprobs, Request::logprobs)
            .given(form, Request::structured);
        Ok((engine.prepare(self.sampling.apply(request)?, 1)?, GenerateWriter(None)))
    }
}

#[derive(Serialize)]
#[serde(untagged)]
enum GenerateChunk {
    Text { delta: String },
    Done(Response),
}

/// Holds the latest chunk.
pub struct GenerateWriter(Option<GenerateChunk>);

impl Writer for GenerateWriter {
    type Whole = Response;

    fn push(&mut self, _: usize, event: Event) -> bool {
        self.0 = match event {
            Event::Text { text, .. } => Some(GenerateChunk::Text { delta: text }),
            Event::Done(response) => Some(GenerateChunk::Done(response)),
            _ => None,
        };
        self.0.is_some()
    }

    fn chunk(&mut self, _: usize) -> Result<Frames> {
        Frames::of(&self.0.take().ok_or_else(no_answer)?)
    }

    fn whole(self) -> Result<Response> {
        if let Some(GenerateChunk::Done(response)) = self.0 {
            Ok(response)
        } else {
            Err(no_answer())
        }
    }
}

impl CellWriter for GenerateWriter {
    fn cell(response: &Response) -> Result<String> {
        Ok(response.reply.content.clone())
    }
}

pub fn no_answer() -> InferenceError {
    InferenceError::GenerationError("it ended without an answer".into())
}
