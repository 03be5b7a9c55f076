//! What every layer shares: the device's memory, and the pass being recorded.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};

use candle_core::Tensor;

use super::exact::attention::LARGEST_EXACT_HEAD;
use super::launch::{Driver, LARGEST_HEAD};
use super::recorder::Recorder;
use crate::error::Result;
use crate::ops::reference::Reference;

#[derive(Clone)]
pub(super) struct Gpu {
    /// The reference backend on this device. It uploads the weights, and is the fallback.
    pub plain: Reference,
    /// Whether it runs the exact kernels, and not the tuned ones.
    pub is_exact: bool,
    pass: Arc<Mutex<Recorder>>,
}

impl Gpu {
    pub fn new(
        device: candle_core::Device,
        driver: Box<dyn Driver>,
        is_exact: bool,
        graphs: bool,
    ) -> Self {
        let pass = Arc::new(Mutex::new(Recorder::new(device.clone(), driver, graphs)));
        Self { pass, is_exact, plain: Reference::new(device) }
    }

    pub fn largest_head(&self) -> usize {
        if self.is_exact { LARGEST_EXACT_HEAD } else { LARGEST_HEAD }
    }

    pub fn pass(&self) -> MutexGuard<'_, Recorder> {
        self.pass.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn fixed(&self, tensor: Tensor) -> Result<Fixed> {
        Ok(Fixed { address: self.pass().address_of_fixed(&tensor)?, tensor })
    }

    pub fn vector(&self, values: Vec<f32>) -> Result<Fixed> {
        self.fixed(self.plain.vector(values)?)
    }
}

/// Device memory that lives as long as its layer.
pub(super) struct Fixed {
    pub address: u64,
    pub tensor: Tensor,
}

pub(super) fn or_null(memory: &Option<Fixed>) -> u64 {
    memory.as_ref().map_or(0, |memory| memory.address)
}
