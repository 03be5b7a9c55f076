//! When to build the Model's low-precision copies: never while a first Token could be under way,
//! and only if somebody will gain.

use std::collections::VecDeque;

use super::{Drafts, EngineOptions, draft, schedule::Scheduler};
use crate::{
    model::{Model, Piece},
    ops::Precision,
};

/// Passes still to come at which building first is the faster way.
const PASSES_THAT_REPAY: usize = 16;

pub(super) struct Copies {
    unbuilt: VecDeque<Piece>,
    /// The sources of drafts once everything is built.
    drafts: Drafts,
}

impl Copies {
    pub fn plan(model: &mut Model, options: &EngineOptions, kv_bytes: usize) -> Self {
        let speculate = options.kv_cache && model.suits_speculation();
        let mut drafts = if speculate { options.drafts } else { Drafts::None };
        if drafts == Drafts::Model && model.precision() == Precision::Int8 {
            tracing::warn!("an int8 Model has no cheaper copy to draft with: use --drafts ngram");
        }
        let unbuilt = model.missing_copies(drafts.by_model(), kv_bytes);
        if !unbuilt.contains(&Piece::DraftHead) {
            drafts = drafts.without_model();
        }
        Self { unbuilt: unbuilt.into(), drafts }
    }

    pub fn are_built(&self) -> bool {
        self.unbuilt.is_empty()
    }

    /// The sources that can draft now.
    pub fn drafts(&self) -> Drafts {
        if self.are_built() { self.drafts } else { self.drafts.without_model() }
    }

    /// Builds the next piece if now is the time for it, and says whether it did.
    pub fn build_next(&mut self, model: &mut Model, scheduler: &Scheduler) -> bool {
        let due = |piece: &mut Piece| {
            scheduler.is_idle()
                || scheduler.decoding_ahead().is_some_and(|(streams, passes)| {
                    passes >= PASSES_THAT_REPAY
                        && (*piece == Piece::Screen || draft::suits_model_drafts(model, streams))
                })
        };
        let Some(piece) = self.unbuilt.pop_front_if(due) else { return false };
        if let Err(error) = model.build_copy(piece) {
            tracing::warn!("going on without int8 copies, which is slower: {error}");
            self.unbuilt.clear();
            self.drafts = self.drafts.without_model();
        }
        true
    }
}
