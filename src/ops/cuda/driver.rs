//! The [`Driver`] for a real GPU: Candle's stream, our PTX and cuBLAS.

use std::collections::HashMap;
use std::fmt::Debug;
use std::sync::Arc;

use candle_core::cuda::cudarc::cublas::sys::cublasOperation_t;
use candle_core::cuda::cudarc::cublas::{self, CudaBlas};
use candle_core::cuda::cudarc::driver::sys::CUlaunchAttributeID::CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION;
use candle_core::cuda::cudarc::driver::sys::{self};
use candle_core::cuda::cudarc::driver::{CudaFunction, CudaGraph, CudaStream, DevicePtr, result};
use candle_core::{CudaDevice, Storage, Tensor};

use super::gpu::Gpu;
use super::launch::{Driver, Graph, Launch, THREADS};
use crate::error::{InferenceError, Result, device_failure};
use crate::ops::Backend;

/// Each module's name, PTX and kernel names.
const MODULES: [(&str, &str, &[&str]); 2] = [
    (
        "tuned",
        include_str!(concat!(env!("OUT_DIR"), "/kernels.ptx")),
        &["gather", "normalise", "few_rows", "finish", "rotate", "attend", "argmax"],
    ),
    (
        "exact",
        include_str!(concat!(env!("OUT_DIR"), "/exact.ptx")),
        &[
            "embed",
            "product_8x8",
            "product_32x32",
            "product_128x64",
            "adapt",
            "exact_normalise",
            "exact_rotate",
            "add_scaled",
            "score",
            "mix",
        ],
    ),
];

/// The cuBLAS workspace. Without one, cuBLAS would allocate inside graphs.
const WORKSPACE_BYTES: usize = 8 << 20;

struct Cuda {
    stream: Arc<CudaStream>,
    kernels: HashMap<&'static str, CudaFunction>,
    /// Whether kernels may start before earlier ones end. That needs PTX built with `await_earlier_kernels`' wait.
    overlap: bool,
    /// Left in the default math mode, in which FP32 products do not use TF32.
    blas: Arc<CudaBlas>,
    _workspace: Tensor,
}

pub(in crate::ops) fn open(
    device: candle_core::Device,
    is_exact: bool,
    graphs: bool,
) -> Result<Box<dyn Backend>> {
    let cuda: &CudaDevice = device.as_cuda_device()?;
    let mut kernels: HashMap<_, CudaFunction> = HashMap::new();
    for &(module, code, names) in &MODULES[..=is_exact.into()] {
        for &name in names {
            kernels.insert(
                name,
                cuda.get_or_load_custom_func(name, module, code)?.into_cuda_function(),
            );
        }
    }
    let workspace =
        Tensor::zeros(WORKSPACE_BYTES / size_of::<f32>(), candle_core::DType::F32, &device)?;
    let driver = Cuda {
        stream: cuda.cuda_stream(),
        overlap: graphs && kernels["gather"].ptx_version().map_err(failed)? >= 90,
        kernels,
        blas: cuda.cublas_handle(),
        _workspace: workspace.clone(),
    };
    let start = driver.address(&workspace)?;
    // SAFETY: the driver keeps the workspace for as long as it uses the handle.
    let status = unsafe {
        cublas::sys::cublasSetWorkspace_v2(*driver.blas.handle(), start as _, WORKSPACE_BYTES)
    };
    status.result().map_err(failed)?;
    Ok(Box::new(Gpu::new(device.clone(), Box::new(driver), is_exact, graphs)))
}

fn failed(error: impl Debug) -> InferenceError {
    device_failure(format!("{error:?}"))
}

