//! The body of `POST /generate`, and a line of `--input`.

use serde::Deserialize;
use utoipa::ToSchema;
use vllm_inferencer::{Request, Result};

use super::json::{self, Rest};
use super::sampling::{Given, Sampling};
use super::structured::StructuredOutputs;

/// Null means absent, and an unknown field is an error.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"prompt": "Once upon a time", "max_tokens": 3})))]
pub struct GenerateBody {
    /// A Model or an adapter. By default the first Model that generates.
    pub model: Option<String>,
    /// The text to continue.
    #[schema(value_type = String, required, min_length = 1)]
    pub prompt: Option<String>,
    /// By default 50, or the room that the context leaves.
    #[schema(minimum = 1)]
    max_tokens: Option<usize>,
    /// Adds the log-probability of each generated Token.
    logprobs: Option<bool>,
    /// Answers with server-sent events: deltas, then the usual response.
    pub stream: Option<bool>,
    /// Only requests with the same salt share cached Prompts, grammars and answers.
    cache_salt: Option<String>,
    structured_outputs: Option<StructuredOutputs>,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl GenerateBody {
    /// The request, with the settings of `defaults` where the body has none.
    pub fn into_request(self, defaults: Request) -> Result<Request> {
        json::refuse_unknown::<Self>(&self.rest)?;
        let request = defaults
            .prompt(json::required("prompt", self.prompt)?)
            .given(self.max_tokens, Request::max_tokens)
            .given(self.cache_salt.as_deref(), Request::cache_salt)
            .given(self.logprobs, Request::logprobs)
            .given(
                self.structured_outputs.map(|form| form.read()).transpose()?,
                Request::structured,
            );
        self.sampling.apply(request)
    }
}
