//! Weights: checkpoints, adapters and draft weights.

pub(super) mod checkpoint;
pub(super) mod draft;
pub(super) mod gguf;
pub(super) mod lora;
pub(super) mod norms;
pub(super) mod reader;
pub(super) mod safetensors;
