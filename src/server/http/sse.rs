//! An answer as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::HeaderName;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::channel::mpsc;
use futures::{FutureExt, Stream, StreamExt};
use serde::Serialize;
use vllm_inferencer::{MemoryHold, Result};

use crate::api::error::{ApiError, Failure};
use crate::server::context::RequestContext;
use crate::server::memory::{CHUNK_BYTES, until_written};

/// The last header tells nginx and its like to pass each event on at once.
const HEADERS: [(HeaderName, &str); 3] = [
    (CONTENT_TYPE, "text/event-stream"),
    (CACHE_CONTROL, "no-cache"),
    (HeaderName::from_static("x-accel-buffering"), "no"),
];

fn event(data: &impl Serialize) -> Result<Bytes> {
    Ok(format!("data: {}\n\n", serde_json::to_string(data)?).into_bytes().into_boxed_slice().into())
}

/// Sends each of `events` as JSON, then any `closing` words. The headers wait for the first event, so
/// a request that fails before that event gets a real status.
///
/// Events are taken as they come, however the client reads, so that unread events count in the `memory`.
pub async fn respond<T: Serialize + Send + 'static>(
    events: impl Stream<Item = Result<T>> + Send + 'static,
    closing: Option<&'static str>,
    memory: Arc<MemoryHold>,
    context: Arc<RequestContext>,
) -> Result<Response> {
    let counting = Arc::clone(&memory);
    let mut events = Box::pin(events.fuse().map(move |data| {
        let bytes = event(&data?)?;
        counting.grow(bytes.len() + CHUNK_BYTES).map(|()| until_written(&counting, bytes))
    }));
    let ((sender, unread), mut next) =
        (mpsc::unbounded(), events.next().await.transpose()?.map(Ok));
    let pump = async move {
        while let Some(Ok(bytes)) = next {
            let _ = sender.unbounded_send(bytes);
            // A cached answer is always ready.
            tokio::task::consume_budget().await;
            next = events.next().await;
        }
        drop(events);
        if let Some(Err(error)) = &next {
            context.finish(Err(Failure::of(error))).await;
        }
        drop(context);
        let failure =
            next.and_then(Result::err).and_then(|error| event(&ApiError::from(error)).ok());
        let closing = closing.map(|words| format!("data: {words}\n\n").into());
        failure.into_iter().chain(closing).for_each(|bytes| _ = sender.unbounded_send(bytes));
    };
    // When the client leaves, the body drops the handle, which cancels the task and so the request.
    let (task, handle) = pump.remote_handle();
    tokio::spawn(task);
    let body = unread.map(move |bytes| {
        let _ = (&handle, memory.resize(|held| held.saturating_sub(CHUNK_BYTES)));
        Ok::<_, Infallible>(bytes)
    });
    Ok((HEADERS, Body::from_stream(body)).into_response())
}
