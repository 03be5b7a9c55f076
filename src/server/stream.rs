//! A Generation as server-sent events.

use axum::{
    http::HeaderName,
    response::{
        IntoResponse, Response,
        sse::{self, Sse},
    },
};
use futures::{StreamExt, stream};
use serde_json::json;
use vllm_inferencer::{Event, Generation, Result};

use super::{error::ApiError, state::Accepted};

/// Tells nginx and its like to pass each event on at once.
const NO_BUFFERING: (HeaderName, &str) = (HeaderName::from_static("x-accel-buffering"), "no");

/// The headers wait for the first event, so a request that fails before it gets a real status.
pub async fn respond(mut generation: Generation, accepted: Accepted) -> Result<Response> {
    let first = generation.next_event().await.transpose()?.map(Ok);
    let rest = stream::unfold((generation, accepted), async |(mut generation, accepted)| {
        Some((generation.next_event().await?, (generation, accepted)))
    });
    let events = stream::iter(first).chain(rest).filter_map(async |event| {
        let data = sse::Event::default();
        match event {
            Ok(Event::Text { text, .. }) => Some(data.json_data(json!({ "delta": text }))),
            Ok(Event::Done(response)) => Some(data.json_data(response)),
            Ok(_) => None,
            Err(error) => Some(data.json_data(ApiError::from(error))),
        }
    });
    Ok(([NO_BUFFERING], Sse::new(events)).into_response())
}
