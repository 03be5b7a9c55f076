//! What every kernel runs on.

use std::fmt;
use std::sync::Arc;

use super::memory;
use super::pool::Pool;
use super::simd::Isa;
use crate::error::Result;
use crate::ops::Precision;

/// An instruction set and the threads that run it.
#[derive(Clone)]
pub(crate) struct Cpu {
    pub(super) isa: Isa,
    pub(super) pool: Arc<Pool>,
    pub(super) precision: Precision,
}

impl Cpu {
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        if isa.emulates_fma() {
            tracing::warn!("this CPU has no AVX2, so Kernels::Reference is likely to be faster");
        }
        memory::keep_freed_activations();
        Ok(Self { isa, pool: Arc::new(Pool::new(threads)?), precision: Precision::F32 })
    }

    pub fn at(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.pool.threads();
        let plural = if threads == 1 { "" } else { "s" };
        let precision = if self.precision == Precision::Int8 { ", int8" } else { "" };
        write!(f, "cpu ({}, {threads} thread{plural}{precision})", self.isa.name())
    }
}
