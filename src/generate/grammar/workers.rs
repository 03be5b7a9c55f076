//! The threads and the memory that all of an Engine's grammars share.

use std::sync::Arc;

use crate::error::Result;
use crate::runtime::{FairPool, MemoryBudget};

/// One tenant can occupy at most two of these threads.
const SLOW_THREADS: usize = 4;

/// llguidance and the validator recurse through references and nesting, at a few KB a level. The pages
/// of a stack are touched only as they are needed.
const SLOW_STACK_BYTES: usize = 256 << 20;
const QUICK_STACK_BYTES: usize = 32 << 20;

pub(super) struct Workers {
    /// For steps that take under a millisecond, as most do.
    pub quick: FairPool,
    /// For compiling, and for the steps of costly grammars.
    pub slow: FairPool,
    /// For validating finished answers, which must not wait for another request's grammar to compile.
    pub validating: FairPool,
    pub memory: Arc<MemoryBudget>,
}

impl Workers {
    /// `bytes` is the memory limit.
    pub fn start(bytes: usize) -> Result<Self> {
        let cores = std::thread::available_parallelism().map_or(1, usize::from);
        let refusal = format!(
            "grammars take too much of their {} MiB: try again shortly, or send fewer large ones at once",
            bytes >> 20
        );
        Ok(Self {
            quick: FairPool::start("grammar", (2 * cores).clamp(4, 16), QUICK_STACK_BYTES)?,
            slow: FairPool::start("compiler", SLOW_THREADS, SLOW_STACK_BYTES)?,
            validating: FairPool::start("validator", SLOW_THREADS, SLOW_STACK_BYTES)?,
            memory: MemoryBudget::new(bytes, refusal, drop),
        })
    }
}
