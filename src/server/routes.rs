//! The routes, and their description.

mod encode;
mod generate;
mod health;
mod messages;
mod models;
mod path_id;
mod responses;
mod tokenize;

use std::sync::Arc;

use axum::http::header::CONTENT_SECURITY_POLICY;
use axum::middleware::{from_fn, from_fn_with_state};
use axum::response::{Html, IntoResponse};
use axum::routing::{get, post};
use axum::{Json, Router};
use utoipa::OpenApi;
use utoipa::openapi::security::{ApiKey, ApiKeyValue, Http, HttpAuthScheme, SecurityScheme};

use super::error;
use super::middleware::track::{Tracker, track};
use super::middleware::{answers, anthropic, auth, origin};
use super::options::ServerOptions;
use super::state::AppState;
use super::traces::Traces;
use crate::api::anthropic::error::MessagesError;
use crate::api::error::ApiError;

/// The page runs its own script and talks to this server. It may do nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// For a route that runs a Model, OpenTelemetry's name for what the route does. `inference_requests_total`
/// counts these routes.
fn operation_of(route: &str) -> Option<&'static str> {
    match route {
        "/generate" | "/v1/completions" => Some("text_completion"),
        "/v1/chat/completions" | "/v1/responses" | "/v1/messages" => Some("chat"),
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
        responses::create,
        responses::one,
        responses::delete,
        messages::create,
        messages::count_tokens,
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
    components(schemas(ApiError, MessagesError)),
    security((), ("key" = []), ("x-api-key" = []))
)]
struct Description;

/// `trusts_loopback` is for [`origin::guard`].
pub fn router(
    state: &Arc<AppState>,
    options: &ServerOptions,
    trusts_loopback: bool,
    traces: Option<Traces>,
) -> Router {
    let routes = Router::new()
        .route("/generate", post(generate::generate))
        .route("/v1/completions", post(generate::complete))
        .route("/v1/chat/completions", post(generate::chat))
        .route("/v1/responses", post(responses::create))
        // A POST here is for a route that we lack, such as `compact`.
        .route(
            "/v1/responses/{id}",
            get(responses::one).delete(responses::delete).post(error::not_found),
        )
        .route("/v1/messages", post(messages::create))
        .route("/v1/messages/count_tokens", post(messages::count_tokens))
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
    let (metrics, scheme) = (Arc::clone(&state.metrics.models[0]), options.scheme());
    let tracker = Tracker { metrics, operation_of, traces, scheme };
    origin::guard(routes, &options.cors_origin, trusts_loopback)
        .layer(from_fn(anthropic::reshape))
        .layer(from_fn_with_state(Arc::new(tracker), track))
}

async fn description() -> impl IntoResponse {
    let mut description = Description::openapi();
    // The manifest names no licence, and an empty licence is not valid OpenAPI.
    description.info.license = None;
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    let header = SecurityScheme::ApiKey(ApiKey::Header(ApiKeyValue::new("x-api-key")));
    let components = description.components.get_or_insert_default();
    components.add_security_schemes_from_iter([("key", bearer), ("x-api-key", header)]);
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
