//! Large aligned buffers, and writing to one buffer from several threads.

use std::{marker::PhantomData, mem::MaybeUninit, ops::Range};

use bytemuck::Pod;
use memmap2::MmapMut;

use super::{
    pool::Pool,
    simd::{LANES, Line},
};
use crate::error::{InferenceError, Result};

const HUGE_PAGE: usize = 2 << 20;

/// Stops glibc from giving each freed activation back to the kernel, to be faulted in again by the
/// next operation: a tenth of a prefill's time. Freeing one large block raises both its thresholds.
pub(super) fn keep_freed_activations() {
    drop(std::hint::black_box(Vec::<u8>::with_capacity(8 << 20)));
}

/// Zeroed, page-aligned memory straight from the kernel. A page costs nothing until it is touched.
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

    /// A buffer with its huge pages already touched, each by one thread: two threads that fault on
    /// the same page both clear one.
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

/// A slice whose parts are handed to different threads.
pub(super) struct Shared<'a, T> {
    start: *mut T,
    length: usize,
    borrow: PhantomData<&'a mut [T]>,
}

// SAFETY: every access is through `get` or `get_mut`, whose callers rule out races.
unsafe impl<T: Send + Sync> Sync for Shared<'_, T> {}

impl<'a, T> Shared<'a, T> {
    pub fn new(slice: &'a mut [T]) -> Self {
        Self { start: slice.as_mut_ptr(), length: slice.len(), borrow: PhantomData }
    }

    /// # Safety
    /// Nothing may write to these elements while the result lives.
    #[inline(always)]
    pub unsafe fn get(&self, start: usize, length: usize) -> &[T] {
        assert!(start <= self.length && length <= self.length - start);
        // SAFETY: in bounds by the assertion, and not aliased by the caller's promise.
        unsafe { std::slice::from_raw_parts(self.start.add(start), length) }
    }

    /// # Safety
    /// Nothing else may read or write these elements while the result lives.
    #[inline(always)]
    #[expect(clippy::mut_from_ref, reason = "handing out disjoint parts is the purpose")]
    pub unsafe fn get_mut(&self, start: usize, length: usize) -> &mut [T] {
        assert!(start <= self.length && length <= self.length - start);
        // SAFETY: in bounds by the assertion, and not aliased by the caller's promise.
        unsafe { std::slice::from_raw_parts_mut(self.start.add(start), length) }
    }
}

/// A result that several threads write. Clearing it first would cost one thread a pass over it.
pub(super) struct Unwritten<'a>(Shared<'a, MaybeUninit<f32>>);

impl Unwritten<'_> {
    /// # Safety
    /// `fill` must write all `length` values, or panic.
    pub unsafe fn fill(length: usize, fill: impl FnOnce(Unwritten)) -> Vec<f32> {
        let mut values = Vec::with_capacity(length);
        fill(Unwritten(Shared::new(&mut values.spare_capacity_mut()[..length])));
        // SAFETY: the caller's promise.
        unsafe { values.set_len(length) };
        values
    }

    /// Writes the first `count` lanes of `line` at `start`.
    ///
    /// # Safety
    /// No other thread may write the same values.
    #[inline(always)]
    pub unsafe fn write(&self, start: usize, line: &Line, count: usize) {
        // SAFETY: the caller's promise.
        let out = unsafe { self.0.get_mut(start, count) };
        match out.first_chunk_mut::<LANES>() {
            Some(whole) => whole.write_copy_of_slice(line),
            None => out.write_copy_of_slice(&line[..count]),
        };
    }

    /// Starts fetching the cache line that holds value `at`.
    #[inline(always)]
    pub fn prefetch(&self, at: usize) {
        super::simd::prefetch(self.0.start.wrapping_add(at).cast());
    }
}
