//! What a caller asks for.

use std::sync::Arc;

use super::EngineOptions;
use super::event::FinishReason;
use super::grammar::structured::StructuredOutput;
use super::output::stop::StopStrings;
use super::sampling::Sampling;
use crate::error::Remedy::MaxTokensLimit;
use crate::error::{InferenceError, Result, require_within};
use crate::text::Chat;

const DEFAULT_MAX_TOKENS: usize = 50;
const MOST_SEQUENCES: usize = 2048;
const MOST_ALTERNATIVES: usize = 20;
const LONGEST_SALT: usize = 1024;
const MOST_STOP_BYTES: usize = 16 << 10;

/// The most ids in each of a request's lists of Token ids.
const MOST_LISTED: usize = 128;

/// What a Generation continues.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub enum Prompt {
    /// Text, to which the Tokenizer adds the special Tokens that its file asks for.
    Text(String),
    /// Token ids, taken as they are.
    Tokens(Vec<u32>),
    /// A conversation, which the Model's chat template turns into text.
    Chat(Chat),
}

impl From<String> for Prompt {
    fn from(text: String) -> Self {
        Self::Text(text)
    }
}

impl From<&str> for Prompt {
    fn from(text: &str) -> Self {
        Self::Text(text.into())
    }
}

impl From<&String> for Prompt {
    fn from(text: &String) -> Self {
        Self::Text(text.into())
    }
}

impl From<Vec<u32>> for Prompt {
    fn from(ids: Vec<u32>) -> Self {
        Self::Tokens(ids)
    }
}

impl From<Chat> for Prompt {
    fn from(chat: Chat) -> Self {
        Self::Chat(chat)
    }
}

/// A Prompt, and how to continue it.
#[derive(Clone, Debug)]
#[must_use]
pub struct Request {
    pub(super) prompts: Vec<Prompt>,
    pub(super) params: SamplingParams,
}

/// All of a request but its Prompt.
#[derive(Clone, Debug, Default)]
pub(super) struct SamplingParams {
    pub length: Length,
    pub sampling: Sampling,
    pub stop: StopStrings,
    pub stop_tokens: Vec<u32>,
    pub ignore_end: bool,
    pub structured: Option<StructuredOutput>,
    /// The most Tokens of reasoning.
    pub reasoning_budget: Option<usize>,
    pub cache_salt: Option<Arc<str>>,
    pub skip_special: bool,
    pub token_events: bool,
    /// The alternatives of each generated Token's score, if they are not to be the likeliest.
    pub scored_tokens: Vec<u32>,
    pub add_special: Option<bool>,
    pub logprobs: bool,
    /// How many alternatives each [`TokenLogprob`](super::TokenLogprob) has, if logprob events are wanted.
    pub scores: Option<usize>,
    pub echo: bool,
    /// How many of an echoed Prompt's first Tokens get no score.
    pub unscored: usize,
    /// For decisions: each Prompt's labels, whose logits are its whole answer.
    pub labels: Vec<Arc<[u32]>>,
    /// The adapter's number in the Model.
    pub adapter: Option<usize>,
}

#[derive(Clone, Copy, Debug)]
pub(super) enum Length {
    /// Max Tokens, which must fit.
    Asked(usize),
    /// Up to this many Tokens, within the context and `max_tokens_limit`.
    UpTo(usize),
    /// The same, but within `ceiling_limit`. `None` for as many as fit.
    Ceiling(Option<usize>),
}

impl Default for Length {
    fn default() -> Self {
        Self::UpTo(DEFAULT_MAX_TOKENS)
    }
}

impl Request {
    /// Greedy Sampling for 50 Tokens, or as many as the context and the limit leave.
    pub fn new(prompt: impl Into<Prompt>) -> Self {
        Self { prompts: vec![prompt.into()], params: SamplingParams::default() }
    }

    /// Replaces the Prompt.
    pub fn prompt(self, prompt: impl Into<Prompt>) -> Self {
        self.prompts(vec![prompt.into()])
    }

    /// Replaces the Prompt with several, each of which is continued with the same settings.
    pub fn prompts(mut self, prompts: Vec<Prompt>) -> Self {
        self.prompts = prompts;
        self
    }

    /// Sets Max Tokens, which is at least 1. The request is refused if that many do not fit.
    pub fn max_tokens(mut self, max_tokens: usize) -> Self {
        self.params.length = Length::Asked(max_tokens);
        self
    }

    /// Sets Max Tokens to `tokens`, or to what the context and the limit leave if that is less.
    /// With 0 nothing is generated, which serves to score a Prompt.
    pub fn up_to(mut self, tokens: usize) -> Self {
        self.params.length = Length::UpTo(tokens);
        self
    }

    /// Lets the Generation go on until the context is full, or for at most `tokens`, which is at least 1. Its
    /// limit is [`EngineOptions::ceiling_limit`], and by default there is none.
    pub fn ceiling(mut self, tokens: Option<usize>) -> Self {
        self.params.length = Length::Ceiling(tokens);
        self
    }

