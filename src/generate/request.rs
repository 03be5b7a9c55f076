//! What a caller asks for, and the checks that it passes before the engine thread sees it.

use std::{sync::Arc, time::Instant};

use serde::de::DeserializeOwned;
use serde_json::{Map, Value};

use super::EngineOptions;
use crate::{
    error::{InferenceError, Result},
    model::{Limits, Model, Tokenizer},
};

const DEFAULT_MAX_TOKENS: usize = 50;

/// A Prompt, and how to continue it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    prompt: String,
    max_tokens: Option<usize>,
    logprobs: bool,
    stream: bool,
}

impl Request {
    /// Greedy Sampling for 50 Tokens, or as many as the context and the limit leave.
    pub fn new(prompt: impl Into<String>) -> Self {
        Self { prompt: prompt.into(), max_tokens: None, logprobs: false, stream: false }
    }

    /// Replaces the Prompt.
    pub fn prompt(mut self, prompt: impl Into<String>) -> Self {
        self.prompt = prompt.into();
        self
    }

    /// Sets Max Tokens. The request is refused if that many do not fit.
    pub fn max_tokens(mut self, max_tokens: usize) -> Self {
        self.max_tokens = Some(max_tokens);
        self
    }

    /// Whether to report the log-probability of each generated Token.
    pub fn logprobs(mut self, logprobs: bool) -> Self {
        self.logprobs = logprobs;
        self
    }

    /// Makes those of [`Engine::submit`](crate::Engine::submit)'s checks that need no Model.
    pub fn check_without_model(&self, options: &EngineOptions) -> Result<()> {
        let limit = options.max_tokens_limit;
        if let Some(asked) = self.max_tokens.filter(|asked| !(1..=limit).contains(asked)) {
            return Err(InferenceError::invalid(
                "max_tokens",
                format!("max_tokens must be from 1 to {limit} (--max-tokens-limit), not {asked}"),
            ));
        }
        if self.prompt.is_empty() {
            return Err(empty_prompt());
        }
        Ok(())
    }

    /// Reads a `POST /generate` body. Null means absent, and an unknown field is an error.
    pub fn from_json(body: &[u8]) -> Result<Self> {
        Self::new("").with_json(body)
    }

    /// [`from_json`](Self::from_json), keeping this request's settings where the body has none.
    pub fn with_json(self, body: &[u8]) -> Result<Self> {
        let mut fields = Fields::parse(body)?;
        let prompt = fields.take("prompt", "a string");
        let max_tokens = fields.take("max_tokens", "a whole number of at least 1");
        let logprobs = fields.take("logprobs", "true or false");
        let stream = fields.take("stream", "true or false");
        fields.refuse_the_rest()?;
        let missing =
            || InferenceError::refused(Some("prompt"), "missing_field", "prompt is required");
        Ok(Self {
            prompt: prompt?.ok_or_else(missing)?,
            max_tokens: max_tokens?.or(self.max_tokens),
            logprobs: logprobs?.unwrap_or(self.logprobs),
            stream: stream?.unwrap_or(self.stream),
        })
    }

    /// Whether the body that it was read from had `"stream": true`. The Engine sends events either way.
    pub fn wants_stream(&self) -> bool {
        self.stream
    }
}

/// A JSON object being taken apart, so that each error can name its field.
struct Fields {
    left: Map<String, Value>,
    known: Vec<&'static str>,
}

impl Fields {
    fn parse(body: &[u8]) -> Result<Self> {
        match serde_json::from_slice(body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body))? {
            Value::Object(left) => Ok(Self { left, known: Vec::new() }),
            _ => Err(InferenceError::refused(
                None,
                "invalid_json",
                r#"the request must be a JSON object such as {"prompt": "Hello"}"#,
            )),
        }
    }

    fn take<T: DeserializeOwned>(
        &mut self,
        name: &'static str,
        expected: &str,
    ) -> Result<Option<T>> {
        self.known.push(name);
        let mut value = self.left.remove(name).unwrap_or_default();
        // Data-frame libraries write 3 as 3.0.
        if let Some(whole) = value.as_f64().filter(|x| value.is_f64() && *x == f64::from(*x as i32))
        {
            value = Value::from(whole as i32);
        }
        serde::Deserialize::deserialize(&value).map_err(|_| {
            let message = format!("{name} must be {expected}, not {:.60}", value.to_string());
            InferenceError::invalid(name, message)
        })
    }

    fn refuse_the_rest(self) -> Result<()> {
        let Some(name) = self.left.keys().next() else { return Ok(()) };
        let name = format!("{name:.60}");
        let message = format!("unknown field \"{name}\": the fields are {}", self.known.join(", "));
        Err(InferenceError::refused(Some(&name), "unknown_field", message))
    }
}

