//! The way from callers to the engine thread.

use std::sync::{Arc, mpsc};

use super::event::{Generation, stopped};
use super::load::{Load, QueuePermit};
use super::sequence::Job;
use super::validate::ValidatedRequest;
use crate::error::Result;

/// The engine thread ends when the last clone is gone and its work is done.
#[derive(Clone)]
pub(super) struct Queue {
    /// The permits bound it.
    pub jobs: mpsc::Sender<Job>,
    pub load: Arc<Load>,
}

impl Queue {
    pub fn push(&self, request: ValidatedRequest, permit: QueuePermit) -> Result<Generation> {
        let reservation = self.load.reserve(request.expected_positions());
        let (job, generation) = Job::new(request, (permit, reservation))?;
        self.jobs.send(job).map_err(|_| stopped())?;
        self.load.wakeup.wake();
        Ok(generation)
    }
}
