//! The check of a request's key.

use std::sync::Arc;

use axum::Extension;
use axum::extract::Request;
use axum::middleware::Next;
use axum::response::Response;

use crate::api::error::ApiError;
use crate::server::context::{Caller, RequestContext};
use crate::server::http::body;
use crate::server::state::Shared;
use crate::server::tenants::quota::QuotaGuard;

/// Lets a request through once its key names a tenant, who becomes the context's [`Caller`].
pub async fn authenticate(
    state: Shared,
    Extension(context): Extension<Arc<RequestContext>>,
    request: Request,
    next: Next,
) -> Result<Response, ApiError> {
    let account = match state.auth.identify(request.headers()) {
        Ok(account) => account,
        Err(refusal) => {
            return Err(body::refuse(request.into_body(), state.client_timeout, refusal).await);
        }
    };
    let memory = state.memory.hold(Some(account.tenant.clone()));
    let quota = Arc::new(QuotaGuard::new(state.quotas.clone(), account));
    context.record().caller = Some(Caller { quota, memory });
    Ok(next.run(request).await)
}
