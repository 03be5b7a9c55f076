//! The body and the choices of `POST /v1/completions`.

use serde::{Deserialize, Serialize, Serializer};
use utoipa::ToSchema;
use vllm_inferencer::{Engine, Prepared, Prompt, Request, Result, TokenLogprob};

use super::answer::{ChoiceDelta, ChoiceFormat, Ending, Envelope, id_key, token_key};
use super::options::{Options, max_tokens};
use crate::api::dialect::{Defaults, Dialect, Heading, Routing};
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

impl Dialect for CompletionBody {
    type Writer = Envelope<CompletionFormat>;

    fn routing(&self) -> Routing<'_> {
        self.options.routing()
    }

    fn prepare(
        self,
        engine: &Engine,
        defaults: &Defaults,
        heading: Heading,
    ) -> Result<(Prepared, Self::Writer), ApiError> {
        let Self { prompt, echo, logprobs, options, rest, .. } = self;
        let prompts: Vec<Prompt> = match json::required("prompt", prompt)? {
            Prompts::Text(text) => vec![text.into()],
            Prompts::Ids(ids) => vec![ids.into()],
            Prompts::Texts(texts) => texts.into_iter().map(Into::into).collect(),
            Prompts::IdLists(lists) => lists.into_iter().map(Into::into).collect(),
        };
        let (field, max_tokens) = max_tokens(self.max_completion_tokens, self.max_tokens);
        let request = options
            .request(&rest, engine, defaults)?
            .given(echo, Request::echo)
            .given(logprobs, Request::scores);
        let request = match max_tokens {
            Some(0) => request.up_to(0),
            _ => request.ceiling(max_tokens.or(defaults.max_tokens).or(Some(DEFAULT_MAX_TOKENS))),
        };
        let prepared = (engine.prepare(request.prompts(prompts), options.choices()))
            .map_err(|error| ApiError::from(error).renaming("max_tokens", field))?;
        let prompt_ids = prepared.prompt_ids().filter(|_| options.returns_ids());
        let format = CompletionFormat {
            engine: engine.clone(),
            scored: logprobs.is_some(),
            prompt_ids: prompt_ids.map(Vec::from).collect(),
            choices: prepared.choices(),
        };
        let writer = Envelope::new(format, &options, &prepared, heading);
        Ok((prepared, writer))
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

pub struct CompletionFormat {
    engine: Engine,
    scored: bool,
    /// Each Prompt's Tokens, with `return_token_ids`.
    prompt_ids: Vec<Vec<u32>>,
    choices: usize,
}

impl CompletionFormat {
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

impl ChoiceFormat for CompletionFormat {
    type Choice = Choice;
    type Chunk = Choice;

    const ID_PREFIX: &str = "cmpl";
    const OBJECT: &str = "text_completion";
    const CHUNK_OBJECT: &str = Self::OBJECT;

    fn choice(&mut self, whole: ChoiceDelta) -> Result<Choice> {
        self.chunk(whole)
    }

    fn chunk(&mut self, delta: ChoiceDelta) -> Result<Choice> {
        let ChoiceDelta { index, continues, text, scores, ending, .. } = delta;
        let logprobs = self.scored.then(|| self.logprobs(scores)).transpose()?;
        let prompt_ids = self.prompt_ids.get(index / self.choices).filter(|_| !continues);
        Ok(Choice { index, text, logprobs, prompt_token_ids: prompt_ids.cloned(), ending })
    }

    fn cell(choice: &Choice) -> Result<String> {
        Ok(choice.text.clone())
    }

    /// Each choice repeats its Prompt's ids: 4 bytes for an id, and up to 7 for its JSON.
    fn extra_bytes(&self) -> usize {
        (4 + 7) * self.choices * self.prompt_ids.iter().map(Vec::len).sum::<usize>()
    }
}
