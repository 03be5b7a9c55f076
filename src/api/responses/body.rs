//! The body of `POST /v1/responses`.

use std::collections::BTreeMap;

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use vllm_inferencer::{Chat, Engine, InferenceError, Prepared, Request, Result, ToolChoice};

use super::answer::{Echo, ReasoningDisplay};
use super::input::Input;
use super::writer::ResponseWriter;
use crate::api::blocks::{function_tool, placed, read_each, unsupported};
use crate::api::conversation::{self, with_effort, with_variables};
use crate::api::dialect::{Defaults, Dialect, Heading, Routing};
use crate::api::error::ApiError;
use crate::api::items::{Item, Role, chat_of};
use crate::api::json::{self, Rest};
use crate::api::options::{CommonOptions, refuse_other_dialects, thinking_budget};
use crate::api::reply::ReplyItems;
use crate::api::sampling::Given;
use crate::api::stored::{Entry, read_lines, write_lines};
use crate::api::structured::read_format;

const FORM_FIELD: &str = "text.format";
const LOGPROBS: &str = "message.output_text.logprobs";

/// Null means absent, and unknown fields are ignored. Sampling is the checkpoint's by default, or else at temperature 1.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"input": "Name a colour."})))]
pub struct ResponsesBody {
    input: Option<Input>,
    /// A system message before the whole conversation. The next response does not inherit it.
    instructions: Option<String>,
    /// A stored response, whose input and output come before `input`.
    previous_response_id: Option<String>,
    /// Whether to keep the response, as by default.
    store: Option<bool>,
    /// Up to 512 of `{"type": "function", "name", "description", "parameters", "strict"}`.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Value>>,
    /// `none`, `auto`, `required`, `{"type": "function", "name"}` or `{"type": "allowed_tools", "mode", "tools"}`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    #[schema(inline)]
    text: Option<TextOptions>,
    #[schema(inline)]
    reasoning: Option<ReasoningOptions>,
    /// A ceiling, which reasoning counts against. By default the reply may go on until the context is full.
    #[schema(minimum = 1)]
    max_output_tokens: Option<usize>,
    /// The most Tokens of reasoning, after which `</think>` is forced. -1 means no limit.
    #[schema(minimum = -1)]
    thinking_token_budget: Option<i64>,
    /// With `reasoning.encrypted_content`, a reasoning item also has its text in that field.
    include: Option<Vec<String>>,
    /// Returned as it is.
    metadata: Option<BTreeMap<String, String>>,
    /// Variables for the chat template, such as Qwen3's `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Rest>,
    #[serde(flatten)]
    options: CommonOptions,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
    /// What the store has for each of the [`references`](Self::references).
    #[serde(skip)]
    stored: Vec<Vec<u8>>,
}

