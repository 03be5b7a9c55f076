//! One request for many sequences, which take turns with everybody else's.

use std::{collections::VecDeque, future::poll_fn, task::Poll, time::Instant};

use super::{Engine, Event, Generation, report::Place, rules::Checked};
use crate::error::Result;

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
}

impl Batch {
    pub(super) fn start(
        engine: Engine,
        sequences: impl Iterator<Item = Checked>,
        place: Place,
    ) -> Result<Self> {
        let mut batch =
            Self { engine, waiting: sequences.enumerate().collect(), lanes: Vec::new() };
        batch.fill(Some(place))?;
        Ok(batch)
    }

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
            let prefill = request.prompt.ids.len();
            let request = match index {
                0 => request,
                _ => Checked { arrived: Instant::now(), patient: true, ..request },
            };
            let generation = self.engine.enqueue(request, place.clone())?;
            self.lanes.push(Lane { index, generation, place, prefill });
        }
        Ok(())
    }

    /// Whether `next` may run beside the others: a Batch widens only while half of the Engine's batch and
    /// half of the KV pool stay free, so that no number of them shuts a newcomer out.
    fn may_widen(&self, next: &Checked) -> bool {
        let Engine { rules, gauges, .. } = &self.engine;
        self.lanes.len() < MOST_LANES
            && self.engine.places_taken() < rules.options.max_batch / 2
            && self.lanes.iter().map(|lane| lane.prefill).sum::<usize>() < PREFILL_AHEAD
            && gauges.promised() + next.positions() <= rules.pool / 2
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::{EngineOptions, Request, model::testing, ops::testing::fastest};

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
