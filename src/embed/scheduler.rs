//! Which texts go into the next pass: of the tenant that has been served the least, one from each request in turn.

use std::collections::{HashMap, VecDeque};
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::oneshot;

use super::options::EncoderOptions;
use crate::error::Remedy::QueueTimeout;
use crate::error::{InferenceError, Result};
use crate::model::EncoderInput;
use crate::runtime::{FairShares, Place, Tenant};

/// Is told the Tokens of each text that has been computed.
pub(super) type Observer = Arc<dyn Fn(usize) + Send + Sync>;

/// One request on the Encoder's thread.
pub(super) struct Job {
    /// The texts that are still to run, each with its place in `outputs`.
    pub inputs: VecDeque<(usize, EncoderInput)>,
    pub outputs: Vec<Vec<f32>>,
    pub dimensions: Option<usize>,
    pub observer: Option<Observer>,
    pub arrived: Instant,
    pub place: Place,
    pub tenant: Tenant,
    /// When it last had a turn, or started.
    pub turn: u64,
    pub reply: oneshot::Sender<Result<Vec<Vec<f32>>>>,
    pub failure: Option<InferenceError>,
}

impl Job {
    fn is_over(&self) -> bool {
        self.inputs.is_empty() || self.failure.is_some() || self.reply.is_closed()
    }

    pub fn answer(self) {
        // A caller who asks again at once must find the place free.
        drop(self.place);
        let _ = self.reply.send(self.failure.map_or(Ok(self.outputs), Err));
    }
}

/// A text in a pass: its request's place among the running, its own in that request, and its Tokens.
pub(super) type Scheduled = (usize, usize, EncoderInput);

pub(super) struct Scheduler {
    pub waiting: Vec<Job>,
    pub running: Vec<Job>,
    options: EncoderOptions,
    shares: FairShares,
    turns: u64,
}

impl Scheduler {
    pub fn new(options: EncoderOptions) -> Self {
        Self {
            waiting: Vec::new(),
            running: Vec::new(),
            options,
            shares: FairShares::of_tokens(),
            turns: 0,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Answers the requests that are over.
    pub fn retire(&mut self) {
        for jobs in [&mut self.running, &mut self.waiting] {
            jobs.extract_if(.., |job| job.is_over()).for_each(Job::answer);
        }
    }

    /// Starts the requests that have room, and fails those that have lost their place or waited too long.
    fn admit(&mut self) {
        let mut counts = HashMap::<Tenant, usize>::new();
        self.running.iter().for_each(|job| *counts.entry(job.tenant.clone()).or_default() += 1);
        let (mut waiting, most) = (std::mem::take(&mut self.waiting), self.options.max_batch);
        waiting.sort_by_cached_key(|job| self.shares.served(&job.tenant));
        for mut job in waiting {
            let count = counts.entry(job.tenant.clone()).or_default();
            job.failure = job.place.lost();
            if !job.is_over() && *count < most && (most > 1 || self.running.is_empty()) {
                job.place.keep();
                (*count, self.turns) = (*count + 1, self.turns + 1);
                self.running.push(Job { turn: self.turns, ..job });
                continue;
            }
            if let Some(limit) =
                self.options.queue_timeout.filter(|&limit| job.arrived.elapsed() > limit)
            {
                job.failure = Some(InferenceError::Overloaded(format!(
                    "the request waited {} s without starting ({QueueTimeout}): try again shortly",
                    limit.as_secs_f64()
                )));
            }
            self.waiting.push(job);
        }
    }

    /// Texts of up to so many Tokens in all, or a single one of more. None is ever passed over.
    pub fn plan(&mut self, rows: usize) -> Vec<Scheduled> {
        self.admit();
        let (mut pass, mut used) = (Vec::new(), 0);
        loop {
            let unfinished =
                self.running.iter_mut().enumerate().filter(|(_, job)| !job.inputs.is_empty());
            let Some((at, job)) =
                unfinished.min_by_key(|(_, job)| (self.shares.served(&job.tenant), job.turn))
            else {
                return pass;
            };
            let next = job
                .inputs
                .pop_front_if(|(_, input)| pass.is_empty() || used + input.ids.len() <= rows);
            let Some((index, input)) = next else { return pass };
            self.shares.charge(&job.tenant, input.ids.len());
            (used, self.turns) = (used + input.ids.len(), self.turns + 1);
            job.turn = self.turns;
            pass.push((at, index, input));
        }
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    type Answer = oneshot::Receiver<Result<Vec<Vec<f32>>>>;

    fn submit(scheduler: &mut Scheduler, lengths: &[usize]) -> Answer {
        submit_for(Tenant::default(), scheduler, lengths)
    }

    fn submit_for(tenant: Tenant, scheduler: &mut Scheduler, lengths: &[usize]) -> Answer {
        let input =
            |&length: &usize| EncoderInput { ids: vec![0; length], segments: vec![], skipped: 0 };
        let (inputs, (reply, answer)) =
            (lengths.iter().map(input).enumerate().collect(), oneshot::channel());
        scheduler.waiting.push(Job {
            inputs,
            outputs: vec![],
            dimensions: None,
            observer: None,
            arrived: Instant::now() - Duration::from_secs(1),
            place: crate::runtime::Places::new(1).take(&tenant).unwrap(),
            tenant,
            turn: 0,
            reply,
            failure: None,
        });
        answer
    }

    fn next_pass(scheduler: &mut Scheduler) -> Vec<usize> {
        let lengths = scheduler.plan(100).iter().map(|(.., input)| input.ids.len()).collect();
        scheduler.retire();
        lengths
    }

    #[test]
    fn requests_share_passes_and_a_large_one_holds_nobody_up() {
        let scheduler = &mut Scheduler::new(EncoderOptions::default());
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
        let scheduler = &mut Scheduler::new(EncoderOptions::default());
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
        let options = EncoderOptions {
            max_batch: 1,
            queue_timeout: Some(Duration::ZERO),
            ..Default::default()
        };
        let scheduler = &mut Scheduler::new(options);
        let (_first, mut second) = (submit(scheduler, &[60, 61]), submit(scheduler, &[5]));
        assert_eq!(next_pass(scheduler), [60]);
        assert!(matches!(second.try_recv(), Ok(Err(InferenceError::Overloaded(_)))));
    }
}
