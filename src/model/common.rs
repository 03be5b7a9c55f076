//! What a loaded Model of any kind has.

use std::fmt;
use std::sync::Arc;

use super::fingerprint::Origin;
use super::memory::Share;
use super::tokenizer::Tokenizer;
use super::turns::Turns;
use crate::error::Result;
use crate::ops::{Backend, Device, Format, Kernels};

pub(super) struct Common {
    pub name: String,
    pub backend: Box<dyn Backend>,
    pub tokenizer: Arc<Tokenizer>,
    pub origin: Origin,
    /// That of most of the weights.
    pub format: Format,
    pub share: Share,
    pub turns: Arc<Turns>,
}

impl Common {
    /// A hash of the program, the backend, its files and those of the `adapters`.
    pub fn fingerprint(&self, adapters: &[&Origin]) -> Result<[u8; 32]> {
        let backend = &self.backend;
        let backend = (backend.device() == Device::Cpu, backend.kernels(), backend.precision());
        self.origin.fingerprint(adapters, &format!("{backend:?}"), true)
    }

    pub fn system_fingerprint(&self, adapter: Option<&Origin>) -> Result<String> {
        let (backend, adapters) = (&self.backend, adapter.as_slice());
        let hash = match (backend.device(), backend.kernels()) {
            (Device::Cpu, Kernels::Tuned) => {
                self.origin.fingerprint(adapters, &backend.precision().to_string(), false)?
            }
            _ => self.fingerprint(adapters)?,
        };
        Ok(format!("fp_{}", hex::encode(&hash[..8])))
    }
}

impl fmt::Display for Common {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.backend)
    }
}