    /// Holds the completion to a form. In a chat, the form starts after any reasoning.
    pub fn structured(mut self, form: StructuredOutput) -> Self {
        self.params.structured = Some(form);
        self
    }

    /// Ends a chat's reasoning with `</think>` once the reasoning is `tokens` long.
    pub fn thinking_token_budget(mut self, tokens: usize) -> Self {
        self.params.reasoning_budget = Some(tokens);
        self
    }

    /// Shares cached Prompts and grammars only with requests that have the same `salt`, of up to 1,024 bytes.
    pub fn cache_salt(mut self, salt: &str) -> Self {
        self.params.cache_salt = Some(salt.into());
        self
    }

    /// From 0, which is Greedy Sampling and the default, to 100.
    pub fn temperature(mut self, temperature: f64) -> Self {
        self.params.sampling.temperature = temperature;
        self
    }

    /// Draws from only the `count` likeliest Tokens. 0, the default, means all.
    pub fn top_k(mut self, count: usize) -> Self {
        self.params.sampling.top_k = count;
        self
    }

    /// Draws from only the fewest likeliest Tokens that hold this share of the probability that
    /// [`top_k`](Self::top_k) leaves. From 0 to 1, which is the default.
    pub fn top_p(mut self, share: f64) -> Self {
        self.params.sampling.top_p = share;
        self
    }

    /// Draws from only the Tokens that are at least this share as likely as the likeliest. From 0, which is
    /// the default, to 1.
    pub fn min_p(mut self, share: f64) -> Self {
        self.params.sampling.min_p = share;
        self
    }

    /// Lowers the logit of each Token that is in the Prompt or the completion by this factor. From
    /// 0.01 to 100; the default is 1.
    pub fn repetition_penalty(mut self, factor: f64) -> Self {
        self.params.sampling.repetition_penalty = factor;
        self
    }

    /// Subtracts `penalty` from the logit of each Token that is in the completion. From -2 to 2.
    pub fn presence_penalty(mut self, penalty: f64) -> Self {
        self.params.sampling.presence_penalty = penalty;
        self
    }

    /// Subtracts `penalty` from a Token's logit for each time that the Token is in the completion. From -2 to 2.
    pub fn frequency_penalty(mut self, penalty: f64) -> Self {
        self.params.sampling.frequency_penalty = penalty;
        self
    }

    /// Token ids, each with a number from -100 to 100 that is added to its logit.
    pub fn logit_bias(mut self, biases: impl IntoIterator<Item = (u32, f64)>) -> Self {
        self.params.sampling.logit_bias = biases.into_iter().collect();
        self
    }

    /// Fixes the draws, whatever else the Engine is doing. By default each request has a new seed.
    pub fn seed(mut self, seed: u64) -> Self {
        self.params.sampling.seed = Some(seed);
        self
    }

    /// Ends the completion just before the first of these strings to appear in it. The strings may
    /// have 16 KiB in all, and empty ones are ignored. A chat's reasoning and calls are not searched.
    pub fn stop(mut self, strings: impl IntoIterator<Item = impl Into<String>>) -> Self {
        self.params.stop = StopStrings::new(strings.into_iter().map(Into::into).collect());
        self
    }

    /// Up to 128 more Tokens that end the Generation as an end-of-text Token does.
    pub fn stop_token_ids(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.params.stop_tokens = ids.into_iter().collect();
        self
    }

    /// Whether generated special Tokens have no text. By default they are printed.
    pub fn skip_special_tokens(mut self, skip: bool) -> Self {
        self.params.skip_special = skip;
        self
    }

    /// Whether to send an [`Event::Token`](crate::Event::Token) for each generated Token.
    pub fn token_events(mut self, send: bool) -> Self {
        self.params.token_events = send;
        self
    }

    /// Makes up to 128 Tokens the alternatives in the [`scores`](Self::scores) of generated Tokens, in
    /// place of the likeliest.
    pub fn logprob_token_ids(mut self, ids: impl IntoIterator<Item = u32>) -> Self {
        self.params.scored_tokens = ids.into_iter().collect();
        self
    }

    /// Whether to go on after an end-of-text Token, which then counts but has no text.
    pub fn ignore_eos(mut self, ignore: bool) -> Self {
        self.params.ignore_end = ignore;
        self
    }

    /// Whether the Tokenizer adds its special Tokens, such as a start Token. By default it does for
    /// text, and not for a chat, whose template has them.
    pub fn add_special_tokens(mut self, add: bool) -> Self {
        self.params.add_special = Some(add);
        self
    }

    /// Whether to fill in [`Response::logprobs`](crate::Response::logprobs).
    pub fn logprobs(mut self, logprobs: bool) -> Self {
        self.params.logprobs = logprobs;
        self
    }

    /// Asks for an [`Event::Logprob`](crate::Event::Logprob) for each Token, with up to 20 `alternatives`.
    pub fn scores(mut self, alternatives: usize) -> Self {
        self.params.scores = Some(alternatives);
        self
    }

