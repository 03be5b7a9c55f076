//! The computation: one backbone, and the heads that read its hidden states.

pub(super) mod backbone;
pub(super) mod encoder_input;
pub(super) mod forward;
mod layer;
pub(super) mod lm_head;
pub(super) mod long_text;
pub(super) mod mixer;
mod per_layer;
pub(super) mod pooled_head;
pub(super) mod pooling;
mod relative_bias;
pub(super) mod rope;
