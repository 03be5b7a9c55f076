//! A conversation.

use serde_json::{Map, Value};

use super::tools::ToolChoice;

pub(super) type Message = Map<String, Value>;

pub(super) fn plain(role: &str, content: String) -> Message {
    [("role".into(), role.into()), ("content".into(), content.into())].into_iter().collect()
}

pub(super) fn is_from(message: &Message, role: &str) -> bool {
    message.get("role").is_some_and(|own| own == role)
}

/// Messages, to which the Model writes the assistant's next one.
///
/// ```
/// use vllm_inferencer::{Chat, Request};
///
/// let request = Request::new(Chat::new().message("user", "Name a colour."));
/// ```
#[derive(Clone, Debug, Default, PartialEq)]
#[must_use]
pub struct Chat {
    pub(crate) messages: Vec<Message>,
    pub(crate) variables: Map<String, Value>,
    pub(crate) tools: Vec<Value>,
    pub(crate) tool_choice: ToolChoice,
    pub(crate) one_call: bool,
    pub(crate) documents: Vec<Value>,
    pub(crate) generation_prompt: Option<bool>,
    pub(crate) continues: bool,
    pub(crate) expects_json: bool,
}

impl Chat {
    /// A conversation with no messages yet.
    pub fn new() -> Self {
        Self::default()
    }

    /// Adds a message. The usual roles are `system`, `user`, `assistant` and `tool`.
    pub fn message(self, role: &str, content: impl Into<String>) -> Self {
        self.message_with(plain(role, content.into()))
    }

    /// Adds a message with any `fields`, as transformers takes one: `role`, `content`, and for instance
    /// `tool_calls`, whose `arguments` are objects.
    pub fn message_with(mut self, mut fields: Map<String, Value>) -> Self {
        fields.retain(|_, value| !value.is_null());
        // Templates read a message's reasoning under different names.
        let names = ["reasoning_content", "thinking", "reasoning"];
        if let Some(reasoning) = names.iter().find_map(|name| fields.get(*name)).cloned() {
            fields.entry("thinking").or_insert(reasoning.clone());
            fields.insert("reasoning_content".into(), reasoning);
        }
        self.messages.push(fields);
        self
    }

    /// Sets a variable of the template, such as Qwen3's `enable_thinking`. A request is refused if
    /// `name` is `messages`, `add_generation_prompt`, `tools` or `documents`.
    pub fn variable(mut self, name: impl Into<String>, value: impl Into<Value>) -> Self {
        self.variables.insert(name.into(), value.into());
        self
    }

    /// Offers up to 512 tools, each in OpenAI's form. A call's arguments follow its tool's `parameters`,
    /// and a [`ReplyParser`](crate::ReplyParser) finds the calls in the completion.
    pub fn tools(mut self, tools: impl IntoIterator<Item = Value>) -> Self {
        // `function` is the only type, so some clients leave it out.
        let typed = |tool| match tool {
            Value::Object(fields) if fields.get("type").is_none_or(Value::is_null) => {
                let others = fields.into_iter().filter(|(name, _)| name != "type");
                [("type".into(), Value::from("function"))]
                    .into_iter()
                    .chain(others)
                    .collect::<Map<_, _>>()
                    .into()
            }
            tool => tool,
        };
        self.tools = tools.into_iter().map(typed).collect();
        self
    }

    /// Whether the reply may or must call the tools.
    pub fn tool_choice(mut self, choice: ToolChoice) -> Self {
        self.tool_choice = choice;
        self
    }

    /// Whether a reply may have several calls, as by default.
    pub fn parallel_tool_calls(mut self, parallel: bool) -> Self {
        self.one_call = !parallel;
        self
    }

    /// Whether the reply is to be JSON, which a template without tools is told after a tool's result. A request
    /// sets this from its structured output.
    pub fn expects_json(mut self, expects: bool) -> Self {
        self.expects_json = expects;
        self
    }

    /// The template's `documents`.
    pub fn documents(mut self, documents: impl IntoIterator<Item = Value>) -> Self {
        self.documents = documents.into_iter().collect();
        self
    }

    /// Whether the Prompt ends by opening the assistant's message, as it does by default unless the last
    /// message is continued.
    pub fn add_generation_prompt(mut self, add: bool) -> Self {
        self.generation_prompt = Some(add);
        self
    }

    /// Whether the Model continues the last message instead of answering it.
    pub fn continue_final_message(mut self, continues: bool) -> Self {
        self.continues = continues;
        self
    }

    /// The text of the message that is continued.
    pub(crate) fn continued(&self) -> Option<&str> {
        self.messages.last().filter(|_| self.continues)?.get("content")?.as_str()
    }
}
