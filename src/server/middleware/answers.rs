//! A whole answer counts against the bound on memory until it has been written.

use std::sync::Arc;

use axum::Extension;
use axum::body::{HttpBody, to_bytes};
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;
use vllm_inferencer::InferenceError;

use crate::api::error::ApiError;
use crate::server::context::RequestContext;
use crate::server::memory::until_written;
use crate::server::state::Shared;

/// An answer of up to this size is part of its connection's cost, so that a refusal can always be sent.
const FREE_BYTES: u64 = 4 << 10;

/// Replaces the request's charge against the memory bound with the size of the answer.
pub async fn hold(
    state: Shared,
    Extension(context): Extension<Arc<RequestContext>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let (head, body) = next.run(request).await.into_parts();
    if body.size_hint().exact().is_none_or(|bytes| bytes <= FREE_BYTES) {
        return Ok(Response::from_parts(head, body));
    }
    let bytes = to_bytes(body, usize::MAX)
        .await
        .map_err(|error| InferenceError::HttpError(error.to_string()))?;
    let caller = context.record().caller.clone();
    let memory = caller.map_or_else(|| state.memory.hold(None), |caller| caller.memory);
    memory.resize(|_| bytes.len())?;
    Ok(Response::from_parts(head, until_written(&memory, bytes).into()))
}
