//! The fields of a body that make a Prompt out of messages.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use vllm_inferencer::{Chat, InferenceError, Result, ToolChoice};

use crate::api::json::{self, Rest};
use crate::api::sampling::Given;

#[derive(Deserialize, ToSchema)]
pub struct Conversation {
    #[schema(min_items = 1)]
    pub messages: Option<Vec<Message>>,
    /// Up to 512 of `{"type": "function", "function": {"name", "description", "parameters"}}`.
    #[schema(value_type = Option<Vec<Object>>)]
    tools: Option<Vec<Rest>>,
    /// `none`, `auto`, `required`, or `{"type": "function", "function": {"name"}}`.
    tool_choice: Option<Value>,
    parallel_tool_calls: Option<bool>,
    /// For templates that cite them.
    #[schema(value_type = Option<Vec<Object>>)]
    documents: Option<Vec<Rest>>,
    /// Variables for the chat template, such as Qwen3's `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Rest>,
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
    /// Its fields as a template wants them, or what is wrong with them.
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
            calls
                .as_array_mut()
                .ok_or("has tool_calls that are not an array")?
                .iter_mut()
                .try_for_each(read_call)?;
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
        Value::String(text) if text.trim().is_empty() => Rest::new().into(),
        other => serde_json::from_str::<Rest>(other.as_str().unwrap_or_default())
            .map_err(|error| {
                format!("has one of tool_calls whose arguments are not a JSON object ({error})")
            })?
            .into(),
    };
    Ok(())
}

fn tool_choice(choice: Value) -> Result<ToolChoice> {
    Ok(match (choice.as_str(), choice["type"].as_str(), choice["function"]["name"].as_str()) {
        (Some("auto"), ..) => ToolChoice::Auto,
        (Some("none"), ..) => ToolChoice::None,
        (Some("required"), ..) => ToolChoice::Required,
        (_, Some("function"), Some(name)) => ToolChoice::Named(name.into()),
        _ => {
            let message = r#"tool_choice must be none, auto, required or {"type": "function", "function": {"name": ...}}"#;
            return Err(InferenceError::invalid("tool_choice", message));
        }
    })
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
        for (name, value) in self.chat_template_kwargs.into_iter().flatten() {
            chat = chat.variable(name, value);
        }
        for (index, message) in json::required("messages", self.messages)?.into_iter().enumerate() {
            let refusal = |problem| {
                InferenceError::invalid("messages", format!("messages[{index}] {problem}"))
            };
            chat = chat.message_with(message.read().map_err(refusal)?);
        }
        Ok(chat)
    }
}
