//! What an encoder is run on.

/// One text in an encoder's pass, or a query with a document.
#[derive(Debug)]
pub(crate) struct EncoderInput {
    /// Never empty.
    pub ids: Vec<u32>,
    /// Each Token's segment.
    pub segments: Vec<u8>,
    /// Leading Tokens excluded from pooling. Fewer than `ids.len()`.
    pub skipped: usize,
}
