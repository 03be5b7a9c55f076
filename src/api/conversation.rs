//! The fields of a body that make a Prompt out of messages.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use vllm_inferencer::{Chat, InferenceError, Result, ToolChoice};

use crate::api::json::{self, Rest};
use crate::api::sampling::Given;

const EFFORTS: [&str; 7] = ["none", "minimal", "low", "medium", "high", "xhigh", "max"];

#[derive(Deserialize, ToSchema)]
pub struct Conversation {
    #[schema(min_items = 1)]
    pub messages: Option<Vec<Message>>,
    /// Up to 512 of `{"type": "function", "function": {"name", "description", "parameters"}}`.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Rest>>,
    /// `none`, `auto`, `required`, `{"type": "function", "function": {"name"}}`, or
    /// `{"type": "allowed_tools", "allowed_tools": {"mode", "tools"}}`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    /// For chat templates that cite documents.
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<Rest>>,
    /// Variables for the chat template, such as Qwen3's `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Rest>,
    /// A variable for the chat template. It also sets `enable_thinking`, to false only for `none`.
    #[schema(examples("low"))]
    reasoning_effort: Option<String>,
    /// Whether the Prompt ends by opening the assistant's message.
    add_generation_prompt: Option<bool>,
    /// Go on with the last message instead of answering it.
    continue_final_message: Option<bool>,
}

/// The template gets any other field as it is.
#[derive(Deserialize, ToSchema)]
pub struct Message {
    /// `system`, `developer`, `user`, `assistant` or `tool`.
    #[schema(examples("user"))]
    role: String,
    content: Option<Content>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Content {
    Text(String),
    /// Joined with newlines.
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// Only `text` is supported.
    #[schema(examples("text"))]
    r#type: String,
    text: Option<String>,
}

impl Message {
    /// The message's fields as a template wants them, or what is wrong with them.
    fn read(self) -> Result<Rest, String> {
        let Self { role, content, mut rest } = self;
        rest.retain(|_, value| !value.is_null() && *value != Value::Array(Vec::new()));
        if let Some(name) =
            ["function_call", "audio"].into_iter().find(|&name| rest.contains_key(name))
        {
            return Err(format!("has {name}, which is not supported: leave it out"));
        }
        let role = match role.as_str() {
            "system" | "user" | "assistant" | "tool" => role,
            "developer" => "system".into(),
            role => {
                return Err(format!(
                    "has the role \"{role:.60}\", which is not supported: use system, user, assistant or tool"
                ));
            }
        };
        let text_of = |part: ContentPart| match part.r#type.as_str() {
            "text" => part.text.ok_or_else(|| "has a text part with no text".to_owned()),
            kind => Err(format!(
                "has a part of type \"{kind:.60}\", which is not supported: send only text"
            )),
        };
        let texts: Vec<_> = match content {
            Some(Content::Text(text)) => vec![text],
            Some(Content::Parts(parts)) => {
                parts.into_iter().map(text_of).collect::<Result<_, _>>()?
            }
            None if role == "assistant" || role == "tool" => Vec::new(),
            None => return Err("has no content".into()),
        };
        if let Some(calls) = rest.get_mut("tool_calls") {
            let calls = calls.as_array_mut().ok_or("has tool_calls that are not an array")?;
            calls.iter_mut().try_for_each(read_call)?;
        }
        let own = [("role".into(), role.into()), ("content".into(), texts.join("\n").into())];
        Ok(own.into_iter().chain(rest).collect())
    }
}

/// OpenAI sends the arguments as a string, and templates want the object.
fn read_call(call: &mut Value) -> Result<(), String> {
    let function = call.get_mut("function").filter(|function| function["name"].is_string());
    let arguments =
        &mut function.ok_or("has one of tool_calls with no function.name")?["arguments"];
    *arguments = match &*arguments {
        Value::Object(_) => return Ok(()),
        Value::Null => Rest::new().into(),
        Value::String(text) => parse_arguments(text),
        other => other.clone(),
    };
    arguments
        .as_object()
        .map(drop)
        .ok_or("has one of tool_calls whose arguments are not a JSON object".into())
}

