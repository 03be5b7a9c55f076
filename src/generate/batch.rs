//! One request for many sequences, which take turns with everybody else's.

use std::collections::VecDeque;
use std::future::poll_fn;
use std::sync::Arc;
use std::task::Poll;
use std::time::Instant;

use super::event::{Event, Generation};
use super::load::QueuePermit;
use super::queue::Queue;
use super::validate::ValidatedRequest;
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
    queue: Queue,
    waiting: VecDeque<(usize, ValidatedRequest)>,
    lanes: Vec<Lane>,
}

/// A place in the Engine, with the sequence that has it now.
struct Lane {
    index: usize,
    generation: Generation,
    permit: QueuePermit,
    /// Its Prompt's length until its first event, then 0.
    prefill: usize,
}

impl Batch {
    pub(super) fn start(
        queue: Queue,
        sequences: impl Iterator<Item = ValidatedRequest>,
        permit: QueuePermit,
    ) -> Result<Self> {
        let mut batch = Self { queue, waiting: sequences.enumerate().collect(), lanes: Vec::new() };
        batch.fill(Some(permit))?;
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
        let freed = matches!(event, Event::Done(_)).then(|| self.lanes.remove(at).permit);
        self.fill(freed)?;
        Ok((index, event))
    }

    /// Starts as many sequences as leave room for others. The first may have the `held` place.
    fn fill(&mut self, mut held: Option<QueuePermit>) -> Result<()> {
        while let Some((_, next)) = self.waiting.front()
            && (self.lanes.is_empty() || self.may_widen(next))
            && let Some(permit) = held
                .take()
                .or_else(|| self.queue.load.places.take_spare(&next.tenant).map(Arc::new))
            && let Some((index, request)) = self.waiting.pop_front()
        {
            let prefill = request.prompt.ids.len();
            let request = match index {
                0 => request,
                _ => ValidatedRequest { arrived: Instant::now(), patient: true, ..request },
            };
            let generation = self.queue.push(request, permit.clone())?;
            self.lanes.push(Lane { index, generation, permit, prefill });
        }
        Ok(())
    }

    /// Whether `next` may run beside the others: a Batch widens only while half of the Engine's batch and
    /// half of the KV pool stay free, so that no number of them shuts a newcomer out.
    fn may_widen(&self, next: &ValidatedRequest) -> bool {
        self.lanes.len() < MOST_LANES
            && self.lanes.iter().map(|lane| lane.prefill).sum::<usize>() < PREFILL_AHEAD
            && self.queue.load.stays_half_free(next.expected_positions())
    }
}

#[cfg(test)]
mod tests {
    use super::*;
    use crate::model::testing;
    use crate::ops::testing::fastest;
    use crate::{Engine, EngineOptions, Request};

    #[test]
    fn batches_leave_room_for_others() {
        let options = EngineOptions { max_queue: 0, ..Default::default() };
        let engine = Engine::start(testing::tiny(fastest()), options).unwrap();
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
