//! The events of an answer, from the Engine or from the response cache.

use std::sync::Arc;

use futures::FutureExt;
use futures::future::RemoteHandle;
use vllm_inferencer::{Allowance, Event, Generation, Prepared, Result};

use super::admission::AdmittedRequest;
use crate::api::dialect::Usage;
use crate::api::error::ApiError;
use crate::server::blocking::off_thread;
use crate::server::memory::Cost;
use crate::server::meter::Meter;
use crate::server::response_cache::Transcript;
use crate::server::store::Key;

pub struct EventStream {
    events: Events,
    /// Sequences that have not ended.
    unfinished: usize,
    /// What will go into the response cache if every sequence ends well.
    recording: Option<(Key, Transcript)>,
    /// For a request that draws on its tenant's budget as it goes, with the task that keeps it supplied.
    allowance: Option<(Allowance, RemoteHandle<()>)>,
    meter: Arc<Meter>,
    pub request: AdmittedRequest,
}

enum Events {
    Live(Generation),
    Replayed(std::vec::IntoIter<(usize, Event)>),
}

impl EventStream {
    /// Reserves the tenant's Tokens, and then replays the answer that is cached under `key` or queues the request.
    pub async fn start(
        request: AdmittedRequest,
        mut prepared: Prepared,
        key: Option<Key>,
    ) -> Result<Self, ApiError> {
        let (quota, unfinished) = (Arc::clone(&request.caller.quota), prepared.sequences());
        let pays_as_it_goes = prepared.is_open_ended() && quota.smallest_budget().is_some();
        let reserved = match pays_as_it_goes {
            true => prepared.prompt_ids().map(<[_]>::len).sum::<usize>() + unfinished,
            false => prepared.most_tokens(),
        };
        let meter = request.reserve(reserved).await?;
        let (mut allowance, mut recording) = (None, None);
        let events = if let Some(key) = key
            && let Some((events, usage)) = replay(&request, &prepared, key, reserved).await?
        {
            meter.add(usage);
            Events::Replayed(events.into_iter())
        } else {
            if pays_as_it_goes {
                let supplied = Allowance::default();
                supplied.grant(unfinished);
                prepared = prepared.drawing_on(&supplied);
                let kept = supplied.clone();
                let (task, handle) = async move { quota.supply(&supplied).await }.remote_handle();
                tokio::spawn(task);
                allowance = Some((kept, handle));
            }
            recording = key.map(|key| (key, Transcript::default()));
            meter.tally().phases.get_or_insert_default();
            let meter = Arc::clone(&meter);
            Events::Live(prepared.on_progress(move |progress| meter.observe(progress)).start()?)
        };
        Ok(Self { events, unfinished, recording, allowance, meter, request })
    }

    /// Whether every sequence has had its last event.
    pub fn is_over(&self) -> bool {
        self.unfinished == 0
    }

    /// As [`Generation::next_event`]. Drop the stream after an error.
    pub async fn next_event(&mut self) -> Option<Result<(usize, Event)>> {
        let next = match &mut self.events {
            Events::Live(generation) => generation.next_event().await?,
            Events::Replayed(events) => Ok(events.next()?),
        };
        Some(async { self.account_for(next?).await }.await)
    }

    async fn account_for(&mut self, (index, event): (usize, Event)) -> Result<(usize, Event)> {
        self.request.charge(Cost::Event(&event))?;
        self.recording.take_if(|(_, transcript)| !transcript.push(index, &event));
        if let Event::Done(response) = &event {
            self.meter.tally().note_end(response.finish_reason);
            self.unfinished -= 1;
        }
        if self.is_over() {
            // An answer that the budget cut is not the answer to its request.
            let is_cut = self.allowance.take().is_some_and(|(allowance, _)| allowance.is_closed());
            if let Some((key, transcript)) = self.recording.take().filter(|_| !is_cut)
                && let Some(cache) = &self.request.state.response_cache
            {
                cache.put(key, transcript.0).await;
            }
        }
        Ok((index, event))
    }
}

/// The events that are cached under `key` and their cost, if the tenant can pay what is beyond `reserved`.
async fn replay(
    request: &AdmittedRequest,
    prepared: &Prepared,
    key: Key,
    reserved: usize,
) -> Result<Option<(Vec<(usize, Event)>, Usage)>> {
    let Some(cache) = &request.state.response_cache else { return Ok(None) };
    let (sequences, mut found, mut usage) = (prepared.sequences(), None, Usage::default());
    if let Some(transcript) = cache.get(key).await.ok().flatten().map(Transcript) {
        found = off_thread(move || transcript.events(sequences)).await?;
    }
    for (index, event) in found.iter_mut().flatten() {
        if let Event::Done(response) = event {
            response.time_ms = request.context.arrived.elapsed().as_millis() as u64;
            response.cached_tokens = 0;
            usage.add(Usage::of(response, *index % prepared.choices()));
        }
    }
    let lacking = usage.total().saturating_sub(reserved);
    if lacking > 0 && request.caller.quota.reserve(lacking as u64).await.is_err() {
        found = None;
    }
    request.note_lookup(found.is_some());
    Ok(found.map(|events| (events, usage)))
}
