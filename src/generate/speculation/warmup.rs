//! When to build the draft weights and the screened head: never while that could delay a first Token,
//! and only if some request will gain.

use std::collections::VecDeque;

use super::policy::{DraftSource, SpeculationPolicy};
use crate::generate::options::{Drafts, EngineOptions};
use crate::model::{Model, QuantizeStep};

/// The number of remaining passes from which it pays to pause and build first.
const PASSES_THAT_REPAY: usize = 16;

/// The scheduler's current load.
#[derive(Clone, Copy)]
pub(crate) enum Demand {
    Idle,
    /// A request that can start now has not had its first Token.
    Starting,
    /// `streams` sequences are running, with about `passes` passes left.
    Decoding {
        streams: usize,
        passes: usize,
    },
}

pub(crate) struct QuantizeQueue {
    unbuilt: VecDeque<QuantizeStep>,
    /// The sources of drafts once everything is built.
    pub planned: Drafts,
}

impl QuantizeQueue {
    pub fn plan(model: &mut Model, options: &EngineOptions, kv_bytes: usize) -> Self {
        let wanted = options.drafts != Drafts::All || model.profile().speculates_by_default;
        let speculate = wanted && options.kv_cache && SpeculationPolicy::of(model).is_some();
        let mut planned = if speculate { options.drafts } else { Drafts::None };
        let unbuilt = model.plan_quantizing(planned.by_model(), kv_bytes);
        if !unbuilt.contains(&QuantizeStep::DraftHead) {
            planned = planned.without_model();
        }
        Self { unbuilt: unbuilt.into(), planned }
    }

    pub fn is_empty(&self) -> bool {
        self.unbuilt.is_empty()
    }

    /// The sources that can draft now.
    pub fn drafts(&self) -> Drafts {
        if self.is_empty() { self.planned } else { self.planned.without_model() }
    }

    /// Runs the next quantisation step if `demand` allows it. Returns whether a step ran.
    pub fn build_next(&mut self, model: &mut Model, demand: impl FnOnce() -> Demand) -> bool {
        let due = |step: &mut QuantizeStep| match demand() {
            Demand::Idle => true,
            Demand::Decoding { streams, passes: PASSES_THAT_REPAY.. } => {
                let pays = |policy: SpeculationPolicy| {
                    policy.best_length(DraftSource::Model, &Default::default(), streams) > 0
                };
                *step == QuantizeStep::Screen || SpeculationPolicy::of(model).is_some_and(pays)
            }
            _ => false,
        };
        let Some(step) = self.unbuilt.pop_front_if(due) else { return false };
        if let Err(error) = model.quantize(step) {
            tracing::warn!(
                "quantising for drafts or the screened head failed, so decoding is slower: {error}"
            );
            self.unbuilt.clear();
            self.planned = self.planned.without_model();
        }
        true
    }
}
