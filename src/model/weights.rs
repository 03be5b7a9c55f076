//! Weights: checkpoints, adapters and draft weights.

pub(super) mod checkpoint;
pub(super) mod draft;
pub(super) mod lora;
pub(super) mod reader;
