//! Plans an encoder's passes. The least served tenant goes first, and its requests take turns, a text each.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;

use tokio::sync::oneshot;

use crate::error::{InferenceError, Result};
use crate::model::EncoderInput;
use crate::runtime::{FairShares, Load, Permit, Tenant};

pub(super) type Answer = oneshot::Receiver<Result<Vec<Vec<f32>>>>;

/// The texts of one request.
pub(super) struct TextGroup {
    /// The texts that are still to run, each with its index in `outputs`.
    pub inputs: VecDeque<(usize, EncoderInput)>,
    /// A text's vector is empty until it is known.
    pub outputs: Vec<Vec<f32>>,
    pub dimensions: Option<usize>,
    /// Is called with the length of each computed text.
    pub observer: Option<Box<dyn Fn(usize) + Send + Sync>>,
    pub permit: Permit,
    pub failure: Option<InferenceError>,
    /// The scheduler's turn count when this request started, or last had a text in a pass.
    last_turn: u64,
    reply: oneshot::Sender<Result<Vec<Vec<f32>>>>,
}

impl TextGroup {
    pub fn new(
        inputs: Vec<EncoderInput>,
        dimensions: Option<usize>,
        permit: Permit,
    ) -> (Self, Answer) {
        let (reply, answer) = oneshot::channel();
        let group = Self {
            outputs: vec![Vec::new(); inputs.len()],
            inputs: inputs.into_iter().enumerate().collect(),
            dimensions,
            observer: None,
            permit,
            failure: None,
            last_turn: 0,
            reply,
        };
        (group, answer)
    }

    fn tenant(&self) -> &Tenant {
        self.permit.tenant()
    }

    fn is_over(&self) -> bool {
        self.inputs.is_empty() || self.failure.is_some() || self.reply.is_closed()
    }

    pub fn answer(self) {
        // A caller who asks again at once must find the place free.
        drop(self.permit);
        let _ = self.reply.send(self.failure.map_or(Ok(self.outputs), Err));
    }
}

/// A text in a pass.
pub(super) struct ScheduledText {
    /// Its request's index in [`Scheduler::running`].
    pub group: usize,
    /// Its index in that request.
    pub index: usize,
    pub input: EncoderInput,
}

pub(super) struct Scheduler {
    pub waiting: Vec<TextGroup>,
    pub running: Vec<TextGroup>,
    max_batch: usize,
    shares: FairShares,
    turns: u64,
    load: Arc<Load>,
}

