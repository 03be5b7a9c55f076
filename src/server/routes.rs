//! The routes, and their description.

use std::sync::Arc;

use axum::{
    Json, Router,
    http::{Method, Uri, header::CONTENT_SECURITY_POLICY},
    middleware,
    response::{Html, IntoResponse},
    routing::{get, post},
};
use utoipa::{
    OpenApi,
    openapi::security::{Http, HttpAuthScheme, SecurityScheme},
};

use super::{
    access,
    error::ApiError,
    generate, health, metrics,
    openai::{chat, completions, models},
    state::State,
    tokens,
};

/// The page runs its own script and talks to this server. It may do nothing else.
const PAGE_POLICY: &str = "default-src 'none'; script-src 'unsafe-inline'; style-src 'unsafe-inline'; \
    connect-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'";

/// The routes that `inference_requests_total` counts.
pub const GENERATING: [&str; 3] = ["/generate", "/v1/completions", "/v1/chat/completions"];

#[derive(OpenApi)]
#[openapi(
    paths(
        generate::generate,
        health::health,
        health::livez,
        metrics::metrics,
        completions::complete,
        chat::chat,
        models::list,
        models::one,
        tokens::tokenize,
        tokens::detokenize,
        tokens::info
    ),
    components(schemas(ApiError)),
    security((), ("key" = []))
)]
struct Description;

pub fn router(state: &Arc<State>) -> Router {
    Router::new()
        .route("/generate", post(generate::generate))
        .route("/v1/completions", post(completions::complete))
        .route("/v1/chat/completions", post(chat::chat))
        .route("/v1/models", get(models::list))
        .route("/v1/models/{*id}", get(models::one))
        .route("/tokenize", post(tokens::tokenize))
        .route("/detokenize", post(tokens::detokenize))
        .route("/tokenizer_info", get(tokens::info))
        .route_layer(middleware::from_fn_with_state(Arc::clone(state), access::guard))
        // Only the routes from here on need no key.
        .route("/health", get(health::health))
        .route("/livez", get(health::livez))
        .route("/metrics", get(metrics::metrics))
        .route("/openapi.json", get(description))
        .route("/", get(page))
        .fallback(async |uri: Uri| ApiError::not_found(&uri))
        .method_not_allowed_fallback(async |method: Method, uri: Uri| {
            ApiError::wrong_method(&method, &uri)
        })
        .with_state(Arc::clone(state))
}

async fn description() -> impl IntoResponse {
    let mut description = Description::openapi();
    // The manifest names none, and an empty one is not valid.
    description.info.license = None;
    let bearer = SecurityScheme::Http(Http::new(HttpAuthScheme::Bearer));
    description.components.get_or_insert_default().add_security_scheme("key", bearer);
    Json(description)
}

async fn page() -> impl IntoResponse {
    ([(CONTENT_SECURITY_POLICY, PAGE_POLICY)], Html(include_str!("page.html")))
}
