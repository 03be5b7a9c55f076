//! The fields that OpenAI's kinds of completion have in common.

use serde::Deserialize;
use utoipa::ToSchema;
use vllm_inferencer::{Engine, Request, Result};

use crate::api::dialect::{Defaults, Routing};
use crate::api::json::Rest;
use crate::api::options::{CommonOptions, refuse_unsupported};
use crate::api::sampling::Given;
use crate::api::structured::ResponseFormat;

#[derive(Deserialize, ToSchema)]
pub struct Options {
    /// How many continuations of each Prompt.
    #[schema(minimum = 1, maximum = 2048)]
    n: Option<usize>,
    stream_options: Option<StreamOptions>,
    /// Up to 128 Tokens to list at each generated position, in place of the likeliest. It needs `logprobs`.
    logprob_token_ids: Option<Vec<u32>>,
    /// Adds `prompt_token_ids` and `token_ids`.
    return_token_ids: Option<bool>,
    response_format: Option<ResponseFormat>,
    #[serde(flatten)]
    common: CommonOptions,
}

#[derive(Deserialize, ToSchema)]
struct StreamOptions {
    /// Adds a last chunk with `usage` and no choices.
    include_usage: Option<bool>,
}

/// The field that sets Max Tokens, and its value. If a body has both, the `newer` counts.
pub fn max_tokens(newer: Option<usize>, older: Option<usize>) -> (&'static str, Option<usize>) {
    if newer.is_some() { ("max_completion_tokens", newer) } else { ("max_tokens", older) }
}

impl Options {
    pub fn choices(&self) -> usize {
        self.n.unwrap_or(1)
    }

    pub fn streams_usage(&self) -> bool {
        self.stream_options.as_ref().is_some_and(|options| options.include_usage == Some(true))
    }

    pub fn returns_ids(&self) -> bool {
        self.return_token_ids == Some(true)
    }

    pub fn routing(&self) -> Routing<'_> {
        self.common.routing("response_format")
    }

    /// The `defaults` with these settings. Fails if the `rest` of the body asks for something that we lack.
    pub fn request(&self, rest: &Rest, engine: &Engine, defaults: &Defaults) -> Result<Request> {
        refuse_unsupported(rest, self.choices())?;
        let form = self.response_format.as_ref().map_or(Ok(None), ResponseFormat::read)?;
        Ok((self.common.request(form, "response_format", engine, defaults)?)
            .given(self.logprob_token_ids.clone(), Request::logprob_token_ids)
            .given(self.return_token_ids, Request::token_events))
    }
}
