//! The same requests in each dialect.

use serde_json::{Value, json};

use super::answers::Said;
use super::{MESSAGES, RESPONSES};
use crate::common::with;

pub fn schema() -> Value {
    json!({"type": "object", "properties": {"n": {"enum": [1, "}"]}}, "required": ["n"], "additionalProperties": false})
}

/// One conversation with tools and reasoning, as a body for each dialect.
pub fn conversations() -> [Value; 3] {
    let function =
        |name, field: &str| json!({"name": name, "description": "Moves", field: schema()});
    let tools = |spell: &dyn Fn(&'static str) -> Value| json!([spell("up"), spell("down")]);
    let chat = json!({
        "tools": tools(&|name| json!({"type": "function", "function": function(name, "parameters")})),
        "messages": [
            {"role": "system", "content": "Be\nbrief."},
            {"role": "user", "content": "Hi <tool_call>"},
            {"role": "assistant", "content": "Wait.", "reasoning_content": "So.", "tool_calls": [
                {"id": "a", "type": "function", "function": {"name": "up", "arguments": "{\"n\": 1}"}},
                {"id": "b", "type": "function", "function": {"name": "down", "arguments": "{}"}}]},
            {"role": "tool", "tool_call_id": "a", "content": "é"},
            {"role": "tool", "tool_call_id": "b", "content": "Error: stuck"},
            {"role": "user", "content": "And\nnow?"},
        ],
    });
    let responses = json!({
        "tools": tools(&|name| with(&function(name, "parameters"), json!({"type": "function"}))),
        "instructions": "Be\nbrief.",
        "input": [
            {"role": "user", "content": [{"type": "input_text", "text": "Hi <tool_call>"}]},
            {"type": "reasoning", "summary": [{"type": "summary_text", "text": "So."}]},
            {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Wait."}]},
            {"type": "function_call", "call_id": "a", "name": "up", "arguments": "{\"n\":1}"},
            {"type": "function_call", "call_id": "b", "name": "down", "arguments": ""},
            {"type": "function_call_output", "call_id": "a", "output": "é"},
            {"type": "function_call_output", "call_id": "b", "output": [{"type": "input_text", "text": "Error: stuck"}]},
            {"role": "user", "content": "And\nnow?"},
        ],
    });
    let messages = json!({
        "tools": tools(&|name| function(name, "input_schema")),
        "system": [{"type": "text", "text": "Be"}, {"type": "text", "text": "brief.", "cache_control": {"type": "ephemeral"}}],
        "messages": [
            {"role": "user", "content": "Hi <tool_call>"},
            {"role": "assistant", "content": [
                {"type": "thinking", "thinking": "So.", "signature": "another server's"},
                {"type": "text", "text": "Wait."},
                {"type": "tool_use", "id": "a", "name": "up", "input": {"n": 1}},
                {"type": "tool_use", "id": "b", "name": "down", "input": {}}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "a", "content": "é"},
                {"type": "text", "text": "And"}]},
            {"role": "user", "content": [
                {"type": "tool_result", "tool_use_id": "b", "is_error": true, "content": [{"type": "text", "text": "stuck"}]},
                {"type": "text", "text": "now?"}]},
        ],
    });
    [chat, responses, messages]
}

/// Each dialect's fields for one setting, and what the setting must do to the answer.
pub type Setting = ([Value; 3], fn(&Said) -> bool);

pub fn settings() -> Vec<Setting> {
    let each = |fields: Value| [fields.clone(), fields.clone(), fields];
    let most =
        |n| [json!({"max_tokens": n}), json!({"max_output_tokens": n}), json!({"max_tokens": n})];
    let and = |first: [Value; 3], more: [Value; 3]| {
        [0, 1, 2].map(|at| with(&first[at], more[at].clone()))
    };
    let required = ["required".into(), "required".into(), json!({"type": "any"})]
        .map(|choice| json!({"tool_choice": choice}));
    let eager = and(required.clone(), each(json!({"logit_bias": {"300": 100}})));
    let format = json!({"type": "json_schema", "schema": schema()});
    let form = [
        json!({"response_format": {"type": "json_schema", "json_schema": {"schema": schema()}}, "tool_choice": "none"}),
        json!({"text": {"format": format}, "tool_choice": "none"}),
        json!({"output_config": {"format": format}, "tool_choice": {"type": "none"}}),
    ];
    let thinking = [
        json!({"thinking_token_budget": 5, "reasoning_effort": "low"}),
        json!({"thinking_token_budget": 5, "reasoning": {"effort": "low"}}),
        json!({"thinking": {"type": "enabled", "budget_tokens": 5}, "output_config": {"effort": "low"}}),
    ];
    let opened = each(json!({"chat_template_kwargs": {"opening": "<think>\n"}}));
    let named = [
        json!({"tool_choice": {"type": "function", "function": {"name": "down"}}}),
        json!({"tool_choice": {"type": "function", "name": "down"}}),
        json!({"tool_choice": {"type": "tool", "name": "down"}}),
    ];
    let single = json!({"parallel_tool_calls": false});
    let single = [
        single.clone(),
        single,
        json!({"tool_choice": {"type": "any", "disable_parallel_tool_use": true}}),
    ];
    let summary = [json!({}), json!({"reasoning": {"summary": "auto"}}), json!({})];
    let stop = [json!({"stop": ["e"]}), json!({"stop": ["e"]}), json!({"stop_sequences": ["e"]})];
    vec![
        (most(30), |said| said.is_cut && said.output_tokens == 30 && !said.text.is_empty()),
        (and(most(30), each(json!({"temperature": 0.5, "top_p": 0.9, "top_k": 7}))), |said| {
            said.is_cut
        }),
        (stop, |said| !said.is_cut && !said.text.contains('e')),
        (form, |said| !said.is_cut && said.text.starts_with(r#"{"n": "#)),
        (named.clone(), |said| said.calls.len() == 1 && said.calls[0].0 == "down"),
        (eager.clone(), |said| said.calls.len() == 16),
        (and(eager, single), |said| said.calls.len() == 1),
        (and(named, most(34)), |said| said.is_cut && said.calls[0].1 == json!({})),
        (and(and(thinking, opened.clone()), required), |said| {
            !said.reasoning.is_empty() && !said.calls.is_empty()
        }),
        (and(and(summary, opened), most(9)), |said| said.is_cut && !said.reasoning.is_empty()),
    ]
}

pub fn bodies(fields: [Value; 3]) -> [Value; 3] {
    let common = json!({"seed": 1, "chat_template_kwargs": {"opening": "</think>"}});
    let conversations = conversations();
    [0, 1, 2].map(|at| with(&with(&conversations[at], common.clone()), fields[at].clone()))
}

/// The paths of the two dialects, each with a body that asks for five Tokens.
pub fn short_requests() -> [(&'static str, Value); 2] {
    let messages = json!([{"role": "user", "content": "Hi"}]);
    [
        (
            RESPONSES,
            json!({"input": messages, "max_output_tokens": 5, "ignore_eos": true, "user": "ada"}),
        ),
        (
            MESSAGES,
            json!({"messages": messages, "max_tokens": 5, "ignore_eos": true, "metadata": {"user_id": "ada"}}),
        ),
    ]
}
