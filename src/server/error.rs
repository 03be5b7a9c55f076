//! What the server itself refuses, and how any error is sent.

use std::collections::BTreeMap;
use std::fmt::Display;
use std::time::Duration;

use axum::Json;
use axum::http::header::{RETRY_AFTER, WWW_AUTHENTICATE};
use axum::http::{HeaderValue, Method, StatusCode, Uri};
use axum::response::{IntoResponse, Response};
use utoipa::openapi::{self, Content, Ref, RefOr};
use utoipa::{IntoResponses, ToSchema};

use crate::api::anthropic::error::MessagesError;
use crate::api::error::ApiError;

pub async fn not_found(uri: Uri) -> ApiError {
    let (path, bare) = (uri.path(), uri.path().trim_start_matches("/v1"));
    let remedy = if path.starts_with("/v1/v1/") {
        "this client adds /v1 itself, so take /v1 off its base URL"
    } else if ["/responses", "/messages"].iter().any(|name| path.starts_with(name)) {
        "add /v1 to this client's base URL"
    } else if bare.starts_with("/conversations") {
        "continue a conversation with previous_response_id, or keep its items in the client"
    } else if ["/chat", "/api/chat"].iter().any(|name| bare.starts_with(name)) {
        "for a chat, use POST /v1/chat/completions, which is OpenAI's Chat Completions API"
    } else {
        "GET /openapi.json lists them"
    };
    let message = format!("there is no route {path}: {remedy}");
    ApiError::new(StatusCode::NOT_FOUND, "not_found", message)
}

pub async fn wrong_method(method: Method, uri: Uri) -> ApiError {
    let message = format!("{} does not take {method}: see the Allow header", uri.path());
    ApiError::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
}

pub fn foreign_origin(origin: &str) -> ApiError {
    let message = format!("requests from {origin} are refused: list it in --cors-origin");
    ApiError::new(StatusCode::FORBIDDEN, "origin_not_allowed", message)
}

pub fn not_https() -> ApiError {
    let message = "this port takes only HTTPS: start the URL with https://";
    ApiError::new(StatusCode::BAD_REQUEST, "https_required", message)
}

pub fn no_key() -> ApiError {
    let message = "this server needs an API key: send the header Authorization: Bearer KEY, or x-api-key: KEY";
    ApiError::new(StatusCode::UNAUTHORIZED, "missing_api_key", message)
}

pub fn wrong_key() -> ApiError {
    let message = "this server does not know that API key";
    ApiError::new(StatusCode::UNAUTHORIZED, "invalid_api_key", message)
}

pub fn over_limit(code: &'static str, message: String, seconds: u64, is_final: bool) -> ApiError {
    let mut error = ApiError::new(StatusCode::TOO_MANY_REQUESTS, code, message);
    (error.retry_after, error.is_final) = (Some(seconds), is_final);
    error
}

pub fn too_large(limit: usize) -> ApiError {
    let message = format!("the body is over {limit} bytes: shorten the Prompt");
    ApiError::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
}

pub fn too_slow(limit: Duration) -> ApiError {
    let message = format!("the body did not arrive within {} s", limit.as_secs_f64());
    ApiError::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
}

pub fn broken_body(cause: impl Display) -> ApiError {
    ApiError::new(StatusCode::BAD_REQUEST, "broken_body", format!("cannot read the body: {cause}"))
}

pub fn not_ready(status: &'static str) -> ApiError {
    let message = format!("the server is {status}: try again when /health answers 200");
    ApiError::new(StatusCode::SERVICE_UNAVAILABLE, status, message)
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self)).into_response();
        let headers = response.headers_mut();
        headers.extend(self.retry_after.map(|seconds| (RETRY_AFTER, HeaderValue::from(seconds))));
        if self.is_final {
            // OpenAI's and Anthropic's clients obey this.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response.extensions_mut().insert(self);
        response
    }
}

impl IntoResponses for ApiError {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        error_responses::<Self>()
    }
}

impl IntoResponses for MessagesError {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        error_responses::<Self>()
    }
}

/// The description of a route's errors, whose bodies are of the type `E`.
fn error_responses<E: ToSchema>() -> BTreeMap<String, RefOr<openapi::Response>> {
    let response = |(statuses, meaning): (&str, &str)| {
        let body = Content::new(Some(Ref::from_schema_name(E::name())));
        let response = openapi::ResponseBuilder::new().description(meaning);
        (statuses.to_owned(), response.content("application/json", body).into())
    };
    [
        ("4XX", "The request is wrong, lacks its key, or is over a limit"),
        ("5XX", "The server is not ready, is full, or failed"),
    ]
    .map(response)
    .into()
}