#[derive(Default, Deserialize, ToSchema)]
struct TextOptions {
    /// `{"type": "text"}`, `{"type": "json_object"}` or `{"type": "json_schema", "name", "schema"}`.
    #[schema(value_type = Option<Object>)]
    format: Option<Rest>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

#[derive(Default, Deserialize, ToSchema)]
struct ReasoningOptions {
    /// As the chat route's `reasoning_effort`.
    #[schema(examples("low"))]
    effort: Option<String>,
    /// With any value, the whole reasoning is given as its item's `summary`, and not as its `content`.
    summary: Option<String>,
    /// The older name of `summary`.
    generate_summary: Option<String>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl ResponsesBody {
    /// The entries of the store that the body refers to.
    pub fn references(&self) -> Vec<Entry> {
        let items = self.input.iter().flat_map(Input::references).map(|id| Entry::Item(id.into()));
        self.previous_response_id
            .clone()
            .map(Entry::Conversation)
            .into_iter()
            .chain(items)
            .collect()
    }

    /// Takes the `stored` bytes of each of the [`references`](Self::references), and whether the server
    /// `can_store` responses.
    pub fn supply(&mut self, stored: Vec<Vec<u8>>, can_store: bool) {
        (self.stored, self.store) = (stored, Some(can_store && self.store != Some(false)));
    }

    fn refuse_unsupported(&self) -> Result<()> {
        let neutral = json!({
            "background": [false], "background_options": [], "conversation": [], "prompt": [],
            "context_management": [[]], "moderation": [], "personality": [], "top_logprobs": [0],
            "truncation": ["disabled", "auto"],
        });
        json::refuse_unsupported(&self.rest, &neutral, |name| match name {
            "background" | "background_options" => "wait for the answer, or stream it",
            "conversation" => "use previous_response_id",
            "top_logprobs" => "use /v1/chat/completions",
            _ => "leave it out",
        })?;
        refuse_other_dialects(&self.rest)?;
        let caching = self.rest.get("prompt_cache_options").and_then(Value::as_object);
        let nested = [
            ("text", self.text.as_ref().map(|text| &text.rest), json!({"verbosity": ["medium"]})),
            (
                "reasoning",
                self.reasoning.as_ref().map(|reasoning| &reasoning.rest),
                json!({"context": ["auto"], "mode": ["standard"], "experimental": [], "max_tokens": []}),
            ),
            ("prompt_cache_options", caching, json!({"prewarm": [false]})),
        ];
        json::refuse_nested(nested)?;
        match self.includes(LOGPROBS) {
            true => Err(placed(unsupported(LOGPROBS, "use /v1/chat/completions"), "include", "")),
            false => Ok(()),
        }
    }

    fn includes(&self, name: &str) -> bool {
        self.include.iter().flatten().any(|included| included == name)
    }

    /// The previous response's conversation, and then the input.
    fn take_items(&mut self) -> Result<Vec<Item>> {
        let mut stored = std::mem::take(&mut self.stored).into_iter();
        let (mut items, input) = match self.previous_response_id {
            Some(_) => (read_lines(&stored.next().unwrap_or_default())?, self.input.take()),
            None => (Vec::new(), Some(json::required("input", self.input.take())?)),
        };
        items.extend(input.map(|input| input.read(stored)).transpose()?.into_iter().flatten());
        Ok(items)
    }

    fn chat(&mut self, items: Vec<Item>) -> Result<Chat> {
        let instructions = self.instructions.clone().filter(|text| !text.is_empty());
        let system = instructions.map(|text| Item::Message { role: Role::System, text });
        let tool = |tool| function_tool(tool, "function", "parameters");
        let chat = chat_of(system.into_iter().chain(items), "input")?
            .tools(read_each("tools", self.tools.iter().flatten(), tool)?)
            .given(self.tool_choice.as_ref().map(tool_choice).transpose()?, Chat::tool_choice)
            .given(self.parallel_tool_calls, Chat::parallel_tool_calls);
        let effort = self.reasoning.as_ref().and_then(|reasoning| reasoning.effort.clone());
        Ok(with_variables(
            with_effort(chat, "reasoning.effort", effort)?,
            self.chat_template_kwargs.take(),
        ))
    }
}

fn tool_choice(choice: &Value) -> Result<ToolChoice> {
    match (choice["type"].as_str(), choice["name"].as_str()) {
        (Some("function"), Some(name)) => Ok(ToolChoice::Named(name.into())),
        (Some(other), _) if other != "allowed_tools" && other != "function" => {
            let problem = unsupported(&format!("the type \"{other:.60}\""), "choose a function");
            Err(placed(problem, "tool_choice", ""))
        }
        _ => conversation::tool_choice(choice.clone()).map_err(|_| {
            let message = r#"tool_choice must be none, auto, required, {"type": "function", "name": ...} or {"type": "allowed_tools", "mode": "auto" or "required", "tools": [{"type": "function", "name": ...}]}"#;
            InferenceError::invalid("tool_choice", message)
        }),
    }
}

impl Dialect for ResponsesBody {
    type Writer = ResponseWriter;

    fn routing(&self) -> Routing<'_> {
        self.options.routing(FORM_FIELD)
    }

    fn prepare(
        mut self,
        engine: &Engine,
        defaults: &Defaults,
        heading: Heading,
    ) -> Result<(Prepared, ResponseWriter), ApiError> {
        self.refuse_unsupported()?;
        let (items, store) = (self.take_items()?, self.store != Some(false));
        let mut conversation = store.then(Vec::new);
        if let Some(lines) = &mut conversation {
            write_lines(lines, &items)?;
        }
        let chat = self.chat(items)?;
        let format = self.text.take().unwrap_or_default().format;
        let form = format.as_ref().map(|format| read_format(format, FORM_FIELD));
        let request =
            (self.options.request(form.transpose()?.flatten(), FORM_FIELD, engine, defaults)?)
                .ceiling(self.max_output_tokens.or(defaults.max_tokens))
                .given(
                    thinking_budget(self.thinking_token_budget)?,
                    Request::thinking_token_budget,
                );
        let (prepared, reply) = ReplyItems::prepare(engine, request, chat, &heading.stamp)
            .map_err(|error| {
                let error = ApiError::from(error).renaming("max_tokens", "max_output_tokens");
                error.renaming("prompt", "input").renaming("messages", "input")
            })?;

        let ReasoningOptions { effort, summary, generate_summary, .. } =
            self.reasoning.take().unwrap_or_default();
        let summary = summary.or(generate_summary);
        let display = ReasoningDisplay {
            is_summary: summary.is_some(),
            is_packed: self.includes("reasoning.encrypted_content"),
        };
        let format = format.map_or(json!({"type": "text"}), Value::Object);
        let echo = Echo {
            instructions: self.instructions,
            previous_response_id: self.previous_response_id,
            store,
            tools: json::compact(&self.tools.unwrap_or_default())?,
            tool_choice: json::compact(&self.tool_choice.unwrap_or("auto".into()))?,
            parallel_tool_calls: self.parallel_tool_calls != Some(false),
            text: json::compact(&BTreeMap::from([("format", format)]))?,
            reasoning: json::compact(&json!({"effort": effort, "summary": summary}))?,
            max_output_tokens: self.max_output_tokens,
            temperature: self.options.sampling.temperature,
            top_p: self.options.sampling.top_p,
            metadata: json::compact(&self.metadata.unwrap_or_default())?,
        };
        Ok((prepared, ResponseWriter::new(heading, echo, display, reply, conversation)?))
    }
}
