//! On `/v1/responses` and `/v1/messages`, a field that would change the answer is honoured or refused by name.

use serde_json::{Value, json};

use super::{MESSAGES, RESPONSES, serve};
use crate::common::with;

/// Each of the `refused` is a field, its value, the error's `param`, and words of the error's message.
fn check(path: &str, body: Value, neutral: Value, refused: Value) {
    let server = serve(&[]);
    let reply = |body: &Value| {
        let answer = server.post(path, body).ok();
        (answer["content"].clone(), answer["output"][0]["content"].clone())
    };
    assert_eq!(reply(&with(&body, neutral)), reply(&body));
    for case in refused.as_array().unwrap() {
        let [field, param, words] = [0, 2, 3].map(|at| case[at].as_str().unwrap());
        let reply = server.post(path, &with(&body, json!({field: case[1]})));
        reply.fails(400, Some(param), &[words]);
    }
}

fn user(content: Value) -> Value {
    json!([{"role": "user", "content": content}])
}

#[test]
fn responses_refuses_what_it_cannot_honour() {
    let neutral = json!({
        "background": false, "truncation": "auto", "text": {"verbosity": "medium"}, "include": [], "top_logprobs": 0,
        "service_tier": "auto", "prompt_cache_key": "a", "conversation": null, "tools": [], "not_yet_invented": 1,
        "reasoning": {"effort": null, "summary": null, "generate_summary": null}, "thinking_token_budget": -1,
    });
    let call = json!({"type": "function_call", "call_id": "a", "name": "f", "arguments": "[1]"});
    let refused = json!([
        ["background", true, "background", "stream"],
        ["conversation", "conv_1", "conversation", "previous_response_id"],
        ["prompt", {"id": "pmpt_1"}, "prompt", "not supported"],
        ["tools", [{"type": "web_search"}], "tools", "tools[0] has the type \"web_search\""],
        ["tools", [{"type": "function", "function": {"name": "f"}}], "tools", "tools[0] has the shape of Chat Completions"],
        ["tools", [{"type": "function", "name": "f", "defer_loading": true}], "tools", "defer_loading"],
        ["tool_choice", {"type": "file_search"}, "tool_choice", "file_search"],
        ["input", user(json!([{"type": "input_image", "image_url": "data:,"}])), "input", "input[0] has content of type \"input_image\""],
        ["input", user(json!([{"type": "input_file", "file_id": "a"}])), "input", "input_file"],
        ["input", [{"type": "web_search_call", "id": "a"}], "input", "web_search_call"],
        ["input", [{"type": "function_call_output", "call_id": "a", "output": "1"}], "input", "no earlier call"],
        ["input", [{"type": "function_call_output", "call_id": "a", "output": {}}], "input", "JSON string"],
        ["input", [call], "input", "not a JSON object"],
        ["input", [{"type": "reasoning", "summary": [], "encrypted_content": "gAAAA"}], "input", "another server"],
        ["input", ["Hi"], "input", "input[0] must be an object"],
        ["input", [], "input", "input"],
        ["input", null, "input", "input"],
        ["input", "a ".repeat(5000), "input", "context"],
        ["include", ["message.output_text.logprobs"], "include", "/v1/chat/completions"],
        ["top_logprobs", 2, "top_logprobs", "/v1/chat/completions"],
        ["text", {"verbosity": "low"}, "text.verbosity", "text.verbosity"],
        ["text", {"format": {"type": "json_schema"}}, "text.format", "schema"],
        ["text", {"format": {"type": "json_schema", "schema": {"type": "float"}}}, "text.format", "float"],
        ["reasoning", {"effort": "some"}, "reasoning.effort", "low"],
        ["max_output_tokens", 0, "max_output_tokens", "max_output_tokens"],
        ["max_tokens", 5, "max_tokens", "another route's"],
        ["response_format", {"type": "json_object"}, "response_format", "another route's"],
        ["min_tokens", 5, "min_tokens", "not supported"],
    ]);
    check(RESPONSES, json!({"input": "Hi", "max_output_tokens": 30, "seed": 1}), neutral, refused);
}

#[test]
fn messages_refuses_what_it_cannot_honour() {
    let neutral = json!({
        "system": [], "stop_sequences": [], "mcp_servers": [], "service_tier": "auto", "metadata": {"user_id": "a"},
        "cache_control": {"type": "ephemeral"}, "thinking": {"type": "disabled"}, "not_yet_invented": 1,
    });
    let call = json!({"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {}}]});
    let refused = json!([
        ["tools", [{"type": "web_search_20250305", "name": "web_search"}], "tools", "web_search_20250305"],
        ["tools", [{"name": "f", "parameters": {}}], "tools", "input_schema"],
        ["tool_choice", {"type": "required"}, "tool_choice", "any"],
        ["mcp_servers", [{"name": "a"}], "mcp_servers", "not supported"],
        ["container", "a", "container", "not supported"],
        ["system", [{"type": "image"}], "system", "image"],
        ["messages", user(json!([{"type": "image", "source": {}}])), "messages", "messages[0] has content of type \"image\""],
        ["messages", user(json!([{"type": "document", "source": {}}])), "messages", "document"],
        ["messages", user(json!([{"type": "tool_result", "tool_use_id": "a"}])), "messages", "no earlier call"],
        ["messages", [{"role": "tool", "content": "1"}], "messages", "tool_result"],
        ["messages", [user(json!("Hi"))[0], call], "messages", "tool_result"],
        ["messages", user(json!([{"type": "tool_result", "tool_use_id": "a", "status": "running"}])), "messages", "running"],
        ["messages", [{"role": "system", "content": "Hi", "clear_at": "next_user_message"}], "messages", "clear_at"],
        ["messages", [], "messages", "empty"],
        ["messages", user("a ".repeat(5000).into()), "messages", "context"],
        ["thinking", {"type": "on"}, "thinking.type", "enabled"],
        ["output_config", {"format": {"type": "json_schema", "schema": {"type": "float"}}}, "output_config.format", "float"],
        ["stop_sequences", ["a".repeat(17_000)], "stop_sequences", "stop_sequences"],
        ["max_tokens", 0, "max_tokens", "max_tokens"],
        ["response_format", {"type": "json_object"}, "response_format", "another route's"],
    ]);
    check(
        MESSAGES,
        json!({"messages": user(json!("Hi")), "max_tokens": 30, "seed": 1}),
        neutral,
        refused,
    );
}
