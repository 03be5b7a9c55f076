//! The computation: one backbone, and the heads that read its hidden states.

pub(super) mod backbone;
pub(super) mod classifier;
pub(super) mod forward;
mod layer;
pub(super) mod lm_head;
pub(super) mod mixer;
mod per_layer;
pub(super) mod pooling;
pub(super) mod rope;
