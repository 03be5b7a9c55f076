//! The body of `POST /v1/messages` and of its `count_tokens`.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use vllm_inferencer::{
    Chat, Engine, InferenceError, Prepared, Request, Result, StructuredOutput, ToolChoice,
};

use super::answer::MessageWriter;
use super::messages::{InputMessage, items_of};
use crate::api::blocks::{function_tool, placed, read_each, text_of};
use crate::api::conversation::{with_effort, with_variables};
use crate::api::dialect::{Defaults, Dialect, Heading, Routing};
use crate::api::error::ApiError;
use crate::api::items::{Item, Role, chat_of};
use crate::api::json::{self, Rest};
use crate::api::options::{CommonOptions, refuse_other_dialects};
use crate::api::reply::ReplyItems;
use crate::api::sampling::Given;
use crate::api::structured::{one_form, read_format};

const FORM_FIELD: &str = "output_config.format";

/// Null means absent, and unknown fields are ignored. Sampling is the checkpoint's by default, or else at temperature 1.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"max_tokens": 100, "messages": [{"role": "user", "content": "Name a colour."}]})))]
pub struct MessagesBody {
    /// If the last message is the assistant's, the reply continues its text.
    #[schema(value_type = Vec<InputMessage>, required, min_items = 1)]
    messages: Option<Vec<InputMessage>>,
    /// A string, or text blocks.
    system: Option<Value>,
    /// A ceiling, which thinking counts against. By default the reply may go on until the context is full.
    #[schema(minimum = 1)]
    max_tokens: Option<usize>,
    stop_sequences: Option<Vec<String>>,
    /// Up to 512 of `{"name", "description", "input_schema", "strict"}`.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    #[schema(inline)]
    tool_choice: Option<ChosenTool>,
    /// By default the chat template decides whether the Model thinks.
    #[schema(inline)]
    thinking: Option<Thinking>,
    #[schema(inline)]
    output_config: Option<OutputConfig>,
    /// The older name of `output_config.format`.
    #[schema(value_type = Option<Object>)]
    output_format: Option<Rest>,
    /// Variables for the chat template.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Rest>,
    #[serde(flatten)]
    pub options: CommonOptions,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

#[derive(Deserialize, ToSchema)]
struct ChosenTool {
    /// `auto`, `any`, `none`, or `tool` with a `name`.
    #[schema(examples("auto"))]
    r#type: String,
    name: Option<String>,
    disable_parallel_tool_use: Option<bool>,
}

#[derive(Deserialize, ToSchema)]
struct Thinking {
    /// `enabled`, `adaptive` or `disabled`, which sets the template's `enable_thinking`.
    #[schema(examples("disabled"))]
    r#type: String,
    /// The most Tokens of thinking, after which `</think>` is forced.
    budget_tokens: Option<usize>,
    /// With `omitted`, a thinking block has its text only in its `signature`.
    display: Option<String>,
}

#[derive(Deserialize, ToSchema)]
struct OutputConfig {
    /// `{"type": "json_schema", "schema"}`.
    #[schema(value_type = Option<Object>)]
    format: Option<Rest>,
    /// As the chat route's `reasoning_effort`.
    #[schema(examples("low"))]
    effort: Option<String>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl ChosenTool {
    fn apply(self, chat: Chat) -> Result<Chat> {
        let choice = match (&*self.r#type, self.name) {
            ("auto", _) => ToolChoice::Auto,
            ("any", _) => ToolChoice::Required,
            ("none", _) => ToolChoice::None,
            ("tool", Some(name)) => ToolChoice::Named(name),
            _ => {
                let message =
                    "tool_choice must have the type auto, any or none, or the type tool and a name";
                return Err(InferenceError::invalid("tool_choice", message));
            }
        };
        Ok(chat
            .tool_choice(choice)
            .parallel_tool_calls(self.disable_parallel_tool_use != Some(true)))
    }
}

impl Thinking {
    fn apply(&self, chat: Chat) -> Result<Chat> {
        match &*self.r#type {
            "enabled" | "adaptive" => Ok(chat.variable("enable_thinking", true)),
            "disabled" => Ok(chat.variable("enable_thinking", false)),
            other => {
                let message = format!(
                    "thinking.type must be enabled, adaptive or disabled, not \"{other:.60}\""
                );
                Err(InferenceError::invalid("thinking.type", message))
            }
        }
    }
}

impl MessagesBody {
    fn refuse_unsupported(&self) -> Result<()> {
        let keeping_all = json!({"edits": [{"type": "clear_thinking_20251015", "keep": "all"}]});
        let neutral = json!({
            "container": [], "mcp_servers": [[]], "compaction": [], "thread": [], "resumption": [],
            "context_management": [{}, {"edits": []}, keeping_all],
        });
        json::refuse_unsupported(&self.rest, &neutral, |_| "leave it out")?;
        refuse_other_dialects(&self.rest)?;
        let config = self.output_config.as_ref().map(|config| &config.rest);
        json::refuse_nested([("output_config", config, json!({"task_budget": []}))])
    }

