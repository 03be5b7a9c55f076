//! The routes that run a language model, one for each dialect.

use axum::response::IntoResponse;
use vllm_inferencer::Response;

use crate::api::decisions::openai::{DecisionsAnswer, DecisionsBody};
use crate::api::decisions::system_one::{SystemOneAnswer, SystemOneBody};
use crate::api::error::ApiError;
use crate::api::generate::GenerateBody;
use crate::api::openai::answer::Answer;
use crate::api::openai::chat::{ChatBody, ChatChoice};
use crate::api::openai::completions::{Choice, CompletionBody};
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::answer::respond;

/// Continue a Prompt, with Greedy Sampling by default.
#[utoipa::path(post, path = "/generate", request_body = GenerateBody, responses(
    (status = OK, description = "The Generation. A stream has events with a `delta`, then this object", content((Response = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn generate(request: AdmittedRequest) -> impl IntoResponse {
    respond::<GenerateBody>(request).await
}

/// Write the assistant's next message, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/chat/completions", tag = "chat", request_body = ChatBody, responses(
    (status = OK, description = "The choices. A stream has chunks with a `delta` for a `message`, then `[DONE]`", content(
        (Answer<ChatChoice> = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn chat(request: AdmittedRequest) -> impl IntoResponse {
    respond::<ChatBody>(request).await
}

/// Continue or score Prompts, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/completions", tag = "completions", request_body = CompletionBody, responses(
    (status = OK, description = "The choices. A stream has chunks of the same form, then `[DONE]`", content(
        (Answer<Choice> = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn complete(request: AdmittedRequest) -> impl IntoResponse {
    respond::<CompletionBody>(request).await
}

/// Answer typed questions about a state with probabilities, in the form of the System One API.
#[utoipa::path(post, path = "/v1/systemone", tag = "decisions", request_body = SystemOneBody, responses(
    (status = OK, description = "An answer for each question", body = SystemOneAnswer),
    ApiError,
))]
pub async fn system_one(request: AdmittedRequest) -> impl IntoResponse {
    respond::<SystemOneBody>(request).await
}

/// Answer typed questions about an input with probabilities, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/decisions", tag = "decisions", request_body = DecisionsBody, responses(
    (status = OK, description = "An answer for each question", body = DecisionsAnswer),
    ApiError,
))]
pub async fn decide(request: AdmittedRequest) -> impl IntoResponse {
    respond::<DecisionsBody>(request).await
}
