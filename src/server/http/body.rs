//! Reading a request body within bounds of size and time, whatever its `Content-Type`.

use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;
use tokio::sync::{Semaphore, SemaphorePermit};
use vllm_inferencer::InferenceError;

use crate::api::error::ApiError;
use crate::server::error;

const LARGEST: usize = 2 << 20;

/// How much of an oversized body is read and dropped, so that a client that writes everything
/// before it reads still gets the 413.
const LARGEST_DISCARDED: usize = 32 << 20;

/// Bodies up to this size are always read.
const SMALL: usize = 16 << 10;

/// A permit for each byte of the larger bodies that are arriving or waiting to be parsed.
static BUFFERED: Semaphore = Semaphore::const_new(32 << 20);

/// A whole body, counted against the server's bound until it is dropped.
#[derive(Default)]
pub struct Buffered {
    bytes: Vec<u8>,
    permit: Option<SemaphorePermit<'static>>,
}

impl Buffered {
    pub fn bytes(&self) -> &[u8] {
        &self.bytes
    }

    /// The body with `piece` added, if there is room for it.
    fn with(mut self, piece: &[u8]) -> Option<Self> {
        if self.bytes.len() + piece.len() > SMALL {
            let permit = BUFFERED.try_acquire_many(piece.len().try_into().ok()?).ok()?;
            match &mut self.permit {
                Some(held) => held.merge(permit),
                None => self.permit = Some(permit),
            }
        }
        self.bytes.extend_from_slice(piece);
        Some(self)
    }
}

pub async fn read(body: Body, time_limit: Duration) -> Result<Buffered, ApiError> {
    let collect = async {
        let mut pieces = body.into_data_stream();
        let (mut kept, mut size) = (Some(Buffered::default()), 0);
        while size <= LARGEST_DISCARDED
            && let Some(piece) = pieces.next().await
        {
            let piece = piece.map_err(error::broken_body)?;
            size += piece.len();
            kept = kept.filter(|_| size <= LARGEST).and_then(|kept| kept.with(&piece));
        }
        kept.ok_or_else(|| match size {
            ..=LARGEST => InferenceError::Overloaded(
                "too many large bodies are arriving: try again shortly".into(),
            )
            .into(),
            _ => error::too_large(LARGEST),
        })
    };
    let late = |_| Err(error::too_slow(time_limit));
    tokio::time::timeout(time_limit, collect).await.unwrap_or_else(late)
}

/// Gives `refusal` once the body has been dropped. Closing on an unread body can cost the client our answer.
pub async fn refuse(body: Body, time_limit: Duration, refusal: ApiError) -> ApiError {
    let discard = async {
        let (mut pieces, mut size) = (body.into_data_stream(), 0);
        while size <= LARGEST_DISCARDED
            && let Some(Ok(piece)) = pieces.next().await
        {
            size += piece.len();
        }
    };
    let _ = tokio::time::timeout(time_limit, discard).await;
    refusal
}
