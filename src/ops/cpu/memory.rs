//! Large aligned buffers.

use std::marker::PhantomData;
use std::ops::Range;

use bytemuck::Pod;
use memmap2::MmapMut;

use super::pool::Pool;
use crate::error::{InferenceError, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Stops glibc from returning each freed activation to the OS, only to fault it in again: a tenth of a
/// prefill's time. Freeing one large block raises glibc's mmap and trim thresholds.
pub(super) fn keep_freed_activations() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
}

/// Zeroed, page-aligned memory straight from the OS. A page costs nothing until it is touched.
pub(super) struct Buffer<T> {
    map: MmapMut,
    bytes: Range<usize>,
    element: PhantomData<T>,
}

impl<T: Pod> Buffer<T> {
    pub fn lazy(length: usize) -> Result<Self> {
        let size = length * size_of::<T>();
        let map = MmapMut::map_anon(size + HUGE_PAGE).map_err(|error| {
            InferenceError::ModelLoadingError(format!(
                "cannot reserve {} MiB ({error}): free some memory or use a smaller Model",
                size >> 20
            ))
        })?;
        let start = map.as_ptr().align_offset(HUGE_PAGE);
        // Huge pages make first touches several times cheaper. They are optional.
        #[cfg(target_os = "linux")]
        let _ = map.advise_range(memmap2::Advice::HugePage, start, size - size % HUGE_PAGE);
        Ok(Self { map, bytes: start..start + size, element: PhantomData })
    }

    /// A buffer whose huge pages are already faulted in, each by one thread: two threads that fault on
    /// the same page would each zero a page.
    pub fn resident(pool: &Pool, length: usize) -> Result<Self> {
        let mut buffer = Self::lazy(length)?;
        pool.for_chunks(&mut buffer.map[buffer.bytes.clone()], HUGE_PAGE, |_, page| {
            *std::hint::black_box(&mut page[0]) = 0;
        });
        Ok(buffer)
    }
}

impl<T: Pod> std::ops::Deref for Buffer<T> {
    type Target = [T];

    #[inline(always)]
    fn deref(&self) -> &[T] {
        bytemuck::cast_slice(&self.map[self.bytes.clone()])
    }
}

impl<T: Pod> std::ops::DerefMut for Buffer<T> {
    fn deref_mut(&mut self) -> &mut [T] {
        bytemuck::cast_slice_mut(&mut self.map[self.bytes.clone()])
    }
}
