//! The fields that every route under `/v1` that generates has in common.

use std::collections::BTreeMap;

use serde::Deserialize;
use utoipa::ToSchema;
use vllm_inferencer::{Engine, InferenceError, Request, Result, StructuredOutput};

use super::dialect::{Defaults, Routing};
use super::json::{self, Rest};
use super::sampling::{Given, Sampling};
use super::structured::{StructuredOutputs, one_form};

const HIGHEST_TEMPERATURE: f64 = 2.0;

#[derive(Deserialize, ToSchema)]
pub struct CommonOptions {
    /// A Model or an adapter. By default the first Model that generates.
    pub model: Option<String>,
    stream: Option<bool>,
    /// Token ids, each with a number from -100 to 100 that is added to its logit.
    logit_bias: Option<BTreeMap<String, f64>>,
    #[schema(minimum = -2, maximum = 2)]
    presence_penalty: Option<f64>,
    #[schema(minimum = -2, maximum = 2)]
    frequency_penalty: Option<f64>,
    /// Go on after an end-of-text Token.
    ignore_eos: Option<bool>,
    /// Whether the Tokenizer adds its start Token, if it has one. By default only to plain text.
    pub add_special_tokens: Option<bool>,
    /// Leave generated special Tokens out of the text. By default they are printed.
    skip_special_tokens: Option<bool>,
    /// Only requests with the same salt share cached Prompts, grammars and answers.
    cache_salt: Option<String>,
    pub structured_outputs: Option<StructuredOutputs>,
    #[serde(flatten)]
    pub sampling: Sampling,
}

impl CommonOptions {
    /// `form_field` is the dialect's own field for structured output.
    pub fn routing(&self, form_field: &'static str) -> Routing<'_> {
        let form_field =
            if self.structured_outputs.is_some() { "structured_outputs" } else { form_field };
        Routing { model: self.model.as_deref(), is_streamed: self.stream == Some(true), form_field }
    }

    /// The `defaults` with these settings, and with the `form` that the dialect's own `form_field` asks for.
    pub fn request(
        &self,
        form: Option<StructuredOutput>,
        form_field: &str,
        engine: &Engine,
        defaults: &Defaults,
    ) -> Result<Request> {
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
        let form = one_form(form, form_field, self.structured_outputs.as_ref())?;
        let request = request
            .logit_bias(biases)
            .given(self.presence_penalty, Request::presence_penalty)
            .given(self.frequency_penalty, Request::frequency_penalty)
            .given(self.ignore_eos, Request::ignore_eos)
            .given(self.skip_special_tokens, Request::skip_special_tokens)
            .given(self.cache_salt.as_deref(), Request::cache_salt)
            .given(form, Request::structured)
            .given(self.add_special_tokens, Request::add_special_tokens);
        self.sampling.apply(request)
    }
}

/// The Tokens that a body's `thinking_token_budget` allows. -1 means no limit.
pub fn thinking_budget(budget: Option<i64>) -> Result<Option<usize>> {
    let tokens = |budget: i64| {
        let message = format!("thinking_token_budget must be at least -1, not {budget}");
        budget.try_into().map_err(|_| InferenceError::invalid("thinking_token_budget", message))
    };
    budget.filter(|&budget| budget != -1).map(tokens).transpose()
}

/// Fails if the `rest` of a body with so many `choices` has an option that we lack.
pub fn refuse_unsupported(rest: &Rest, choices: usize) -> Result<()> {
    // Options of OpenAI and vLLM that change the answer, each with the values at which it does not.
    let neutral = serde_json::json!({
        "suffix": [""], "best_of": [1, choices],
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

/// As [`refuse_unsupported`], for a body with one choice. Also refuses a field that only another dialect for chat has,
/// since ignoring that field would give an answer that its sender does not mean.
pub fn refuse_other_dialects(rest: &Rest) -> Result<()> {
    let neutral = serde_json::json!({
        "messages": [], "max_tokens": [], "max_completion_tokens": [], "n": [1], "response_format": [{"type": "text"}],
        "reasoning_effort": [], "include_reasoning": [true], "logprobs": [false], "top_logprobs": [0],
        "logprob_token_ids": [[]], "return_token_ids": [false], "parallel_tool_calls": [true], "verbosity": ["medium"],
        "input": [], "instructions": [""], "max_output_tokens": [], "previous_response_id": [], "text": [], "reasoning": [],
        "system": [""], "stop_sequences": [[]], "thinking": [], "output_config": [], "output_format": [],
    });
    json::refuse_unsupported(
        rest,
        &neutral,
        |_| "the field is another route's, and GET /openapi.json lists this route's",
    )?;
    refuse_unsupported(rest, 1)
}
