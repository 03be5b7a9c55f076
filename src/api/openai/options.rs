//! The fields that OpenAI's kinds of completion have in common.

use std::collections::BTreeMap;

use serde::Deserialize;
use utoipa::ToSchema;
use vllm_inferencer::{Engine, InferenceError, Request, Result, StructuredOutput};

use crate::api::dialect::{Defaults, Routing};
use crate::api::json::{self, Rest};
use crate::api::sampling::{Given, Sampling};
use crate::api::structured::{ResponseFormat, StructuredOutputs};

const HIGHEST_TEMPERATURE: f64 = 2.0;

#[derive(Deserialize, ToSchema)]
pub struct Options {
    /// A Model or an adapter. By default the first Model that generates.
    model: Option<String>,
    /// How many continuations of each Prompt.
    #[schema(minimum = 1, maximum = 2048)]
    n: Option<usize>,
    stream: Option<bool>,
    stream_options: Option<StreamOptions>,
    /// Token ids, each with a number from -100 to 100 that is added to its logit.
    logit_bias: Option<BTreeMap<String, f64>>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    /// Go on after an end-of-text Token.
    ignore_eos: Option<bool>,
    /// Whether the Tokenizer adds its start Token, if it has one. By default only to plain text.
    add_special_tokens: Option<bool>,
    /// Leave generated special Tokens out of the text. By default they are printed.
    skip_special_tokens: Option<bool>,
    /// Up to 128 Tokens to list at each generated position, in place of the likeliest. It needs `logprobs`.
    logprob_token_ids: Option<Vec<u32>>,
    /// Adds `prompt_token_ids` and `token_ids`.
    return_token_ids: Option<bool>,
    /// Only requests with the same salt share cached Prompts, grammars and answers.
    cache_salt: Option<String>,
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    #[serde(flatten)]
    sampling: Sampling,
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
        let form_field = if self.structured_outputs.is_some() {
            "structured_outputs"
        } else {
            "response_format"
        };
        Routing { model: self.model.as_deref(), is_streamed: self.stream == Some(true), form_field }
    }

    /// The `defaults` with these settings. Fails if the `rest` of the body asks for something that we lack.
    pub fn request(&self, rest: &Rest, engine: &Engine, defaults: &Defaults) -> Result<Request> {
        self.refuse_unsupported(rest)?;
        let mut request = defaults.request.clone();
        if let Some(overrides) = &defaults.openai_sampling {
            // OpenAI's temperature is 1, unless the checkpoint recommends its own sampling.
            request =
                overrides.apply(engine.with_recommended_sampling(request.temperature(1.0)))?;
        }
        let temperature = self.sampling.temperature.unwrap_or(0.0);
        if !(0.0..=HIGHEST_TEMPERATURE).contains(&temperature) {
            let message =
                format!("temperature must be from 0 to {HIGHEST_TEMPERATURE}, not {temperature:?}");
            return Err(InferenceError::invalid("temperature", message));
        }
        let bias = |(id, &bias): (&String, &f64)| {
            id.parse().map(|id| (id, bias)).map_err(|_| {
                let message = format!("the keys of logit_bias must be Token ids, not \"{id:.60}\"");
                InferenceError::invalid("logit_bias", message)
            })
        };
        let biases: Vec<_> = self.logit_bias.iter().flatten().map(bias).collect::<Result<_>>()?;
        let request = request
            .logit_bias(biases)
            .given(self.presence_penalty, Request::presence_penalty)
            .given(self.frequency_penalty, Request::frequency_penalty)
            .given(self.ignore_eos, Request::ignore_eos)
            .given(self.skip_special_tokens, Request::skip_special_tokens)
            .given(self.logprob_token_ids.clone(), Request::logprob_token_ids)
            .given(self.return_token_ids, Request::token_events)
            .given(self.cache_salt.as_deref(), Request::cache_salt)
            .given(self.structured()?, Request::structured)
            .given(self.add_special_tokens, Request::add_special_tokens);
        self.sampling.apply(request)
    }

    fn structured(&self) -> Result<Option<StructuredOutput>> {
        let theirs = self.response_format.as_ref().map_or(Ok(None), ResponseFormat::read)?;
        match (theirs, &self.structured_outputs) {
            (Some(_), Some(_)) => Err(InferenceError::invalid(
                "response_format",
                "response_format and structured_outputs are both given: drop one",
            )),
            (None, Some(form)) => form.read().map(Some),
            (form, None) => Ok(form),
        }
    }

    fn refuse_unsupported(&self, rest: &Rest) -> Result<()> {
        // Options of OpenAI and vLLM that change the answer, each with the values at which it does not.
        let neutral = serde_json::json!({
            "suffix": [""], "best_of": [1, self.choices()],
            "tools": [[]], "functions": [[]], "tool_choice": ["none", "auto"], "function_call": ["none", "auto"],
            "modalities": [["text"]], "audio": [], "web_search_options": [], "reasoning_effort": ["none"], "thinking_token_budget": [-1],
            "typical_p": [1], "min_tokens": [0], "use_beam_search": [false], "length_penalty": [1],
            "allowed_token_ids": [], "bad_words": [[]],
            "include_stop_str_in_output": [false], "truncate_prompt_tokens": [], "prompt_logprobs": [],
            "prompt_embeds": [], "return_tokens_as_token_ids": [false], "grammar": [""],
            "json_schema": [], "guided_json": [], "guided_regex": [], "guided_choice": [], "guided_grammar": [],
            "echo": [false], "add_generation_prompt": [true], "continue_final_message": [false],
            "chat_template": [], "documents": [[]],
        });
        json::refuse_unsupported(rest, &neutral, |name| match name {
            "functions" | "function_call" => "use tools",
            "grammar" | "json_schema" => "use structured_outputs",
            _ if name.starts_with("guided_") => "use structured_outputs",
            _ => "leave it out",
        })
    }
}
