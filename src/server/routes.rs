//! The routes.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Body,
    extract,
    http::{Method, StatusCode, Uri},
    routing::{get, post},
};
use serde::Serialize;
use vllm_inferencer::{InferenceError, Request, Response};

use super::{body, error::ApiError, state::State};

type Shared = extract::State<Arc<State>>;

pub fn router(state: &Arc<State>) -> Router {
    Router::new()
        .route("/generate", post(generate))
        .route("/health", get(health))
        .fallback(async |uri: Uri| ApiError::not_found(&uri))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::wrong_method(&method, &uri)
        })
        .with_state(Arc::clone(state))
}

async fn generate(state: Shared, body: Body) -> Result<Json<Response>, ApiError> {
    let accepted = state.accept();
    // Read even if refused: closing on an unread body can cost the client our answer.
    let body = body::read(body).await?;
    let (engine, _accepted) = accepted?;
    let generation = tokio::task::spawn_blocking(move || engine.submit(Request::from_json(&body)?))
        .await
        .map_err(|_| InferenceError::TokenizationError("it crashed on this Prompt".into()))??;
    Ok(Json(generation.response().await?))
}

#[derive(Serialize)]
struct Health {
    status: &'static str,
    model: String,
    /// Null while loading.
    device: Option<String>,
    version: &'static str,
}

async fn health(state: Shared) -> (StatusCode, Json<Health>) {
    let (code, status) = match state.readiness() {
        Ok(_) => (StatusCode::OK, "ok"),
        Err(status) => (StatusCode::SERVICE_UNAVAILABLE, status),
    };
    let device = state.engine().map(|engine| engine.device().to_string());
    let version = env!("CARGO_PKG_VERSION");
    (code, Json(Health { status, model: state.model.clone(), device, version }))
}
