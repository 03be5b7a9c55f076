//! Which texts go into the next pass: one from each request in turn, until it is full.

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Instant;

use tokio::sync::{OwnedSemaphorePermit, oneshot};

use super::options::EncoderOptions;
use crate::error::{InferenceError, Result};
use crate::model::EncoderInput;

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
    pub permits: Vec<OwnedSemaphorePermit>,
    pub reply: oneshot::Sender<Result<Vec<Vec<f32>>>>,
    pub failure: Option<InferenceError>,
}

impl Job {
    fn is_over(&self) -> bool {
        self.inputs.is_empty() || self.failure.is_some() || self.reply.is_closed()
    }

    pub fn answer(self) {
        // A caller who asks again at once must find the place free.
        drop(self.permits);
        let _ = self.reply.send(self.failure.map_or(Ok(self.outputs), Err));
    }
}

/// A text in a pass: its request's place among the running, its own in that request, and its Tokens.
pub(super) type Scheduled = (usize, usize, EncoderInput);

pub(super) struct Scheduler {
    pub waiting: VecDeque<Job>,
    /// The first is the next to be served.
    pub running: VecDeque<Job>,
    options: EncoderOptions,
    /// The request whose turn it is, until `retire` has brought it to the front.
    next: usize,
}

impl Scheduler {
    pub fn new(options: EncoderOptions) -> Self {
        Self { waiting: VecDeque::new(), running: VecDeque::new(), options, next: 0 }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Answers the requests that are over, or that have waited too long.
    pub fn retire(&mut self) {
        self.running.rotate_left(std::mem::take(&mut self.next));
        let free =
            self.options.max_batch - self.running.iter().filter(|job| !job.is_over()).count();
        for job in self.waiting.iter_mut().skip(free) {
            if let Some(limit) =
                self.options.queue_timeout.filter(|&limit| job.arrived.elapsed() > limit)
            {
                job.failure = Some(InferenceError::Overloaded(format!(
                    "the request waited {} s without starting (EncoderOptions::queue_timeout): try again shortly",
                    limit.as_secs_f64()
                )));
            }
        }
        for jobs in [&mut self.running, &mut self.waiting] {
            for _ in 0..jobs.len() {
                match jobs.pop_front() {
                    Some(job) if job.is_over() => job.answer(),
                    job => jobs.extend(job),
                }
            }
        }
    }

    /// Texts of up to so many Tokens in all, or a single one of more. None is ever passed over.
    pub fn plan(&mut self, rows: usize) -> Vec<Scheduled> {
        let starting = self.waiting.len().min(self.options.max_batch - self.running.len());
        self.running.extend(self.waiting.drain(..starting));
        let (mut pass, mut used, mut left) = (Vec::new(), 0, self.running.len());
        while left > 0 {
            let inputs = &mut self.running[self.next].inputs;
            if let Some((index, input)) = inputs.pop_front() {
                used += input.ids.len();
                if used > rows && !pass.is_empty() {
                    inputs.push_front((index, input));
                    break;
                }
                left -= usize::from(inputs.is_empty());
                pass.push((self.next, index, input));
            }
            self.next = (self.next + 1) % self.running.len();
        }
        pass
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;

    type Answer = oneshot::Receiver<Result<Vec<Vec<f32>>>>;

    fn submit(scheduler: &mut Scheduler, lengths: &[usize]) -> Answer {
        let input =
            |&length: &usize| EncoderInput { ids: vec![0; length], segments: vec![], skipped: 0 };
        let (inputs, (reply, answer)) =
            (lengths.iter().map(input).enumerate().collect(), oneshot::channel());
        scheduler.waiting.push_back(Job {
            inputs,
            outputs: vec![],
            dimensions: None,
            observer: None,
            arrived: Instant::now() - Duration::from_secs(1),
            permits: vec![],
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
