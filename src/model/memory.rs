//! How much memory a Model may use.
//!
//! Plans start from the Models' own sizes. What is resident says little: a host program has its share.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::error::{InferenceError, Result};
use crate::ops::{Backend, Device};

/// Bytes left aside for the program, the Tokenizer and activations.
const OVERHEAD: u64 = 64 << 20;

/// The machine's memory, or the container's limit if that is lower. `None` for a Model on a GPU.
fn limit(backend: &dyn Backend) -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let pid = sysinfo::get_current_pid().ok().filter(|_| backend.device() == Device::Cpu)?;
    let kind = ProcessRefreshKind::nothing();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, kind);
    let container = system.process(pid)?.cgroup_limits().or_else(|| system.cgroup_limits());
    let limits = [Some(system.total_memory()), container.map(|limits| limits.total_memory)];
    limits.into_iter().flatten().filter(|&bytes| bytes > 0).min()
}

/// The Models that share one plan.
#[derive(Clone, Default)]
pub(super) struct Ledger(Arc<Mutex<Totals>>);

#[derive(Default)]
struct Totals {
    bytes: u64,
    /// The Models that have a KV pool.
    generators: u64,
}

impl Ledger {
    fn totals(&self) -> MutexGuard<'_, Totals> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Refuses weights of so many `bytes` if they cannot fit beside the others.
    pub fn require_room(&self, backend: &dyn Backend, bytes: f64) -> Result<()> {
        let taken = self.totals().bytes;
        let Some(limit) = limit(backend).filter(|&limit| bytes + taken as f64 > limit as f64)
        else {
            return Ok(());
        };
        let others = match taken >> 20 {
            0 => String::new(),
            mb => format!(" and other Models have {mb}"),
        };
        Err(InferenceError::ModelLoadingError(format!(
            "its weights take at least {:.0} MiB, but this process may use {} MiB{others}: raise the \
             limit or use a smaller Model",
            bytes / f64::from(1 << 20),
            limit >> 20
        )))
    }

    pub fn enter(&self, bytes: u64, is_generator: bool) -> Share {
        let (mut totals, generators) = (self.totals(), u64::from(is_generator));
        totals.bytes += bytes;
        totals.generators += generators;
        Share { ledger: self.clone(), own: Totals { bytes, generators } }
    }
}

/// One Model's entry in a [`Ledger`], until it is dropped.
pub(super) struct Share {
    ledger: Ledger,
    own: Totals,
}

impl Share {
    /// Its part of what all the weights leave for KV pools and copies, if that is known.
    pub fn spare(&self, backend: &dyn Backend) -> Option<u64> {
        let Totals { bytes, generators } = *self.ledger.totals();
        Some(limit(backend)?.saturating_sub(bytes + OVERHEAD) / generators.max(1))
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut totals = self.ledger.totals();
        totals.bytes -= self.own.bytes;
        totals.generators -= self.own.generators;
    }
}
