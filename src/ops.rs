//! The coarse operations that a Model is written against, and the choice of backend.
//!
//! Activations are contiguous `[tokens, width]` FP32 tensors. Only a pass knows which rows
//! belong to which sequence.

mod backend;
mod cache_layout;
mod cpu;
#[cfg(any(feature = "cuda", test))]
mod cuda;
mod device;
mod format;
mod kv;
mod mask;
mod options;
mod recurrence;
mod reference;
#[cfg(test)]
pub(crate) mod testing;
#[cfg(test)]
mod tests;

pub(crate) use self::backend::{
    Backend, Epilogue, HeadNorms, Linear, LowRank, Matrix, Needs, Norm, Order, PassCost, Profile,
    Rotary, Stored, Table, Weights,
};
pub(crate) use self::cache_layout::{BlockDemand, CacheLayout};
pub(crate) use self::cpu::{Threads, argmax, log_sum_exp, soft_cap, softmax_weights};
pub use self::device::Device;
pub(crate) use self::device::GpuMemory;
pub(crate) use self::format::{Format, Quantization};
pub(crate) use self::kv::{
    Attention, AttentionMask, BLOCK_SIZE, GateFunction, HostInput, KvShape, KvStore, Pass,
    RELEASED, RelativeBias, SlotMapping, StateSlot,
};
pub(crate) use self::mask::TokenMask;
pub use self::options::{Kernels, Precision};
pub(crate) use self::recurrence::{
    DeltaShape, LARGEST_DELTA_HEAD, MOST_UNSETTLED, Recurrence, RecurrentKind, RecurrentShape,
};
use crate::error::Remedy::{DeviceOption, KernelsOption};
use crate::error::{InferenceError, Result};

/// Picks the backend: the tuned kernels unless `kernels` names others. `threads` sizes the thread
/// `pool` if this call starts it.
pub(crate) fn select(
    device: Device,
    kernels: Option<Kernels>,
    precision: Precision,
    (pool, threads): (&Threads, usize),
    graphs: bool,
) -> Result<Box<dyn Backend>> {
    let device = match (precision, kernels, device) {
        (Precision::F32 | Precision::Quantized, ..) => device,
        (_, Some(Kernels::Reference), _) | (_, _, Device::Cuda(_)) => {
            return Err(InferenceError::invalid(
                "precision",
                format!(
                    "int8 runs only on the tuned CPU kernels: drop {KernelsOption} and \
                 {DeviceOption}, or use f32"
                ),
            ));
        }
        _ => Device::Cpu,
    }
    .open()?;
    match (device.is_cpu(), kernels, graphs) {
        (true, None | Some(Kernels::Tuned | Kernels::Exact), _) => {
            Ok(Box::new(cpu::Cpu::on(cpu::Isa::detect(), pool, threads)?.at(precision)))
        }
        #[cfg(feature = "cuda")]
        (false, None | Some(Kernels::Tuned | Kernels::Exact), graphs) => {
            cuda::open(device, kernels == Some(Kernels::Exact), graphs)
        }
        _ => Ok(Box::new(reference::Reference::new(device))),
    }
}
