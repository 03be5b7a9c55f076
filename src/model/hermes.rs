//! Tools, calls and results as plain messages in the Hermes format, for a template that knows none of them.

use serde_json::{Map, Value, json};

use super::tojson::dumps;

type Message = Map<String, Value>;

fn text(message: &Message) -> &str {
    message.get("content").and_then(Value::as_str).unwrap_or_default()
}

fn plain(role: &str, content: String) -> Message {
    [("role".into(), role.into()), ("content".into(), content.into())].into_iter().collect()
}

fn is_from(message: &Message, role: &str) -> bool {
    message.get("role").is_some_and(|own| own == role)
}

/// Describes the `tools` in the system message.
pub(super) fn describe(tools: &[Value], messages: &mut Vec<Message>) {
    let listed: Vec<_> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
    let description = format!(
        "You can call these tools:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n<tool_call>\n\
         {{\"name\": <its name>, \"arguments\": <a JSON object>}}\n</tool_call>\n\
         If no tool is needed, answer directly.",
        listed.join("\n")
    );
    match messages.first_mut().filter(|first| is_from(first, "system")) {
        Some(system) => {
            _ = system.insert("content".into(), format!("{}\n\n{description}", text(system)).into())
        }
        None => messages.insert(0, plain("system", description)),
    }
}

/// Writes calls into their messages, and makes each run of results one message of the user's.
pub(super) fn spell_out(messages: &[Message]) -> Vec<Message> {
    let call = |call: &Value| {
        let function = call.get("function").unwrap_or(call);
        let object = json!({"name": function["name"], "arguments": function["arguments"]});
        format!("<tool_call>\n{}\n</tool_call>", dumps(&object))
    };
    let spell = |run: &[Message]| {
        let mut message = run[0].clone();
        if is_from(&message, "tool") {
            let result = |one| format!("<tool_response>\n{}\n</tool_response>", text(one));
            return plain("user", run.iter().map(result).collect::<Vec<_>>().join("\n"));
        }
        if let Some(Value::Array(calls)) = message.shift_remove("tool_calls") {
            let said = Some(text(&message).to_owned()).filter(|said| !said.is_empty());
            let parts: Vec<_> = said.into_iter().chain(calls.iter().map(call)).collect();
            message.insert("content".into(), parts.join("\n").into());
        }
        message
    };
    messages.chunk_by(|a, b| is_from(a, "tool") && is_from(b, "tool")).map(spell).collect()
}
