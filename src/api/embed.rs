//! The body of `POST /v1/embeddings`, and the fields that it shares with reranking and classifying.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vllm_inferencer::{EncodeRequest, InferenceError, Result};

use super::json;
use super::sampling::Given;

/// One Prompt or several, as text or as Token ids.
#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
pub enum Prompts {
    Text(String),
    Ids(Vec<u32>),
    Texts(Vec<String>),
    IdLists(Vec<Vec<u32>>),
}

impl Prompts {
    pub fn into_request(
        self,
        of_texts: fn(Vec<String>) -> EncodeRequest,
        of_ids: fn(Vec<Vec<u32>>) -> EncodeRequest,
    ) -> Result<EncodeRequest> {
        Ok(match self {
            Self::Ids(ids) if ids.is_empty() => {
                return Err(InferenceError::invalid(
                    "input",
                    "input is empty: give at least one text",
                ));
            }
            Self::Text(text) => of_texts(vec![text]),
            Self::Texts(texts) => of_texts(texts),
            Self::Ids(ids) => of_ids(vec![ids]),
            Self::IdLists(lists) => of_ids(lists),
        })
    }
}

#[derive(Deserialize, ToSchema)]
pub struct Truncation {
    /// Cuts the end off what is too long, which is otherwise refused. By default as `--truncate` says.
    truncate: Option<bool>,
    /// Cuts each input to this many Tokens, or with -1 to the Model's length.
    #[schema(minimum = -1)]
    truncate_prompt_tokens: Option<i64>,
}

impl Truncation {
    pub fn apply(&self, request: EncodeRequest, by_default: bool) -> Result<EncodeRequest> {
        match self.truncate_prompt_tokens {
            None => Ok(request.truncate(self.truncate.unwrap_or(by_default))),
            Some(-1) => Ok(request.truncate(true)),
            Some(tokens @ 0..) => Ok(request.truncate_to(tokens as usize)),
            Some(tokens) => {
                let message =
                    format!("truncate_prompt_tokens must be -1 or a length, not {tokens}");
                Err(InferenceError::invalid("truncate_prompt_tokens", message))
            }
        }
    }
}

/// The settings that are both flags and fields of a body.
#[derive(clap::Args, Deserialize, Serialize, ToSchema)]
#[group(requires = "embed")]
pub struct VectorSettings {
    /// Keep only the first N numbers of each vector, normalised again if the Model normalises
    #[arg(long, value_name = "N")]
    #[schema(minimum = 1)]
    dimensions: Option<usize>,

    /// Which of the Model's own prompts goes before each text, such as query
    #[arg(long, value_name = "NAME")]
    prompt_name: Option<String>,
}

impl VectorSettings {
    pub fn apply(&self, request: EncodeRequest) -> EncodeRequest {
        request
            .given(self.dimensions, EncodeRequest::dimensions)
            .given(self.prompt_name.as_ref(), EncodeRequest::prompt_name)
    }
}

/// Null means absent, and unknown fields are ignored.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"input": ["A cat sleeps.", "Rates rose."]})))]
pub struct EmbeddingBody {
    pub model: Option<String>,
    /// Up to 2,048 texts. Token ids must be the Model's own, with its special Tokens around them.
    #[schema(value_type = Prompts, required)]
    input: Option<Prompts>,
    /// `float`, or `base64` for little-endian FP32.
    encoding_format: Option<String>,
    #[serde(flatten)]
    settings: VectorSettings,
    #[serde(flatten)]
    truncation: Truncation,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: json::Rest,
}

impl EmbeddingBody {
    pub fn is_base64(&self) -> Result<bool> {
        match self.encoding_format.as_deref() {
            None | Some("float") => Ok(false),
            Some("base64") => Ok(true),
            Some(other) => {
                let message = format!("encoding_format must be float or base64, not {other:.60}");
                Err(InferenceError::invalid("encoding_format", message))
            }
        }
    }

    /// The request, with the `defaults` where the body has no settings of its own.
    pub fn into_request(
        self,
        defaults: Option<&VectorSettings>,
        truncates: bool,
    ) -> Result<EncodeRequest> {
        let neutral = serde_json::json!({
            "normalize": [], "use_activation": [], "add_special_tokens": [true], "messages": [],
            "embed_dtype": ["float32"], "endianness": ["little", "native"], "truncation_side": ["right"],
        });
        json::refuse_unsupported(&self.rest, &neutral, |_| "leave it out")?;
        let request = json::required("input", self.input)?
            .into_request(EncodeRequest::embed, EncodeRequest::embed_tokens)?;
        let request = request.given(defaults, |request, defaults| defaults.apply(request));
        self.truncation.apply(self.settings.apply(request), truncates)
    }
}

/// What `--embed` prints for a text.
#[derive(Serialize)]
pub struct Embedded {
    pub embedding: Vec<f32>,
    pub prompt_tokens: usize,
}
