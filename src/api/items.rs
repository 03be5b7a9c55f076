//! A conversation as a flat list of items, which is how the Responses and Messages APIs see one.

use std::collections::HashSet;

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use vllm_inferencer::{Chat, InferenceError, Result};

use super::conversation::parse_arguments;
use super::json::Rest;

/// The response store keeps items in this form, so replicas of other releases read them.
#[derive(Clone, Debug, PartialEq, Deserialize, Serialize)]
#[serde(tag = "type", rename_all = "snake_case")]
pub enum Item {
    Message {
        role: Role,
        text: String,
    },
    Reasoning {
        text: String,
    },
    /// `arguments` is JSON, unless Max Tokens cut the call.
    Call {
        id: String,
        name: String,
        arguments: String,
    },
    /// What the call with this `id` gave.
    Output {
        id: String,
        text: String,
    },
}

#[derive(Clone, Copy, Debug, PartialEq, Deserialize, Serialize)]
#[serde(rename_all = "snake_case")]
pub enum Role {
    System,
    User,
    Assistant,
}

impl Item {
    /// The item's text, or a call's arguments.
    pub fn text(&self) -> &str {
        let (Self::Message { text, .. }
        | Self::Reasoning { text }
        | Self::Call { arguments: text, .. }
        | Self::Output { text, .. }) = self;
        text
    }

    pub fn text_mut(&mut self) -> &mut String {
        let (Self::Message { text, .. }
        | Self::Reasoning { text }
        | Self::Call { arguments: text, .. }
        | Self::Output { text, .. }) = self;
        text
    }
}

/// The reasoning, text and calls of one assistant's message.
#[derive(Default)]
struct AssistantTurn {
    reasoning: Vec<String>,
    texts: Vec<String>,
    calls: Vec<Value>,
}

impl AssistantTurn {
    /// Whether `item` starts another message.
    fn ends_before(&self, item: &Item) -> bool {
        match item {
            Item::Call { .. } => false,
            // Nothing may come between the message that has the calls and their outputs.
            Item::Reasoning { .. } | Item::Message { role: Role::Assistant, .. } => {
                !self.texts.is_empty() && self.calls.is_empty()
            }
            Item::Message { .. } | Item::Output { .. } => true,
        }
    }

    fn into_message(self) -> Rest {
        let mut message = message(Role::Assistant, self.texts.join("\n"));
        if !self.reasoning.is_empty() {
            message.insert("reasoning_content".into(), self.reasoning.join("\n").into());
        }
        if !self.calls.is_empty() {
            message.insert("tool_calls".into(), self.calls.into());
        }
        message
    }
}

fn message(role: impl Serialize, text: String) -> Rest {
    [("role".into(), json!(role)), ("content".into(), text.into())].into_iter().collect()
}

/// The chat that Chat Completions makes of the same conversation. Errors name the `field` that held the items.
pub fn chat_of(items: impl IntoIterator<Item = Item>, field: &str) -> Result<Chat> {
    let refusal = |problem: String| InferenceError::invalid(field, format!("{field} {problem}"));
    let (mut messages, mut turn, mut call_ids) = (Vec::new(), None, HashSet::new());
    for item in items {
        let ended = turn.take_if(|turn: &mut AssistantTurn| turn.ends_before(&item));
        messages.extend(ended.map(AssistantTurn::into_message));
        match item {
            Item::Message { role: Role::Assistant, text } => {
                turn.get_or_insert_default().texts.push(text)
            }
            Item::Message { role, text } => messages.push(message(role, text)),
            Item::Reasoning { text } => turn.get_or_insert_default().reasoning.push(text),
            Item::Call { id, name, arguments } => {
                let arguments = Some(parse_arguments(&arguments)).filter(Value::is_object);
                let arguments = arguments.ok_or_else(|| {
                    refusal(format!(
                        "has a call \"{id:.60}\" whose arguments are not a JSON object"
                    ))
                })?;
                let function = json!({"name": name, "arguments": arguments});
                let call = json!({"id": id, "type": "function", "function": function});
                turn.get_or_insert_default().calls.push(call);
                call_ids.insert(id);
            }
            Item::Output { id, .. } if !call_ids.contains(&id) => {
                return Err(refusal(format!(
                    "has a tool's result for \"{id:.60}\", but no earlier call has that id: include the \
                     reply that made the call"
                )));
            }
            Item::Output { id, text } => {
                let mut output = message("tool", text);
                output.insert("tool_call_id".into(), id.into());
                messages.push(output);
            }
        }
    }
    messages.extend(turn.map(AssistantTurn::into_message));
    Ok(messages.into_iter().fold(Chat::new(), Chat::message_with))
}

#[cfg(test)]
mod tests {
    use super::*;

    /// As the first release with a response store wrote them.
    const STORED: &str = r#"{"type":"message","role":"user","text":"Hi"}
        {"type":"reasoning","text":"So."}
        {"type":"call","id":"a","name":"f","arguments":"{\"n\": 1}"}
        {"type":"message","role":"assistant","text":"Wait."}
        {"type":"output","id":"a","text":"2"}
        {"type":"message","role":"assistant","text":"Two."}
        {"type":"message","role":"assistant","text":"Yes."}"#;

    #[test]
    fn stored_items_group_into_the_messages_of_a_chat() {
        let items = STORED.lines().map(|line| serde_json::from_str(line).unwrap());
        let function = json!({"name": "f", "arguments": {"n": 1}});
        let messages = json!([
            {"role": "user", "content": "Hi"},
            {"role": "assistant", "content": "Wait.", "reasoning_content": "So.",
             "tool_calls": [{"id": "a", "type": "function", "function": function}]},
            {"role": "tool", "content": "2", "tool_call_id": "a"},
            {"role": "assistant", "content": "Two."},
            {"role": "assistant", "content": "Yes."},
        ]);
        let messages = Vec::<Rest>::deserialize(messages).unwrap();
        assert_eq!(
            chat_of(items, "input").unwrap(),
            messages.into_iter().fold(Chat::new(), Chat::message_with)
        );
    }
}
