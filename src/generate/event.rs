//! What a caller gets back.

use std::time::Duration;

use futures::StreamExt;
use futures::channel::mpsc;
use futures::executor::block_on;
use serde::{Deserialize, Serialize};
use utoipa::ToSchema;

use crate::error::{InferenceError, Result};
use crate::runtime::stopped;
use crate::text::ReplyPart;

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
    /// The generated Tokens. A stop string's Tokens are among them; a final end-of-text Token is not.
    pub token_ids: Vec<u32>,
    /// The Prompt's length in Tokens.
    pub prompt_tokens: usize,
    /// How many of the Prompt's Tokens the prefix cache supplied.
    pub cached_tokens: usize,
    /// Why the Generation ended.
    pub finish_reason: FinishReason,
    /// The natural logarithm of each generated Token's probability, if that was asked for.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub logprobs: Option<Vec<f32>>,
    /// The seed of the draws, with which the request gives this answer again. `None` for Greedy Sampling.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    /// What the completion says, and what ended it. This field is not serialised.
    #[serde(skip)]
    pub reply: Reply,
}

/// A completion as a reader takes it.
#[derive(Clone, Debug, Default, PartialEq, Deserialize, Serialize)]
#[non_exhaustive]
pub struct Reply {
    /// The completion without a chat's reasoning and tool calls.
    pub content: String,
    /// Whether a chat's reply had reasoning.
    pub has_reasoning: bool,
    /// How many tool calls began.
    pub calls: usize,
    /// Whether the reply ended inside a call, or before a call that was required.
    pub is_call_cut: bool,
    /// The end-of-text or stop Token that ended the Generation.
    pub end_token: Option<u32>,
    /// The stop string that ended the Generation.
    pub stop_string: Option<String>,
}

impl Response {
    /// Whether the Generation ended before the Model had finished.
    pub fn is_cut(&self) -> bool {
        self.finish_reason == FinishReason::Length || self.reply.is_call_cut
    }
}

/// Why a Generation ended.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[non_exhaustive]
pub enum FinishReason {
    /// The Generation reached Max Tokens or the end of the context, or a structured output was cut short.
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
    /// One Token, if [`scores`](crate::Request::scores) asked for logprobs. The event comes just
    /// before the text in which the Token starts, or at the end if that text is never sent.
    Logprob(TokenLogprob),
    /// Reasoning, content or a piece of a tool call. A part comes just before the [`Text`](Self::Text) that
    /// makes its meaning certain, or else before [`Done`](Self::Done).
    Part(ReplyPart),
    /// More of the completion, as the Model wrote it.
    #[non_exhaustive]
    Text {
        /// Never empty. The pieces add up to [`Response::completion`].
        text: String,
    },
    /// A sequence's last event.
    Done(Response),
    /// A generated Token, which may be an end-of-text one, if
    /// [`token_events`](crate::Request::token_events) asked for them. It comes before its text.
    #[non_exhaustive]
    Token {
        /// Its id.
        id: u32,
    },
    /// A question's whole answer, for a [`DecisionReader`](crate::DecisionReader).
    #[non_exhaustive]
    Labels {
        /// One for each of the question's labels.
        logits: Vec<f32>,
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
    /// The code point at which the Token starts in the echoed Prompt, if any, and the completion together.
    pub offset: usize,
}

/// What the Engine has just done for one sequence.
#[derive(Clone, Copy, Debug, PartialEq)]
#[non_exhaustive]
pub enum Progress {
    /// The sequence left the queue.
    #[non_exhaustive]
    Started {
        /// The time in the queue.
        waited: Duration,
        /// The sequence's number among its Prompt's continuations.
        choice: usize,
        /// The Prompt's length.
        prompt_tokens: usize,
        /// How many of the Prompt's Tokens the prefix cache supplied.
        cached_tokens: usize,
    },
    /// The sequence got a Token, which may be an end-of-text Token.
    #[non_exhaustive]
    Token {
        /// Whether this is the sequence's first Token.
        first: bool,
        /// The time since the previous Token, or for the first Token since the sequence was queued.
        after: Duration,
    },
    /// A pass verified drafts of the sequence's next Tokens.
    #[non_exhaustive]
    Drafts {
        /// How many Tokens were drafted.
        proposed: usize,
        /// How many were right.
        accepted: usize,
    },
    /// The sequence gave its place and its KV blocks to an older sequence or another tenant. It resumes when there is room.
    #[non_exhaustive]
    Preempted {},
}

pub(super) type Observer = Box<dyn Fn(Progress) + Send + Sync>;

/// A request that is waiting or running. Dropping the Generation cancels the request.
///
/// Each event comes with the index of its sequence. The events end once every sequence has had its
/// [`Event::Done`], or with an error. Iterate to block for events, or await [`next_event`](Self::next_event).
/// Asynchronous code must await: blocking inside a `futures` executor panics.
#[must_use = "dropping a Generation cancels it"]
pub struct Generation {
    events: mpsc::UnboundedReceiver<Result<(usize, Event)>>,
    /// Sequences whose last event has not been taken.
    unfinished: usize,
}

/// The engine thread's end of a [`Generation`]. Max Tokens bounds what the channel can hold, so a slow
/// reader never makes the engine wait.
#[derive(Clone)]
pub(super) struct EventSender(mpsc::UnboundedSender<Result<(usize, Event)>>);

impl EventSender {
    /// An error closes the channel, which cancels the request's other sequences.
    pub fn send(&self, index: usize, event: Result<Event>) {
        let is_error = event.is_err();
        let _ = self.0.unbounded_send(event.map(|event| (index, event)));
        if is_error {
            self.0.close_channel();
        }
    }

    /// Whether the caller has gone, or the request has failed.
    pub fn is_closed(&self) -> bool {
        self.0.is_closed()
    }
}

impl Generation {
    pub(super) fn channel(sequences: usize) -> (EventSender, Self) {
        let (sender, events) = mpsc::unbounded();
        (EventSender(sender), Self { events, unfinished: sequences })
    }

    /// The next event of any sequence, or `None` after the last.
    pub async fn next_event(&mut self) -> Option<Result<(usize, Event)>> {
        if self.unfinished == 0 {
            return None;
        }
        let next = self.events.next().await.unwrap_or_else(|| Err(stopped()));
        match next {
            Ok((_, Event::Done(_))) => self.unfinished -= 1,
            Ok(_) => {}
            Err(_) => self.unfinished = 0,
        }
        Some(next)
    }

    /// Waits for the response of the first sequence, and cancels any others.
    pub async fn response(mut self) -> Result<Response> {
        while let Some(next) = self.next_event().await {
            if let (0, Event::Done(response)) = next? {
                return Ok(response);
            }
        }
        Err(InferenceError::GenerationError("its last event was already taken".into()))
    }
}

impl Iterator for Generation {
    type Item = Result<(usize, Event)>;

    fn next(&mut self) -> Option<Self::Item> {
        block_on(self.next_event())
    }
}
