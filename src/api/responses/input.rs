//! The `input` of `POST /v1/responses`.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use vllm_inferencer::Result;

use crate::api::blocks::{
    malformed, optional_text_of, read_each, reasoning_of, string, text_of, unsupported,
};
use crate::api::items::{Item, Role};
use crate::api::stored::read_lines;

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
#[schema(as = ResponseInput)]
pub enum Input {
    /// A user's message.
    Text(String),
    /// Items of the types `message`, `function_call`, `function_call_output`, `reasoning` and `item_reference`.
    #[schema(value_type = Vec<Object>)]
    Items(Vec<Value>),
}

impl Input {
    /// The ids of the items that are references, in order.
    pub fn references(&self) -> impl Iterator<Item = &str> {
        let items = if let Self::Items(items) = self { &items[..] } else { &[] };
        items
            .iter()
            .filter(|item| type_of(item) == "item_reference")
            .filter_map(|item| item["id"].as_str())
    }

    /// `stored` has the store's entry for each of the [`references`](Self::references).
    pub fn read(self, mut stored: impl Iterator<Item = Vec<u8>>) -> Result<Vec<Item>> {
        let items = match self {
            Self::Text(text) => return Ok(vec![Item::Message { role: Role::User, text }]),
            Self::Items(items) => items,
        };
        let read = |item: Value| match type_of(&item) {
            "item_reference" => {
                string(&item, "id").and_then(|_| read_lines(&stored.next().unwrap_or_default()))
            }
            _ => read_item(&item).map(Vec::from_iter),
        };
        Ok(read_each("input", items, read)?.into_iter().flatten().collect())
    }
}

/// A message and a reference may leave their type out.
fn type_of(item: &Value) -> &str {
    let is_reference = item["role"].is_null() && item["content"].is_null() && !item["id"].is_null();
    item["type"].as_str().unwrap_or(if is_reference { "item_reference" } else { "message" })
}

/// `None` for reasoning that has no text.
fn read_item(item: &Value) -> Result<Option<Item>> {
    if !item.is_object() {
        return Err(malformed(
            r#"must be an object, such as {"role": "user", "content": "Hello"}"#,
        ));
    }
    let foreign = ["namespace", "tool_calls"].into_iter().find(|&name| !item[name].is_null());
    if let Some(name) = foreign {
        return Err(unsupported(
            name,
            "send each call as an item of type function_call, with only its name",
        ));
    }
    Ok(Some(match type_of(item) {
        "message" => {
            let role = match &*string(item, "role")? {
                "system" | "developer" => Role::System,
                "user" => Role::User,
                "assistant" => Role::Assistant,
                other => {
                    let remedy = "use system, developer, user or assistant, or an item of type function_call_output";
                    return Err(unsupported(&format!("the role \"{other:.60}\""), remedy));
                }
            };
            Item::Message { role, text: text_of(&item["content"])? }
        }
        "function_call" => Item::Call {
            id: string(item, "call_id")?,
            name: string(item, "name")?,
            arguments: string(item, "arguments")?,
        },
        "function_call_output" => {
            Item::Output { id: string(item, "call_id")?, text: text_of(&item["output"])? }
        }
        "reasoning" => {
            let content = Some(optional_text_of(&item["content"])?).filter(|text| !text.is_empty());
            let shown = content.map_or_else(|| optional_text_of(&item["summary"]), Ok)?;
            match reasoning_of(item, shown, "encrypted_content")? {
                text if text.is_empty() => return Ok(None),
                text => Item::Reasoning { text },
            }
        }
        other => {
            let remedy = "the types are message, function_call, function_call_output, reasoning and item_reference";
            return Err(unsupported(&format!("the type \"{other:.60}\""), remedy));
        }
    }))
}