    /// Whether to send [`Event::Prompt`](crate::Event::Prompt), and any [`scores`](Self::scores)
    /// for the Prompt's Tokens too.
    pub fn echo(mut self, echo: bool) -> Self {
        self.params.echo = echo;
        self
    }

    /// Leaves the first `tokens` of an [`echo`](Self::echo) without a logprob. The prefix cache can
    /// then supply those Tokens from any earlier request.
    pub fn unscored(mut self, tokens: usize) -> Self {
        self.params.unscored = tokens;
        self
    }

    /// Makes the checks of [`Engine::prepare`](crate::Engine::prepare) that need no Model.
    pub fn check_without_model(&self, options: &EngineOptions) -> Result<()> {
        self.params.check(options)?;
        self.prompts.iter().try_for_each(Prompt::check)
    }

    pub(super) fn check_count(&self, choices: usize) -> Result<()> {
        let prompts = self.prompts.len();
        if (1..=MOST_SEQUENCES).contains(&prompts.saturating_mul(choices)) {
            return Ok(());
        }
        let param = if (1..=MOST_SEQUENCES).contains(&prompts) { "n" } else { "prompt" };
        let message = format!(
            "Prompts times n must be from 1 to {MOST_SEQUENCES}, not {prompts} times {choices}"
        );
        Err(InferenceError::invalid(param, message))
    }
}

impl Prompt {
    pub(super) fn check(&self) -> Result<()> {
        match self {
            Self::Text(text) if text.is_empty() => Err(empty_prompt()),
            Self::Tokens(ids) if ids.is_empty() => Err(empty_prompt()),
            Self::Chat(chat) if chat.messages.is_empty() => {
                Err(InferenceError::invalid("messages", "messages is empty: give at least one"))
            }
            _ => Ok(()),
        }
    }
}

pub(super) fn empty_prompt() -> InferenceError {
    InferenceError::invalid("prompt", "prompt is empty: give some text to continue")
}

impl SamplingParams {
    pub fn check(&self, options: &EngineOptions) -> Result<()> {
        let limit = options.max_tokens_limit;
        if let Length::Asked(asked) = self.length
            && !(1..=limit).contains(&asked)
        {
            return Err(InferenceError::invalid(
                "max_tokens",
                format!("max_tokens must be from 1 to {limit} ({MaxTokensLimit}), not {asked}"),
            ));
        }
        if let Length::Ceiling(Some(0)) = self.length {
            return Err(InferenceError::invalid(
                "max_tokens",
                "max_tokens must be at least 1, not 0",
            ));
        }
        self.structured.iter().try_for_each(StructuredOutput::check)?;
        for (name, ids) in self.token_lists() {
            if ids.len() > MOST_LISTED {
                let message = format!("{name} has {} ids, but may have {MOST_LISTED}", ids.len());
                return Err(InferenceError::invalid(name, message));
            }
        }
        if !self.scored_tokens.is_empty() && self.scores.is_none() {
            return Err(InferenceError::invalid(
                "logprob_token_ids",
                "logprob_token_ids needs logprobs",
            ));
        }
        let bytes = self.stop.bytes;
        if bytes > MOST_STOP_BYTES {
            let message = format!("stop has {bytes} bytes, but may have {MOST_STOP_BYTES} in all");
            return Err(InferenceError::invalid("stop", message));
        }
        if let Some(salt) =
            self.cache_salt.as_ref().filter(|salt| !(1..=LONGEST_SALT).contains(&salt.len()))
        {
            let message =
                format!("cache_salt must have 1 to {LONGEST_SALT} bytes, not {}", salt.len());
            return Err(InferenceError::invalid("cache_salt", message));
        }
        let sampling = &self.sampling;
        require_within("logprobs", self.scores.unwrap_or(0), 0..=MOST_ALTERNATIVES)?;
        require_within("temperature", sampling.temperature, 0.0..=100.0)?;
        require_within("top_p", sampling.top_p, 0.0..=1.0)?;
        require_within("min_p", sampling.min_p, 0.0..=1.0)?;
        require_within("repetition_penalty", sampling.repetition_penalty, 0.01..=100.0)?;
        require_within("presence_penalty", sampling.presence_penalty, -2.0..=2.0)?;
        require_within("frequency_penalty", sampling.frequency_penalty, -2.0..=2.0)?;
        let mut biases = sampling.logit_bias.values();
        biases.try_for_each(|&by| require_within("logit_bias", by, -100.0..=100.0))
    }

    pub fn token_lists(&self) -> [(&'static str, &[u32]); 2] {
        [("stop_token_ids", &self.stop_tokens), ("logprob_token_ids", &self.scored_tokens)]
    }

    /// The finish reason after a stop string or a stop Token, either of which may cut a structured output short.
    pub fn stop_reason(&self) -> FinishReason {
        if self.structured.is_some() { FinishReason::Length } else { FinishReason::Stop }
    }

    pub fn scores_prompt(&self) -> bool {
        self.echo && self.scores.is_some()
    }
}
