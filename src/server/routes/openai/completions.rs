//! `POST /v1/completions`.

use axum::response::Response;

use super::answer::respond;
use crate::api::error::ApiError;
use crate::api::openai::answer::Answer;
use crate::api::openai::completions::{Choice, CompletionBody};
use crate::server::pipeline::admission::AdmittedRequest;

/// Continue or score Prompts, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/completions", request_body = CompletionBody, responses(
    (status = OK, description = "The choices. A stream has chunks of the same form, then `[DONE]`", content(
        (Answer<Choice> = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn complete(request: AdmittedRequest) -> Result<Response, ApiError> {
    respond::<CompletionBody>(request).await
}
