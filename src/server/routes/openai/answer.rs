//! The way of either kind of completion, from its body to an answer or a stream of chunks.

use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use vllm_inferencer::{ModelKind, Result};

use crate::api::clock::now;
use crate::api::error::ApiError;
use crate::api::openai::answer::{Assembler, Body, Dialect, Heading};
use crate::api::openai::options::Defaults;
use crate::server::blocking::off_thread;
use crate::server::http::sse;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::events::EventStream;

/// A chunk with more scores than this is written off the HTTP threads.
const FEW_SCORES: usize = 16;

/// Each choice may repeat its Prompt's ids: as numbers, and as text.
const ID_BYTES: usize = 4 + 7;

pub async fn respond<B: Body>(mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: B = request.parse().await?;
    let model = request.choose(body.options().model.as_deref(), ModelKind::Generator)?;
    let (dialect, delivery) = (body.dialect(model.engine()?), body.options().delivery());
    let validated =
        request.validate(&model, |engine| body.prepare(engine, Defaults::openai(engine))).await;
    let validated =
        validated.map_err(|error| error.renaming("structured_outputs", delivery.form_field))?;
    let heading = Heading {
        request_id: request.id().into(),
        created: now(),
        model: model.name.clone(),
        system_fingerprint: model.loaded()?.provenance.system_fingerprint.clone(),
    };
    if delivery.has_ids && !B::Dialect::IS_CHAT {
        let ids: usize = validated.prepared.prompt_ids().map(<[_]>::len).sum();
        request.memory.grow(ID_BYTES * ids * validated.prepared.choices())?;
    }
    let mut answer = Assembler::new(dialect, delivery, &validated.prepared, heading);
    let mut events = EventStream::start(request, validated).await?;

    if !delivery.is_streamed {
        while let Some((index, event)) = events.next_event().await.transpose()? {
            answer.push(index, event);
        }
        return Ok(
            off_thread(move || answer.whole().map(|whole| Json(whole).into_response())).await??
        );
    }
    let accounts = events.accounts();
    let start = (events, answer, delivery.has_usage);
    let chunks =
        futures::stream::try_unfold(start, async |(mut events, mut answer, is_usage_due)| {
            let choice = next_choice(&mut events, &mut answer).await?;
            let has_choice = choice.is_some();
            Ok((has_choice || is_usage_due)
                .then(|| (answer.chunk(choice), (events, answer, is_usage_due && has_choice))))
        });
    Ok(sse::respond(chunks, Some("[DONE]"), accounts).await?)
}

/// Waits until a choice has more text or has ended. `None` once all have.
async fn next_choice<D: Dialect>(
    events: &mut EventStream,
    answer: &mut Assembler<D>,
) -> Result<Option<D::Chunk>> {
    while let Some((index, event)) = events.next_event().await.transpose()? {
        if answer.push(index, event) {
            let (delta, dialect) = (answer.take_delta(index), Arc::clone(&answer.dialect));
            return match delta.scores.len() {
                ..=FEW_SCORES => dialect.chunk(delta).map(Some),
                _ => off_thread(move || dialect.chunk(delta)).await?.map(Some),
            };
        }
    }
    Ok(None)
}
