//! Reading a request body within bounds of size and time, whatever its `Content-Type`.

use std::time::Duration;

use axum::body::Body;
use futures::StreamExt;

use super::error::ApiError;

const LARGEST: usize = 2 << 20;

/// How much of an oversized body is read and dropped, so that a client that writes everything
/// before it reads still gets the 413.
const LARGEST_DISCARDED: usize = 32 << 20;

pub async fn read(body: Body, time_limit: Duration) -> Result<Vec<u8>, ApiError> {
    let collect = async {
        let mut pieces = body.into_data_stream();
        let (mut bytes, mut size) = (Vec::new(), 0);
        while size <= LARGEST_DISCARDED
            && let Some(piece) = pieces.next().await
        {
            let piece = piece.map_err(ApiError::broken_body)?;
            size += piece.len();
            if size <= LARGEST {
                bytes.extend_from_slice(&piece);
            }
        }
        if size <= LARGEST { Ok(bytes) } else { Err(ApiError::too_large(LARGEST)) }
    };
    let late = |_| Err(ApiError::too_slow(time_limit));
    tokio::time::timeout(time_limit, collect).await.unwrap_or_else(late)
}
