//! Counting what the Engine does for one request.

use std::sync::atomic::AtomicU64;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use prometheus::IntCounter;
use vllm_inferencer::{FinishReason, Progress};

use super::metrics::ModelMetrics;

/// A request's Tokens in and out, counted as they happen, so that a client that leaves has still used
/// them. As in `usage`, each Prompt counts once and end-of-text Tokens count.
pub struct Meter {
    own: [AtomicU64; 2],
    tenant: [IntCounter; 2],
    metrics: Arc<ModelMetrics>,
    history: Mutex<History>,
}

/// For a request's span.
#[derive(Default)]
pub struct History {
    /// Once it is queued: when it started, and when it got its first and its latest Token.
    pub marks: Option<[Option<Instant>; 3]>,
    /// Each kind once.
    pub finish_reasons: Vec<&'static str>,
}

impl History {
    pub fn note_end(&mut self, reason: FinishReason) {
        let name = if reason == FinishReason::Length { "length" } else { "stop" };
        if !self.finish_reasons.contains(&name) {
            self.finish_reasons.push(name);
        }
    }
}

impl Meter {
    pub fn new(metrics: Arc<ModelMetrics>, tenant: &str) -> Self {
        Self {
            own: Default::default(),
            tenant: metrics.tokens_of(tenant),
            metrics,
            history: Mutex::default(),
        }
    }

    pub fn history(&self) -> MutexGuard<'_, History> {
        self.history.lock().unwrap_or_else(PoisonError::into_inner)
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
                self.history().marks.get_or_insert_default()[0].get_or_insert_with(Instant::now);
                metrics.queue.observe(waited.as_secs_f64());
                metrics.prefix_hits.inc_by(cached_tokens as u64);
                metrics.prefix_misses.inc_by((prompt_tokens - cached_tokens) as u64);
                self.add([if choice == 0 { prompt_tokens } else { 0 }, 0]);
            }
            Progress::Token { first, after, .. } => {
                if let Some([_, earliest, latest]) = &mut self.history().marks {
                    earliest.get_or_insert(*latest.insert(Instant::now()));
                }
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
