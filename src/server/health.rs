//! `GET /health` and `GET /livez`.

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
#[utoipa::path(get, path = "/health", security(()), responses(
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

#[derive(Serialize, ToSchema)]
pub struct Alive {
    /// Always `ok`.
    status: &'static str,
}

/// Whether the process answers at all, as it does while loading and draining too. If the engine thread
/// dies, the process exits.
#[utoipa::path(get, path = "/livez", security(()), responses(
    (status = OK, description = "Alive", body = Alive),
))]
pub async fn livez() -> Json<Alive> {
    Json(Alive { status: "ok" })
}
