//! What a loaded Model of any kind has.

use std::fmt;
use std::sync::Arc;

use super::fingerprint::Origin;
use crate::error::Result;
use crate::ops::Backend;
use crate::runtime::Turns;
use crate::runtime::ledger::Share;

pub(super) struct Common {
    pub name: String,
    pub backend: Box<dyn Backend>,
    pub origin: Origin,
    pub share: Share,
    pub turns: Arc<Turns>,
}

impl Common {
    /// A hash of the program, the backend, the Model's files and the files of the `adapters`.
    pub fn fingerprint(&self, adapters: &[&Origin]) -> Result<[u8; 32]> {
        let backend = &self.backend;
        let gpu = backend.gpu_memory().map(|gpu| gpu.kind());
        let kernels = (!backend.has_cpu_bits()).then_some((backend.kernels(), gpu));
        self.origin.fingerprint(adapters, &format!("{:?}", (kernels, backend.precision())), true)
    }

    pub fn system_fingerprint(&self, adapter: Option<&Origin>) -> Result<String> {
        let (backend, adapters) = (&self.backend, adapter.as_slice());
        let hash = match backend.has_cpu_bits() {
            true => self.origin.fingerprint(adapters, &backend.precision().to_string(), false)?,
            false => self.fingerprint(adapters)?,
        };
        Ok(format!("fp_{}", hex::encode(&hash[..8])))
    }
}

impl fmt::Display for Common {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "{} on {}", self.name, self.backend)
    }
}
