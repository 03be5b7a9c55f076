//! `POST /generate`.

use axum::{
    Json,
    response::{IntoResponse, Response as Reply},
};
use futures::TryStreamExt;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vllm_inferencer::{Event, Request, Response, Result};

use super::{
    call::Call,
    error::ApiError,
    json::{self, Rest},
    sampling::{Given, Sampling},
    stream,
};

/// Null means absent, and an unknown field is an error.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"prompt": "Once upon a time", "max_tokens": 3})))]
pub struct GenerateBody {
    /// The text to continue.
    #[schema(value_type = String, required, min_length = 1)]
    prompt: Option<String>,
    /// By default 50, or the room that the context leaves.
    #[schema(minimum = 1)]
    max_tokens: Option<usize>,
    /// Adds the log-probability of each generated Token.
    logprobs: Option<bool>,
    /// Answers with server-sent events: deltas, then the usual response.
    stream: Option<bool>,
    #[serde(flatten)]
    sampling: Sampling,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl GenerateBody {
    /// The request, with the settings of `defaults` where the body has none.
    pub fn into_request(self, defaults: Request) -> Result<Request> {
        json::refuse_unknown::<Self>(&self.rest)?;
        let request = defaults
            .prompt(json::required("prompt", self.prompt)?)
            .given(self.max_tokens, Request::max_tokens)
            .given(self.logprobs, Request::logprobs);
        self.sampling.apply(request)
    }
}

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
pub async fn generate(call: Call) -> Result<Reply, ApiError> {
    let prepare = call.generate(|body: GenerateBody, engine, _| {
        let streamed = body.stream == Some(true);
        Ok((engine.prepare(body.into_request(Request::new(""))?, 1)?, streamed))
    });
    let (mut run, streamed) = prepare.await?;
    while !streamed && let Some((_, event)) = run.next_event().await.transpose()? {
        if let Event::Done(response) = event {
            return Ok(Json(response).into_response());
        }
    }
    let events = futures::stream::unfold(run, async |mut run| Some((run.next_event().await?, run)));
    let events = events.try_filter_map(async |(_, event)| {
        Ok(match event {
            Event::Text { text, .. } => Some(GenerateEvent::Text { delta: text }),
            Event::Done(response) => Some(GenerateEvent::Done(response)),
            _ => None,
        })
    });
    Ok(stream::respond(events, None).await?)
}
