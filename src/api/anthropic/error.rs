//! An error in Anthropic's shape.

use axum::http::StatusCode;
use serde::Serialize;
use utoipa::ToSchema;

use crate::api::error::{ApiError, Details};

#[derive(Serialize, ToSchema)]
pub struct MessagesError {
    /// Always `error`.
    r#type: &'static str,
    #[schema(inline)]
    error: Details,
    request_id: String,
}

impl MessagesError {
    pub fn new(error: &ApiError, request_id: &str) -> Self {
        Self { r#type: "error", error: details(error), request_id: request_id.into() }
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
