//! `POST /generate`.

use vllm_inferencer::Response;

use crate::api::error::ApiError;
use crate::api::generate::GenerateBody;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::answer::respond;

/// Continue a Prompt, with Greedy Sampling by default.
#[utoipa::path(post, path = "/generate", request_body = GenerateBody, responses(
    (status = OK, description = "The Generation. A stream has events with a `delta`, then this object", content((Response = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn generate(request: AdmittedRequest) -> Result<axum::response::Response, ApiError> {
    respond::<GenerateBody>(request).await
}
