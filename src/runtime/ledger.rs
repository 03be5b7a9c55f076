//! How much memory a Model may use.
//!
//! Plans use the Models' own sizes, not the process's resident memory, which includes a host program's.

use std::collections::HashMap;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use sysinfo::{ProcessRefreshKind, ProcessesToUpdate, System};

use crate::error::Remedy::{CpuDevice, ExactKernels};
use crate::error::{InferenceError, Result};
use crate::ops::{Backend, Device};

/// Bytes left aside for the program, the Tokenizer and activations.
const OVERHEAD: u64 = 64 << 20;

/// Bytes left aside on a GPU for each Model's activations, attention's scratch, graphs and cuBLAS.
const GPU_OVERHEAD: u64 = 512 << 20;

/// The machine's memory, or the container's limit if that is lower.
fn host_limit() -> Option<u64> {
    let mut system = System::new();
    system.refresh_memory();
    let limits = [Some(system.total_memory()), container_limit(&mut system)];
    limits.into_iter().flatten().filter(|&bytes| bytes > 0).min()
}

/// Only Linux has control groups.
fn container_limit(system: &mut System) -> Option<u64> {
    let pid = sysinfo::get_current_pid().ok().filter(|_| cfg!(target_os = "linux"))?;
    system.refresh_processes_specifics(
        ProcessesToUpdate::Some(&[pid]),
        false,
        ProcessRefreshKind::nothing(),
    );
    Some(system.process(pid)?.cgroup_limits().or_else(|| system.cgroup_limits())?.total_memory)
}

/// The memory that loaded Models take, on the host and on each GPU.
#[derive(Clone, Default)]
pub(crate) struct Ledger(Arc<Mutex<HashMap<Gpu, Totals>>>);

/// `None` for the host.
type Gpu = Option<Device>;

#[derive(Clone, Copy, Default)]
struct Totals {
    bytes: u64,
    models: u64,
    /// The Models that have a KV pool.
    generators: u64,
    /// What the GPU had free before the first Model was loaded.
    gpu_limit: Option<u64>,
}

impl Ledger {
    fn totals(&self) -> MutexGuard<'_, HashMap<Gpu, Totals>> {
        self.0.lock().unwrap_or_else(PoisonError::into_inner)
    }

    /// Fails unless weights of `bytes` fit beside the other Models'.
    pub fn require_room(&self, backend: &dyn Backend, bytes: f64) -> Result<()> {
        let (needed, taken) =
            (bytes / f64::from(1 << 20), self.totals().entry(None).or_default().bytes);
        let problem = match backend.free_memory() {
            Some(free) if bytes + GPU_OVERHEAD as f64 > free as f64 => {
                let narrower = match backend.has_cpu_bits() {
                    true => String::new(),
                    false => format!("use {ExactKernels} if the weights are 16-bit, "),
                };
                format!(
                    "and its passes {} MiB, but the GPU has {} MiB free: stop what else uses it, {narrower}use \
                     {CpuDevice}, or use a smaller Model",
                    GPU_OVERHEAD >> 20,
                    free >> 20
                )
            }
            Some(_) => return Ok(()),
            None => {
                let Some(limit) = host_limit().filter(|&limit| bytes + taken as f64 > limit as f64)
                else {
                    return Ok(());
                };
                let others = match taken >> 20 {
                    0 => String::new(),
                    mb => format!(" and other Models take {mb} MiB"),
                };
                format!(
                    "but this process may use {} MiB{others}: raise the limit or use a smaller Model",
                    limit >> 20
                )
            }
        };
        Err(InferenceError::ModelLoadingError(format!(
            "the Model's weights take at least {needed:.0} MiB, {problem}"
        )))
    }

    /// Records a Model. Call it before loading the weights, since it notes the GPU's free memory.
    pub fn enter(&self, backend: &dyn Backend, bytes: u64, is_generator: bool) -> Share {
        let (free, generators) = (backend.free_memory(), u64::from(is_generator));
        let (gpu, mut all) = (free.map(|_| backend.device()), self.totals());
        let totals = all.entry(gpu).or_default();
        if totals.models == 0 {
            totals.gpu_limit = free;
        }
        totals.bytes += bytes;
        totals.models += 1;
        totals.generators += generators;
        Share { ledger: self.clone(), gpu, bytes, generators }
    }
}

/// One Model's entry in a [`Ledger`], until it is dropped.
pub(crate) struct Share {
    ledger: Ledger,
    gpu: Gpu,
    bytes: u64,
    generators: u64,
}

impl Share {
    /// This Model's part of the memory left for KV pools and low-precision weights, if known.
    pub fn spare(&self) -> Option<u64> {
        let totals = self.ledger.totals()[&self.gpu];
        let overhead = totals.gpu_limit.map_or(OVERHEAD, |_| totals.models * GPU_OVERHEAD);
        let limit = totals.gpu_limit.or_else(host_limit)?;
        Some(limit.saturating_sub(totals.bytes + overhead) / totals.generators.max(1))
    }

    /// Whether memory that was never touched costs nothing.
    pub fn is_lazy(&self) -> bool {
        self.gpu.is_none()
    }
}

impl Drop for Share {
    fn drop(&mut self) {
        let mut all = self.ledger.totals();
        let totals = all.entry(self.gpu).or_default();
        totals.bytes -= self.bytes;
        totals.models -= 1;
        totals.generators -= self.generators;
    }
}
