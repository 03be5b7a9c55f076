//! How much memory this process may use.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::{
    error::{InferenceError, Result},
    ops::{Backend, Device},
};

/// In bytes.
pub(super) struct Memory {
    /// The machine's memory, or the container's limit if that is lower.
    pub limit: u64,
    /// What this process has resident.
    pub used: u64,
}

pub(super) fn read() -> Option<Memory> {
    let mut system = System::new();
    system.refresh_memory();
    let pid = sysinfo::get_current_pid().ok()?;
    let kind = ProcessRefreshKind::nothing().with_memory();
    system.refresh_processes_specifics(ProcessesToUpdate::Some(&[pid]), false, kind);
    let process = system.process(pid)?;
    let container = process.cgroup_limits().or_else(|| system.cgroup_limits());
    let limits = [Some(system.total_memory()), container.map(|limits| limits.total_memory)];
    let limit = limits.into_iter().flatten().filter(|&bytes| bytes > 0).min()?;
    Some(Memory { limit, used: process.memory() })
}

/// Refuses weights of so many `bytes` if they cannot fit in the memory that this process may use.
pub(super) fn require_room(backend: &dyn Backend, bytes: f64) -> Result<()> {
    match read().filter(|_| backend.device() == Device::Cpu) {
        Some(Memory { limit, .. }) if bytes > limit as f64 => {
            Err(InferenceError::ModelLoadingError(format!(
                "its weights take at least {:.0} MiB, but this process may use {} MiB: raise the limit \
             or use a smaller Model",
                bytes / f64::from(1 << 20),
                limit >> 20
            )))
        }
        _ => Ok(()),
    }
}
