//! How an Engine is set up.

use std::fmt;
use std::str::FromStr;
use std::sync::Arc;
use std::time::Duration;

use crate::error::Remedy::KvCacheMb;
use crate::error::{InferenceError, Result, require_within};
use crate::model::Model;
use crate::ops::CacheLayout;
use crate::runtime::{Load, Permits};

/// The default KV pool, unless the context needs more. With GPT-2's weights and a CUDA context, the total is under 2 GB.
const USUAL_KV_CACHE_MB: u64 = 768;

/// Far beyond any useful count, and small enough that sums of counts cannot overflow.
const LARGEST_COUNT: usize = 1 << 24;

/// How an [`Engine`](super::Engine) works. Start from the default and set fields. None of them
/// changes a Token of an answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EngineOptions {
    /// The largest Max Tokens that a request may ask for. Default 512.
    pub max_tokens_limit: usize,
    /// The most Tokens for a request with a [`ceiling`](super::Request::ceiling). By default only the
    /// context limits such a request.
    pub ceiling_limit: Option<usize>,
    /// Whether a Generation keeps a KV Cache. Without one, every step computes the whole sequence.
    pub kv_cache: bool,
    /// The memory for all KV Caches, in MiB. By default 768, or what the Model's whole
    /// context takes if that is more, but at most half of the memory that is left.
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
    /// Every source that is known to pay: both on the CPU, and on a GPU n-grams with the exact kernels.
    #[default]
    All,
    /// Draft weights: the Model's own layers in 8 or 4 bits.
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

    /// The sources that are left without draft weights.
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
            ceiling_limit: None,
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
        require_within("max_tokens_limit", self.max_tokens_limit, 1..=LARGEST_COUNT)?;
        require_within("ceiling_limit", self.ceiling_limit.unwrap_or(1), 1..=LARGEST_COUNT)?;
        require_within("max_batch", self.max_batch, 1..=LARGEST_COUNT)?;
        require_within("max_queue", self.max_queue, 0..=LARGEST_COUNT)?;
        require_within("kv_cache_mb", self.kv_cache_mb.unwrap_or(1), 1..=LARGEST_COUNT)
    }

    pub(super) fn load(&self, blocks: usize) -> Arc<Load> {
        Load::new(Permits::new(self.max_batch + self.max_queue, self.queue_timeout), blocks)
    }

    /// The KV pool for `model`.
    pub(super) fn kv_pool(&self, model: &Model, layout: &CacheLayout) -> Result<PoolSize> {
        let (context, block_bytes) = (model.limits().context, layout.block_bytes() as u64);
        let (demand, reach) = (layout.demand, model.profile().prefill_alone);
        let megabytes =
            |length| (demand.blocks_for(length, reach) as u64 * block_bytes).div_ceil(1 << 20);
        let whole_mb = megabytes(context);
        let spare = model.spare_memory();
        // A longer context must not cost the draft weights their room.
        let affordable =
            spare.map_or(0, |spare| spare.saturating_sub(model.draft_weights().bytes()) / 2) >> 20;
        let blocks = pool_blocks(self.kv_cache_mb, whole_mb.min(affordable), spare, block_bytes)?;
        let (mb, tokens) =
            ((blocks as u64 * block_bytes).div_ceil(1 << 20), demand.longest(blocks, reach));
        if tokens == 0 {
            let message = format!(
                "the KV Cache holds no sequence: raise {KvCacheMb} to at least {}",
                megabytes(1)
            );
            return Err(InferenceError::invalid("kv_cache_mb", message));
        } else if tokens < context {
            let fits = spare.is_none_or(|spare| whole_mb <= spare >> 20);
            let more = if fits { "" } else { "give the process more memory and " };
            tracing::warn!(
                "the context is {tokens} Tokens, not the Model's {context}, since the KV pool has \
                 {mb} MiB: for all of it, {more}set {KvCacheMb} to {whole_mb}"
            );
        } else {
            tracing::info!(
                "the context is {context} Tokens, and the KV pool of {mb} MiB holds {tokens}"
            );
        }
        let usual =
            self.kv_cache_mb.map_or(((USUAL_KV_CACHE_MB << 20) / block_bytes) as usize, |_| blocks);
        let reserve = if model.has_lazy_memory() { blocks.saturating_sub(usual) } else { 0 };
        Ok(PoolSize { blocks, tokens, reserve })
    }
}

#[derive(Clone, Copy)]
pub(super) struct PoolSize {
    pub blocks: usize,
    /// The longest sequence that the blocks hold.
    pub tokens: usize,
    /// Blocks whose memory is first touched only for a running sequence, and never just to keep old prefixes.
    pub reserve: usize,
}

/// The pool's size in blocks. `context_mb` is the memory that the Model's whole context would take.
fn pool_blocks(
    asked_mb: Option<usize>,
    context_mb: u64,
    spare_bytes: Option<u64>,
    block_bytes: u64,
) -> Result<usize> {
    let spare = spare_bytes.unwrap_or(u64::MAX) >> 20;
    let wanted = USUAL_KV_CACHE_MB.max(context_mb);
    let budget = asked_mb.map_or(wanted.min(spare / 2), |mb| mb as u64);
    let blocks = (budget << 20) / block_bytes;
    let problem = if budget > spare {
        format!(
            "is more than the {spare} MiB that the weights leave this Model: lower \
             {KvCacheMb}"
        )
    } else if blocks == 0 {
        let least = block_bytes.div_ceil(1 << 20);
        format!("holds no block: raise {KvCacheMb} to at least {least}")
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
        assert_eq!(pool_blocks(None, 72, None, 2 * MIB), Ok(384));
        assert_eq!(pool_blocks(None, 72, Some(400 * MIB), 2 * MIB), Ok(100));
        assert_eq!(pool_blocks(Some(301), 72, Some(400 * MIB), 2 * MIB), Ok(150));
        assert_eq!(pool_blocks(None, 9000, Some(20_000 * MIB), 2 * MIB), Ok(4500));
        assert_eq!(pool_blocks(None, 9000, Some(6000 * MIB), 2 * MIB), Ok(1500));
        let message = |outcome: Result<usize>| outcome.unwrap_err().to_string();
        assert!(message(pool_blocks(Some(401), 72, Some(400 * MIB), MIB)).contains("the 400 MiB"));
        assert!(message(pool_blocks(Some(1), 72, None, MIB + 1)).contains("at least 2"));
    }
}
