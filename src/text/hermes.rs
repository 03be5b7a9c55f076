//! Tools, calls and results as plain messages in the Hermes format, for a template that knows none of them.

use serde_json::{Value, json};

use super::chat::{Message, is_from, plain};
use super::tojson::dumps;

/// Without this line, a Model that was not trained on results copies their tags or repeats its call.
const AFTER_RESULTS: &str = "Now answer my request with this result, in a full sentence, unless you need another tool first.";

fn text(message: &Message) -> &str {
    message.get("content").and_then(Value::as_str).unwrap_or_default()
}

/// Describes the `tools` in the first message, which gets this `role` if there is no system message.
///
/// The sample call has only dots for values. Small Models copy named placeholders into their answers, and
/// with no sample they call a tool even to answer a greeting.
pub(crate) fn describe(tools: &[Value], role: &str, messages: &mut Vec<Message>) {
    let listed: Vec<_> = tools.iter().map(|tool| dumps(&tool["function"])).collect();
    let description = format!(
        "You can call these tools:\n<tools>\n{}\n</tools>\n\nTo call one, write:\n<tool_call>\n\
         {{\"name\": ..., \"arguments\": ...}}\n</tool_call>\nIf no tool is needed, answer directly.",
        listed.join("\n")
    );
    match messages.first_mut() {
        Some(first) if is_from(first, "system") => {
            *first = with_paragraphs(first, [text(first), &description])
        }
        Some(first) if is_from(first, role) => {
            *first = with_paragraphs(first, [&description, text(first)])
        }
        _ => messages.insert(0, plain(role, description)),
    }
}

/// The `message` with these `paragraphs` as its content.
fn with_paragraphs<'a>(
    message: &Message,
    paragraphs: impl IntoIterator<Item = &'a str>,
) -> Message {
    let (mut message, texts) =
        (message.clone(), paragraphs.into_iter().filter(|text| !text.is_empty()));
    message.insert("content".into(), Vec::from_iter(texts).join("\n\n").into());
    message
}

/// Writes calls into their messages, and makes each run of results one user message. Neighbours with the same
/// role are joined, since some templates insist that the roles alternate.
pub(crate) fn spell_out(messages: &[Message]) -> Vec<Message> {
    let call = |call: &Value| {
        let function = call.get("function").unwrap_or(call);
        let object = json!({"name": function["name"], "arguments": function["arguments"]});
        format!("<tool_call>\n{}\n</tool_call>", dumps(&object))
    };
    let spell = |run: &[Message]| {
        let mut message = run[0].clone();
        if is_from(&message, "tool") {
            let result = |one| format!("<tool_response>\n{}\n</tool_response>", text(one));
            let lines = run.iter().map(result).chain([AFTER_RESULTS.to_owned()]);
            return plain("user", Vec::from_iter(lines).join("\n"));
        }
        if let Some(Value::Array(calls)) = message.shift_remove("tool_calls") {
            let said = Some(text(&message).to_owned()).filter(|said| !said.is_empty());
            let parts: Vec<_> = said.into_iter().chain(calls.iter().map(call)).collect();
            message.insert("content".into(), parts.join("\n").into());
        }
        message
    };
    let runs = messages.chunk_by(|a, b| is_from(a, "tool") && is_from(b, "tool"));
    let spelled = Vec::from_iter(runs.map(spell));
    let joined = |run: &[Message]| match run {
        [only] => only.clone(),
        _ => with_paragraphs(&run[0], run.iter().map(text)),
    };
    spelled.chunk_by(|a, b| a.get("role") == b.get("role")).map(joined).collect()
}
