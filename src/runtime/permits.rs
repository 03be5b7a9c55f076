//! Admission to an engine: a permit for each place in the batch and the queue.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};
use std::time::{Duration, Instant};

use super::tenant::Tenant;
use crate::error::Remedy::{MaxBatch, MaxQueue, QueueTimeout};
use crate::error::{InferenceError, Result};

pub(crate) struct Permits {
    count: usize,
    queue_timeout: Option<Duration>,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    /// By the number of their arrival.
    holders: BTreeMap<u64, Arc<Holder>>,
    arrivals: u64,
}

struct Holder {
    tenant: Tenant,
    /// Set once: true when the request starts, false if the permit goes to another tenant first.
    is_kept: OnceLock<bool>,
}

/// A request's place in an engine, until the permit is dropped.
pub(crate) struct Permit {
    /// The queue's time limit counts from here.
    pub arrived: Instant,
    permits: Arc<Permits>,
    number: u64,
    holder: Arc<Holder>,
}

impl Permits {
    pub fn new(count: usize, queue_timeout: Option<Duration>) -> Arc<Self> {
        Arc::new(Self { count, queue_timeout, taken: Mutex::default() })
    }

    fn lock(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn taken(&self) -> usize {
        self.lock().holders.len()
    }

    /// A free permit, or else the newest waiting permit of a tenant that holds more than its share.
    pub fn take(self: &Arc<Self>, tenant: &Tenant) -> Result<Permit> {
        let mut taken = self.lock();
        while taken.holders.len() >= self.count {
            let number = taken.newest_of_the_greediest(tenant).ok_or_else(|| self.refusal(""))?;
            if taken.holders[&number].is_kept.set(false).is_ok() {
                taken.holders.remove(&number);
            }
        }
        Ok(self.add(&mut taken, tenant))
    }

    /// A free permit for a request that was admitted earlier. Such a permit is never lost and never expires.
    pub fn take_spare(self: &Arc<Self>, tenant: &Tenant) -> Option<Permit> {
        let mut taken = self.lock();
        (taken.holders.len() < self.count)
            .then(|| self.add(&mut taken, tenant))
            .inspect(Permit::keep)
    }

    fn add(self: &Arc<Self>, taken: &mut Taken, tenant: &Tenant) -> Permit {
        let holder = Arc::new(Holder { tenant: tenant.clone(), is_kept: OnceLock::new() });
        taken.arrivals += 1;
        taken.holders.insert(taken.arrivals, Arc::clone(&holder));
        let (permits, number) = (Arc::clone(self), taken.arrivals);
        Permit { arrived: Instant::now(), permits, number, holder }
    }

    fn refusal(&self, by_whom: &str) -> InferenceError {
        let count = self.count;
        InferenceError::Overloaded(format!(
            "all {count} places are taken ({MaxBatch} plus {MaxQueue}){by_whom}: try again shortly"
        ))
    }
}

impl Taken {
    /// A tenant never loses its only permit.
    fn newest_of_the_greediest(&self, newcomer: &Tenant) -> Option<u64> {
        let mut held = HashMap::<&Tenant, usize>::new();
        self.holders.values().for_each(|holder| *held.entry(&holder.tenant).or_default() += 1);
        let wanted = newcomer.weighted(held.remove(newcomer).unwrap_or(0) + 1);
        let waiting = self.holders.iter().filter(|(_, holder)| holder.is_kept.get().is_none());
        let weighed = waiting.filter_map(|(&number, holder)| {
            let count = held.get(&holder.tenant).filter(|&&count| count > 1)?;
            Some((holder.tenant.weighted(*count), number))
        });
        weighed.max().filter(|&(share, _)| share > wanted).map(|(_, number)| number)
    }
}

impl Permit {
    pub fn tenant(&self) -> &Tenant {
        &self.holder.tenant
    }

    /// Notes that the request has started. From now on the permit is not lost and does not expire.
    pub fn keep(&self) {
        let _ = self.holder.is_kept.set(true);
    }

    /// The request's error, if the permit has gone to another tenant.
    pub fn lost(&self) -> Option<InferenceError> {
        (self.holder.is_kept.get() == Some(&false))
            .then(|| self.permits.refusal(", and this tenant has more than its share"))
    }

    /// The request's error, if the request has waited too long to start.
    pub fn expired(&self) -> Option<InferenceError> {
        let limit = self.permits.queue_timeout.filter(|_| self.holder.is_kept.get().is_none())?;
        (self.arrived.elapsed() > limit).then(|| {
            let seconds = limit.as_secs_f64();
            InferenceError::Overloaded(format!(
                "the request waited {seconds} s without starting ({QueueTimeout}): try again shortly"
            ))
        })
    }
}

impl Drop for Permit {
    fn drop(&mut self) {
        self.permits.lock().holders.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_is_shared_by_weight_at_the_cost_of_the_newest_waiting() {
        let (permits, low, high) =
            (Permits::new(10, None), Tenant::new("low", 1), Tenant::new("high", 4));
        let fill = |tenant| Vec::from_iter(std::iter::from_fn(|| permits.take(tenant).ok()));
        let flood = fill(&low);
        flood[9].keep();
        let others = fill(&high);
        let lost = Vec::from_iter((0..10).filter(|&at| flood[at].lost().is_some()));
        assert_eq!((others.len(), lost), (8, Vec::from_iter(1..9)));
        assert!(fill(&low).is_empty() && permits.take_spare(&Tenant::default()).is_none());
        drop((flood, others));
        assert_eq!(permits.taken(), 0);
    }
}
