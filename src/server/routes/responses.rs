//! The routes of OpenAI's Responses API.

use std::sync::Arc;

use axum::http::Uri;
use axum::http::header::CONTENT_TYPE;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::InferenceError;

use super::path_id::PathId;
use crate::api::error::ApiError;
use crate::api::responses::answer::ResponseObject;
use crate::api::responses::body::ResponsesBody;
use crate::api::stored::Entry;
use crate::server::context::RequestContext;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::answer::respond_to;
use crate::server::state::Shared;

/// Write the assistant's next items, as OpenAI's Responses API does.
#[utoipa::path(post, path = "/v1/responses", tag = "responses", operation_id = "create_response", request_body = ResponsesBody, responses(
    (status = OK, description = "The response. A stream has named events, from `response.created` to `response.completed`, `response.incomplete` or `response.failed`", content(
        (ResponseObject = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn create(mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let mut body: ResponsesBody = request.parse().await?;
    let (store, caller) = (&request.state.response_store, &request.caller);
    let stored = store.get_all(caller.quota.tenant(), body.references(), &caller.memory).await?;
    body.supply(stored, store.is_on());
    respond_to(request, body).await
}

/// A stored response.
#[utoipa::path(get, path = "/v1/responses/{id}", tag = "responses", operation_id = "get_response", params(("id" = String, Path)), responses(
    (status = OK, description = "The response, as it was first given", body = ResponseObject),
    ApiError,
))]
pub async fn one(
    state: Shared,
    Extension(context): Extension<Arc<RequestContext>>,
    PathId(id): PathId,
    uri: Uri,
) -> Result<impl IntoResponse, ApiError> {
    if uri
        .query()
        .unwrap_or_default()
        .split('&')
        .any(|pair| pair.eq_ignore_ascii_case("stream=true"))
    {
        let message = "stream is not supported for a stored response: leave it out";
        return Err(
            InferenceError::refused(Some("stream"), "unsupported_parameter", message).into()
        );
    }
    let (caller, entry) = (context.caller()?, Entry::Response(id));
    let response = state.response_store.get(caller.quota.tenant(), entry).await?;
    Ok(([(CONTENT_TYPE, "application/json")], response))
}

#[derive(Serialize, ToSchema)]
pub struct DeletedResponse {
    id: String,
    object: &'static str,
    deleted: bool,
}

/// Delete a stored response and its items.
#[utoipa::path(delete, path = "/v1/responses/{id}", tag = "responses", operation_id = "delete_response", params(("id" = String, Path)), responses(
    (status = OK, description = "The response is gone", body = DeletedResponse),
    ApiError,
))]
pub async fn delete(
    state: Shared,
    Extension(context): Extension<Arc<RequestContext>>,
    PathId(id): PathId,
) -> Result<Json<DeletedResponse>, ApiError> {
    let caller = context.caller()?;
    state.response_store.remove(caller.quota.tenant(), &id).await?;
    Ok(Json(DeletedResponse { id, object: "response.deleted", deleted: true }))
}
