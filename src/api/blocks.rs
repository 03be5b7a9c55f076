//! Reading the typed objects that the Responses and Messages APIs nest in a body: content blocks and tools.
//!
//! An error here is the rest of a sentence, such as "needs text, a string". [`read_each`] puts the object's
//! place before it.

use base64::Engine;
use base64::prelude::BASE64_STANDARD;
use serde_json::{Value, json};
use vllm_inferencer::{InferenceError, Result};

use super::json::Rest;

/// What marks packed reasoning as ours.
const PACKED: &str = "base64:";

pub fn malformed(problem: impl Into<String>) -> InferenceError {
    InferenceError::refused(None, "invalid_value", problem.into())
}

/// The error for an object that has `what`.
pub fn unsupported(what: &str, remedy: &str) -> InferenceError {
    let problem = format!("has {what}, which is not supported: {remedy}");
    InferenceError::refused(None, "unsupported_parameter", problem)
}

/// The `error`, with the `place` in the body's `field` before its message.
pub fn placed(error: InferenceError, field: &str, place: &str) -> InferenceError {
    match error {
        InferenceError::InvalidInput { code, message, .. } => {
            InferenceError::refused(Some(field), code, format!("{field}{place} {message}"))
        }
        other => other,
    }
}

/// Reads each of the `objects` in the body's `field`.
pub fn read_each<O, T>(
    field: &str,
    objects: impl IntoIterator<Item = O>,
    mut read: impl FnMut(O) -> Result<T>,
) -> Result<Vec<T>> {
    let read =
        |(index, object)| read(object).map_err(|error| placed(error, field, &format!("[{index}]")));
    objects.into_iter().enumerate().map(read).collect()
}

/// Fails if the `object` has a field of `neutral`, with any other value than null or the one there.
pub fn refuse_fields(object: &Value, neutral: &Value) -> Result<()> {
    let mut fields = neutral.as_object().into_iter().flatten();
    match fields.find(|(name, neutral)| !object[name].is_null() && object[name] != **neutral) {
        Some((name, _)) => Err(unsupported(name, "leave it out")),
        None => Ok(()),
    }
}

/// The string that an `object` must have under this `name`.
pub fn string(object: &Value, name: &str) -> Result<String> {
    let text = object[name].as_str().map(str::to_owned);
    text.ok_or_else(|| malformed(format!("needs {name}, a string")))
}

pub fn type_of(block: &Value) -> Result<&str> {
    block["type"].as_str().ok_or_else(|| malformed("has content without a type"))
}

/// The text of `content`, which is a string or blocks of text. Blocks are joined with newlines.
pub fn text_of(content: &Value) -> Result<String> {
    let text = |block| match type_of(block)? {
        "text" | "input_text" | "output_text" | "reasoning_text" | "summary_text" => {
            string(block, "text")
        }
        "refusal" => string(block, "refusal"),
        other => Err(unsupported(&format!("content of type \"{other:.60}\""), "send only text")),
    };
    match content {
        Value::String(text) => Ok(text.clone()),
        Value::Array(blocks) => Ok(blocks.iter().map(text).collect::<Result<Vec<_>>>()?.join("\n")),
        Value::Object(_) => {
            Err(malformed("has an object in place of text: encode the object as a JSON string"))
        }
        _ => Err(malformed("needs its text, as a string or an array of blocks")),
    }
}

/// As [`text_of`], for content that may be absent.
pub fn optional_text_of(content: &Value) -> Result<String> {
    if content.is_null() { Ok(String::new()) } else { text_of(content) }
}

/// Reasoning for an opaque field that clients send back. The packing hides nothing, and needs no key.
pub fn pack_reasoning(text: &str) -> String {
    format!("{PACKED}{}", BASE64_STANDARD.encode(text))
}

/// The reasoning of a `block`: what is `shown`, or else what [`pack_reasoning`] put under the name `opaque`.
pub fn reasoning_of(block: &Value, shown: String, opaque: &str) -> Result<String> {
    let packed = block[opaque].as_str().filter(|packed| shown.is_empty() && !packed.is_empty());
    let Some(packed) = packed else { return Ok(shown) };
    let bytes = packed.strip_prefix(PACKED).and_then(|text| BASE64_STANDARD.decode(text).ok());
    bytes.and_then(|bytes| String::from_utf8(bytes).ok()).ok_or_else(|| {
        unsupported(
            &format!("reasoning only in another server's {opaque}"),
            "leave that reasoning out",
        )
    })
}

/// A `tool` in the form of Chat Completions. In its own dialect a function has the type `function_type`, and its
/// JSON Schema is under `schema_field`.
pub fn function_tool(tool: &Value, function_type: &str, schema_field: &str) -> Result<Value> {
    if tool["function"].is_object() {
        let problem = format!(
            "has the shape of Chat Completions: here a tool is {{\"type\": \"{function_type}\", \"name\": ..., \
             \"description\": ..., \"{schema_field}\": ...}}"
        );
        return Err(malformed(problem));
    }
    if let Some(other) = tool["type"].as_str().filter(|&kind| kind != function_type) {
        let remedy =
            format!("the server hosts no tools, so offer only those of type {function_type}");
        return Err(unsupported(&format!("the type \"{other:.60}\""), &remedy));
    }
    string(tool, "name")?;
    let neutral = json!({
        "defer_loading": false, "async": false, "allowed_callers": ["direct"], "input_examples": [], "output_schema": null,
    });
    refuse_fields(tool, &neutral)?;
    let foreign = ["parameters", "input_schema"].into_iter().find(|&name| name != schema_field);
    if let Some(name) = foreign.filter(|&name| !tool[name].is_null()) {
        return Err(unsupported(name, &format!("name it {schema_field}")));
    }
    // Templates print the fields in this order, which is the order that Models were trained on.
    let fields = [
        ("name", "name"),
        ("description", "description"),
        ("parameters", schema_field),
        ("strict", "strict"),
    ];
    let given = fields.into_iter().filter(|(_, theirs)| !tool[theirs].is_null());
    let function: Rest = given.map(|(ours, theirs)| (ours.into(), tool[theirs].clone())).collect();
    Ok(json!({"type": "function", "function": function}))
}
