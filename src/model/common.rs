//! What a loaded Model of any kind has.

use std::env::current_exe;
use std::fmt;
use std::sync::Arc;

use sha2::Digest;

use super::fingerprint::Origin;
use crate::error::Result;
use crate::hub::checksum::sha256;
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
        let hasher =
            self.origin.hasher(adapters, &format!("{:?}", (kernels, backend.precision())))?;
        // Linux's link still opens when an upgrade has replaced the file.
        let program =
            if cfg!(target_os = "linux") { "/proc/self/exe".into() } else { current_exe()? };
        Ok(hasher.chain_update(sha256(&program)?).finalize().into())
    }

    pub fn system_fingerprint(&self, adapter: Option<&Origin>) -> Result<String> {
        let (backend, adapters) = (&self.backend, adapter.as_slice());
        let hash = match backend.has_cpu_bits() {
            true => {
                self.origin.hasher(adapters, &backend.precision().to_string())?.finalize().into()
            }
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
