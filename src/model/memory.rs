//! How much memory this process may use.

use sysinfo::System;

/// The machine's memory in bytes, or the container's limit if that is lower.
pub(super) fn limit() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let container = system.cgroup_limits().map(|limits| limits.total_memory);
    [Some(system.total_memory()), container].into_iter().flatten().filter(|&bytes| bytes > 0).min()
}
