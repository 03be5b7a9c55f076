//! Counting what the Engine does for one request.

use std::sync::{Arc, Mutex, MutexGuard, PoisonError};
use std::time::Instant;

use vllm_inferencer::{FinishReason, Progress};

use super::metrics::{ModelMetrics, TokenCounters};
use crate::api::dialect::Usage;

/// Counts a request's Tokens as they happen, so that a client that leaves has still used them.
pub struct Meter {
    tenant: TokenCounters,
    metrics: Arc<ModelMetrics>,
    tally: Mutex<Tally>,
}

#[derive(Clone, Default)]
pub struct Tally {
    pub usage: Usage,
    /// `None` until the request is in the Engine's queue.
    pub phases: Option<Phases>,
    /// Each reason once.
    pub finish_reasons: Vec<&'static str>,
}

#[derive(Clone, Default)]
pub struct Phases {
    pub started: Option<Instant>,
    pub first_token: Option<Instant>,
    pub last_token: Option<Instant>,
}

impl Tally {
    pub fn note_end(&mut self, reason: FinishReason) {
        let name = if reason == FinishReason::Length { "length" } else { "stop" };
        if !self.finish_reasons.contains(&name) {
            self.finish_reasons.push(name);
        }
    }
}

impl Meter {
    pub fn new(metrics: Arc<ModelMetrics>, tenant: &str) -> Self {
        Self { tenant: metrics.tokens_of(tenant), metrics, tally: Mutex::default() }
    }

    pub fn tally(&self) -> MutexGuard<'_, Tally> {
        self.tally.lock().unwrap_or_else(PoisonError::into_inner)
    }

    pub fn add(&self, usage: Usage) {
        self.tally().usage.add(usage);
        self.tenant.input.inc_by(usage.input as u64);
        self.tenant.output.inc_by(usage.output as u64);
    }

    /// Runs on the engine thread.
    pub fn observe(&self, progress: Progress) {
        let metrics = &self.metrics;
        match progress {
            Progress::Started { waited, choice, prompt_tokens, cached_tokens, .. } => {
                self.tally().phases.get_or_insert_default().started.get_or_insert(Instant::now());
                metrics.queue.observe(waited.as_secs_f64());
                metrics.prefix_hits.inc_by(cached_tokens as u64);
                metrics.prefix_misses.inc_by((prompt_tokens - cached_tokens) as u64);
                self.add(Usage { input: if choice == 0 { prompt_tokens } else { 0 }, output: 0 });
            }
            Progress::Token { first, after, .. } => {
                if let Some(Phases { first_token, last_token, .. }) = &mut self.tally().phases {
                    first_token.get_or_insert(*last_token.insert(Instant::now()));
                }
                let times = if first { &metrics.first_token } else { &metrics.between_tokens };
                times.observe(after.as_secs_f64());
                self.add(Usage { input: 0, output: 1 });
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
