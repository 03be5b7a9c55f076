//! The `messages` of a body, as items.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use vllm_inferencer::Result;

use crate::api::blocks::{
    malformed, optional_text_of, reasoning_of, string, text_of, type_of, unsupported,
};
use crate::api::items::{Item, Role};
use crate::api::json::Rest;

/// What a failed tool's result starts with, since templates have no place for `is_error`.
const FAILED: &str = "Error: ";

#[derive(Deserialize, ToSchema)]
pub struct InputMessage {
    /// `user`, `assistant` or `system`.
    #[schema(examples("user"))]
    role: String,
    /// A string, or blocks of the types `text`, `thinking`, `tool_use` and `tool_result`.
    #[serde(default)]
    #[schema(required, examples("Name a colour."))]
    content: Value,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl InputMessage {
    pub fn read(self) -> Result<Vec<Item>> {
        let role = match &*self.role {
            "system" => Role::System,
            "user" => Role::User,
            "assistant" => Role::Assistant,
            other => {
                let remedy = "use user, assistant or system, or a block of type tool_result";
                return Err(unsupported(&format!("the role \"{other:.60}\""), remedy));
            }
        };
        if self.rest.get("tool_calls").is_some_and(|calls| !calls.is_null()) {
            return Err(unsupported("tool_calls", "send each call as a block of type tool_use"));
        }
        let blocks = match self.content.as_array() {
            Some(blocks) if !blocks.is_empty() => blocks,
            _ => return Ok(vec![Item::Message { role, text: text_of(&self.content)? }]),
        };
        let mut items = Vec::new();
        for block in blocks {
            match (read_block(block, role)?, items.last_mut()) {
                (Item::Message { text: more, .. }, Some(Item::Message { text, .. })) => {
                    text.push('\n');
                    text.push_str(&more);
                }
                (item, _) => items.push(item),
            }
        }
        // Nothing may come between calls and their results.
        items.sort_by_key(|item| !matches!(item, Item::Output { .. }));
        Ok(items)
    }
}

fn read_block(block: &Value, role: Role) -> Result<Item> {
    Ok(match (type_of(block)?, role) {
        ("text", _) => Item::Message { role, text: string(block, "text")? },
        ("thinking", Role::Assistant) => {
            Item::Reasoning { text: reasoning_of(block, string(block, "thinking")?, "signature")? }
        }
        ("tool_use", Role::Assistant) if block["input"].is_object() => Item::Call {
            id: string(block, "id")?,
            name: string(block, "name")?,
            arguments: block["input"].to_string(),
        },
        ("tool_use", Role::Assistant) => return Err(malformed("needs input, an object")),
        ("tool_result", Role::User) => {
            let opening = if block["is_error"] == true { FAILED } else { "" };
            let text = format!("{opening}{}", optional_text_of(&block["content"])?);
            Item::Output { id: string(block, "tool_use_id")?, text }
        }
        (kind @ ("thinking" | "tool_use"), _) => {
            return Err(malformed(format!("has a {kind} block, which needs the role assistant")));
        }
        ("tool_result", _) => {
            return Err(malformed("has a tool_result block, which needs the role user"));
        }
        (other, _) => {
            let remedy = "the types are text, thinking, tool_use and tool_result";
            return Err(unsupported(&format!("content of type \"{other:.60}\""), remedy));
        }
    })
}
