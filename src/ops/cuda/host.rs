//! The [`Driver`] for tests: the same kernel source, run on the host by `tests/kernels/shim.cpp`.

use std::cell::Cell;
use std::ffi::{CString, c_char};
use std::sync::{LazyLock, Mutex};

use candle_core::{Device, Storage, Tensor};
use libloading::Library;

use super::gpu::Gpu;
use super::launch::{Driver, Graph, Launch, THREADS};
use crate::error::Result;
use crate::ops::Backend;

/// The mutex allows one launch at a time.
static SHIM: LazyLock<Mutex<Library>> = LazyLock::new(|| {
    let path = std::env::var("KERNEL_SHIM").expect("run this through `make kernel-test`");
    // SAFETY: it is our own library.
    Mutex::new(unsafe { Library::new(path) }.unwrap())
});

thread_local! {
    /// How many graphs this thread has captured, and how many replays it has run.
    pub(super) static GRAPHS: Cell<(usize, usize)> = const { Cell::new((0, 0)) };
    /// How many kernel launches this thread has recorded.
    pub(super) static NOTED: Cell<usize> = const { Cell::new(0) };
    /// The free memory that this thread's fake GPUs report.
    pub(super) static FREE_MEMORY: Cell<Option<u64>> = const { Cell::new(None) };
}

pub(super) struct Host {
    /// If false, launches are dropped, which is enough to test their arrangement.
    pub computes: bool,
}

pub(super) fn on_host(computes: bool, graphs: bool) -> Box<dyn Backend> {
    Box::new(Gpu::new(Device::Cpu, Box::new(Host { computes }), false, graphs))
}

pub(super) fn exact_on_host(computes: bool) -> Gpu {
    Gpu::new(Device::Cpu, Box::new(Host { computes }), true, true)
}

impl Driver for Host {
    fn address(&self, tensor: &Tensor) -> Result<u64> {
        let (storage, layout) = tensor.storage_and_layout();
        let Storage::Cpu(storage) = &*storage else { panic!("not on the host") };
        assert!(layout.is_contiguous());
        Ok(storage.as_slice::<f32>()?[layout.start_offset()..].as_ptr() as u64)
    }

    fn write(&self, tensor: &Tensor, words: &[u32]) -> Result<()> {
        let words = Tensor::new(bytemuck::cast_slice::<_, f32>(words), &Device::Cpu)?;
        Ok(tensor.slice_set(&words, 0, 0)?)
    }

    fn read(&self, tensor: &Tensor, count: usize) -> Result<Vec<u32>> {
        Ok(crate::ops::testing::bits(&tensor.flatten_all()?.to_vec1()?[..count]))
    }

    unsafe fn run(&self, launches: &[Launch]) -> Result<()> {
        for launch in launches.iter().filter(|_| self.computes) {
            match *launch {
                // SAFETY: this is the shim's signature; the addresses are the caller's promise.
                Launch::Kernel { name, blocks, ref words } => unsafe {
                    type Entry =
                        unsafe extern "C" fn(*const c_char, u32, u32, *const u64, usize) -> bool;
                    let (shim, name) = (SHIM.lock().unwrap(), CString::new(name).unwrap());
                    let entry = shim.get::<Entry>("launch").unwrap();
                    let (blocks, threads) = (blocks as u32, THREADS as u32);
                    let known = entry(name.as_ptr(), blocks, threads, words.as_ptr(), words.len());
                    assert!(known, "{launch:?}");
                },
                // SAFETY: the caller's promise.
                Launch::Product { out, x, weights, rows, inputs, outputs } => unsafe {
                    // Copy whole operands, so that the sanitizer checks their bounds.
                    let matrix = |at: u64, rows| {
                        let values = std::slice::from_raw_parts(at as *const f32, rows * inputs);
                        Tensor::from_slice(values, (rows, inputs), &Device::Cpu)
                    };
                    let product = matrix(x, rows)?.matmul(&matrix(weights, outputs)?.t()?)?;
                    let product: Vec<f32> = product.flatten_all()?.to_vec1()?;
                    product.as_ptr().copy_to_nonoverlapping(out as *mut f32, product.len());
                },
            }
        }
        Ok(())
    }

    fn free_memory(&self) -> Option<u64> {
        FREE_MEMORY.get()
    }

    fn capture(&self, launches: &[Launch]) -> Result<Box<dyn Graph>> {
        GRAPHS.with(|graphs| graphs.update(|(captured, replays)| (captured + 1, replays)));
        Ok(Box::new((Self { ..*self }, launches.to_vec())))
    }
}

impl Graph for (Host, Vec<Launch>) {
    unsafe fn replay(&self) -> Result<()> {
        GRAPHS.with(|graphs| graphs.update(|(captured, replays)| (captured, replays + 1)));
        // SAFETY: the caller's promise.
        unsafe { self.0.run(&self.1) }
    }
}
