//! The host side of the exact kernels. Their CUDA sources are in `exact/`.

pub(super) mod attention;
pub(super) mod product;
pub(super) mod recurrence;
#[cfg(test)]
mod tests;
pub(super) mod weights;
