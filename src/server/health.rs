//! `GET /health`.

use axum::{Json, http::StatusCode};
use serde::Serialize;
use utoipa::ToSchema;

use super::state::Shared;

#[derive(Serialize, ToSchema)]
pub struct Health {
    /// `ok`, `loading` or `draining`.
    status: &'static str,
    model: String,
    /// Null while loading.
    device: Option<String>,
    version: &'static str,
}

/// Whether the server takes requests.
#[utoipa::path(get, path = "/health", responses(
    (status = OK, description = "Ready", body = Health),
    (status = SERVICE_UNAVAILABLE, description = "Loading or draining", body = Health),
))]
pub async fn health(state: Shared) -> (StatusCode, Json<Health>) {
    let (code, status) = match state.readiness() {
        Ok(_) => (StatusCode::OK, "ok"),
        Err(status) => (StatusCode::SERVICE_UNAVAILABLE, status),
    };
    let device = state.engine().map(|engine| engine.device().to_string());
    let version = env!("CARGO_PKG_VERSION");
    (code, Json(Health { status, model: state.names.root.clone(), device, version }))
}