/// A request that the Model can run.
pub(super) struct Checked {
    pub prompt: String,
    pub prompt_ids: Vec<u32>,
    pub max_tokens: usize,
    pub logprobs: bool,
    pub arrived: Instant,
}

/// What requests are checked against.
pub(super) struct Rules {
    tokenizer: Arc<Tokenizer>,
    limits: Limits,
    /// How many positions the whole KV pool holds.
    pool: usize,
    pub options: EngineOptions,
}

impl Rules {
    pub fn new(model: &Model, options: &EngineOptions, pool: usize) -> Self {
        let tokenizer = Arc::clone(&model.tokenizer);
        Self { tokenizer, limits: model.limits(), pool, options: options.clone() }
    }

    /// The checks beyond [`Request::check_without_model`].
    pub fn check(&self, request: Request) -> Result<Checked> {
        let arrived = Instant::now();
        let Request { prompt, max_tokens, logprobs, .. } = request;
        let prompt_ids = self.encode(&prompt)?;
        let (context, length) = (self.limits.context, prompt_ids.len());
        let room = context.saturating_sub(length);
        if room == 0 {
            return Err(too_long(
                "prompt",
                format!(
                    "prompt has {length} Tokens, which leaves no room in the context of {context}: \
                     shorten it"
                ),
            ));
        }
        if let Some(asked) = max_tokens.filter(|&asked| asked > room) {
            return Err(too_long(
                "max_tokens",
                format!(
                    "max_tokens is {asked}, but a Prompt of {length} Tokens leaves room for {room} \
                     in the context of {context}: lower it or shorten the Prompt"
                ),
            ));
        }
        let max_tokens =
            max_tokens.unwrap_or(DEFAULT_MAX_TOKENS.min(self.options.max_tokens_limit).min(room));
        // Never cut to fit the pool: its size must not change an answer.
        if length + max_tokens > self.pool {
            return Err(too_long(
                if length < self.pool { "max_tokens" } else { "prompt" },
                format!(
                    "a Prompt of {length} Tokens and max_tokens of {max_tokens} exceed the whole KV \
                     Cache of {} Tokens: ask for less, or raise --kv-cache-mb",
                    self.pool
                ),
            ));
        }
        Ok(Checked { prompt, prompt_ids, max_tokens, logprobs, arrived })
    }

    fn encode(&self, prompt: &str) -> Result<Vec<u32>> {
        let Limits { context, vocabulary } = self.limits;
        // Encoding megabytes takes seconds, so what cannot fit is refused by its size alone.
        let bytes = prompt.len();
        if bytes > context && bytes > context * self.tokenizer.longest_token() {
            return Err(too_long(
                "prompt",
                format!(
                    "prompt has {bytes} bytes, too many for the context of {context} Tokens: shorten it"
                ),
            ));
        }
        let ids = self.tokenizer.encode(prompt)?;
        if ids.is_empty() {
            return Err(empty_prompt());
        }
        if let Some(&id) = ids.iter().find(|&&id| id as usize >= vocabulary) {
            let text = self.tokenizer.decode(&[id])?;
            return Err(InferenceError::invalid(
                "prompt",
                format!(
                    "prompt holds Token {id} ({text}), but the Model has only {vocabulary} \
                     embeddings: leave it out, or resize them to match the Tokenizer"
                ),
            ));
        }
        Ok(ids)
    }
}

fn empty_prompt() -> InferenceError {
    InferenceError::invalid("prompt", "prompt is empty: give some text to continue")
}

fn too_long(param: &str, message: String) -> InferenceError {
    InferenceError::refused(Some(param), "context_length_exceeded", message)
}
