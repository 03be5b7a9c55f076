//! `POST /generate`.

use axum::Json;
use axum::response::{IntoResponse, Response as Reply};
use futures::TryStreamExt;
use serde::Serialize;
use vllm_inferencer::{Engine, Event, ModelKind, Request, Response, Result};

use crate::api::error::ApiError;
use crate::api::generate::GenerateBody;
use crate::server::http::sse;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::events::EventStream;

#[derive(Serialize)]
#[serde(untagged)]
enum GenerateEvent {
    Text { delta: String },
    Done(Response),
}

/// Continue a Prompt, with Greedy Sampling by default.
#[utoipa::path(post, path = "/generate", request_body = GenerateBody, responses(
    (status = OK, description = "The Generation. A stream has events with a `delta`, then this object", content((Response = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn generate(mut request: AdmittedRequest) -> Result<Reply, ApiError> {
    let body: GenerateBody = request.parse().await?;
    let model = &request.choose(body.model.as_deref(), ModelKind::Generator)?;
    let streamed = body.stream == Some(true);
    let prepare = |engine: &Engine| Ok(engine.prepare(body.into_request(Request::new(""))?, 1)?);
    let validated = request.validate(model, prepare).await?;
    let mut events = EventStream::start(request, validated).await?;
    while !streamed && let Some((_, event)) = events.next_event().await.transpose()? {
        if let Event::Done(response) = event {
            return Ok(Json(response).into_response());
        }
    }
    let accounts = events.accounts();
    let events =
        futures::stream::unfold(events, async |mut rest| Some((rest.next_event().await?, rest)));
    let events = events.try_filter_map(async |(_, event)| {
        Ok(match event {
            Event::Text { text, .. } => Some(GenerateEvent::Text { delta: text }),
            Event::Done(response) => Some(GenerateEvent::Done(response)),
            _ => None,
        })
    });
    Ok(sse::respond(events, None, accounts).await?)
}
