//! What Anthropic's clients expect of every answer, also of a refusal that no route wrote.

use std::sync::Arc;

use axum::body::Body;
use axum::extract::Request;
use axum::http::header::CONTENT_LENGTH;
use axum::http::{HeaderName, HeaderValue};
use axum::middleware::Next;
use axum::response::{IntoResponse, Response};
use axum::{Extension, Json};

use crate::api::anthropic::error::MessagesError;
use crate::api::anthropic::is_for_messages;
use crate::api::error::ApiError;
use crate::server::context::RequestContext;

const REQUEST_ID: HeaderName = HeaderName::from_static("request-id");

/// Under the Messages API's path, gives an error Anthropic's shape, and adds the header with the request's id.
pub async fn reshape(
    Extension(context): Extension<Arc<RequestContext>>,
    request: Request,
    next: Next,
) -> Response {
    let is_anthropic = is_for_messages(request.uri().path());
    let mut response = next.run(request).await;
    if !is_anthropic {
        return response;
    }
    if let Some(error) = response.extensions().get::<ApiError>() {
        let body: Body = Json(MessagesError::new(error, &context.id)).into_response().into_body();
        *response.body_mut() = body;
        response.headers_mut().remove(CONTENT_LENGTH);
    }
    response.headers_mut().extend(HeaderValue::from_str(&context.id).map(|id| (REQUEST_ID, id)));
    response
}
