//! An answer as server-sent events.

use std::convert::Infallible;
use std::sync::Arc;

use axum::body::{Body, Bytes};
use axum::http::HeaderName;
use axum::http::header::{CACHE_CONTROL, CONTENT_TYPE};
use axum::response::{IntoResponse, Response};
use futures::channel::mpsc;
use futures::{FutureExt, Stream, StreamExt};
use vllm_inferencer::{MemoryHold, Result};

use crate::api::error::{ApiError, Failure};
use crate::api::frames::Frames;
use crate::server::context::RequestContext;
use crate::server::memory::{CHUNK_BYTES, until_written};

/// The last header tells nginx and its like to pass each event on at once.
const HEADERS: [(HeaderName, &str); 3] = [
    (CONTENT_TYPE, "text/event-stream"),
    (CACHE_CONTROL, "no-cache"),
    (HeaderName::from_static("x-accel-buffering"), "no"),
];

fn bytes_of(frames: Frames) -> Bytes {
    frames.into_text().into_boxed_bytes().into()
}

/// Sends the `chunks`. The headers wait for the first chunk, so a request that fails before that chunk gets a
/// real status. A later error is sent as `spell_failure` has it.
///
/// Events are taken as they come, however the client reads, so that unread events count in the `memory`.
pub async fn respond(
    chunks: impl Stream<Item = Result<Frames>> + Send + 'static,
    spell_failure: impl FnOnce(&ApiError) -> Result<Frames> + Send + 'static,
    memory: Arc<MemoryHold>,
    context: Arc<RequestContext>,
) -> Result<Response> {
    let counting = Arc::clone(&memory);
    let mut events = Box::pin(chunks.fuse().map(move |frames| {
        let bytes = bytes_of(frames?);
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
            next.and_then(Result::err).and_then(|error| spell_failure(&error.into()).ok());
        failure.into_iter().for_each(|frames| _ = sender.unbounded_send(bytes_of(frames)));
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
