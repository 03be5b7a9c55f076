//! How an EncoderEngine is set up.

use std::time::Duration;

/// How an [`EncoderEngine`](crate::EncoderEngine) works. Start from the default and set fields. None of
/// them changes a bit of an answer.
#[derive(Clone, Debug)]
#[non_exhaustive]
pub struct EncoderOptions {
    /// How many of a tenant's requests share passes. 1 runs one request at a time, across all tenants. Default 64.
    pub max_batch: usize,
    /// How many more requests are accepted beyond `max_batch`. Default 256.
    pub max_queue: usize,
    /// How long a request may wait to start. Default 60 s.
    pub queue_timeout: Option<Duration>,
}

impl Default for EncoderOptions {
    fn default() -> Self {
        Self { max_batch: 64, max_queue: 256, queue_timeout: Some(Duration::from_secs(60)) }
    }
}
