//! The response object and its output items.

use serde::Serialize;
use serde_json::Value;
use serde_json::value::RawValue;
use utoipa::ToSchema;

use crate::api::blocks::pack_reasoning;
use crate::api::dialect::Usage;
use crate::api::items::Item;

#[derive(Serialize, ToSchema)]
pub struct ResponseObject {
    pub id: String,
    pub object: &'static str,
    /// Seconds since 1970.
    pub created_at: u64,
    pub status: Status,
    pub model: String,
    pub system_fingerprint: String,
    /// For a sampled response: the seed with which the request gives it again.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub seed: Option<u64>,
    pub output: Vec<OutputItem>,
    /// `{"reason": "max_output_tokens"}` if the reply was cut.
    #[schema(value_type = Option<Object>)]
    pub incomplete_details: Option<Value>,
    /// Only in a stream's `response.failed`.
    #[schema(value_type = Option<Object>)]
    pub error: Option<Value>,
    pub usage: Option<ResponseUsage>,
    #[serde(flatten)]
    pub echo: Echo,
}

/// The request's settings, as a response repeats them.
// Kept as JSON text, since the memory bound counts that text's length.
#[derive(Serialize, ToSchema)]
#[schema(as = ResponseSettings)]
pub struct Echo {
    pub instructions: Option<String>,
    pub previous_response_id: Option<String>,
    /// False too if the server keeps no responses.
    pub store: bool,
    #[schema(value_type = Vec<Object>)]
    pub tools: Box<RawValue>,
    #[schema(value_type = Value)]
    pub tool_choice: Box<RawValue>,
    pub parallel_tool_calls: bool,
    #[schema(value_type = Object)]
    pub text: Box<RawValue>,
    #[schema(value_type = Object)]
    pub reasoning: Box<RawValue>,
    pub max_output_tokens: Option<usize>,
    pub temperature: Option<f64>,
    pub top_p: Option<f64>,
    #[schema(value_type = Object)]
    pub metadata: Box<RawValue>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
#[schema(as = ResponseStatus)]
pub enum Status {
    InProgress,
    Completed,
    Incomplete,
    Failed,
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum OutputItem {
    Reasoning {
        id: String,
        status: Status,
        summary: Vec<OutputPart>,
        content: Vec<OutputPart>,
        /// The reasoning in base64, if `include` asks for it.
        #[serde(skip_serializing_if = "Option::is_none")]
        encrypted_content: Option<String>,
    },
    Message {
        id: String,
        status: Status,
        role: &'static str,
        content: Vec<OutputPart>,
    },
    FunctionCall {
        id: String,
        status: Status,
        call_id: String,
        name: String,
        /// A JSON object, unless the call is `incomplete`.
        arguments: String,
    },
}

#[derive(Serialize, ToSchema)]
#[serde(tag = "type")]
pub enum OutputPart {
    #[serde(rename = "output_text")]
    Output {
        text: String,
        /// Always empty.
        #[schema(value_type = Vec<Object>)]
        annotations: [(); 0],
    },
    #[serde(rename = "reasoning_text")]
    Reasoning { text: String },
    #[serde(rename = "summary_text")]
    Summary { text: String },
}

/// Where a reasoning item has its text.
#[derive(Clone, Copy)]
pub struct ReasoningDisplay {
    /// In `summary` and not in `content`.
    pub is_summary: bool,
    /// In `encrypted_content` too.
    pub is_packed: bool,
}

impl ReasoningDisplay {
    /// The part of the `item` that has this `text`. A call has no parts.
    pub fn part(self, item: &Item, text: &str) -> Option<OutputPart> {
        let text = text.to_owned();
        match item {
            Item::Call { .. } => None,
            Item::Reasoning { .. } if self.is_summary => Some(OutputPart::Summary { text }),
            Item::Reasoning { .. } => Some(OutputPart::Reasoning { text }),
            _ => Some(OutputPart::Output { text, annotations: [] }),
        }
    }

    /// The `item` in a response's output. While the item is in progress, its text is left out.
    pub fn item(self, item: &Item, id: String, status: Status) -> OutputItem {
        let text = Some(item.text()).filter(|_| !matches!(status, Status::InProgress));
        let parts = Vec::from_iter(text.and_then(|text| self.part(item, text)));
        match item {
            Item::Call { id: call_id, name, .. } => {
                let (call_id, name, arguments) =
                    (call_id.clone(), name.clone(), text.unwrap_or_default().into());
                OutputItem::FunctionCall { id, status, call_id, name, arguments }
            }
            Item::Reasoning { .. } => {
                let (summary, content) =
                    if self.is_summary { (parts, Vec::new()) } else { (Vec::new(), parts) };
                let encrypted_content = text.filter(|_| self.is_packed).map(pack_reasoning);
                OutputItem::Reasoning { id, status, summary, content, encrypted_content }
            }
            _ => OutputItem::Message { id, status, role: "assistant", content: parts },
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct ResponseUsage {
    input_tokens: usize,
    #[schema(inline)]
    input_tokens_details: InputDetails,
    /// Reasoning and the end-of-text Token count.
    output_tokens: usize,
    #[schema(inline)]
    output_tokens_details: OutputDetails,
    total_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct InputDetails {
    /// How many Prompt Tokens the prefix cache supplied.
    cached_tokens: usize,
    /// Always 0, since caching costs nothing.
    cache_write_tokens: usize,
}

#[derive(Serialize, ToSchema)]
struct OutputDetails {
    reasoning_tokens: usize,
}

impl ResponseUsage {
    pub fn new(usage: Usage, cached_tokens: usize, reasoning_tokens: usize) -> Self {
        Self {
            input_tokens: usage.input,
            input_tokens_details: InputDetails { cached_tokens, cache_write_tokens: 0 },
            output_tokens: usage.output,
            output_tokens_details: OutputDetails { reasoning_tokens },
            total_tokens: usage.total(),
        }
    }
}
