//! Tools, calls in the Hermes format, and results as plain messages, for a template that knows none of them.

use serde_json::Value;

use super::chat::{Chat, Message, is_from, plain};
use super::reply::calls::{CallFormat, HERMES};
use super::tojson::dumps;

/// Without such a line, a Model that was not trained on results repeats its call. The line avoids the word "tool",
/// and results have no tags, since the smallest Models copy both.
const AFTER_RESULTS: &str = "Based on this result, what is the answer to my request? Explain it in a full sentence, \
                             unless you need more information first.";

/// The line for an answer that must be JSON. A Model that wants to write a sentence finds that a call is likelier
/// than `{`, and so would call for ever.
const AFTER_RESULTS_FOR_JSON: &str = "Unless you need another tool first, now answer my request with this result. \
                                      Reply with only JSON, without tags or a code block.";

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

/// Moves a `message`'s calls into its content, in this `format`.
pub(crate) fn write_calls(message: &mut Message, format: &CallFormat) {
    let Some(Value::Array(calls)) = message.shift_remove("tool_calls") else { return };
    let functions = calls.iter().map(|call| call.get("function").unwrap_or(call));
    let calls = Vec::from_iter(
        functions.map(|call| (call["name"].as_str().unwrap_or_default(), &call["arguments"])),
    );
    let parts = [
        text(message).to_owned(),
        if calls.is_empty() { String::new() } else { format.write(&calls) },
    ];
    let content = Vec::from_iter(parts.into_iter().filter(|part| !part.is_empty())).join("\n");
    message.insert("content".into(), content.into());
}

/// Writes calls into their messages, and makes each run of results one user message. Neighbours with the same
/// role are joined, since some templates insist that the roles alternate.
pub(crate) fn spell_out(chat: &Chat) -> Vec<Message> {
    let closing = if chat.expects_json { AFTER_RESULTS_FOR_JSON } else { AFTER_RESULTS };
    let spell = |run: &[Message]| {
        let mut message = run[0].clone();
        if is_from(&message, "tool") {
            let result = |one| format!("Result:\n{}", text(one));
            let lines = run.iter().map(result).chain([closing.to_owned()]);
            return plain("user", Vec::from_iter(lines).join("\n\n"));
        }
        write_calls(&mut message, &HERMES);
        message
    };
    let runs = chat.messages.chunk_by(|a, b| is_from(a, "tool") && is_from(b, "tool"));
    let spelled = Vec::from_iter(runs.map(spell));
    let joined = |run: &[Message]| match run {
        [only] => only.clone(),
        _ => with_paragraphs(&run[0], run.iter().map(text)),
    };
    spelled.chunk_by(|a, b| a.get("role") == b.get("role")).map(joined).collect()
}
