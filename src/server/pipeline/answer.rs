//! A request to generate, in any dialect: from its body to a whole answer or a stream.

use std::sync::Arc;

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use vllm_inferencer::{Event, ModelKind, Result};

use super::admission::AdmittedRequest;
use super::events::EventStream;
use crate::api::dialect::{Defaults, Dialect, Routing, Writer};
use crate::api::error::ApiError;
use crate::server::blocking::off_thread;
use crate::server::http::sse;
use crate::server::memory::Cost;
use crate::server::response_cache::cache_key;

/// A chunk with more logprobs than this is written off the HTTP threads.
const FEW_LOGPROBS: usize = 16;

pub async fn respond<D: Dialect>(mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: D = request.parse().await?;
    let Routing { model, is_streamed, form_field } = body.routing();
    let model = request.choose(model, ModelKind::Generator)?;
    let (tenant, stamp, arrived) =
        (request.tenant().clone(), request.stamp(), request.context.arrived);
    let prepare = async {
        let work = move || {
            let (prepared, writer) = model.prepare(body, &Defaults::default(), &tenant, stamp)?;
            let fingerprint = model.loaded()?.cache_fingerprint;
            let key = fingerprint.and_then(|model| Some(cache_key(model, prepared.fingerprint()?)));
            Ok((prepared.arrived_at(arrived), writer, key))
        };
        let (prepared, writer, key) = request.encode(work).await?;
        request
            .charge(Cost::Prompts { prepared: &prepared, answer_bytes: writer.extra_bytes() })?;
        request.in_time(prepared.compiled()).await??;
        Ok::<_, ApiError>((prepared, writer, key))
    };
    let (prepared, mut writer, key) =
        prepare.await.map_err(|error| error.renaming("structured_outputs", form_field))?;
    let (context, memory) = (Arc::clone(&request.context), Arc::clone(&request.caller.memory));
    let mut events = EventStream::start(request, prepared, key).await?;

    if is_streamed {
        let chunks = futures::stream::try_unfold((events, writer), next_chunk);
        return Ok(sse::respond(chunks, D::Writer::CLOSING, memory, context).await?);
    }
    while let Some((index, event)) = events.next_event().await.transpose()? {
        writer.push(index, event);
    }
    Ok(off_thread(move || writer.whole().map(|whole| Json(whole).into_response())).await??)
}

/// Waits until the `writer` has a chunk. `None` after the last chunk.
async fn next_chunk<W: Writer>(
    (mut events, mut writer): (EventStream, W),
) -> Result<Option<(W::Chunk, (EventStream, W))>> {
    let mut logprobs = 0;
    while let Some((index, event)) = events.next_event().await.transpose()? {
        if events.is_over() {
            events.request.context.finish(Ok(StatusCode::OK)).await;
        }
        logprobs += usize::from(matches!(event, Event::Logprob(_)));
        if writer.push(index, event) {
            let write = move || writer.chunk(index).map(|chunk| (chunk, writer));
            let (chunk, writer) =
                if logprobs <= FEW_LOGPROBS { write() } else { off_thread(write).await? }?;
            return Ok(Some((chunk, (events, writer))));
        }
    }
    Ok(writer.trailer().map(|chunk| (chunk, (events, writer))))
}
