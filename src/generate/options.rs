//! How an Engine is set up.

use std::fmt;
use std::str::FromStr;
use std::time::Duration;

use crate::error::{InferenceError, Result};
use crate::model::Model;

/// With GPT-2's weights and a CUDA context, this stays under 2 GB.
const DEFAULT_KV_CACHE_MB: u64 = 768;

/// Far beyond any useful count, and small enough that sums of counts cannot overflow.
const LARGEST_COUNT: usize = 1 << 24;

/// How an [`Engine`](super::Engine) works. Start from the default and set fields. None of them
/// changes a Token of an answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The largest Max Tokens that a request may ask for. Default 512.
    pub max_tokens_limit: usize,
    /// Whether a Generation keeps a KV Cache. Without one, every step computes the whole sequence.
    pub kv_cache: bool,
    /// The memory for all KV Caches, in MiB. By default 768, or half of what the weights leave of
    /// this process's memory if that is less.
    pub kv_cache_mb: Option<usize>,
    /// Whether a request reuses the keys and values of earlier ones that began the same way.
    pub prefix_cache: bool,
    /// How many requests run at once. 1 is strictly one at a time. Default 64.
    pub max_batch: usize,
    /// How many more requests are accepted beyond `max_batch`. Default 256.
    pub max_queue: usize,
    /// How long a request may wait to start. Default 60 s.
    pub queue_timeout: Option<Duration>,
    /// Where speculation gets its drafts. It needs the tuned kernels and a KV Cache, and
    /// [`Engine::drafts`](super::Engine::drafts) says what is in force.
    pub drafts: Drafts,
}

/// The sources of the guessed Tokens that speculation verifies.
#[derive(Clone, Copy, Debug, Default, PartialEq, Eq)]
#[non_exhaustive]
pub enum Drafts {
    /// Every source that is known to pay: both on the CPU, and none on a GPU.
    #[default]
    All,
    /// An int8 copy of the Model's own layers, which takes a byte for each weight.
    Model,
    /// Earlier n-grams of the same sequence.
    Ngram,
    /// No speculation.
    None,
}

impl Drafts {
    pub(super) fn by_model(self) -> bool {
        matches!(self, Self::All | Self::Model)
    }

    pub(super) fn by_ngram(self) -> bool {
        matches!(self, Self::All | Self::Ngram)
    }

    /// What is left while the Model's copy is not there.
    pub(super) fn without_model(self) -> Self {
        if self.by_ngram() { Self::Ngram } else { Self::None }
    }
}

impl FromStr for Drafts {
    type Err = InferenceError;

    fn from_str(name: &str) -> Result<Self> {
        match name {
            "all" => Ok(Self::All),
            "model" => Ok(Self::Model),
            "ngram" => Ok(Self::Ngram),
            "none" => Ok(Self::None),
            _ => Err(InferenceError::invalid("drafts", "expected all, model, ngram or none")),
        }
    }
}

impl fmt::Display for Drafts {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        f.write_str(&format!("{self:?}").to_lowercase())
    }
}

impl Default for EngineOptions {
    fn default() -> Self {
        Self {
            max_tokens_limit: 512,
            kv_cache: true,
            kv_cache_mb: None,
            prefix_cache: true,
            max_batch: 64,
            max_queue: 256,
            queue_timeout: Some(Duration::from_secs(60)),
            drafts: Drafts::All,
        }
    }
}

impl EngineOptions {
    pub(super) fn check(&self) -> Result<()> {
        let counts = [
            ("max_tokens_limit", self.max_tokens_limit, 1),
            ("max_batch", self.max_batch, 1),
            ("max_queue", self.max_queue, 0),
            ("kv_cache_mb", self.kv_cache_mb.unwrap_or(1), 1),
        ];
        for (name, value, least) in counts {
            if !(least..=LARGEST_COUNT).contains(&value) {
                let message =
                    format!("{name} must be from {least} to {LARGEST_COUNT}, not {value}");
                return Err(InferenceError::invalid(name, message));
            }
        }
        Ok(())
    }

    /// How many blocks the KV pool has for `model`.
    pub(super) fn kv_blocks(&self, model: &Model) -> Result<usize> {
        pool_blocks(self.kv_cache_mb, model.spare_memory(), model.block_bytes() as u64)
    }
}

fn pool_blocks(
    asked_mb: Option<usize>,
    spare_bytes: Option<u64>,
    block_bytes: u64,
) -> Result<usize> {
    let spare = spare_bytes.unwrap_or(u64::MAX) >> 20;
    let budget = asked_mb.map_or(DEFAULT_KV_CACHE_MB.min(spare / 2), |mb| mb as u64);
    let blocks = (budget << 20) / block_bytes;
    let problem = if budget > spare {
        format!(
            "is more than the {spare} MiB that the weights leave this process: lower \
             EngineOptions::kv_cache_mb"
        )
    } else if blocks == 0 {
        let least = block_bytes.div_ceil(1 << 20);
        format!("holds no block: raise EngineOptions::kv_cache_mb to at least {least}")
    } else {
        return Ok(blocks.min(LARGEST_COUNT as u64) as usize);
    };
    Err(InferenceError::invalid("kv_cache_mb", format!("a KV Cache of {budget} MiB {problem}")))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_pool_follows_the_budget_and_the_memory_that_is_left() {
        const MIB: u64 = 1 << 20;
        assert_eq!(pool_blocks(None, None, 2 * MIB), Ok(384));
        assert_eq!(pool_blocks(None, Some(400 * MIB), 2 * MIB), Ok(100));
        assert_eq!(pool_blocks(Some(301), Some(400 * MIB), 2 * MIB), Ok(150));
        let message = |outcome: Result<usize>| outcome.unwrap_err().to_string();
        assert!(message(pool_blocks(Some(401), Some(400 * MIB), MIB)).contains("the 400 MiB"));
        assert!(message(pool_blocks(Some(1), None, MIB + 1)).contains("at least 2"));
    }
}