    fn take_form(&mut self) -> Result<Option<StructuredOutput>> {
        let newer = self.output_config.as_mut().and_then(|config| config.format.take());
        match (newer, self.output_format.take()) {
            (Some(_), Some(_)) => {
                let message = "output_format and output_config.format are both given: drop one";
                Err(InferenceError::invalid("output_format", message))
            }
            (newer, older) => {
                newer.or(older).map_or(Ok(None), |format| read_format(&format, FORM_FIELD))
            }
        }
    }

    /// Takes all that shapes the Prompt out of the body.
    pub fn take_prompt(&mut self) -> Result<(Chat, Option<StructuredOutput>)> {
        let (chat, own) = (self.take_chat()?, self.take_form()?);
        Ok((chat, one_form(own, FORM_FIELD, self.options.structured_outputs.as_ref())?))
    }

    fn take_chat(&mut self) -> Result<Chat> {
        self.refuse_unsupported()?;
        let system = self.system.as_ref().map(text_of).transpose();
        let system =
            system.map_err(|error| placed(error, "system", ""))?.filter(|text| !text.is_empty());
        let messages = json::required("messages", self.messages.take())?;
        let mut items = items_of(messages)?;
        // An empty last message of the assistant's leaves nothing to continue.
        items.pop_if(
            |last| matches!(last, Item::Message { role: Role::Assistant, text } if text.is_empty()),
        );
        let continues = match items.last() {
            Some(Item::Message { role, .. }) => *role == Role::Assistant,
            Some(Item::Output { .. }) => false,
            Some(Item::Call { .. } | Item::Reasoning { .. }) => {
                let message = "messages ends with the assistant's tool_use or thinking, which cannot be \
                               continued: add the user's next message, with any tool_result";
                return Err(InferenceError::invalid("messages", message));
            }
            None => {
                return Err(InferenceError::invalid(
                    "messages",
                    "messages is empty: give at least one",
                ));
            }
        };
        let system = system.map(|text| Item::Message { role: Role::System, text });
        let tool = |tool| function_tool(tool, "custom", "input_schema");
        let chat = chat_of(system.into_iter().chain(items), "messages")?
            .continue_final_message(continues)
            .tools(read_each("tools", self.tools.iter().flatten(), tool)?);
        let effort = self.output_config.as_mut().and_then(|config| config.effort.take());
        let mut chat = with_effort(chat, "output_config.effort", effort)?;
        if let Some(choice) = self.tool_choice.take() {
            chat = choice.apply(chat)?;
        }
        if let Some(thinking) = &self.thinking {
            chat = thinking.apply(chat)?;
        }
        Ok(with_variables(chat, self.chat_template_kwargs.take()))
    }
}

impl Dialect for MessagesBody {
    type Writer = MessageWriter;

    fn routing(&self) -> Routing<'_> {
        self.options.routing(FORM_FIELD)
    }

    fn prepare(
        mut self,
        engine: &Engine,
        defaults: &Defaults,
        heading: Heading,
    ) -> Result<(Prepared, MessageWriter), ApiError> {
        let chat = self.take_chat()?;
        let form = self.take_form()?;
        if let Some(stops) = self.stop_sequences {
            self.options.sampling.stop.get_or_insert_default().extend(stops);
        }
        let (thinking, max_tokens) =
            (self.thinking.as_ref(), self.max_tokens.or(defaults.max_tokens));
        let request =
            (self.options.request(form, FORM_FIELD, engine, defaults)?).ceiling(max_tokens).given(
                thinking.and_then(|thinking| thinking.budget_tokens),
                Request::thinking_token_budget,
            );
        let (prepared, reply) = ReplyItems::prepare(engine, request, chat, &heading.stamp)
            .map_err(|error| {
                ApiError::from(error)
                    .renaming("prompt", "messages")
                    .renaming("stop", "stop_sequences")
            })?;
        let room = engine.max_sequence_length().saturating_sub(reply.prompt_tokens);
        let writer = MessageWriter {
            heading,
            reply,
            shows_thinking: thinking.and_then(|thinking| thinking.display.as_deref())
                != Some("omitted"),
            context_room: Some(room).filter(|&room| max_tokens.is_none_or(|most| room < most)),
            has_started: false,
        };
        Ok((prepared, writer))
    }
}
