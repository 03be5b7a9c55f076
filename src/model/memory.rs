//! How much memory this process may use.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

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
