//! The events of an answer, from the Engine or from the response cache.

use std::sync::Arc;
use std::sync::atomic::Ordering::Relaxed;

use futures::FutureExt;
use futures::future::RemoteHandle;
use vllm_inferencer::{Allowance, Batch, Event, MemoryHold, Result};

use super::admission::{AdmittedRequest, Validated};
use crate::api::error::{ApiError, Failure};
use crate::api::openai::answer::billed;
use crate::server::blocking::off_thread;
use crate::server::meter::Meter;
use crate::server::middleware::request_log::RequestLog;
use crate::server::response_cache::{Key, Transcript};

pub struct EventStream {
    source: Source,
    /// Sequences that have not ended.
    unfinished: usize,
    /// What will go into the cache if all of them end well.
    recording: Option<(Key, Transcript)>,
    /// If it draws on its tenant's budget as it goes, with the task that does so.
    allowance: Option<(Allowance, RemoteHandle<()>)>,
    request: AdmittedRequest,
}

enum Source {
    Engine(Batch),
    Cache(std::vec::IntoIter<(usize, Event)>),
}

/// About what an event adds to an answer that is being put together, with its JSON.
fn kept_bytes(event: &Event) -> usize {
    match event {
        Event::Prompt { text, .. } | Event::Text { text, .. } => 2 * text.len(),
        Event::Logprob(score) => 128 * (1 + score.alternatives.len()),
        Event::Done(_) => 512,
        _ => 16,
    }
}

impl EventStream {
    /// Reserves the tenant's Tokens, and then replays an earlier answer or queues the request.
    pub async fn start(request: AdmittedRequest, validated: Validated) -> Result<Self, ApiError> {
        let AdmittedRequest { state, quota, log, .. } = &request;
        let Validated { mut prepared, cache_key, metrics } = validated;
        let meter = Arc::new(Meter::new(Arc::clone(&metrics), quota.tenant().name()));
        let pays_as_it_goes = prepared.is_open_ended() && quota.smallest_budget().is_some();
        let reserved = match pays_as_it_goes {
            true => prepared.prompt_ids().map(<[_]>::len).sum::<usize>() + prepared.sequences(),
            false => prepared.most_tokens(),
        };
        quota.reserve(reserved as u64, &meter).await?;
        let _ = log.meter.set(Arc::clone(&meter));

        let (unfinished, choices) = (prepared.sequences(), prepared.choices());
        let mut found = None;
        if let Some((cache, key)) = state.response_cache.as_ref().zip(cache_key) {
            if let Some(transcript) = cache.get(key).await.map(Transcript) {
                found = off_thread(move || transcript.events(unfinished)).await?;
            }
            let cost = |(index, event): &(usize, Event)| match event {
                Event::Done(response) => {
                    billed(response, index.is_multiple_of(choices)).iter().sum()
                }
                _ => 0,
            };
            let lacking = found.iter().flatten().map(cost).sum::<usize>().saturating_sub(reserved);
            if lacking > 0 && quota.reserve(lacking as u64, &meter).await.is_err() {
                found = None;
            }
            let result = log.cache.get_or_init(|| if found.is_some() { "hit" } else { "miss" });
            metrics.count_lookup(result);
        }
        let mut allowance = None;
        let (source, recording) = match found {
            Some(mut events) => {
                for (index, event) in &mut events {
                    let Event::Done(response) = event else { continue };
                    response.time_ms = log.arrived.elapsed().as_millis() as u64;
                    response.cached_tokens = 0;
                    meter.add(billed(response, index.is_multiple_of(choices)));
                }
                (Source::Cache(events.into_iter()), None)
            }
            None => {
                if pays_as_it_goes {
                    let (supplied, quota, meter) =
                        (Allowance::default(), Arc::clone(quota), Arc::clone(&meter));
                    supplied.grant(unfinished);
                    prepared = prepared.drawing_on(&supplied);
                    let kept = supplied.clone();
                    let (task, handle) =
                        async move { quota.supply(&supplied, &meter).await }.remote_handle();
                    tokio::spawn(task);
                    allowance = Some((kept, handle));
                }
                meter.history().marks.get_or_insert_default();
                let batch =
                    prepared.on_progress(move |progress| meter.observe(progress)).start()?;
                (Source::Engine(batch), cache_key.map(|key| (key, Transcript::default())))
            }
        };
        log.generating.store(true, Relaxed);
        Ok(Self { source, unfinished, recording, allowance, request })
    }

    /// Where a stream of its events counts, and notes a failure.
    pub fn accounts(&self) -> (Arc<MemoryHold>, Arc<RequestLog>) {
        (Arc::clone(&self.request.memory), Arc::clone(&self.request.log))
    }

    /// As [`Batch::next_event`].
    pub async fn next_event(&mut self) -> Option<Result<(usize, Event)>> {
        let next = match &mut self.source {
            Source::Engine(batch) => batch.next_event().await?,
            Source::Cache(events) => Ok(events.next()?),
        };
        let AdmittedRequest { state, quota, log, memory, .. } = &self.request;
        let next = next.and_then(|next| memory.grow(kept_bytes(&next.1)).map(|()| next));
        if let (Ok((_, Event::Done(response))), Some(meter)) = (&next, log.meter.get()) {
            meter.history().note_end(response.finish_reason);
        }
        let recording = self.recording.take();
        match &next {
            Ok((index, event)) => {
                self.unfinished -= usize::from(matches!(event, Event::Done(_)));
                self.recording =
                    recording.and_then(|(key, so_far)| Some((key, so_far.with(*index, event)?)));
            }
            Err(error) => {
                (self.unfinished, self.source) = (0, Source::Cache(Default::default()));
                let _ = log.failure.set(Failure::of(error));
            }
        }
        if self.unfinished == 0 {
            if self.allowance.take().is_some_and(|(allowance, _)| allowance.is_closed()) {
                // An answer that the budget cut is not the answer to its request.
                self.recording = None;
            }
            if let Some((cache, (key, whole))) =
                state.response_cache.as_ref().zip(self.recording.take())
            {
                cache.put(key, whole.0).await;
            }
            log.generating.store(false, Relaxed);
            quota.settle(log.failure.get().copied()).await;
        }
        Some(next)
    }
}
