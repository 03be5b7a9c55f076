//! One request for many sequences, which take turns with everybody else's.

use std::{collections::VecDeque, future::poll_fn, task::Poll, time::Instant};

use super::{
    Engine, EngineOptions, Event, Generation, Prompt, Request, report::Place, rules::Checked,
};
use crate::error::{InferenceError, Result};

const MOST_SEQUENCES: usize = 2048;

/// Echoed Tokens, scores and alternatives in one answer.
const MOST_ENTRIES: usize = 1 << 18;

/// Sequences in the Engine at once. More would gain little speed.
const MOST_LANES: usize = 16;

/// Prompt Tokens of one Batch that a newcomer may find ahead of it. Enough to fill every pass.
const PREFILL_AHEAD: usize = 400;

/// Generations that were asked for together. Dropping it cancels them all.
///
/// The later ones start only as the events of the earlier ones are taken.
#[must_use = "dropping a Batch cancels it"]
pub struct Batch {
    engine: Engine,
    waiting: VecDeque<(usize, Checked)>,
    lanes: Vec<Lane>,
}

/// A place in the Engine, with the sequence that has it now.
struct Lane {
    index: usize,
    generation: Generation,
    place: Place,
    /// Its Prompt's length until its first event, then 0.
    prefill: usize,
    /// The most positions that it can take in the KV pool.
    positions: usize,
}

impl Engine {
    /// Asks for `choices` continuations of each of the `prompts`, with the settings of `like`, whose
    /// own Prompt is not used. Choice `c` of Prompt `p` has the index `p × choices + c`.
    ///
    /// All are checked before any starts, as in [`submit`](Self::submit). There may be 2,048, and they
    /// need only one free place.
    pub fn submit_batch(
        &self,
        prompts: Vec<Prompt>,
        choices: usize,
        like: Request,
    ) -> Result<Batch> {
        check_counts(prompts.len(), choices)?;
        like.settings.check(&self.rules.options)?;
        prompts.iter().try_for_each(Prompt::check)?;
        let place = self.take_place()?;
        let checked = self.rules.check(prompts, like.settings)?;
        check_entries(&checked, choices)?;

        let each = |one: Checked| (0..choices).map(move |choice| Checked { choice, ..one.clone() });
        let waiting = checked.into_iter().flat_map(each).enumerate().collect();
        let mut batch = Batch { engine: self.clone(), waiting, lanes: Vec::new() };
        batch.fill(Some(place))?;
        Ok(batch)
    }
}

impl Batch {
    /// The next event of any sequence, with its index. `None` after the last, or after an error.
    pub async fn next_event(&mut self) -> Option<Result<(usize, Event)>> {
        if self.lanes.is_empty() {
            return None;
        }
        let event = self.advance().await;
        if event.is_err() {
            self.lanes.clear();
        }
        Some(event)
    }

    async fn advance(&mut self) -> Result<(usize, Event)> {
        let (at, event) = poll_fn(|context| {
            let ready = |(at, lane): (_, &mut Lane)| match lane.generation.poll_event(context) {
                Poll::Ready(event) => Some((at, event?)),
                Poll::Pending => None,
            };
            self.lanes.iter_mut().enumerate().find_map(ready).map_or(Poll::Pending, Poll::Ready)
        })
        .await;
        let (index, event) = (self.lanes[at].index, event?);
        self.lanes[at].prefill = 0;
        let freed = matches!(event, Event::Done(_)).then(|| self.lanes.remove(at).place);
        self.fill(freed)?;
        Ok((index, event))
    }

    /// Starts as many sequences as leave room for others. The first may have the `held` place.
    fn fill(&mut self, mut held: Option<Place>) -> Result<()> {
        while let Some((_, next)) = self.waiting.front()
            && (self.lanes.is_empty() || self.may_widen(next))
            && let Some(place) = held.take().or_else(|| self.engine.take_place().ok())
            && let Some((index, request)) = self.waiting.pop_front()
        {
            let (prefill, positions) = (request.prompt.ids.len(), request.positions());
            let request = Checked { arrived: Instant::now(), patient: index > 0, ..request };
            let generation = self.engine.enqueue(request, place.clone())?;
            self.lanes.push(Lane { index, generation, place, prefill, positions });
        }
        Ok(())
    }

    /// Whether `next` may run beside the others: a Batch takes at most half of the KV pool, and widens
    /// only while half of the Engine's batch is free.
    fn may_widen(&self, next: &Checked) -> bool {
        let (rules, sum) =
            (&self.engine.rules, |of: fn(&Lane) -> usize| self.lanes.iter().map(of).sum::<usize>());
        let EngineOptions { max_batch, max_queue, .. } = rules.options;
        let taken = max_batch + max_queue - self.engine.places.available_permits();
        self.lanes.len() < MOST_LANES
            && taken < max_batch / 2
            && sum(|lane| lane.prefill) < PREFILL_AHEAD
            && sum(|lane| lane.positions) + next.positions() <= rules.pool / 2
    }
}

fn check_counts(prompts: usize, choices: usize) -> Result<()> {
    if (1..=MOST_SEQUENCES).contains(&prompts.saturating_mul(choices)) {
        return Ok(());
    }
    Err(InferenceError::invalid(
        if (1..=MOST_SEQUENCES).contains(&prompts) { "n" } else { "prompt" },
        format!(
            "Prompts times n must be from 1 to {MOST_SEQUENCES}, not {prompts} times {choices}"
        ),
    ))
}

fn check_entries(checked: &[Checked], choices: usize) -> Result<()> {
    let entries = |Checked { prompt, settings, max_tokens, .. }: &Checked| {
        let echoed = if settings.echo { prompt.ids.len() } else { 0 };
        settings.scores.map_or(echoed, |alternatives| (echoed + max_tokens) * (alternatives + 1))
    };
    let total = checked.iter().map(entries).sum::<usize>().saturating_mul(choices);
    if total <= MOST_ENTRIES {
        return Ok(());
    }
    Err(InferenceError::invalid(
        if checked[0].settings.scores.is_some() { "logprobs" } else { "echo" },
        format!(
            "the answer could have {total} entries for echoed or scored Tokens and their \
             alternatives, but may have {MOST_ENTRIES}: split the request"
        ),
    ))
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{model::testing, ops::testing::fastest};

    #[test]
    fn batches_leave_room_for_others() {
        let engine = Engine::start(
            testing::tiny(fastest()),
            EngineOptions { max_queue: 0, ..Default::default() },
        )
        .unwrap();
        let batch = |length| {
            engine.submit_batch(vec![vec![1; length].into()], 100, Request::new("")).unwrap()
        };
        assert_eq!(batch(1).lanes.len(), MOST_LANES);
        futures::executor::block_on(engine.submit(Request::new("a")).unwrap().response()).unwrap();
        assert_eq!(batch(100).lanes.len(), 4);
        let _many: Vec<Batch> = (0..20).map(|_| batch(1)).collect();
        engine.generate(Request::new("a")).unwrap();
    }
}
