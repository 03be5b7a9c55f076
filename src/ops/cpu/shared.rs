//! Writing to one buffer from several threads.

use std::marker::PhantomData;
use std::mem::MaybeUninit;

use super::simd::{LANES, Line};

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

/// An uninitialised result that several threads write. Zeroing it first would cost a serial pass.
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
