//! The one place where an error becomes a status and a body.

use std::{collections::BTreeMap, fmt::Display, time::Duration};

use axum::{
    Json,
    http::{
        HeaderValue, Method, StatusCode, Uri,
        header::{RETRY_AFTER, WWW_AUTHENTICATE},
    },
    response::{IntoResponse, Response},
};
use serde::Serialize;
use utoipa::{
    IntoResponses, ToSchema,
    openapi::{self, Content, Ref, RefOr},
};
use vllm_inferencer::InferenceError;

#[derive(Serialize, ToSchema)]
pub struct ApiError {
    #[serde(skip)]
    status: StatusCode,
    /// In seconds.
    #[serde(skip)]
    retry_after: Option<u64>,
    /// Whether trying again cannot help, although the status says that it may.
    #[serde(skip)]
    is_final: bool,
    #[schema(inline)]
    error: Details,
}

#[derive(Serialize, ToSchema)]
struct Details {
    message: String,
    r#type: &'static str,
    param: Option<String>,
    code: &'static str,
}

/// What the log and the metrics learn of an error. Its message may quote the request.
#[derive(Clone, Copy)]
pub struct Failure {
    pub status: StatusCode,
    pub code: &'static str,
}

impl Failure {
    pub fn of(error: &InferenceError) -> Self {
        let (status, code) = match error {
            InferenceError::InvalidInput { code, .. } => (StatusCode::BAD_REQUEST, *code),
            InferenceError::Overloaded(_) => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed"),
        };
        Self { status, code }
    }
}

impl ApiError {
    fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        let r#type = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let retry_after = (status == StatusCode::SERVICE_UNAVAILABLE).then_some(1);
        Self {
            status,
            retry_after,
            is_final: false,
            error: Details { message: message.to_string(), r#type, param: None, code },
        }
    }

    pub fn not_found(uri: &Uri) -> Self {
        let message = format!("there is no route {}: GET /openapi.json lists them", uri.path());
        Self::new(StatusCode::NOT_FOUND, "not_found", message)
    }

    pub fn unknown_model(name: &str, served: &str) -> Self {
        let message = format!("there is no model \"{name:.200}\" here: this server runs {served}");
        let mut error = Self::new(StatusCode::NOT_FOUND, "model_not_found", message);
        error.error.param = Some("model".into());
        error
    }

    pub fn wrong_method(method: &Method, uri: &Uri) -> Self {
        let message = format!("{} does not take {method}: see the Allow header", uri.path());
        Self::new(StatusCode::METHOD_NOT_ALLOWED, "method_not_allowed", message)
    }

    pub fn foreign_origin(origin: &str) -> Self {
        let message = format!("requests from {origin} are refused: list it in --cors-origin");
        Self::new(StatusCode::FORBIDDEN, "origin_not_allowed", message)
    }

    pub fn no_key() -> Self {
        let message = "this server needs an API key: send the header Authorization: Bearer KEY";
        Self::new(StatusCode::UNAUTHORIZED, "missing_api_key", message)
    }

    pub fn wrong_key() -> Self {
        Self::new(
            StatusCode::UNAUTHORIZED,
            "invalid_api_key",
            "this server does not know that API key",
        )
    }

    pub fn over_limit(code: &'static str, message: String, seconds: u64, is_final: bool) -> Self {
        Self {
            retry_after: Some(seconds),
            is_final,
            ..Self::new(StatusCode::TOO_MANY_REQUESTS, code, message)
        }
    }

    pub fn too_large(limit: usize) -> Self {
        let message = format!("the body is over {limit} bytes: shorten the Prompt");
        Self::new(StatusCode::PAYLOAD_TOO_LARGE, "body_too_large", message)
    }

    pub fn too_slow(limit: Duration) -> Self {
        let message = format!("the body did not arrive within {} s", limit.as_secs_f64());
        Self::new(StatusCode::REQUEST_TIMEOUT, "request_timeout", message)
    }

    pub fn broken_body(cause: impl Display) -> Self {
        Self::new(StatusCode::BAD_REQUEST, "broken_body", format!("cannot read the body: {cause}"))
    }

    /// The error for a route that has another name for a field.
    pub fn renaming(mut self, field: &str, name: &str) -> Self {
        if self.error.param.as_deref() == Some(field) {
            self.error.param = Some(name.into());
            if let Some(rest) = self.error.message.strip_prefix(field) {
                self.error.message = format!("{name}{rest}");
            }
        }
        self
    }

    pub fn not_ready(status: &'static str) -> Self {
        let message = format!("the server is {status}: try again when /health answers 200");
        Self::new(StatusCode::SERVICE_UNAVAILABLE, status, message)
    }
}

impl From<InferenceError> for ApiError {
    fn from(error: InferenceError) -> Self {
        let Failure { status, code } = Failure::of(&error);
        if status == StatusCode::INTERNAL_SERVER_ERROR {
            tracing::error!("{error}");
        }
        let mut answer = Self::new(status, code, &error);
        if let InferenceError::InvalidInput { param, .. } = error {
            answer.error.param = param;
        }
        answer
    }
}

impl IntoResponse for ApiError {
    fn into_response(self) -> Response {
        let mut response = (self.status, Json(&self)).into_response();
        response.extensions_mut().insert(Failure { status: self.status, code: self.error.code });
        let headers = response.headers_mut();
        headers.extend(self.retry_after.map(|seconds| (RETRY_AFTER, HeaderValue::from(seconds))));
        if self.is_final {
            // OpenAI's clients obey this.
            headers.insert("x-should-retry", HeaderValue::from_static("false"));
        }
        if self.status == StatusCode::UNAUTHORIZED {
            headers.insert(WWW_AUTHENTICATE, HeaderValue::from_static("Bearer"));
        }
        response
    }
}

impl IntoResponses for ApiError {
    fn responses() -> BTreeMap<String, RefOr<openapi::Response>> {
        let response = |(statuses, meaning): (&str, &str)| {
            let body = Content::new(Some(Ref::from_schema_name(Self::name())));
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
}
