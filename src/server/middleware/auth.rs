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

/// Lets a request through with a [`QuotaGuard`] for its tenant.
pub async fn authenticate(
    state: Shared,
    Extension(log): Extension<Arc<RequestLog>>,
    mut request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let tenant = match state.auth.identify(request.headers()) {
        Ok(tenant) => tenant,
        Err(refusal) => {
            return Err(body::refuse(request.into_body(), state.client_timeout, refusal).await);
        }
    };
    let _ = log.tenant.set(Arc::clone(&tenant.name));
    let quota = Arc::new(QuotaGuard::new(state.quotas.clone(), tenant));
    request.extensions_mut().insert(Arc::clone(&quota));
    let response = next.run(request).await;
    // A stream still holds the guard, and settles at its last event.
    if let Some(quota) = Arc::into_inner(quota) {
        quota.settle(response.extensions().get().copied()).await;
    }
    Ok(response)
}
