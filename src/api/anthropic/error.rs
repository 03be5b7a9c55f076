//! An error in Anthropic's shape.

use axum::http::StatusCode;
use serde::Serialize;
use serde_json::{Value, json};
use utoipa::ToSchema;

use crate::api::error::{ApiError, Details};

#[derive(Serialize, ToSchema)]
pub struct MessagesError {
    /// Always `error`.
    r#type: &'static str,
    #[schema(inline)]
    error: Cause,
    request_id: String,
}

#[derive(Serialize, ToSchema)]
struct Cause {
    #[serde(flatten)]
    usual: Details,
    /// For a refused `thread`: what makes Anthropic's tool runners send the request again without one.
    #[serde(skip_serializing_if = "Option::is_none")]
    #[schema(value_type = Option<Object>)]
    details: Option<Value>,
}

impl MessagesError {
    pub fn new(error: &ApiError, request_id: &str) -> Self {
        let usual = details(error);
        let details = (usual.param.as_deref() == Some("thread")).then(
            || json!({"error_code": "thread_unsupported_request", "unsupported": ["thread"]}),
        );
        Self { r#type: "error", error: Cause { usual, details }, request_id: request_id.into() }
    }
}

/// The `error`'s usual details, with Anthropic's name for its type.
pub fn details(error: &ApiError) -> Details {
    let r#type = match error.status {
        StatusCode::NOT_FOUND => "not_found_error",
        StatusCode::PAYLOAD_TOO_LARGE => "request_too_large",
        StatusCode::SERVICE_UNAVAILABLE => "overloaded_error",
        status if status.is_server_error() => "api_error",
        _ => error.details().r#type,
    };
    Details { r#type, ..error.details().clone() }
}
