//! The events of an answer, from the Engine or from the response cache.

use std::sync::Arc;

use vllm_inferencer::{Batch, Event, Prepared, Result};

use super::{
    answers::{Answers, Key, Transcript},
    call::off_thread,
    error::Failure,
    meter::Meter,
    metrics::METRICS,
    state::Accepted,
    visit::Visit,
};

pub struct Run {
    source: Source,
    /// Sequences that have not ended.
    unfinished: usize,
    /// What will go into the cache if all of them end well.
    recording: Option<(Arc<Answers>, Key, Transcript)>,
    visit: Arc<Visit>,
    _accepted: Accepted,
}

enum Source {
    Engine(Batch),
    Cache(std::vec::IntoIter<(usize, Event)>),
}

impl Run {
    /// `cache` has the request's key, if its answer may be kept.
    pub async fn start(
        request: Prepared,
        cache: Option<(Arc<Answers>, Key)>,
        meter: Arc<Meter>,
        visit: Arc<Visit>,
        accepted: Accepted,
    ) -> Result<Self> {
        let (unfinished, choices) = (request.sequences(), request.choices());
        let mut found = None;
        if let Some((answers, key)) = &cache {
            if let Some(transcript) = answers.get(*key).await {
                found = off_thread(move || transcript.events(unfinished)).await?;
            }
            let result = if found.is_some() { "hit" } else { "miss" };
            visit.note().cache = Some(result);
            METRICS.count_lookup(result);
        }
        let (source, recording) = match found {
            Some(mut events) => {
                for (index, event) in &mut events {
                    let Event::Done(response) = event else { continue };
                    response.time_ms = visit.arrived.elapsed().as_millis() as u64;
                    response.cached_tokens = 0;
                    meter.add(billed(response, index.is_multiple_of(choices)));
                }
                (Source::Cache(events.into_iter()), None)
            }
            None => (
                Source::Engine(
                    request.on_progress(move |progress| meter.observe(progress)).start()?,
                ),
                cache.map(|(answers, key)| (answers, key, Transcript::default())),
            ),
        };
        visit.note().generating = true;
        Ok(Self { source, unfinished, recording, visit, _accepted: accepted })
    }

    /// As [`Batch::next_event`].
    pub async fn next_event(&mut self) -> Option<Result<(usize, Event)>> {
        let next = match &mut self.source {
            Source::Engine(batch) => batch.next_event().await?,
            Source::Cache(events) => Ok(events.next()?),
        };
        let recording = self.recording.take();
        match &next {
            Ok((index, event)) => {
                self.unfinished -= usize::from(matches!(event, Event::Done(_)));
                self.recording = recording.and_then(|(answers, key, so_far)| {
                    Some((answers, key, so_far.with(*index, event)?))
                });
            }
            Err(error) => {
                self.unfinished = 0;
                self.visit.note().failure = Some(Failure::of(error));
            }
        }
        if self.unfinished == 0 {
            if let Some((answers, key, transcript)) = self.recording.take() {
                answers.put(key, transcript).await;
            }
            self.visit.note().generating = false;
            self.visit.settle().await;
        }
        Some(next)
    }
}

/// A sequence's Tokens in and out. Only the first continuation of a Prompt counts that.
pub fn billed(response: &vllm_inferencer::Response, is_first: bool) -> [usize; 2] {
    let prompt = if is_first { response.prompt_tokens } else { 0 };
    [prompt, response.tokens_generated + usize::from(response.end_token.is_some())]
}
