//! The routes of Anthropic's Messages API.

use axum::Json;
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::ModelKind;

use super::tokenize::encode_chat;
use crate::api::anthropic::answer::OutputMessage;
use crate::api::anthropic::body::MessagesBody;
use crate::api::anthropic::error::MessagesError;
use crate::api::error::ApiError;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::answer::respond;

/// Write the assistant's next message, as Anthropic's Messages API does.
#[utoipa::path(post, path = "/v1/messages", tag = "messages", operation_id = "create_message", request_body = MessagesBody, responses(
    (status = OK, description = "The message. A stream has named events, from `message_start` to `message_stop` or `error`", content(
        (OutputMessage = "application/json"), ("text/event-stream"))),
    MessagesError,
))]
pub async fn create(request: AdmittedRequest) -> impl IntoResponse {
    respond::<MessagesBody>(request).await
}

#[derive(Serialize, ToSchema)]
pub struct TokenCount {
    input_tokens: usize,
}

/// The length of the Prompt that `/v1/messages` would make of the same body.
#[utoipa::path(post, path = "/v1/messages/count_tokens", tag = "messages", request_body = MessagesBody, responses(
    (status = OK, description = "The Prompt's Tokens", body = TokenCount),
    MessagesError,
))]
pub async fn count_tokens(mut request: AdmittedRequest) -> Result<Json<TokenCount>, ApiError> {
    let mut body: MessagesBody = request.parse().await?;
    let model = request.choose(body.options.model.as_deref(), ModelKind::Generator)?;
    let count = request.encode(move || {
        let (chat, form) = body.take_prompt()?;
        let tokens = encode_chat(
            model.generator()?.tokenizer(),
            chat,
            form,
            body.options.add_special_tokens,
        )?;
        Ok(TokenCount { input_tokens: tokens.len() })
    });
    Ok(Json(count.await?))
}
