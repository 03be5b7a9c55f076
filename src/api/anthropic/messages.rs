//! The `messages` of a body, as items.

use serde::Deserialize;
use serde_json::{Value, json};
use utoipa::ToSchema;
use vllm_inferencer::Result;

use crate::api::blocks::{
    malformed, optional_text_of, read_each, reasoning_of, refuse_fields, string, text_of, type_of,
    unsupported,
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

/// The items of the `messages`. As in Anthropic's API, a user's or an assistant's messages in a row are one turn.
pub fn items_of(messages: Vec<InputMessage>) -> Result<Vec<Item>> {
    let mut turns: Vec<(Role, Vec<Item>)> = Vec::new();
    for (role, blocks) in read_each("messages", messages, InputMessage::read)? {
        match turns.last_mut() {
            Some((last, earlier)) if *last == role && role != Role::System => {
                earlier.extend(blocks)
            }
            _ => turns.push((role, blocks)),
        }
    }
    Ok(turns.into_iter().flat_map(|(_, blocks)| tidy(blocks)).collect())
}

/// Moves a turn's tool results to its start, since nothing may come between calls and their results. Then joins
/// the texts that are in a row.
fn tidy(mut blocks: Vec<Item>) -> Vec<Item> {
    blocks.sort_by_key(|block| !matches!(block, Item::Output { .. }));
    blocks.dedup_by(|later, earlier| match (later, earlier) {
        (Item::Message { text: more, .. }, Item::Message { text, .. }) => {
            text.extend(["\n", more]);
            true
        }
        _ => false,
    });
    blocks
}

impl InputMessage {
    fn read(self) -> Result<(Role, Vec<Item>)> {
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
        refuse_fields(&self.rest.into(), &json!({"clear_at": "never", "output_config": {}}))?;
        let blocks = match self.content.as_array() {
            Some(blocks) if !blocks.is_empty() => {
                blocks.iter().map(|block| read_block(block, role)).collect::<Result<_>>()?
            }
            _ => vec![Item::Message { role, text: text_of(&self.content)? }],
        };
        Ok((role, blocks))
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
            let opening = match block["status"].as_str() {
                Some("running") => {
                    return Err(unsupported(
                        "a tool_result that is running",
                        "send the final result",
                    ));
                }
                status if status == Some("failed") || block["is_error"] == true => FAILED,
                _ => "",
            };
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
