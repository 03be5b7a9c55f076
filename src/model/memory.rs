//! How much memory a Model may use.
//!
//! Plans start from the Model's own size. What is resident says little: a host program has its share.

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

/// What weights of so many `bytes` leave for the KV pool and the copies, if that is known.
pub(super) fn spare(backend: &dyn Backend, bytes: u64) -> Option<u64> {
    Some(limit(backend)?.saturating_sub(bytes + OVERHEAD))
}

/// Refuses weights of so many `bytes` if they cannot fit in the memory that this process may use.
pub(super) fn require_room(backend: &dyn Backend, bytes: f64) -> Result<()> {
    let Some(limit) = limit(backend).filter(|&limit| bytes > limit as f64) else { return Ok(()) };
    Err(InferenceError::ModelLoadingError(format!(
        "its weights take at least {:.0} MiB, but this process may use {} MiB: raise the limit or \
         use a smaller Model",
        bytes / f64::from(1 << 20),
        limit >> 20
    )))
}
