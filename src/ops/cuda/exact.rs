//! What the exact kernels need of the host. Their sources lie beside these files.

pub(super) mod attention;
pub(super) mod product;
#[cfg(test)]
mod tests;
pub(super) mod weights;
