//! The routes, and their description.

mod encode;
mod generate;
mod health;
mod models;
mod tokenize;

use std::sync::Arc;

use axum::http::HeaderValue;
use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::middleware::from_fn_with_state;
use axum::response::{Html, IntoResponse};
use axum::routing::{get, post};
use axum::{Json, Router};
use utoipa::OpenApi;
use utoipa::openapi::security::{Http, HttpAuthScheme, SecurityScheme};

use super::error;
use super::middleware::track::{Tracker, track};
use super::middleware::{answers, auth, origin};
use super::state::AppState;
use super::traces::Traces;
use crate::api::error::ApiError;

/// The page runs its own script and talks to this server. It may do nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// For a route that runs a Model, OpenTelemetry's name for what the route does. `inference_requests_total`
/// counts these routes.
fn operation_of(route: &str) -> Option<&'static str> {
    match route {
        "/generate" | "/v1/completions" => Some("text_completion"),
        "/v1/chat/completions" => Some("chat"),
        "/v1/embeddings" => Some("embeddings"),
        "/v1/rerank" | "/v2/rerank" | "/rerank" => Some("rerank"),
        "/classify" | "/v1/classify" => Some("classify"),
        "/v1/systemone" | "/v1/decisions" => Some("decide"),
        _ => None,
    }
}

#[derive(OpenApi)]
#[openapi(
    paths(
        generate::generate,
        health::health,
        health::livez,
        health::metrics,
        generate::complete,
        generate::chat,
        generate::system_one,
        generate::decide,
        encode::embed,
        encode::rerank,
        encode::classify,
        models::list,
        models::one,
        tokenize::tokenize,
        tokenize::detokenize,
        tokenize::info
    ),
    components(schemas(ApiError)),
    security((), ("key" = []))
)]
struct Description;

/// `origins` and `trusts_loopback` are for [`origin::guard`].
pub fn router(
    state: &Arc<AppState>,
    origins: &[HeaderValue],
    trusts_loopback: bool,
    traces: Option<Traces>,
) -> Router {
    let routes = Router::new()
        .route("/generate", post(generate::generate))
        .route("/v1/completions", post(generate::complete))
        .route("/v1/chat/completions", post(generate::chat))
        .route("/v1/systemone", post(generate::system_one))
        .route("/v1/decisions", post(generate::decide))
        .route("/v1/embeddings", post(encode::embed))
        .route("/v1/rerank", post(encode::rerank))
        .route("/v2/rerank", post(encode::rerank))
        .route("/rerank", post(encode::rerank))
        .route("/classify", post(encode::classify))
        .route("/v1/classify", post(encode::classify))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::one))
        .route("/tokenize", post(tokenize::tokenize))
        .route("/detokenize", post(tokenize::detokenize))
        .route("/tokenizer_info", get(tokenize::info))
        .route_layer(from_fn_with_state(Arc::clone(state), auth::authenticate))
        // Only the routes from here on need no key.
        .route("/health", get(health::health))
        .route("/livez", get(health::livez))
        .route("/metrics", get(health::metrics))
        .route("/openapi.json", get(description))
        .route("/", get(page))
        .fallback(error::not_found)
        .method_not_allowed_fallback(error::wrong_method)
        .layer(from_fn_with_state(Arc::clone(state), answers::hold))
        .with_state(Arc::clone(state));
    let tracker = Tracker { metrics: Arc::clone(&state.metrics.models[0]), operation_of, traces };
    origin::guard(routes, origins, trusts_loopback)
        .layer(from_fn_with_state(Arc::new(tracker), track))
}

async fn description() -> impl IntoResponse {
    let mut description = Description::openapi();
    // The manifest names no licence, and an empty licence is not valid OpenAPI.
    description.info.license = None;
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("key", bearer);
    Json(description)
}

async fn page() -> impl IntoResponse {
    const PAGE: &str = concat!(
        include_str!("routes/page/index.html"),
        "<style>",
        include_str!("routes/page/style.css"),
        "</style><script>",
        include_str!("routes/page/script.js"),
        include_str!("routes/page/questions.js"),
        "</script>"
    );
    ([(CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(PAGE))
}
