//! Keeping the text of a conversation as text, so that a message cannot open another role's turn.
//!
//! Before the template runs, each control Token's name in a message is put between two private-use
//! characters. The Tokenizer then spells a marked name as ordinary text. The ids are those of
//! transformers' `sanitize_control_tokens=True`.

use regex::{Captures, Regex, RegexBuilder};
use serde_json::{Map, Value};

use super::chat::{Chat, Message, is_from};
use super::marks::{CLOSE, OPEN, is_mark};
use crate::error::{InferenceError, Result};

/// Tokens that open and close reasoning and calls. They are text, even where a Tokenizer calls them special.
pub(crate) const REPLY_MARKERS: [&str; 18] = [
    "<think>",
    "</think>",
    "<tool_call>",
    "</tool_call>",
    "<|python_tag|>",
    "<|channel>",
    "<channel|>",
    "<|tool_call>",
    "<tool_call|>",
    "<|\"|>",
    "<|tool_call_start|>",
    "<|tool_call_end|>",
    "<|tool_call|>",
    "[TOOL_CALLS]",
    "[CALL_ID]",
    "[ARGS]",
    "[THINK]",
    "[/THINK]",
];

/// Finds the names of a Tokenizer's control Tokens.
pub(crate) struct ControlTokens(Regex);

impl ControlTokens {
    pub fn new<'a>(names: impl Iterator<Item = &'a str>) -> Result<Self> {
        let mut names = Vec::from_iter(names.filter(|name| !name.is_empty()));
        names.sort_by_key(|name| std::cmp::Reverse(name.len()));
        let marks = format!("[{OPEN}{CLOSE}]");
        let options = Vec::from_iter(names.into_iter().map(regex::escape).chain([marks]));
        let regex = RegexBuilder::new(&options.join("|")).size_limit(256 << 20).build();
        regex.map(Self).map_err(|error| InferenceError::TokenizationError(error.to_string()))
    }

    /// The `chat` with control Tokens' names marked in all the text that its caller supplied.
    pub fn mark(&self, chat: &Chat) -> Chat {
        let values =
            |values: &[Value]| values.iter().map(|value| self.in_value(value, &[])).collect();
        // The Model's own earlier replies keep the Tokens around their reasoning and calls.
        let message = |message: &Message| {
            let is_reply = is_from(message, "assistant");
            self.in_object(message, if is_reply { &REPLY_MARKERS } else { &[] })
        };
        Chat {
            messages: chat.messages.iter().map(message).collect(),
            variables: self.in_object(&chat.variables, &[]),
            tools: values(&chat.tools),
            documents: values(&chat.documents),
            tool_choice: chat.tool_choice.clone(),
            ..*chat
        }
    }

    fn in_object(&self, members: &Map<String, Value>, except: &[&str]) -> Map<String, Value> {
        let marked = |(name, value): (&String, _)| {
            (self.in_text(name, except), self.in_value(value, except))
        };
        members.iter().map(marked).collect()
    }

    fn in_value(&self, value: &Value, except: &[&str]) -> Value {
        match value {
            Value::String(text) => self.in_text(text, except).into(),
            Value::Array(items) => items.iter().map(|item| self.in_value(item, except)).collect(),
            Value::Object(members) => self.in_object(members, except).into(),
            _ => value.clone(),
        }
    }

    fn in_text(&self, text: &str, except: &[&str]) -> String {
        let marked = |found: &Captures| match &found[0] {
            name if except.contains(&name) => name.to_owned(),
            name => format!("{OPEN}{name}{CLOSE}"),
        };
        // A mark in the text itself could forge a piece, or hide a name.
        self.0.replace_all(&text.replace(is_mark, ""), marked).into()
    }
}
