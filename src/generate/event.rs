//! What a caller gets back.

use std::future::poll_fn;
use std::sync::Arc;
use std::task::{Context, Poll, ready};
use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::executor::block_on;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{InferenceError, Result};

/// A finished Generation: the body of a `POST /generate` response.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize, ToSchema)]
#[non_exhaustive]
#[doc(alias = "RequestOutput")]
pub struct Response {
    /// The Prompt followed by the completion.
    pub text: String,
    /// The length of `token_ids`.
    pub tokens_generated: usize,
    /// Milliseconds from the request's arrival to its last Token.
    pub time_ms: u64,
    /// The generated text alone.
    pub completion: String,
    /// The generated Tokens. A stop string's are among them; a final end-of-text Token is not.
    pub token_ids: Vec<u32>,
    /// The Prompt's length in Tokens.
    pub prompt_tokens: usize,
    /// How many of the Prompt's Tokens the prefix cache supplied.
    pub cached_tokens: usize,
    /// Why it ended.
    pub finish_reason: FinishReason,
    /// The natural logarithm of each generated Token's probability, if that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<f32>>,
    /// The seed of its draws, with which the request gives this answer again. `None` for Greedy Sampling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// The end-of-text Token that ended it, if one did. It is not serialised.
    #[serde(skip)]
    pub end_token: Option<u32>,
}

/// Why a Generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// It reached Max Tokens or the end of the context, or a structured output was cut short.
    Length,
    /// The Model chose an end-of-text Token, wrote a stop string, or completed a structured output.
    Stop,
}

/// One step of a [`Generation`].
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub enum Event {
    /// The Prompt, before any of the completion, if [`echo`](crate::Request::echo) asked for it.
    #[non_exhaustive]
    Prompt {
        /// For a Prompt of Token ids, without a character that they leave unfinished.
        text: String,
    },
    /// One Token, if [`scores`](crate::Request::scores) asked for them. It comes just before the
    /// text in which it starts, or at the end if that is never sent.
    Logprob(TokenLogprob),
    /// More of the completion.
    #[non_exhaustive]
    Text {
        /// Never empty. The pieces add up to [`Response::completion`].
        text: String,
    },
    /// The last event.
    Done(Response),
    /// A generated Token, which may be an end-of-text one, if
    /// [`token_events`](crate::Request::token_events) asked for them. It comes before its text.
    #[non_exhaustive]
    Token {
        /// Its id.
        id: u32,
    },
}

/// One Token's place in the Model's own distribution, before any bias, penalty, temperature or filter.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct TokenLogprob {
    /// The Token.
    pub id: u32,
    /// The natural logarithm of its probability. `None` for the Prompt's first Token.
    pub logprob: Option<f32>,
    /// The likeliest Tokens at its position with their logprobs, best first.
    pub alternatives: Vec<(u32, f32)>,
    /// The code point at which it starts in the echoed Prompt, if any, and the completion together.
    pub offset: usize,
}

/// What the Engine has just done for one sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress {
    /// It left the queue.
    #[non_exhaustive]
    Started {
        /// How long it was there.
        waited: Duration,
        /// Which of its Prompt's continuations it is.
        choice: usize,
        /// The Prompt's length.
        prompt_tokens: usize,
        /// How many of those the prefix cache supplied.
        cached_tokens: usize,
    },
    /// It got a Token, which may be an end-of-text one.
    #[non_exhaustive]
    Token {
        /// Whether it is the first.
        first: bool,
        /// The time since the last one, or for the first since it was queued.
        after: Duration,
    },
    /// A pass verified guesses at its next Tokens.
    #[non_exhaustive]
    Drafts {
        /// How many.
        proposed: usize,
        /// How many were right.
        accepted: usize,
    },
    /// It gave its place and its KV blocks to an older sequence or another tenant, and will go on from where it was when there is room.
    #[non_exhaustive]
    Preempted {},
}

pub(super) type Observer = Arc<dyn Fn(Progress) + Send + Sync>;

pub(super) fn stopped() -> InferenceError {
    InferenceError::GenerationError("the Inference Engine has stopped: restart it".into())
}

/// A request that is waiting or running. Dropping it cancels the request.
///
/// Its events end with [`Event::Done`] or an error. Iterate to block for them, or await
/// [`next_event`](Self::next_event). Asynchronous code must await: blocking inside a `futures`
/// executor panics.
#[must_use = "dropping a Generation cancels it"]
pub struct Generation {
    /// `None` after the last event.
    events: Option<mpsc::UnboundedReceiver<Result<Event>>>,
}

/// The engine thread's end of a [`Generation`]. Max Tokens bounds what it can hold, so a slow
/// reader never makes the engine wait.
pub(super) type EventSender = mpsc::UnboundedSender<Result<Event>>;

impl Generation {
    pub(super) fn channel() -> (EventSender, Self) {
        let (sender, events) = mpsc::unbounded();
        (sender, Self { events: Some(events) })
    }

    /// The next event, or `None` after the last.
    pub async fn next_event(&mut self) -> Option<Result<Event>> {
        poll_fn(|context| self.poll_event(context)).await
    }

    pub(super) fn poll_event(&mut self, context: &mut Context) -> Poll<Option<Result<Event>>> {
        let Some(events) = &mut self.events else { return Poll::Ready(None) };
        let event = ready!(events.poll_next_unpin(context)).unwrap_or_else(|| Err(stopped()));
        if matches!(event, Ok(Event::Done(_)) | Err(_)) {
            self.events = None;
        }
        Poll::Ready(Some(event))
    }

    /// Waits for the end, skipping the text that comes before it.
    pub async fn response(mut self) -> Result<Response> {
        while let Some(event) = self.next_event().await {
            if let Event::Done(response) = event? {
                return Ok(response);
            }
        }
        Err(InferenceError::GenerationError("its last event was already taken".into()))
    }
}

impl Iterator for Generation {
    type Item = Result<Event>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(self.next_event())
    }
}
