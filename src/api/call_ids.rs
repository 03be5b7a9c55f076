//! Tool calls' ids.

use sha2::{Digest, Sha256};

/// The ids follow from a seed, so that a resumed job has the bytes of an unbroken one.
pub struct CallIds {
    hash: Sha256,
    issued: u64,
}

impl CallIds {
    /// The Prompt is hashed too, so that a conversation's next turn gets other ids from the same `seed`.
    pub fn new(seed: u64, prompt_ids: &[u32]) -> Self {
        let mut hash = Sha256::new_with_prefix(seed.to_le_bytes());
        prompt_ids.iter().for_each(|id| hash.update(id.to_le_bytes()));
        Self { hash, issued: 0 }
    }

    pub fn issue(&mut self) -> String {
        let hash = self.hash.clone().chain_update(self.issued.to_le_bytes()).finalize();
        self.issued += 1;
        format!("call_{}", hex::encode(&hash[..8]))
    }
}
