//! The places of an Engine's batch and queue together.

use std::collections::{BTreeMap, HashMap};
use std::sync::{Arc, Mutex, MutexGuard, OnceLock, PoisonError};

use super::tenant::Tenant;
use crate::error::InferenceError;
use crate::error::Remedy::{MaxBatch, MaxQueue};

pub(crate) struct Places {
    count: usize,
    taken: Mutex<Taken>,
}

#[derive(Default)]
struct Taken {
    /// In order of arrival.
    holders: BTreeMap<u64, Arc<Holder>>,
    arrivals: u64,
}

struct Holder {
    tenant: Tenant,
    /// Whichever comes first: it starts, or its place goes to another.
    is_kept: OnceLock<bool>,
}

/// Is free again when it is dropped.
pub(crate) struct Place {
    places: Arc<Places>,
    number: u64,
    holder: Arc<Holder>,
}

impl Places {
    pub fn new(count: usize) -> Arc<Self> {
        Arc::new(Self { count, taken: Mutex::default() })
    }

    fn lock(&self) -> MutexGuard<'_, Taken> {
        self.taken.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn taken(&self) -> usize {
        self.lock().holders.len()
    }

    /// A free place, or else the newest waiting one of a tenant that holds more than its share.
    pub fn take(self: &Arc<Self>, tenant: &Tenant) -> Result<Place, InferenceError> {
        let mut taken = self.lock();
        while taken.holders.len() >= self.count {
            let number = taken.newest_of_the_greediest(tenant).ok_or_else(|| self.refusal(""))?;
            if taken.holders[&number].is_kept.set(false).is_ok() {
                taken.holders.remove(&number);
            }
        }
        Ok(self.add(&mut taken, tenant))
    }

    /// A free place for work that has begun.
    pub fn take_spare(self: &Arc<Self>, tenant: &Tenant) -> Option<Place> {
        let mut taken = self.lock();
        (taken.holders.len() < self.count)
            .then(|| self.add(&mut taken, tenant))
            .inspect(Place::keep)
    }

    fn add(self: &Arc<Self>, taken: &mut Taken, tenant: &Tenant) -> Place {
        let holder = Arc::new(Holder { tenant: tenant.clone(), is_kept: OnceLock::new() });
        taken.arrivals += 1;
        taken.holders.insert(taken.arrivals, Arc::clone(&holder));
        Place { places: Arc::clone(self), number: taken.arrivals, holder }
    }

    fn refusal(&self, by_whom: &str) -> InferenceError {
        let Self { count, .. } = self;
        InferenceError::Overloaded(format!(
            "all {count} places are taken ({MaxBatch} plus {MaxQueue}){by_whom}: try again shortly"
        ))
    }
}

impl Taken {
    /// Nobody loses an only place.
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

impl Place {
    /// From now on it cannot go to another tenant.
    pub fn keep(&self) {
        let _ = self.holder.is_kept.set(true);
    }

    /// Why its request must fail, if the place has gone to another tenant.
    pub fn lost(&self) -> Option<InferenceError> {
        (self.holder.is_kept.get() == Some(&false))
            .then(|| self.places.refusal(", and this tenant has more than its share"))
    }
}

impl Drop for Place {
    fn drop(&mut self) {
        self.places.lock().holders.remove(&self.number);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_queue_is_shared_by_weight_at_the_cost_of_the_newest_waiting() {
        let (places, low, high) = (Places::new(10), Tenant::new("low", 1), Tenant::new("high", 4));
        let fill = |tenant| Vec::from_iter(std::iter::from_fn(|| places.take(tenant).ok()));
        let flood = fill(&low);
        flood[9].keep();
        let others = fill(&high);
        let lost = Vec::from_iter((0..10).filter(|&at| flood[at].lost().is_some()));
        assert_eq!((others.len(), lost), (8, Vec::from_iter(1..9)));
        assert!(fill(&low).is_empty() && places.take_spare(&Tenant::default()).is_none());
        drop((flood, others));
        assert_eq!(places.taken(), 0);
    }
}
