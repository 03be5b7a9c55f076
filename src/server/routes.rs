//! The routes.

use std::sync::Arc;

use axum::{
    Json, Router,
    body::Body,
    extract,
    http::{Method, StatusCode, Uri},
    response::{IntoResponse, Response},
    routing::{get, post},
};
use serde::Serialize;
use vllm_inferencer::{InferenceError, Request};

use super::{body, error::ApiError, state::State, stream};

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

async fn generate(state: Shared, body: Body) -> Result<Response, ApiError> {
    let accepted = state.accept();
    // Read even if refused: closing on an unread body can cost the client our answer.
    let body = body::read(body, state.client_timeout).await?;
    let (engine, accepted) = accepted?;
    let submit = move || {
        let request = Request::from_json(body.bytes())?;
        Ok::<_, InferenceError>((request.wants_stream(), engine.submit(request)?))
    };
    let (streamed, generation) = tokio::task::spawn_blocking(submit)
        .await
        .map_err(|_| InferenceError::TokenizationError("it crashed on this Prompt".into()))??;
    if streamed {
        return Ok(stream::respond(generation, accepted).await?);
    }
    Ok(Json(generation.response().await?).into_response())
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
