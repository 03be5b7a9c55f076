//! How much memory this process may use.

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

/// The machine's memory in bytes, or the container's limit if that is lower.
pub(super) fn limit() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let own = sysinfo::get_current_pid().ok().and_then(|pid| {
        let only = ProcessesToUpdate::Some(&[pid]);
        system.refresh_processes_specifics(only, false, ProcessRefreshKind::nothing());
        system.process(pid)?.cgroup_limits()
    });
    let container = own.or_else(|| system.cgroup_limits()).map(|limits| limits.total_memory);
    [Some(system.total_memory()), container].into_iter().flatten().filter(|&bytes| bytes > 0).min()
}
