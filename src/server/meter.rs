//! Counting what the Engine does for one request.

use std::sync::Arc;
use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;

use prometheus::IntCounter;
use vllm_inferencer::Progress;

use super::metrics::ModelMetrics;

/// A request's Tokens in and out, counted as they happen, so that a client that leaves has still used
/// them. As in `usage`, each Prompt counts once and end-of-text Tokens count.
pub struct Meter {
    own: [AtomicU64; 2],
    tenant: [IntCounter; 2],
    metrics: Arc<ModelMetrics>,
}

impl Meter {
    pub fn new(metrics: Arc<ModelMetrics>, tenant: &str) -> Self {
        Self { own: Default::default(), tenant: metrics.tokens_of(tenant), metrics }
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
        let metrics = &self.metrics;
        match progress {
            Progress::Started { waited, choice, prompt_tokens, cached_tokens, .. } => {
                metrics.queue.observe(waited.as_secs_f64());
                metrics.prefix_hits.inc_by(cached_tokens as u64);
                metrics.prefix_misses.inc_by((prompt_tokens - cached_tokens) as u64);
                self.add([if choice == 0 { prompt_tokens } else { 0 }, 0]);
            }
            Progress::Token { first, after, .. } => {
                let times = if first { &metrics.first_token } else { &metrics.between_tokens };
                times.observe(after.as_secs_f64());
                self.add([0, 1]);
            }
            Progress::Drafts { proposed, accepted, .. } => {
                metrics.drafts_proposed.inc_by(proposed as u64);
                metrics.drafts_accepted.inc_by(accepted as u64);
            }
            Progress::Preempted { .. } => metrics.preemptions.inc(),
            _ => {}
        }
    }
}
