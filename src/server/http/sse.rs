//! An answer as server-sent events.

use axum::http::HeaderName;
use axum::response::sse::{Event, Sse};
use axum::response::{IntoResponse, Response};
use futures::{Stream, StreamExt, stream};
use serde::Serialize;
use vllm_inferencer::Result;

use crate::api::error::ApiError;

/// Tells nginx and its like to pass each event on at once.
const NO_BUFFERING: (HeaderName, &str) = (HeaderName::from_static("x-accel-buffering"), "no");

/// Sends each of `events` as JSON, then any `closing` words. The headers wait for the first event, so
/// a request that fails before it gets a real status.
pub async fn respond<T: Serialize + Send + 'static>(
    events: impl Stream<Item = Result<T>> + Send + 'static,
    closing: Option<&'static str>,
) -> Result<Response> {
    let mut events = Box::pin(events.fuse());
    let first = events.next().await.transpose()?.map(Ok);
    let events = stream::iter(first).chain(events).map(|event| match event {
        Ok(data) => Event::default().json_data(data),
        Err(error) => Event::default().json_data(ApiError::from(error)),
    });
    let closing = stream::iter(closing.map(|words| Ok(Event::default().data(words))));
    Ok(([NO_BUFFERING], Sse::new(events.chain(closing))).into_response())
}