/// A call's arguments as a template wants them. A call that Max Tokens cut comes back as it was sent.
pub fn parse_arguments(text: &str) -> Value {
    match text.trim().is_empty() {
        true => Rest::new().into(),
        false => serde_json::from_str(text).unwrap_or_else(|_| json!({"unparsed": text})),
    }
}

/// Passes the `effort` in the body's `field` to the template.
pub fn with_effort(chat: Chat, field: &str, effort: Option<String>) -> Result<Chat> {
    match effort {
        Some(effort) if EFFORTS.contains(&effort.as_str()) => Ok(chat
            .variable("enable_thinking", effort != "none")
            .variable("reasoning_effort", effort)),
        Some(effort) => {
            let message =
                format!("{field} must be one of {}, not \"{effort:.60}\"", EFFORTS.join(", "));
            Err(InferenceError::invalid(field, message))
        }
        None => Ok(chat),
    }
}

/// Passes a body's `chat_template_kwargs` to the template.
pub fn with_variables(chat: Chat, variables: Option<Rest>) -> Chat {
    variables.into_iter().flatten().fold(chat, |chat, (name, value)| chat.variable(name, value))
}

pub fn tool_choice(choice: Value) -> Result<ToolChoice> {
    Ok(match (choice.as_str(), choice["type"].as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), ..) => ToolChoice::Auto,
        (Some("none"), ..) => ToolChoice::None,
        (Some("required"), ..) => ToolChoice::Required,
        (_, Some("function"), Some(name)) => ToolChoice::Named(name.into()),
        (_, Some("allowed_tools"), _) => allowed_tools(choice.get("allowed_tools").unwrap_or(&choice)).ok_or_else(|| {
            let message = r#"tool_choice's allowed_tools must be {"mode": "auto" or "required", "tools": [{"type": "function", "function": {"name": ...}}]}"#;
            InferenceError::invalid("tool_choice", message)
        })?,
        _ => {
            let message = r#"tool_choice must be none, auto, required, {"type": "function", "function": {"name": ...}} or of the type allowed_tools"#;
            return Err(InferenceError::invalid("tool_choice", message));
        }
    })
}

fn allowed_tools(fields: &Value) -> Option<ToolChoice> {
    let name =
        |tool: &Value| Some(tool.get("function").unwrap_or(tool)["name"].as_str()?.to_owned());
    let names = fields["tools"].as_array()?.iter().map(name).collect::<Option<_>>()?;
    let mode = fields["mode"].as_str().filter(|mode| ["auto", "required"].contains(mode))?;
    Some(ToolChoice::Allowed { names, is_required: mode == "required" })
}

impl Conversation {
    pub fn into_chat(self) -> Result<Chat> {
        let objects = |list: Option<Vec<Rest>>| list.into_iter().flatten().map(Value::Object);
        let mut chat = Chat::new()
            .tools(objects(self.tools))
            .documents(objects(self.documents))
            .given(self.tool_choice.map(tool_choice).transpose()?, Chat::tool_choice)
            .given(self.parallel_tool_calls, Chat::parallel_tool_calls)
            .given(self.add_generation_prompt, Chat::add_generation_prompt)
            .given(self.continue_final_message, Chat::continue_final_message);
        chat = with_effort(chat, "reasoning_effort", self.reasoning_effort)?;
        chat = with_variables(chat, self.chat_template_kwargs);
        for (index, message) in json::required("messages", self.messages)?.into_iter().enumerate() {
            let refusal = |problem| {
                InferenceError::invalid("messages", format!("messages[{index}] {problem}"))
            };
            chat = chat.message_with(message.read().map_err(refusal)?);
        }
        Ok(chat)
    }
}
