//! The check of a request's key.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;

use super::request_log::RequestLog;
use crate::api::error::ApiError;
use crate::server::http::body;
use crate::server::state::Shared;
use crate::server::tenants::quota::QuotaGuard;

/// Lets a request through with a [`QuotaGuard`] and a hold on memory for its tenant.
pub async fn authenticate(
    state: Shared,
    Extension(log): Extension<Arc<RequestLog>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let account = match state.auth.identify(request.headers()) {
        Ok(account) => account,
        Err(refusal) => {
            return Err(body::refuse(request.into_body(), state.client_timeout, refusal).await);
        }
    };
    let _ = log.tenant.set(account.tenant.clone());
    let memory = state.memory.hold(Some(account.tenant.clone()));
    let quota = Arc::new(QuotaGuard::new(state.quotas.clone(), account));
    request.extensions_mut().insert(Arc::clone(&quota));
    request.extensions_mut().insert(Arc::clone(&memory));
    let mut response = next.run(request).await;
    response.extensions_mut().insert(memory);
    // A stream still holds the guard, and settles at its last event.
    if let Some(quota) = Arc::into_inner(quota) {
        quota.settle(response.extensions().get().copied()).await;
    }
    Ok(response)
}
