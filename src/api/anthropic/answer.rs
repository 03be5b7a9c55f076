//! Spelling a reply as a message, or as the named events that build one.

use serde::Serialize;
use serde_json::json;
use serde_json::value::RawValue;
use utoipa::ToSchema;
use vllm_inferencer::{Event, Response, Result};

use super::error::details;
use crate::api::blocks::pack_reasoning;
use crate::api::dialect::{Heading, Usage, Writer};
use crate::api::error::ApiError;
use crate::api::frames::Frames;
use crate::api::items::Item;
use crate::api::reply::{ReplyItems, Step};

#[derive(Serialize, ToSchema)]
pub struct OutputMessage {
    /// A prefix, then the request's id in the log.
    id: String,
    r#type: &'static str,
    role: &'static str,
    model: String,
    system_fingerprint: String,
    content: Vec<ContentBlock>,
    #[serde(flatten)]
    #[schema(inline)]
    ending: Ending,
    usage: MessageUsage,
}

#[derive(Default, Serialize, ToSchema)]
struct Ending {
    /// Null only in a stream's `message_start`.
    stop_reason: Option<StopReason>,
    stop_sequence: Option<String>,
    /// For a sampled message: the seed with which the request gives it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<u64>,
}

#[derive(Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
enum StopReason {
    EndTurn,
    MaxTokens,
    ModelContextWindowExceeded,
    StopSequence,
    ToolUse,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
enum ContentBlock {
    Thinking {
        thinking: String,
        /// The thinking in base64.
        signature: String,
    },
    Text {
        text: String,
    },
    ToolUse {
        id: String,
        name: String,
        /// Empty if the call was cut.
        #[schema(value_type = Object)]
        input: Box<RawValue>,
    },
}

#[derive(Default, Serialize, ToSchema)]
struct MessageUsage {
    /// The Prompt's Tokens without those that the prefix cache supplied.
    input_tokens: usize,
    cache_read_input_tokens: usize,
    /// Always 0, since caching costs nothing.
    cache_creation_input_tokens: usize,
    /// Thinking and the end-of-text Token count.
    output_tokens: usize,
    #[schema(inline)]
    output_tokens_details: OutputDetails,
}

#[derive(Default, Serialize, ToSchema)]
struct OutputDetails {
    thinking_tokens: usize,
}

pub struct MessageWriter {
    pub(super) heading: Heading,
    pub(super) reply: ReplyItems,
    pub(super) shows_thinking: bool,
    /// The Tokens that the context has room for, if that is less than Max Tokens.
    pub(super) context_room: Option<usize>,
    /// Whether a stream has sent `message_start`.
    pub(super) has_started: bool,
}

impl MessageWriter {
    fn message(
        &self,
        content: Vec<ContentBlock>,
        ending: Ending,
        usage: MessageUsage,
    ) -> OutputMessage {
        let Heading { stamp, model, system_fingerprint } = &self.heading;
        OutputMessage {
            id: format!("msg_{}", stamp.request_id),
            r#type: "message",
            role: "assistant",
            model: model.clone(),
            system_fingerprint: system_fingerprint.clone(),
            content,
            ending,
            usage,
        }
    }

    /// The block of the item at `index`. A block that has just opened is not `filled`.
    fn block(&self, index: usize, filled: bool) -> Result<ContentBlock> {
        let item = &self.reply.items[index];
        let text = if filled { item.text() } else { "" };
        Ok(match item {
            Item::Reasoning { .. } => ContentBlock::Thinking {
                thinking: if self.shows_thinking { text } else { "" }.into(),
                signature: if filled { pack_reasoning(text) } else { String::new() },
            },
            Item::Call { id, name, .. } => {
                // The Model's own digits are kept, also beyond a double's.
                let input = if filled && !self.reply.is_cut(index) { text } else { "{}" };
                let input = RawValue::from_string(input.into())?;
                ContentBlock::ToolUse { id: id.clone(), name: name.clone(), input }
            }
            _ => ContentBlock::Text { text: text.into() },
        })
    }