impl Cuda {
    /// # Safety
    /// As for [`Driver::run`], unless the stream is capturing.
    unsafe fn launch(&self, launch: &Launch, early: bool) -> Result<()> {
        match *launch {
            Launch::Kernel { name, blocks, ref words } => {
                let blocks = i32::try_from(blocks).map_err(failed)?.cast_unsigned();
                let mut attribute = sys::CUlaunchAttribute {
                    id: CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION,
                    pad: [0; 4],
                    value: sys::CUlaunchAttributeValue {
                        programmaticStreamSerializationAllowed: 1,
                    },
                };
                let size = sys::CUlaunchConfig {
                    gridDimX: blocks,
                    gridDimY: 1,
                    gridDimZ: 1,
                    blockDimX: THREADS as u32,
                    blockDimY: 1,
                    blockDimZ: 1,
                    sharedMemBytes: 0,
                    hStream: self.stream.cu_stream(),
                    attrs: &raw mut attribute,
                    numAttrs: early.into(),
                };
                let mut parameters: Vec<_> =
                    words.iter().map(|word| std::ptr::from_ref(word).cast_mut().cast()).collect();
                let (kernel, none) = (self.kernels[name].cu_function(), std::ptr::null_mut());
                // SAFETY: every parameter of our kernels takes 64 bits; the rest is the caller's promise.
                unsafe { sys::cuLaunchKernelEx(&size, kernel, parameters.as_mut_ptr(), none) }
                    .result()
                    .map_err(failed)
            }
            Launch::Product { out, x, weights, rows, inputs, outputs } => {
                let [n, k, m] =
                    [rows, inputs, outputs].map(|size| i32::try_from(size).map_err(failed));
                let (n, k, m) = (n?, k?, m?);
                // cuBLAS is column-major, so it sees `weights` as [inputs, outputs], `x` as
                // [inputs, rows] and `out` as [outputs, rows].
                let (turned, straight) =
                    (cublasOperation_t::CUBLAS_OP_T, cublasOperation_t::CUBLAS_OP_N);
                let handle = *self.blas.handle();
                // SAFETY: the caller's promise.
                unsafe {
                    cublas::result::sgemm(
                        handle,
                        turned,
                        straight,
                        m,
                        n,
                        k,
                        &1.0,
                        weights as _,
                        k,
                        x as _,
                        k,
                        &0.0,
                        out as _,
                        m,
                    )
                }
                .map_err(failed)
            }
        }
    }

    /// Binds the context to this thread, and returns the address of `tensor` for a copy of `words` words.
    fn for_copy(&self, tensor: &Tensor, words: usize) -> Result<u64> {
        assert!(words <= tensor.elem_count());
        self.stream.context().bind_to_thread().map_err(failed)?;
        self.address(tensor)
    }
}

impl Driver for Cuda {
    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        match &*storage {
            Storage::Cuda(storage) if layout.is_contiguous() => {
                let (start, _) = storage.as_cuda_slice::<f32>()?.device_ptr(&self.stream);
                Ok(start + (layout.start_offset() * size_of::<f32>()) as u64)
            }
            _ => Err(failed("a tensor is not packed on the GPU")),
        }
    }

    fn write(&self, tensor: &Tensor, words: &[u32]) -> Result<()> {
        let start = self.for_copy(tensor, words.len())?;
        // SAFETY: the tensor is large enough, and pageable memory is staged before the call returns.
        unsafe { result::memcpy_htod_async(start, words, self.stream.cu_stream()) }.map_err(failed)
    }

    fn read(&self, tensor: &Tensor, count: usize) -> Result<Vec<u32>> {
        let (start, mut words) = (self.for_copy(tensor, count)?, vec![0; count]);
        // SAFETY: the tensor is large enough, and `words` outlives the wait below.
        let copy = unsafe { result::memcpy_dtoh_async(&mut words, start, self.stream.cu_stream()) };
        copy.and(self.stream.synchronize()).map_err(failed)?;
        Ok(words)
    }

    unsafe fn run(&self, launches: &[Launch]) -> Result<()> {
        self.stream.context().bind_to_thread().map_err(failed)?;
        for (index, launch) in launches.iter().enumerate() {
            // Kernels read the pass's inputs before they wait, so the first must follow their copy.
            // SAFETY: the caller's promise.
            unsafe { self.launch(launch, self.overlap && index > 0)? };
        }
        Ok(())
    }

    fn free_memory(&self) -> Option<u64> {
        self.stream.context().mem_get_info().ok().map(|(free, _)| free as u64)
    }

    fn capture(&self, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        self.stream
            .begin_capture(sys::CUstreamCaptureMode::CU_STREAM_CAPTURE_MODE_THREAD_LOCAL)
            .map_err(failed)?;
        // SAFETY: nothing runs during a capture.
        let recorded = unsafe { self.run(launches) };
        // End the capture even after a failure, or the stream would stay unusable.
        let graph = self.stream.end_capture(sys::CUgraphInstantiate_flags(0));
        recorded?;
        Ok(Box::new(Captured(graph.map_err(failed)?.ok_or_else(|| failed("an empty graph"))?)))
    }
}

struct Captured(CudaGraph);

// SAFETY: a graph may be used from any thread, one at a time, and the lock on its pass ensures that.
unsafe impl Send for Captured {}

impl Graph for Captured {
    unsafe fn replay(&self) -> Result<()> {
        self.0.launch().map_err(failed)
    }
}
