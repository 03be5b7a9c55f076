//! The body and the choices of `POST /v1/completions`.

use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;
use vllm_inferencer::{Engine, Prepared, Prompt, Request, Result, TokenLogprob};

use super::answer::{Body, ChoiceDelta, Dialect, Ending, id_key, token_key};
use super::options::{Defaults, Options, max_tokens};
use crate::api::embed::Prompts;
use crate::api::error::ApiError;
use crate::api::json::{self, Rest};
use crate::api::sampling::Given;

const DEFAULT_MAX_TOKENS: usize = 16;

/// Null means absent, and unknown fields are ignored. Sampling is the checkpoint's by default, or else at temperature 1.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"prompt": "Once upon a time", "max_tokens": 3, "logprobs": 2})))]
pub struct CompletionBody {
    #[schema(value_type = Prompts, required)]
    prompt: Option<Prompts>,
    /// A ceiling, by default 16. 0 only scores the Prompt.
    max_tokens: Option<usize>,
    /// Another name for `max_tokens`, which it overrides.
    max_completion_tokens: Option<usize>,
    /// Puts the Prompt before the completion, and scores it too.
    echo: Option<bool>,
    /// Scores each Token, with this many of the likeliest beside it.
    #[schema(maximum = 20)]
    logprobs: Option<usize>,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl Body for CompletionBody {
    type Dialect = Completions;

    fn options(&self) -> &Options {
        &self.options
    }

    fn dialect(&self, engine: &Engine) -> Completions {
        Completions { engine: engine.clone(), scored: self.logprobs.is_some() }
    }

    fn prepare(self, engine: &Engine, defaults: Defaults) -> Result<Prepared, ApiError> {
        let Self { prompt, echo, logprobs, options, rest, .. } = self;
        let prompts: Vec<Prompt> = match json::required("prompt", prompt)? {
            Prompts::Text(text) => vec![text.into()],
            Prompts::Ids(ids) => vec![ids.into()],
            Prompts::Texts(texts) => texts.into_iter().map(Into::into).collect(),
            Prompts::IdLists(lists) => lists.into_iter().map(Into::into).collect(),
        };
        let (field, max_tokens) = max_tokens(self.max_completion_tokens, self.max_tokens);
        let request = options
            .request(&rest, defaults.request)?
            .given(echo, Request::echo)
            .given(logprobs, Request::scores);
        let request = match max_tokens {
            Some(0) => request.up_to(0),
            _ => request.ceiling(max_tokens.or(defaults.max_tokens).or(Some(DEFAULT_MAX_TOKENS))),
        };
        let prepared = engine.prepare_batch(prompts, options.choices(), request);
        prepared.map_err(|error| ApiError::from(error).renaming("max_tokens", field))
    }
}

#[derive(Serialize, ToSchema)]
pub struct Choice {
    /// The Prompt's index times `n`, plus the continuation's.
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    /// With `return_token_ids`. In a stream, only in a choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    #[serde(flatten)]
    ending: Ending,
}

/// Parallel arrays, from the Model's own distribution before any bias, penalty or filter.
#[derive(Default, Serialize, ToSchema)]
struct Logprobs {
    tokens: Vec<String>,
    /// Null for the Prompt's first Token.
    token_logprobs: Vec<Option<f32>>,
    /// The likeliest Tokens, best first, and the chosen one.
    #[schema(value_type = Vec<Option<HashMap<String, f32>>>)]
    top_logprobs: Vec<Option<Ranking>>,
    /// Where each Token starts in the choice's whole text, in code points.
    text_offset: Vec<usize>,
}

/// A JSON object that keeps its order.
struct Ranking(Vec<(String, f32)>);

impl Serialize for Ranking {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(key, logprob)| (key, logprob)))
    }
}

pub struct Completions {
    engine: Engine,
    scored: bool,
}

impl Completions {
    fn logprobs(&self, scores: Vec<TokenLogprob>) -> Result<Logprobs> {
        let key_of = |id| self.engine.tokenizer().bytes_of(id).map(|bytes| token_key(id, &bytes));
        let mut all = Logprobs::default();
        for TokenLogprob { id, logprob, mut alternatives, offset, .. } in scores {
            let own = key_of(id)?;
            if alternatives.iter().all(|&(other, _)| other != id) {
                alternatives.extend(logprob.map(|logprob| (id, logprob)));
            }
            let mut ranking: Vec<(String, f32)> = Vec::new();
            for (other, logprob) in alternatives {
                let key = if other == id { own.clone() } else { key_of(other)? };
                // With byte fallback, two Tokens can have the same text.
                let taken =
                    other != id && (key == own || ranking.iter().any(|(known, _)| *known == key));
                ranking.push((if taken { id_key(other) } else { key }, logprob));
            }
            all.tokens.push(own);
            all.token_logprobs.push(logprob);
            all.top_logprobs.push(logprob.map(|_| Ranking(ranking)));
            all.text_offset.push(offset);
        }
        Ok(all)
    }
}

impl Dialect for Completions {
    type Choice = Choice;
    type Chunk = Choice;

    const ID_PREFIX: &str = "cmpl";
    const IS_CHAT: bool = false;
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn choice(
        &self,
        ChoiceDelta { index, text, scores, prompt_ids, ending, .. }: ChoiceDelta,
    ) -> Result<Choice> {
        let logprobs = self.scored.then(|| self.logprobs(scores)).transpose()?;
        Ok(Choice { index, text, logprobs, prompt_token_ids: prompt_ids, ending })
    }

    fn chunk(&self, delta: ChoiceDelta) -> Result<Choice> {
        self.choice(delta)
    }
}
