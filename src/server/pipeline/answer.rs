//! A request to generate, in any dialect: from its body to a whole answer or a stream.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use axum::Json;
use axum::http::StatusCode;
use axum::response::{IntoResponse, Response};
use vllm_inferencer::{Event, ModelKind, Result};

use super::admission::AdmittedRequest;
use super::events::EventStream;
use crate::api::dialect::{Defaults, Dialect, Routing, Writer};
use crate::api::error::ApiError;
use crate::api::frames::Frames;
use crate::api::stored::Entry;
use crate::server::blocking::off_thread;
use crate::server::http::sse;
use crate::server::memory::Cost;
use crate::server::response_cache::cache_key;

/// A chunk with more logprobs than this is written off the HTTP threads.
const FEW_LOGPROBS: usize = 16;

pub async fn respond<D: Dialect>(mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: D = request.parse().await?;
    respond_to(request, body).await
}

/// As [`respond`], for a `body` that has been parsed.
pub async fn respond_to<D: Dialect>(
    mut request: AdmittedRequest,
    body: D,
) -> Result<Response, ApiError> {
    let Routing { model, is_streamed, form_field } = body.routing();
    let model = request.choose(model, ModelKind::Generator)?;
    let (tenant, stamp, arrived) =
        (request.tenant().clone(), request.stamp(), request.context.arrived);
    let prepare = async {
        let work = move || {
            let (prepared, writer) = model.prepare(body, &Defaults::default(), &tenant, stamp)?;
            let fingerprint = model.loaded()?.cache_fingerprint;
            let key = fingerprint
                .and_then(|model| Some(cache_key(&tenant, model, prepared.fingerprint()?)));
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
        let writer = Arc::new(Mutex::new(writer));
        let chunks = futures::stream::try_unfold(Some((events, Arc::clone(&writer))), next_chunk);
        let spell_failure = move |error: &ApiError| lock(&writer).failure(error);
        return Ok(sse::respond(chunks, spell_failure, memory, context).await?);
    }
    while let Some((index, event)) = events.next_event().await.transpose()? {
        writer.push(index, event);
    }
    keep(&events.request, writer.stored()?).await;
    Ok(off_thread(move || writer.whole().map(|whole| Json(whole).into_response())).await??)
}

/// A stream's events and their writer. `None` once the trailer has been sent.
type Streaming<W> = Option<(EventStream, Arc<Mutex<W>>)>;

fn lock<W>(writer: &Mutex<W>) -> MutexGuard<'_, W> {
    writer.lock().unwrap_or_else(PoisonError::into_inner)
}

/// Waits until the writer has a chunk. The last chunk is the writer's trailer.
async fn next_chunk<W: Writer>(streaming: Streaming<W>) -> Result<Option<(Frames, Streaming<W>)>> {
    let Some((mut events, writer)) = streaming else { return Ok(None) };
    let mut logprobs = 0;
    while let Some((index, event)) = events.next_event().await.transpose()? {
        logprobs += usize::from(matches!(event, Event::Logprob(_)));
        let has_chunk = lock(&writer).push(index, event);
        if events.is_over() {
            let stored = lock(&writer).stored()?;
            keep(&events.request, stored).await;
            events.request.context.finish(Ok(StatusCode::OK)).await;
        }
        if has_chunk {
            let shared = Arc::clone(&writer);
            let write = move || lock(&shared).chunk(index);
            let chunk = if logprobs <= FEW_LOGPROBS { write() } else { off_thread(write).await? }?;
            return Ok(Some((chunk, Some((events, writer)))));
        }
    }
    let trailer = lock(&writer).trailer()?;
    Ok(Some((trailer, None)))
}

/// Await this before the answer's last bytes are sent, so that the client's next request finds the `entries`.
async fn keep(request: &AdmittedRequest, entries: Vec<(Entry, Vec<u8>)>) {
    request.state.response_store.put(request.tenant(), entries).await;
}
