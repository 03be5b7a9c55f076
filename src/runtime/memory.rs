//! A bound on the memory that tenants' requests hold.
//!
//! The thresholds are dynamic, as in a switch's shared buffer: no party may hold more than twice what it
//! leaves free. So one tenant alone gets two thirds, and some is always left for the next.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use super::tenant::Tenant;
use crate::error::{InferenceError, Result};

/// A hold's bytes beyond these count as another party's, so that large requests cannot shut out small ones.
const SMALL: usize = 32 << 10;

/// Bytes that tenants share.
pub struct MemoryBudget {
    bound: usize,
    refusal: String,
    usage: Mutex<Usage>,
    on_change: Box<dyn Fn(usize) + Send + Sync>,
}

#[derive(Default)]
struct Usage {
    parties: HashMap<Party, usize>,
    total: usize,
}

#[derive(PartialEq, Eq, Hash)]
enum Party {
    /// The first [`SMALL`] bytes of each of an owner's holds.
    Small(Option<Tenant>),
    /// The bytes beyond those.
    Large(Option<Tenant>),
}

/// A part of a [`MemoryBudget`], which is given back when the hold is dropped.
pub struct MemoryHold {
    budget: Arc<MemoryBudget>,
    owner: Option<Tenant>,
    bytes: AtomicUsize,
}

impl MemoryBudget {
    /// A budget of `bound` bytes. A hold that cannot grow fails with the message `refusal`, and
    /// `on_change` hears each new total.
    pub fn new(
        bound: usize,
        refusal: String,
        on_change: impl Fn(usize) + Send + Sync + 'static,
    ) -> Arc<Self> {
        Arc::new(Self { bound, refusal, usage: Mutex::default(), on_change: Box::new(on_change) })
    }

    /// An empty hold. Callers who are no tenant have `None` as the `owner`.
    pub fn hold(self: &Arc<Self>, owner: Option<Tenant>) -> Arc<MemoryHold> {
        Arc::new(MemoryHold { budget: Arc::clone(self), owner, bytes: AtomicUsize::new(0) })
    }
}

impl MemoryHold {
    /// Adds `bytes`, or fails with [`InferenceError::Overloaded`].
    pub fn grow(&self, bytes: usize) -> Result<()> {
        self.resize(|held| held + bytes)
    }

    /// Sets the hold to `size(bytes held now)`. Only growing can fail.
    pub fn resize(&self, size: impl FnOnce(usize) -> usize) -> Result<()> {
        let MemoryBudget { bound, refusal, usage, on_change } = &*self.budget;
        let Usage { parties, total } = &mut *usage.lock().unwrap_or_else(PoisonError::into_inner);
        let old = self.bytes.load(Relaxed);
        let new = size(old);
        let sum = *total - old + new;
        let changes = [
            (Party::Small(self.owner.clone()), old.min(SMALL), new.min(SMALL)),
            (
                Party::Large(self.owner.clone()),
                old.saturating_sub(SMALL),
                new.saturating_sub(SMALL),
            ),
        ];
        let is_over = |(party, old, new): &(Party, usize, usize)| {
            new > old
                && parties.get(party).unwrap_or(&0) - old + new > 2 * bound.saturating_sub(sum)
        };
        if changes.iter().any(is_over) {
            return Err(InferenceError::Overloaded(refusal.clone()));
        }
        for (party, old, new) in changes {
            let held = parties.entry(party).or_default();
            *held = *held - old + new;
        }
        *total = sum;
        on_change(sum);
        self.bytes.store(new, Relaxed);
        Ok(())
    }
}

impl Drop for MemoryHold {
    fn drop(&mut self) {
        let _ = self.resize(|_| 0);
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_party_leaves_room_for_the_next_and_all_comes_back() {
        let budget = MemoryBudget::new(90 << 20, String::new(), drop);
        let fill = |name| {
            let hold = budget.hold(Some(Tenant::new(name, 1)));
            ((0..).take_while(|_| hold.grow(1 << 20).is_ok()).count(), hold)
        };
        let holds = ["a", "b", "a"].map(fill);
        assert_eq!(holds.each_ref().map(|(mib, _)| *mib), [60, 20, 0]);
        holds[2].1.grow(SMALL).unwrap();
        drop(holds);
        assert_eq!(budget.usage.lock().unwrap().total, 0);
    }
}