impl Scheduler {
    pub fn new(max_batch: usize, load: Arc<Load>) -> Self {
        let shares = FairShares::of_tokens();
        Self { waiting: Vec::new(), running: Vec::new(), max_batch, shares, turns: 0, load }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Answers the requests that are over.
    pub fn retire(&mut self) {
        for groups in [&mut self.running, &mut self.waiting] {
            groups.extract_if(.., |group| group.is_over()).for_each(TextGroup::answer);
        }
        self.load.publish(self.running.len(), 0);
    }

    /// Starts the requests that have room, and fails those that have lost their permit or waited too long.
    fn admit(&mut self) {
        let mut counts = HashMap::<Tenant, usize>::new();
        self.running.iter().for_each(|one| *counts.entry(one.tenant().clone()).or_default() += 1);
        let (mut waiting, most) = (std::mem::take(&mut self.waiting), self.max_batch);
        waiting.sort_by_cached_key(|group| self.shares.served(group.tenant()));
        for mut group in waiting {
            let count = counts.entry(group.tenant().clone()).or_default();
            group.failure = group.permit.lost();
            if !group.is_over() && *count < most && (most > 1 || self.running.is_empty()) {
                group.permit.keep();
                (*count, self.turns) = (*count + 1, self.turns + 1);
                self.running.push(TextGroup { last_turn: self.turns, ..group });
            } else {
                group.failure = group.failure.or_else(|| group.permit.expired());
                self.waiting.push(group);
            }
        }
        self.load.publish(self.running.len(), 0);
    }

    /// Texts of up to `rows` Tokens in all, or one longer text. A text never loses its turn to a shorter one.
    pub fn plan(&mut self, rows: usize) -> Vec<ScheduledText> {
        self.admit();
        let (mut pass, mut used) = (Vec::new(), 0);
        loop {
            let unfinished =
                self.running.iter_mut().enumerate().filter(|(_, group)| !group.inputs.is_empty());
            let Some((at, group)) = unfinished
                .min_by_key(|(_, group)| (self.shares.served(group.tenant()), group.last_turn))
            else {
                return pass;
            };
            let next = group
                .inputs
                .pop_front_if(|(_, input)| pass.is_empty() || used + input.ids.len() <= rows);
            let Some((index, input)) = next else { return pass };
            self.shares.charge(group.tenant(), input.ids.len());
            (used, self.turns) = (used + input.ids.len(), self.turns + 1);
            group.last_turn = self.turns;
            pass.push(ScheduledText { group: at, index, input });
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::runtime::Permits;

    fn scheduler(max_batch: usize, queue_timeout: Option<Duration>) -> Scheduler {
        Scheduler::new(max_batch, Load::new(Permits::new(999, queue_timeout), 0))
    }

    fn submit(scheduler: &mut Scheduler, lengths: &[usize]) -> Answer {
        submit_for(Tenant::default(), scheduler, lengths)
    }

    fn submit_for(tenant: Tenant, scheduler: &mut Scheduler, lengths: &[usize]) -> Answer {
        let input =
            |&length: &usize| EncoderInput { ids: vec![0; length], segments: vec![], skipped: 0 };
        let mut permit = scheduler.load.permits.take(&tenant).unwrap();
        permit.arrived -= Duration::from_secs(1);
        let (group, answer) = TextGroup::new(lengths.iter().map(input).collect(), None, permit);
        scheduler.waiting.push(group);
        answer
    }

    fn next_pass(scheduler: &mut Scheduler) -> Vec<usize> {
        let lengths = scheduler.plan(100).iter().map(|text| text.input.ids.len()).collect();
        scheduler.retire();
        lengths
    }

    #[test]
    fn requests_share_passes_and_a_large_one_holds_nobody_up() {
        let scheduler = &mut scheduler(64, None);
        let mut large = submit(scheduler, &[30, 31, 32, 33, 34, 250, 35]);
        assert_eq!(next_pass(scheduler), [30, 31, 32]);
        let (mut query, left) = (submit(scheduler, &[7]), submit(scheduler, &[8, 90]));
        assert_eq!(next_pass(scheduler), [33, 7, 8, 34]);
        assert!(query.try_recv().is_ok() && large.try_recv().is_err());
        drop(left);
        scheduler.retire();
        assert_eq!([next_pass(scheduler), next_pass(scheduler)], [[250], [35]]);
        assert!(large.try_recv().is_ok() && scheduler.is_idle());
    }

    #[test]
    fn a_tenant_gets_its_share_beside_one_with_a_full_batch() {
        let scheduler = &mut scheduler(64, None);
        let _flood = Vec::from_iter((0..100).map(|_| submit(scheduler, &[25; 9])));
        (0..5).for_each(|_| _ = next_pass(scheduler));
        let _other = submit_for(Tenant::new("other", 3), scheduler, &[20; 500]);
        assert_eq!(next_pass(scheduler), [20; 5]);
        (0..10).for_each(|_| _ = next_pass(scheduler));
        let lengths = Vec::from_iter((0..50).flat_map(|_| next_pass(scheduler)));
        let served = |length| lengths.iter().filter(|&&one| one == length).sum::<usize>();
        assert!(served(20).abs_diff(3 * served(25)) < 100, "{lengths:?}");
    }

    #[test]
    fn beyond_the_batch_requests_wait_and_time_out() {
        let scheduler = &mut scheduler(1, Some(Duration::ZERO));
        let (_first, mut second) = (submit(scheduler, &[60, 61]), submit(scheduler, &[5]));
        assert_eq!(next_pass(scheduler), [60]);
        assert!(matches!(second.try_recv(), Ok(Err(InferenceError::Overloaded(_)))));
    }
}
