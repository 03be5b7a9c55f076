//! The computation: layers, heads and the inputs of a pass.

pub(super) mod decoder;
pub(super) mod encoder;
pub(super) mod forward;
pub(super) mod head;
pub(super) mod pooling;
pub(super) mod rope;
