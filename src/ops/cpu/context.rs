//! The context of every kernel: instruction set, thread pool and precision.

use std::fmt;
use std::sync::{Arc, OnceLock};

use super::memory;
use super::pool::Pool;
use super::simd::Isa;
use crate::error::Remedy::ReferenceKernels;
use crate::error::Result;
use crate::ops::Precision;

/// An instruction set and the threads that run it.
#[derive(Clone)]
pub(crate) struct Cpu {
    pub(super) isa: Isa,
    pub(super) pool: Arc<Pool>,
    pub(super) precision: Precision,
}

/// A thread pool that several Models may share. The first to need it starts it.
#[derive(Default)]
pub(crate) struct Threads(OnceLock<Arc<Pool>>);

impl Cpu {
    #[cfg(test)]
    pub fn new(isa: Isa, threads: usize) -> Result<Self> {
        Self::on(isa, &Threads::default(), threads)
    }

    pub fn on(isa: Isa, Threads(shared): &Threads, threads: usize) -> Result<Self> {
        if isa.emulates_fma() {
            tracing::warn!("this CPU has no AVX2, so {ReferenceKernels} is likely to be faster");
        }
        memory::keep_freed_activations();
        let pool = shared.get().cloned().map_or_else(|| Pool::new(threads).map(Arc::new), Ok)?;
        Ok(Self { isa, pool: Arc::clone(shared.get_or_init(|| pool)), precision: Precision::F32 })
    }

    pub fn at(self, precision: Precision) -> Self {
        Self { precision, ..self }
    }
}

impl fmt::Display for Cpu {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        let threads = self.pool.threads();
        let plural = if threads == 1 { "" } else { "s" };
        let precision = match self.precision {
            Precision::F32 => String::new(),
            other => format!(", {other}"),
        };
        write!(f, "cpu ({}, {threads} thread{plural}{precision})", self.isa.name())
    }
}
