//! The Tokenizer's routes, in the form that vLLM gave them and evaluation harnesses expect.

use axum::Json;
use axum::extract::Query;
use axum::extract::rejection::QueryRejection;
use serde::{Deserialize, Serialize};
use utoipa::{IntoParams, ToSchema};
use vllm_inferencer::{Chat, InferenceError, StructuredOutput, Tokenizer};

use crate::api::conversation::Conversation;
use crate::api::error::ApiError;
use crate::api::json;
use crate::api::structured::{ResponseFormat, StructuredOutputs, one_form};
use crate::server::error;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::state::Shared;

/// Bytes to encode, or Tokens to decode, in one request. Encoding takes a second and over 100 MB for
/// each MiB, and Prompts wait for the same threads.
const LONGEST: usize = 512 << 10;

#[derive(Deserialize, ToSchema)]
struct TokenizeBody {
    model: Option<String>,
    /// The text, unless there are `messages`.
    prompt: Option<String>,
    /// Whether to add the Tokens that go around a Prompt, as by default for a text. GPT-2 has none.
    add_special_tokens: Option<bool>,
    /// As on the chat route, where a form can change the words after a tool's result.
    response_format: Option<ResponseFormat>,
    structured_outputs: Option<StructuredOutputs>,
    #[serde(flatten)]
    conversation: Conversation,
}

#[derive(Serialize, ToSchema)]
pub struct Tokenized {
    tokens: Vec<u32>,
    count: usize,
    /// The longest Sequence Length.
    max_model_len: usize,
}

/// The Tokens of a text, or of the Prompt that the chat route would make of messages.
#[utoipa::path(post, path = "/tokenize", tag = "tokens", request_body = TokenizeBody, responses(
    (status = OK, description = "The Tokens", body = Tokenized),
    ApiError,
))]
pub async fn tokenize(mut request: AdmittedRequest) -> Result<Json<Tokenized>, ApiError> {
    let body: TokenizeBody = request.parse().await?;
    let engine = request.state.models.find(body.model.as_deref())?.loaded()?.engine.clone();
    let encode = request.encode(move || {
        let (tokenizer, add_special) = (engine.tokenizer(), body.add_special_tokens);
        let tokens = match (body.prompt, body.conversation.messages.is_some()) {
            (Some(_), true) => {
                Err(InferenceError::invalid("prompt", "give prompt or messages, not both"))?
            }
            (None, true) => {
                let own = body.response_format.as_ref().map_or(Ok(None), ResponseFormat::read)?;
                let form = one_form(own, "response_format", body.structured_outputs.as_ref())?;
                encode_chat(tokenizer, body.conversation.into_chat()?, form, add_special)?
            }
            (prompt, false) => {
                let prompt = json::required("prompt", prompt)?;
                check_length("prompt", prompt.len(), "bytes")?;
                tokenizer.encode(&prompt, add_special.unwrap_or(true))?
            }
        };
        Ok(Tokenized { count: tokens.len(), tokens, max_model_len: engine.max_sequence_length() })
    });
    Ok(Json(encode.await?))
}

/// The Prompt of a `chat` whose reply is to have this `form`. The Prompt need not fit the context.
pub fn encode_chat(
    tokenizer: &Tokenizer,
    chat: Chat,
    form: Option<StructuredOutput>,
    add_special: Option<bool>,
) -> Result<Vec<u32>, InferenceError> {
    let chat = &chat.expects_json(form.is_some_and(|form| form.is_json()));
    check_length("messages", tokenizer.render(chat)?.len(), "bytes")?;
    tokenizer.encode_chat(chat, add_special.unwrap_or(false))
}

#[derive(Deserialize, ToSchema)]
struct DetokenizeBody {
    model: Option<String>,
    #[schema(value_type = Vec<u32>, required)]
    tokens: Option<Vec<u32>>,
}

#[derive(Serialize, ToSchema)]
pub struct Detokenized {
    prompt: String,
}

/// The text of Tokens.
#[utoipa::path(post, path = "/detokenize", tag = "tokens", request_body = DetokenizeBody, responses(
    (status = OK, description = "The text", body = Detokenized),
    ApiError,
))]
pub async fn detokenize(mut request: AdmittedRequest) -> Result<Json<Detokenized>, ApiError> {
    let body: DetokenizeBody = request.parse().await?;
    let engine = request.state.models.find(body.model.as_deref())?.loaded()?.engine.clone();
    let decode = request.encode(move || {
        let (tokens, tokenizer) = (json::required("tokens", body.tokens)?, engine.tokenizer());
        check_length("tokens", tokens.len(), "ids")?;
        // A Tokenizer may have Tokens that the Model lacks, and /tokenize gives those too.
        for &id in tokens.iter().filter(|&&id| id as usize >= engine.vocabulary_size()) {
            if tokenizer.bytes_of(id)?.is_empty() {
                let last = engine.vocabulary_size() - 1;
                let message = format!("tokens holds {id}, but the vocabulary ends at {last}");
                return Err(InferenceError::invalid("tokens", message).into());
            }
        }
        Ok(Detokenized { prompt: tokenizer.decode(&tokens)? })
    });
    Ok(Json(decode.await?))
}

fn check_length(name: &str, length: usize, unit: &str) -> Result<(), InferenceError> {
    if length <= LONGEST {
        return Ok(());
    }
    let message = format!("{name} has {length} {unit}, but may have {LONGEST}: split it");
    Err(InferenceError::invalid(name, message))
}

#[derive(Serialize, ToSchema)]
pub struct TokenizerInfo {
    bos_token: Option<String>,
    eos_token: Option<String>,
    chat_template: Option<String>,
}

#[derive(Deserialize, IntoParams)]
#[into_params(parameter_in = Query)]
pub struct InfoQuery {
    /// By default the first Model.
    model: Option<String>,
}

/// The special Tokens and the chat template.
#[utoipa::path(get, path = "/tokenizer_info", tag = "tokens", params(InfoQuery), responses(
    (status = OK, description = "Their text, or null", body = TokenizerInfo),
    ApiError,
))]
pub async fn info(
    state: Shared,
    query: Result<Query<InfoQuery>, QueryRejection>,
) -> Result<Json<TokenizerInfo>, ApiError> {
    state.readiness().map_err(error::not_ready)?;
    let query = query.map_err(|error| InferenceError::invalid("model", error.body_text()))?;
    let tokenizer = state.models.find(query.model.as_deref())?.loaded()?.engine.tokenizer();
    Ok(Json(TokenizerInfo {
        bos_token: tokenizer.bos_token().map(str::to_owned),
        eos_token: tokenizer.eos_token().map(str::to_owned),
        chat_template: tokenizer.chat_template().map(str::to_owned),
    }))
}
