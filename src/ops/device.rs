//! Naming and opening the device.

use std::fmt;
use std::path::Path;
use std::str::FromStr;

use crate::error::Remedy::CpuDevice;
use crate::error::{InferenceError, Result};

const CUDA_BUILD: &str = "install the CUDA toolkit, then use `make run` or add `--features cuda` \
                          to the cargo command";

/// Where the Model runs.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum Device {
    /// The first GPU when the build and the machine have one, otherwise the CPU.
    #[default]
    Auto,
    /// The CPU.
    Cpu,
    /// The GPU with this ordinal. Loading fails if it cannot be used.
    Cuda(usize),
}

impl Device {
    pub(super) fn open(self) -> Result<candle_core::Device> {
        let built_with_cuda = cfg!(feature = "cuda");
        match self {
            Self::Cpu => Ok(candle_core::Device::Cpu),
            Self::Cuda(_) if !built_with_cuda => Err(InferenceError::ModelLoadingError(format!(
                "{self} was asked for, but this build has no CUDA support: {CUDA_BUILD}"
            ))),
            Self::Cuda(ordinal) => open_gpu(ordinal).map_err(|error| {
                InferenceError::ModelLoadingError(format!(
                    "cannot use {self} ({}): check nvidia-smi and CUDA_VISIBLE_DEVICES, or use \
                     {CpuDevice}",
                    crate::error::candle_message(&error)
                ))
            }),
            Self::Auto if built_with_cuda => Self::Cuda(0).open().or_else(|error| {
                tracing::warn!("running on the CPU: {error}");
                Self::Cpu.open()
            }),
            Self::Auto => {
                if let Some(advice) = unused_gpu_advice(Path::new("/dev")) {
                    tracing::warn!("{advice}");
                }
                Self::Cpu.open()
            }
        }
    }
}

/// Opens a GPU on a new stream, since the default stream cannot be captured in a graph.
fn open_gpu(ordinal: usize) -> candle_core::Result<candle_core::Device> {
    let device = candle_core::Device::new_cuda_with_stream(ordinal)?;
    #[cfg(feature = "cuda")]
    {
        use candle_core::cuda::WrapErr;
        use candle_core::cuda::cudarc::driver::sys::CUlimit::CU_LIMIT_STACK_SIZE;

        let gpu = device.as_cuda_device()?;
        // SAFETY: everything runs on that one stream, so no events are needed to order it.
        unsafe { gpu.disable_event_tracking() };
        // The driver reserves a stack for every thread that the GPU can hold, 264 MiB on an H100, and
        // grows it again for a kernel that needs one. A program that chose its own size keeps it.
        let context = gpu.cuda_stream().context().clone();
        if context.get_limit(CU_LIMIT_STACK_SIZE).w()? == 1024 {
            context.set_limit(CU_LIMIT_STACK_SIZE, 0).w()?;
        }
    }
    Ok(device)
}

/// Reads a GPU's memory use. Safe from any thread, since it queues no work on the GPU.
#[derive(Clone)]
pub(crate) struct GpuMemory(pub(super) candle_core::Device);

impl GpuMemory {
    /// Free and total bytes.
    fn sizes(&self) -> Option<(usize, usize)> {
        match &self.0 {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(gpu) => gpu.cuda_stream().context().mem_get_info().ok(),
            _ => None,
        }
    }

    /// In bytes.
    pub fn used(&self) -> Option<u64> {
        self.sizes().map(|(free, total)| (total - free) as u64)
    }

    pub fn free(&self) -> Option<u64> {
        self.sizes().map(|(free, _)| free as u64)
    }

    /// The GPU's name, total memory and cuBLAS version.
    pub fn kind(&self) -> Option<String> {
        match &self.0 {
            #[cfg(feature = "cuda")]
            candle_core::Device::Cuda(gpu) => {
                use candle_core::cuda::cudarc::cublas::sys::cublasGetVersion_v2;

                let mut version = 0;
                // SAFETY: the device keeps its handle alive.
                unsafe { cublasGetVersion_v2(*gpu.cublas_handle().handle(), &raw mut version) }
                    .result()
                    .ok()?;
                let name = gpu.cuda_stream().context().name().ok()?;
                Some(format!("{name}, {} bytes, cuBLAS {version}", self.sizes()?.1))
            }
            _ => None,
        }
    }
}

/// Advice for a CPU-only build, if `dev` holds the NVIDIA driver's control node.
fn unused_gpu_advice(dev: &Path) -> Option<String> {
    dev.join("nvidiactl").exists().then(|| {
        format!("this machine has an NVIDIA GPU, but this build is CPU-only: {CUDA_BUILD}")
    })
}

impl FromStr for Device {
    type Err = InferenceError;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "auto" => Ok(Self::Auto),
            "cpu" => Ok(Self::Cpu),
            "cuda" => Ok(Self::Cuda(0)),
            _ => name
                .strip_prefix("cuda:")
                .and_then(|ordinal| ordinal.parse::<u16>().ok())
                .map(|ordinal| Self::Cuda(ordinal.into()))
                .ok_or_else(|| {
                    InferenceError::invalid("device", "expected auto, cpu, cuda or cuda:N")
                }),
        }
    }
}

impl fmt::Display for Device {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        match self {
            Self::Auto => f.write_str("auto"),
            Self::Cpu => f.write_str("cpu"),
            Self::Cuda(ordinal) => write!(f, "cuda:{ordinal}"),
        }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_cpu_build_points_to_the_cuda_build_only_beside_a_gpu() {
        let dev = tempfile::tempdir().unwrap();
        assert_eq!(unused_gpu_advice(dev.path()), None);
        std::fs::write(dev.path().join("nvidiactl"), "").unwrap();
        assert!(unused_gpu_advice(dev.path()).unwrap().contains("--features cuda"));
    }

    #[test]
    fn device_names_parse() {
        assert_eq!("cuda".parse::<Device>().unwrap(), Device::Cuda(0));
        assert_eq!("cuda:3".parse::<Device>().unwrap(), Device::Cuda(3));
        for name in ["gpu", "cuda:", "cuda:-1", "cuda:4294967296"] {
            assert!(name.parse::<Device>().is_err(), "{name}");
        }
    }
}