    fn ending(&self, response: &Response) -> Ending {
        let stop_sequence = response.reply.stop_string.clone();
        let is_context_full =
            self.context_room.is_some_and(|room| response.tokens_generated >= room);
        let stop_reason = match response.reply.calls {
            _ if stop_sequence.is_some() => StopReason::StopSequence,
            _ if response.is_cut() && is_context_full => StopReason::ModelContextWindowExceeded,
            _ if response.is_cut() => StopReason::MaxTokens,
            0 => StopReason::EndTurn,
            _ => StopReason::ToolUse,
        };
        Ending { stop_reason: Some(stop_reason), stop_sequence, seed: response.seed }
    }

    fn usage(&self, response: &Response) -> MessageUsage {
        let Usage { input, output } = Usage::of(response, 0);
        MessageUsage {
            input_tokens: input - response.cached_tokens,
            cache_read_input_tokens: response.cached_tokens,
            cache_creation_input_tokens: 0,
            output_tokens: output,
            output_tokens_details: OutputDetails { thinking_tokens: self.reply.reasoning_tokens },
        }
    }

    fn spell(&self, step: Step, frames: &mut Frames) -> Result<()> {
        let delta = |frames: &mut Frames, index: usize, kind: &str, field: &str, text: &str| {
            let fields = json!({"index": index, "delta": {"type": kind, field: text}});
            frames.push_named("content_block_delta", fields)
        };
        match step {
            Step::Opened(index) => {
                let fields = json!({"index": index, "content_block": self.block(index, false)?});
                frames.push_named("content_block_start", fields)
            }
            Step::Grew(index, bytes) => match &self.reply.items[index] {
                // The client would take a long silence for a lost connection.
                Item::Reasoning { .. } if !self.shows_thinking => {
                    frames.push_named("ping", json!({}))
                }
                Item::Reasoning { text } => {
                    delta(frames, index, "thinking_delta", "thinking", &text[bytes])
                }
                Item::Call { arguments, .. } => {
                    delta(frames, index, "input_json_delta", "partial_json", &arguments[bytes])
                }
                item => delta(frames, index, "text_delta", "text", &item.text()[bytes]),
            },
            Step::Closed(index) => {
                if let Item::Reasoning { text } = &self.reply.items[index] {
                    delta(frames, index, "signature_delta", "signature", &pack_reasoning(text))?;
                }
                frames.push_named("content_block_stop", json!({"index": index}))
            }
        }
    }
}

impl Writer for MessageWriter {
    type Whole = OutputMessage;

    fn push(&mut self, _: usize, event: Event) -> bool {
        self.reply.push(event)
    }

    fn chunk(&mut self, _: usize) -> Result<Frames> {
        let mut frames = Frames::default();
        if !std::mem::replace(&mut self.has_started, true) {
            // `message_delta` says how many of these Tokens were cached.
            let usage =
                MessageUsage { input_tokens: self.reply.prompt_tokens, ..Default::default() };
            let message = self.message(Vec::new(), Ending::default(), usage);
            frames.push_named("message_start", json!({"message": message}))?;
        }
        self.reply.take_steps().into_iter().try_for_each(|step| self.spell(step, &mut frames))?;
        Ok(frames)
    }

    fn trailer(&mut self) -> Result<Frames> {
        let (response, mut frames) = (self.reply.response()?, Frames::default());
        let fields = json!({"delta": self.ending(response), "usage": self.usage(response)});
        frames.push_named("message_delta", fields)?;
        frames.push_named("message_stop", json!({}))?;
        Ok(frames)
    }

    fn failure(&mut self, error: &ApiError) -> Result<Frames> {
        let mut frames = Frames::default();
        frames.push_named("error", json!({"error": details(error)}))?;
        Ok(frames)
    }

    fn whole(self) -> Result<OutputMessage> {
        let response = self.reply.response()?;
        let content = (0..self.reply.items.len()).map(|index| self.block(index, true));
        Ok(self.message(
            content.collect::<Result<_>>()?,
            self.ending(response),
            self.usage(response),
        ))
    }
}
