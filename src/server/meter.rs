//! Counting what the Engine does for one request.

use std::sync::atomic::{AtomicU64, Ordering::Relaxed};

use prometheus::IntCounter;
use vllm_inferencer::Progress;

use super::metrics::METRICS;

/// A request's Tokens in and out, counted as they happen, so that a client that leaves has still used
/// them. As in `usage`, each Prompt counts once and end-of-text Tokens count.
pub struct Meter {
    own: [AtomicU64; 2],
    tenant: [IntCounter; 2],
}

impl Meter {
    pub fn new(tenant: &str) -> Self {
        Self { own: Default::default(), tenant: METRICS.tokens_of(tenant) }
    }

    pub fn tokens(&self) -> [u64; 2] {
        self.own.each_ref().map(|count| count.load(Relaxed))
    }

    pub fn add(&self, tokens: [usize; 2]) {
        for ((own, tenant), tokens) in self.own.iter().zip(&self.tenant).zip(tokens) {
            own.fetch_add(tokens as u64, Relaxed);
            tenant.inc_by(tokens as u64);
        }
    }

    /// Runs on the engine thread.
    pub fn observe(&self, progress: Progress) {
        match progress {
            Progress::Started { waited, choice, prompt_tokens, cached_tokens, .. } => {
                METRICS.queue.observe(waited.as_secs_f64());
                METRICS.prefix_hits.inc_by(cached_tokens as u64);
                METRICS.prefix_misses.inc_by((prompt_tokens - cached_tokens) as u64);
                self.add([if choice == 0 { prompt_tokens } else { 0 }, 0]);
            }
            Progress::Token { first, after, .. } => {
                let times = if first { &METRICS.first_token } else { &METRICS.between_tokens };
                times.observe(after.as_secs_f64());
                self.add([0, 1]);
            }
            Progress::Drafts { proposed, accepted, .. } => {
                METRICS.drafts_proposed.inc_by(proposed as u64);
                METRICS.drafts_accepted.inc_by(accepted as u64);
            }
            _ => {}
        }
    }
}
