//! What probes and scrapers ask: `GET /health`, `/livez` and `/metrics`.

use axum::Json;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::http::{HeaderMap, StatusCode};
use axum::response::IntoResponse;
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::InferenceError;

use crate::api::error::ApiError;
use crate::server::state::Shared;
use crate::service::loading::{AnyEngine, Provenance};

#[derive(Serialize, ToSchema)]
pub struct Health {
    /// `ok`, `loading` or `draining`.
    status: &'static str,
    /// The first Model's Hub id or folder. The fields below are that Model's too.
    model: String,
    /// The names of all Models and adapters, if there are several.
    #[serde(skip_serializing_if = "Option::is_none")]
    models: Option<Vec<String>>,
    /// Null while loading.
    device: Option<String>,
    version: &'static str,
    /// Absent while loading.
    #[serde(flatten)]
    provenance: Option<Provenance>,
}

/// Whether the server takes requests.
#[utoipa::path(get, path = "/health", security(()), responses(
    (status = OK, description = "Ready", body = Health),
    (status = SERVICE_UNAVAILABLE, description = "Loading or draining", body = Health),
))]
pub async fn health(state: Shared) -> (StatusCode, Json<Health>) {
    let (code, status) = match state.readiness() {
        Ok(()) => (StatusCode::OK, "ok"),
        Err(status) => (StatusCode::SERVICE_UNAVAILABLE, status),
    };
    let model = state.models.first();
    let device = model.loaded().ok().map(|loaded| loaded.engine.device().to_string());
    let version = env!("CARGO_PKG_VERSION");
    let provenance = model.loaded().ok().map(|loaded| loaded.provenance.clone());
    let names = state.models.all().map(|model| model.name.clone());
    let models = Some(Vec::from_iter(names)).filter(|names| names.len() > 1);
    (code, Json(Health { status, model: model.root.clone(), models, device, version, provenance }))
}

#[derive(Serialize, ToSchema)]
pub struct Alive {
    /// Always `ok`.
    status: &'static str,
}

/// Whether the process answers at all, as it does while loading and draining too. If an engine thread
/// dies, the process exits.
#[utoipa::path(get, path = "/livez", security(()), responses(
    (status = OK, description = "Alive", body = Alive),
))]
pub async fn livez() -> Json<Alive> {
    Json(Alive { status: "ok" })
}

/// Prometheus metrics. A server with tenants gives only totals, unless the request has `--metrics-key`.
#[utoipa::path(get, path = "/metrics", tag = "metrics", security(()), responses(
    (status = OK, description = "In the text format", content_type = "text/plain", body = String),
))]
pub async fn metrics(state: Shared, headers: HeaderMap) -> Result<impl IntoResponse, ApiError> {
    let loads: Vec<_> =
        state.models.engines().map(|(name, engine)| (name, engine.occupancy())).collect();
    let gpu_bytes = state.models.engines().find_map(|(_, engine)| match engine {
        AnyEngine::Generator(engine) => engine.gpu_memory_used(),
        AnyEngine::Encoder(_) => None,
    });
    let by_tenant = state.metrics_auth.as_ref().is_some_and(|auth| auth.identify(&headers).is_ok());
    let text = state.metrics.render(&loads, gpu_bytes, by_tenant);
    let text = text.map_err(|error| InferenceError::HttpError(error.to_string()))?;
    let content_type = format!("{}; charset=utf-8", prometheus::TEXT_FORMAT);
    // A proxy must not give one caller's view to the next.
    Ok(([(CONTENT_TYPE, content_type), (CACHE_CONTROL, "no-store".into())], text))
}
