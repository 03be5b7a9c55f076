//! Reading a request body within bounds of size and time, whatever its `Content-Type`.

use std::io::Read;
use std::time::Duration;

use axum::body::Body;
use axum::http::HeaderMap;
use axum::http::header::{CONTENT_ENCODING, CONTENT_TYPE};
use futures::StreamExt;
use vllm_inferencer::{InferenceError, MemoryHold};

use crate::api::error::ApiError;
use crate::server::error;

const LARGEST: usize = 2 << 20;

/// How much of an oversized body is read and dropped, so that a client that writes everything
/// before it reads still gets the 413.
const LARGEST_DISCARDED: usize = 32 << 20;

/// Reads the body and charges its size to `memory`. The charge stays, to cover the parsed request.
pub async fn read(
    body: Body,
    time_limit: Duration,
    memory: &MemoryHold,
) -> Result<Vec<u8>, ApiError> {
    let collect = async {
        let (mut pieces, mut kept, mut size) = (body.into_data_stream(), Ok(Vec::new()), 0);
        while size <= LARGEST_DISCARDED
            && let Some(piece) = pieces.next().await
        {
            let piece = piece.map_err(error::broken_body)?;
            size += piece.len();
            let add = |mut bytes: Vec<u8>| {
                bytes.extend_from_slice(&piece);
                memory.resize(|_| bytes.len())?;
                Ok(bytes)
            };
            kept = if size > LARGEST { Err(error::too_large(LARGEST)) } else { kept.and_then(add) };
            if kept.is_err() {
                memory.resize(|_| 0)?;
            }
        }
        kept
    };
    let late = |_| Err(error::too_slow(time_limit));
    tokio::time::timeout(time_limit, collect).await.unwrap_or_else(late)
}

/// Refuses a form with attachments, and says whether the `body` is compressed. TypeSafe's SDK sends both.
pub fn check_form(headers: &HeaderMap, body: &[u8]) -> Result<bool, ApiError> {
    let is_form =
        headers.get(CONTENT_TYPE).is_some_and(|kind| kind.as_bytes().starts_with(b"multipart/"));
    if is_form && body.starts_with(b"--") {
        let message = "multipart bodies, such as those with images, are not supported: send JSON with only text";
        return Err(InferenceError::refused(None, "invalid_json", message).into());
    }
    Ok(headers
        .get(CONTENT_ENCODING)
        .is_some_and(|name| name.as_bytes().eq_ignore_ascii_case(b"zstd")))
}

/// Unpacks a zstd `body`, which has the same limit as any other, and charges the result to `memory`.
pub fn decompress(body: &[u8], memory: &MemoryHold) -> Result<Vec<u8>, ApiError> {
    let mut whole = Vec::new();
    let mut unpack = || {
        let mut decoder = zstd::Decoder::with_buffer(body)?;
        // HTTP's zstd has windows of up to 8 MiB.
        decoder.window_log_max(23)?;
        decoder.take(LARGEST as u64 + 1).read_to_end(&mut whole)
    };
    match unpack() {
        Ok(size) if size > LARGEST => Err(error::too_large(LARGEST)),
        Ok(size) => Ok(memory.resize(|_| size).map(|()| whole)?),
        Err(cause) => Err(InferenceError::refused(
            None,
            "invalid_json",
            format!("the body is not valid zstd: {cause}"),
        )
        .into()),
    }
}

/// Discards the body, then returns `refusal`. Closing with the body unread resets the connection, and the
/// client may then lose the response.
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
