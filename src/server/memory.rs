//! The one bound on what clients make the server hold: connections, bodies, Prompts and answers.
//!
//! These are dynamic thresholds, as in a switch's shared buffer: no party may hold more than twice what it
//! leaves free. So one alone gets two thirds, and there is always some left for the next.

use std::collections::HashMap;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, PoisonError};

use axum::body::Bytes;
use prometheus::IntGauge;
use vllm_inferencer::{InferenceError, Result, Tenant};

/// What any hold has beyond this counts as another party's, so that large requests cannot shut out small ones.
const SMALL: usize = 32 << 10;

pub struct ClientMemory {
    bound: usize,
    /// By owner: in the first bytes of its holds, and beyond those.
    parties: Mutex<HashMap<Option<Tenant>, [usize; 2]>>,
    /// Changes only under that lock.
    total: IntGauge,
}

/// What one request or connection has of it, until this is dropped.
pub struct MemoryHold {
    memory: Arc<ClientMemory>,
    /// `None` for what needs no key.
    owner: Option<Tenant>,
    bytes: AtomicUsize,
}

impl ClientMemory {
    pub fn new(bound: usize, total: IntGauge) -> Arc<Self> {
        Arc::new(Self { bound, parties: Mutex::default(), total })
    }

    pub fn hold(self: &Arc<Self>, owner: Option<Tenant>) -> Arc<MemoryHold> {
        Arc::new(MemoryHold { memory: Arc::clone(self), owner, bytes: AtomicUsize::new(0) })
    }
}

impl MemoryHold {
    pub fn grow(&self, bytes: usize) -> Result<()> {
        self.resize(|held| held + bytes)
    }

    /// Only growing can fail.
    pub fn resize(&self, size: impl FnOnce(usize) -> usize) -> Result<()> {
        let ClientMemory { bound, parties, total } = &*self.memory;
        let mut parties = parties.lock().unwrap_or_else(PoisonError::into_inner);
        let (party, old) =
            (parties.entry(self.owner.clone()).or_default(), self.bytes.load(Relaxed));
        let (new, split) =
            (size(old), |bytes: usize| [bytes.min(SMALL), bytes.saturating_sub(SMALL)]);
        let (after, sum) = (
            [0, 1].map(|at| party[at] - split(old)[at] + split(new)[at]),
            total.get() as usize - old + new,
        );
        if (0..2).any(|at| after[at] > party[at] && after[at] > 2 * bound.saturating_sub(sum)) {
            return Err(InferenceError::Overloaded(format!(
                "requests and unread answers take too much of the {} MiB of --client-memory-mb: try again \
                 shortly, or split the request",
                bound >> 20
            )));
        }
        *party = after;
        total.set(sum as i64);
        self.bytes.store(new, Relaxed);
        Ok(())
    }

    /// Makes some of an answer, which is `counted` already, count until it has been written.
    pub fn until_written(self: &Arc<Self>, counted: Bytes) -> Bytes {
        Bytes::from_owner(Unwritten(counted, Arc::clone(self)))
    }
}

impl Drop for MemoryHold {
    fn drop(&mut self) {
        let _ = self.resize(|_| 0);
    }
}

struct Unwritten(Bytes, Arc<MemoryHold>);

impl AsRef<[u8]> for Unwritten {
    fn as_ref(&self) -> &[u8] {
        &self.0
    }
}

impl Drop for Unwritten {
    fn drop(&mut self) {
        let _ = self.1.resize(|held| held.saturating_sub(self.0.len()));
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn each_party_leaves_room_for_the_next_and_all_comes_back() {
        let memory = ClientMemory::new(90 << 20, IntGauge::new("a", "b").unwrap());
        let fill = |name| {
            let hold = memory.hold(Some(Tenant::new(name, 1)));
            ((0..).take_while(|_| hold.grow(1 << 20).is_ok()).count(), hold)
        };
        let holds = ["a", "b", "a"].map(fill);
        assert_eq!(holds.each_ref().map(|(mib, _)| *mib), [60, 20, 0]);
        holds[2].1.grow(SMALL).unwrap();
        let answer = holds[2].1.until_written(vec![0; SMALL].into());
        drop(holds);
        assert_eq!(memory.total.get(), SMALL as i64);
        drop(answer);
        assert_eq!(memory.total.get(), 0);
    }
}
