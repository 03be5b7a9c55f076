//! The one place where an error becomes a status and a body.

use std::fmt::Display;

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::InferenceError;

#[derive(Clone, Serialize, ToSchema)]
pub struct ApiError {
    #[serde(skip)]
    pub status: StatusCode,
    /// In seconds.
    #[serde(skip)]
    pub retry_after: Option<u64>,
    /// Whether trying again cannot help, although the status invites a retry.
    #[serde(skip)]
    pub is_final: bool,
    #[schema(inline)]
    error: Details,
}

#[derive(Clone, Serialize, ToSchema)]
pub struct Details {
    pub message: String,
    pub r#type: &'static str,
    pub param: Option<String>,
    pub code: &'static str,
}

/// What the log and the metrics learn of an error. The message is left out, since it may quote the request.
#[derive(Clone, Copy)]
pub struct Failure {
    pub status: StatusCode,
    pub code: &'static str,
}

impl Failure {
    pub fn of(error: &InferenceError) -> Self {
        let (status, code) = match error {
            InferenceError::InvalidInput { code: code @ "model_not_found", .. } => {
                (StatusCode::NOT_FOUND, *code)
            }
            InferenceError::InvalidInput { code, .. } => (StatusCode::BAD_REQUEST, *code),
            InferenceError::Overloaded(_) => (StatusCode::SERVICE_UNAVAILABLE, "overloaded"),
            _ => (StatusCode::INTERNAL_SERVER_ERROR, "generation_failed"),
        };
        Self { status, code }
    }
}

impl ApiError {
    pub fn new(status: StatusCode, code: &'static str, message: impl Display) -> Self {
        let r#type = match status {
            StatusCode::UNAUTHORIZED => "authentication_error",
            StatusCode::TOO_MANY_REQUESTS => "rate_limit_error",
            StatusCode::FORBIDDEN => "permission_error",
            StatusCode::SERVICE_UNAVAILABLE => "unavailable_error",
            _ if status.is_client_error() => "invalid_request_error",
            _ => "server_error",
        };
        let retry_after = (status == StatusCode::SERVICE_UNAVAILABLE).then_some(1);
        let error = Details { message: message.to_string(), r#type, param: None, code };
        Self { status, retry_after, is_final: false, error }
    }

    pub fn with_param(mut self, param: Option<&str>) -> Self {
        self.error.param = param.map(str::to_owned);
        self
    }

    pub fn details(&self) -> &Details {
        &self.error
    }

    pub fn message(&self) -> &str {
        &self.error.message
    }

    pub fn failure(&self) -> Failure {
        Failure { status: self.status, code: self.error.code }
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
