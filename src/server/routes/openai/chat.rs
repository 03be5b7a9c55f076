//! `POST /v1/chat/completions`.

use axum::response::Response;

use super::answer::respond;
use crate::api::error::ApiError;
use crate::api::openai::answer::Answer;
use crate::api::openai::chat::{ChatBody, ChatChoice};
use crate::server::pipeline::admission::AdmittedRequest;

/// Write the assistant's next message, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/chat/completions", request_body = ChatBody, responses(
    (status = OK, description = "The choices. A stream has chunks with a `delta` for a `message`, then `[DONE]`", content(
        (Answer<ChatChoice> = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn chat(request: AdmittedRequest) -> Result<Response, ApiError> {
    respond::<ChatBody>(request).await
}
