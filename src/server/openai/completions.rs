//! `POST /v1/completions`.

use axum::response::Response;
use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;
use vllm_inferencer::{Engine, FinishReason, Prompt, Request, Result, Score};

use super::{
    answer::{self, Answer, Dialect, Part, id_key, token_key},
    options::Options,
};
use crate::server::{
    call::Call,
    error::ApiError,
    json::{self, Rest},
    sampling::Given,
};

const DEFAULT_MAX_TOKENS: usize = 16;

/// Null means absent, and unknown fields are ignored. The temperature is 1 by default, and at most 2.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"prompt": "Once upon a time", "max_tokens": 3, "logprobs": 2})))]
struct CompletionBody {
    #[schema(value_type = Prompts, required)]
    prompt: Option<Prompts>,
    /// By default 16, or the room that the context leaves. 0 only scores the Prompt.
    max_tokens: Option<usize>,
    /// Another name for `max_tokens`.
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

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    IdLists(Vec<Vec<u32>>),
}

impl Prompts {
    fn into_vec(self) -> Vec<Prompt> {
        match self {
            Self::Text(text) => vec![text.into()],
            Self::Ids(ids) => vec![ids.into()],
            Self::Texts(texts) => texts.into_iter().map(Into::into).collect(),
            Self::IdLists(lists) => lists.into_iter().map(Into::into).collect(),
        }
    }
}

/// Continue or score Prompts, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/completions", request_body = CompletionBody, responses(
    (status = OK, description = "The choices. A stream has chunks of the same form, then `[DONE]`", content(
        (Answer<Choice> = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn complete(call: Call) -> Result<Response, ApiError> {
    answer::respond(call, |body: CompletionBody, engine, state| {
        let CompletionBody { prompt, echo, logprobs, options, rest, .. } = body;
        let max_tokens = body.max_tokens.or(body.max_completion_tokens);
        state.names.require(options.model.as_deref())?;
        let prompts = json::required("prompt", prompt)?.into_vec();
        let request =
            options.request(&rest)?.given(echo, Request::echo).given(logprobs, Request::scores);
        let request = match max_tokens {
            Some(asked @ 1..) => request.max_tokens(asked),
            _ => request.up_to(max_tokens.unwrap_or(DEFAULT_MAX_TOKENS)),
        };
        let request = engine.prepare_batch(prompts, options.choices(), request)?;
        let dialect = Completions { engine: engine.clone(), scored: logprobs.is_some() };
        Ok((request, dialect, options.delivery()))
    })
    .await
}

#[derive(Serialize, ToSchema)]
struct Choice {
    /// The Prompt's index times `n`, plus the continuation's.
    index: usize,
    text: String,
    logprobs: Option<Logprobs>,
    finish_reason: Option<FinishReason>,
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

struct Completions {
    engine: Engine,
    scored: bool,
}

impl Completions {
    fn logprobs(&self, scores: Vec<Score>) -> Result<Logprobs> {
        let key_of = |id| {
            Ok::<_, vllm_inferencer::InferenceError>(token_key(
                id,
                &self.engine.tokenizer().bytes_of(id)?,
            ))
        };
        let mut all = Logprobs::default();
        for Score { id, logprob, mut alternatives, offset, .. } in scores {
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
    const OBJECTS: [&str; 2] = ["text_completion"; 2];

    fn choice(&self, Part { index, text, scores, finish_reason, .. }: Part) -> Result<Choice> {
        let logprobs = self.scored.then(|| self.logprobs(scores)).transpose()?;
        Ok(Choice { index, text, logprobs, finish_reason })
    }

    fn chunk(&self, part: Part) -> Result<Choice> {
        self.choice(part)
    }
}
