//! Chat Completions, Responses and Messages are three spellings of one request.

use serde_json::{Value, json};

use crate::common::server::{Reply, Server, until};
use crate::common::tenants::{FOR_YEARS, Tenants, post_as};
use crate::common::{assert_mentions, binary, tiny, tiny_for_chat, tiny_with_nan, with};

const CHAT: &str = "/v1/chat/completions";
pub const RESPONSES: &str = "/v1/responses";
pub const MESSAGES: &str = "/v1/messages";

pub fn serve(flags: &[&str]) -> Server {
    serve_with("hermes.jinja", flags)
}

pub fn serve_with(template: &str, flags: &[&str]) -> Server {
    let folder = tiny_for_chat(Some(template));
    Server::spawn(binary(flags).arg("--model").arg(folder.path())).ready()
}

/// What an answer says in any dialect.
#[derive(Debug, Default, PartialEq)]
struct Said {
    reasoning: String,
    text: String,
    /// Each call's name and arguments.
    calls: Vec<(String, Value)>,
    is_cut: bool,
    input_tokens: u64,
    output_tokens: u64,
}

fn text(value: &Value) -> &str {
    value.as_str().unwrap_or_default()
}

fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(&[], Vec::as_slice)
}

fn count(value: &Value) -> u64 {
    value.as_u64().unwrap()
}

fn call(function: &Value) -> (String, Value) {
    (text(&function["name"]).into(), text(&function["arguments"]).parse().unwrap_or(json!({})))
}

fn said_in_chat(answer: &Value) -> Said {
    let (choice, usage) = (&answer["choices"][0], &answer["usage"]);
    let message = &choice["message"];
    Said {
        reasoning: text(&message["reasoning_content"]).into(),
        text: text(&message["content"]).into(),
        calls: list(&message["tool_calls"]).iter().map(|one| call(&one["function"])).collect(),
        is_cut: choice["finish_reason"] == "length",
        input_tokens: count(&usage["prompt_tokens"]),
        output_tokens: count(&usage["completion_tokens"]),
    }
}

fn said_in_response(response: &Value) -> Said {
    let mut said = Said {
        is_cut: response["status"] == "incomplete",
        input_tokens: count(&response["usage"]["input_tokens"]),
        output_tokens: count(&response["usage"]["output_tokens"]),
        ..Default::default()
    };
    for item in list(&response["output"]) {
        let parts = [&item["content"], &item["summary"]].into_iter().flat_map(list);
        let words: String = parts.map(|part| text(&part["text"])).collect();
        match text(&item["type"]) {
            "reasoning" => said.reasoning += &words,
            "message" => said.text += &words,
            _ => said.calls.push(call(item)),
        }
    }
    said
}

fn said_in_message(message: &Value) -> Said {
    let usage = &message["usage"];
    let mut said = Said {
        is_cut: message["stop_reason"] == "max_tokens",
        input_tokens: count(&usage["input_tokens"]) + count(&usage["cache_read_input_tokens"]),
        output_tokens: count(&usage["output_tokens"]),
        ..Default::default()
    };
    for block in list(&message["content"]) {
        match text(&block["type"]) {
            "thinking" => said.reasoning += text(&block["thinking"]),
            "text" => said.text += text(&block["text"]),
            _ => said.calls.push((text(&block["name"]).into(), block["input"].clone())),
        }
    }
    said
}

fn append(to: &mut Value, more: &Value) {
    *to = format!("{}{}", text(to), text(more)).into();
}

/// Builds the output from the deltas alone, and checks every event that repeats some of that output.
fn join_response(events: &[Value]) -> Value {
    let [created, _, steps @ .., last] = events else { panic!("{events:?}") };
    assert!(events.iter().enumerate().all(|(index, event)| event["sequence_number"] == index));
    assert_eq!(created["type"], "response.created");
    assert_eq!(created["response"]["output"], json!([]));
    assert_eq!(created["response"]["id"], last["response"]["id"]);
    let mut output: Vec<Value> = Vec::new();
    for event in steps {
        let name = text(&event["type"]).strip_prefix("response.").unwrap();
        output.extend((name == "output_item.added").then(|| event["item"].clone()));
        assert_eq!(event["output_index"], output.len() - 1);
        let item = output.last_mut().unwrap();
        assert_eq!(item["status"], "in_progress");
        assert_eq!(item["id"], *event.get("item_id").unwrap_or(&event["item"]["id"]));
        let parts = if name.contains("summary") { "summary" } else { "content" };
        match name.split_once('.').unwrap() {
            ("output_item", "added") => {}
            ("output_item", "done") => item["status"] = event["item"]["status"].clone(),
            ("function_call_arguments", "delta") => append(&mut item["arguments"], &event["delta"]),
            ("function_call_arguments", _) => assert_eq!(item["arguments"], event["arguments"]),
            (_, "added") => item[parts] = json!([event["part"]]),
            (_, "delta") => append(&mut item[parts][0]["text"], &event["delta"]),
            (kind, _) if kind.ends_with("part") => assert_eq!(item[parts][0], event["part"]),
            _ => assert_eq!(item[parts][0]["text"], event["text"]),
        }
        if name == "output_item.done" {
            assert_eq!(*item, event["item"]);
        }
    }
    assert_eq!(last["type"], format!("response.{}", text(&last["response"]["status"])));
    assert_eq!(last["response"]["output"], json!(output));
    last["response"].clone()
}

fn join_message(events: &[Value]) -> Value {
    let [start, steps @ .., end, stop] = events else { panic!("{events:?}") };
    let names = [start, end, stop].map(|event| text(&event["type"]));
    assert_eq!(names, ["message_start", "message_delta", "message_stop"]);
    let (mut closed, mut open, mut input) = (Vec::new(), Value::Null, Value::Null);
    for event in steps.iter().filter(|event| event["type"] != "ping") {
        assert_eq!(event["index"], closed.len());
        assert_eq!(open.is_null(), event["type"] == "content_block_start");
        let delta = &event["delta"];
        match (text(&event["type"]), text(&delta["type"]).trim_end_matches("_delta")) {
            ("content_block_start", _) => open = event["content_block"].clone(),
            (_, "input_json") => append(&mut input, &delta["partial_json"]),
            ("content_block_delta", field) => append(&mut open[field], &delta[field]),
            _ => {
                text(&input.take()).parse().into_iter().for_each(|input| open["input"] = input);
                closed.push(open.take());
            }
        }
    }
    let ended = with(&start["message"], end["delta"].clone());
    with(&ended, json!({"content": closed, "usage": end["usage"]}))
}

fn streamed(server: &Server, path: &str, body: &Value) -> Vec<Value> {
    server.post(path, &with(body, json!({"stream": true}))).events()
}

fn schema() -> Value {
    json!({"type": "object", "properties": {"n": {"enum": [1, "}"]}}, "required": ["n"], "additionalProperties": false})
}

/// One conversation with tools and reasoning, as a body for each dialect.
fn conversations() -> [Value; 3] {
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
type Setting = ([Value; 3], fn(&Said) -> bool);

fn settings() -> Vec<Setting> {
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

fn bodies(fields: [Value; 3]) -> [Value; 3] {
    let common = json!({"seed": 1, "chat_template_kwargs": {"opening": "</think>"}});
    let conversations = conversations();
    [0, 1, 2].map(|at| with(&with(&conversations[at], common.clone()), fields[at].clone()))
}

#[test]
fn one_conversation_gets_one_answer_in_every_dialect_whole_or_streamed() {
    compare_dialects(&serve(&[]), settings());
}

#[test]
fn the_dialects_agree_on_a_template_that_knows_no_tools() {
    let server =
        serve_with("{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}", &[]);
    compare_dialects(&server, settings().into_iter().take(5));
}

fn compare_dialects(server: &Server, settings: impl IntoIterator<Item = Setting>) {
    for (fields, is_as_set) in settings {
        let [chat, responses, messages] = bodies(fields.clone());
        let said = said_in_chat(&server.post(CHAT, &chat).ok());
        assert!(is_as_set(&said), "{said:?} for {}", fields[0]);
        for other in [
            said_in_response(&server.post(RESPONSES, &responses).ok()),
            said_in_response(&join_response(&streamed(server, RESPONSES, &responses))),
            said_in_message(&server.post(MESSAGES, &messages).ok()),
            said_in_message(&join_message(&streamed(server, MESSAGES, &messages))),
        ] {
            assert_eq!(other, said, "{}", fields[0]);
        }
        let counted = server.post("/v1/messages/count_tokens", &messages).ok();
        assert_eq!(counted, json!({"input_tokens": said.input_tokens}));
    }
}

/// The response cache's key is a hash of the Prompt's Tokens and of every setting.
#[test]
fn one_conversation_is_one_entry_of_the_response_cache() {
    let server = serve(&["--response-cache-ttl", "600"]);
    for (fields, _) in settings() {
        let [chat, responses, messages] = bodies(fields.clone());
        let chat = server.post(CHAT, &with(&chat, json!({"return_token_ids": true})));
        let stream = with(&responses, json!({"stream": true}));
        let replies = [chat, server.post(RESPONSES, &stream), server.post(MESSAGES, &messages)];
        let lookups = replies.each_ref().map(|reply| reply.headers["x-cache"].clone());
        assert_eq!(lookups, ["miss", "hit", "hit"], "{}", fields[0]);
        let said = said_in_chat(&replies[0].ok());
        assert_eq!(said_in_response(&join_response(&replies[1].events())), said);
        assert_eq!(said_in_message(&replies[2].ok()), said);
    }
}

#[test]
fn a_message_says_why_it_ended_and_may_continue_the_assistants_text() {
    let server = serve(&[]);
    let letter = server.post("/tokenize", &json!({"prompt": "x"})).ok()["tokens"][0].to_string();
    let body =
        json!({"messages": [{"role": "user", "content": "Hi"}], "logit_bias": {letter: 100}});
    let tools = json!([{"name": "up", "input_schema": schema()}]);
    let calling = json!({"tools": tools, "tool_choice": {"type": "tool", "name": "up"}, "chat_template_kwargs": {"opening": "</think>"}});
    for (fields, reason, sequence) in [
        (json!({"max_tokens": 3}), "max_tokens", None),
        (json!({"max_tokens": 4096}), "model_context_window_exceeded", None),
        (json!({"stop_sequences": ["y", "xxx"]}), "stop_sequence", Some("xxx")),
        (json!({"structured_outputs": {"choice": ["x"]}}), "end_turn", None),
        (calling, "tool_use", None),
    ] {
        let body = with(&body, fields);
        for message in
            [server.post(MESSAGES, &body).ok(), join_message(&streamed(&server, MESSAGES, &body))]
        {
            assert_eq!(
                [&message["stop_reason"], &message["stop_sequence"]],
                [&json!(reason), &json!(sequence)]
            );
        }
    }
    let begun =
        json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "So, the"}]);
    let body = json!({"messages": begun, "max_tokens": 8, "seed": 1});
    assert_eq!(
        said_in_message(&server.post(MESSAGES, &body).ok()),
        said_in_chat(
            &server.post(CHAT, &with(&body, json!({"continue_final_message": true}))).ok()
        )
    );
}

#[test]
fn a_results_failed_status_is_its_error() {
    let (server, [.., body]) = (serve(&[]), conversations());
    let length = |mark: &str| {
        let body: Value = body.to_string().replace(r#""is_error":true"#, mark).parse().unwrap();
        count(&server.post("/v1/messages/count_tokens", &body).ok()["input_tokens"])
    };
    assert_eq!(length(r#""status":"failed""#), length(r#""is_error":true"#));
    assert!(length(r#""status":"failed""#) > length(r#""status":"completed""#));
}

#[test]
fn reasoning_comes_back_through_its_opaque_field_alone() {
    let server = serve(&[]);
    let user = json!({"role": "user", "content": "Hi"});
    let common = json!({"seed": 1, "chat_template_kwargs": {"opening": "<think>\n"}, "structured_outputs": {"choice": ["yes"]}});
    let thinking = |display| {
        with(
            &common,
            json!({"messages": [user], "thinking": {"type": "enabled", "budget_tokens": 9, "display": display}}),
        )
    };
    let shown = server.post(MESSAGES, &thinking("summarized")).ok()["content"].take();
    let hidden = join_message(&streamed(&server, MESSAGES, &thinking("omitted")))["content"].take();
    assert!(shown[0]["thinking"] != "" && hidden[0]["thinking"] == "");
    let length = |content: &Value| {
        let body = json!({"messages": [user, {"role": "assistant", "content": content}, user]});
        count(&server.post("/v1/messages/count_tokens", &body).ok()["input_tokens"])
    };
    assert!(length(&hidden) == length(&shown) && length(&shown) > length(&json!("yes")));

    let asking = json!({"input": "Hi", "thinking_token_budget": 9, "include": ["reasoning.encrypted_content"]});
    let response = server.post(RESPONSES, &with(&common, asking)).ok();
    assert!(
        (1..=9).contains(&count(&response["usage"]["output_tokens_details"]["reasoning_tokens"]))
    );
    let opaque = with(&response["output"][0], json!({"content": []}));
    let next =
        json!({"input": [user, opaque, response["output"][1], user], "max_output_tokens": 1});
    assert_eq!(server.post(RESPONSES, &next).ok()["usage"]["input_tokens"], length(&shown));
}

#[test]
fn a_failure_after_the_first_token_ends_each_stream_with_its_dialects_error() {
    let damaged = tiny_with_nan();
    std::fs::write(damaged.path().join("chat_template.jinja"), "{{ messages[0].content }}")
        .unwrap();
    let server = Server::spawn(binary(&["--model"]).arg(damaged.path())).ready();
    let common = json!({"temperature": 0, "ignore_eos": true});
    let events = streamed(&server, RESPONSES, &with(&common, json!({"input": "a"})));
    let [.., error, failed] = &events[..] else { panic!() };
    assert_eq!([&error["type"], &error["code"]], ["error", "generation_failed"]);
    assert_eq!([&failed["type"], &failed["response"]["status"]], ["response.failed", "failed"]);
    server.get(&format!("{RESPONSES}/{}", text(&failed["response"]["id"]))).fails(404, None, &[]);

    let body = with(&common, json!({"messages": [{"role": "user", "content": "a"}]}));
    let events = streamed(&server, MESSAGES, &body);
    let last = events.last().unwrap();
    assert_eq!([&last["type"], &last["error"]["type"]], ["error", "api_error"]);
    assert_eq!(
        server.metric(&format!(
            r#"inference_requests_total{{model="{}",status="500"}}"#,
            damaged.path().display()
        )),
        2.0
    );
}

/// The paths of the two dialects, each with a body that asks for five Tokens.
fn short_requests() -> [(&'static str, Value); 2] {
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

#[track_caller]
fn assert_anthropic_error(reply: &Reply, status: u16, kind: &str) {
    let body = reply.json();
    assert_eq!(
        (reply.status, text(&body["type"]), text(&body["error"]["type"])),
        (status, "error", kind)
    );
    assert_eq!(reply.headers["request-id"], text(&body["request_id"]));
}

#[test]
fn quotas_and_metrics_count_both_dialects() {
    let model = tiny("llama");
    let [(_, probe), _] = short_requests();
    let alone = Server::spawn(&mut binary(&["--model", &model])).ready();
    let tokens = count(&alone.post(RESPONSES, &probe).ok()["usage"]["total_tokens"]);
    let budget = format!("token_budget = {}\n{FOR_YEARS}", 3 * tokens - 1);
    let file = Tenants::new(&[("budget", &budget), ("users", "user_requests_per_minute = 2")]);
    let server = file.serve(&model, &["--served-model-name", "m"]);
    for (tenant, code) in [("budget", "token_budget_exceeded"), ("users", "rate_limit_exceeded")] {
        let round = || short_requests().map(|(path, body)| post_as(&server, tenant, path, &body));
        assert_eq!(round().map(|reply| reply.status), [200; 2]);
        let refusals = round();
        assert!(refusals.iter().all(|reply| reply.json()["error"]["code"] == code
            && reply.headers.contains_key("retry-after")));
        assert_anthropic_error(&refusals[1], 429, "rate_limit_error");
        let series =
            format!(r#"inference_tokens_total{{direction="out",model="m",tenant="{tenant}"}}"#);
        assert_eq!(server.metric(&series), 10.0);
    }
    assert_eq!(server.metric(r#"inference_requests_total{model="m",status="200"}"#), 4.0);
}

#[test]
fn either_header_carries_the_key_and_every_refusal_under_messages_has_anthropics_shape() {
    let server =
        Server::spawn(&mut binary(&["--model", &tiny("llama"), "--api-key", "the-key"])).ready();
    let (right, placeholder) = (("x-api-key", "the-key"), ("authorization", "Bearer unused"));
    for (path, body) in short_requests() {
        let send = |headers: &[_]| server.send("POST", path, headers, body.to_string().as_bytes());
        send(&[right]).ok();
        send(&[placeholder, right]).ok();
        send(&[("authorization", "Bearer the-key"), ("x-api-key", "unused")]).ok();
        send(&[placeholder, ("x-api-key", "the-ke")]).fails(401, None, &[]);
        send(&[]).fails(401, None, &["x-api-key"]);
    }
    let foreign = ("origin", "https://example.com");
    for (method, path, headers, body, status, kind) in [
        ("POST", MESSAGES, &[][..], &b"{}"[..], 401, "authentication_error"),
        ("POST", MESSAGES, &[right, foreign], b"{}", 403, "permission_error"),
        ("POST", MESSAGES, &[right], b"{", 400, "invalid_request_error"),
        ("POST", MESSAGES, &[right], br#"{"model": "other"}"#, 404, "not_found_error"),
        ("POST", "/v1/messages/batches", &[right], b"{}", 404, "not_found_error"),
        (
            "POST",
            "/v1/messages/count_tokens",
            &[right],
            &[b' '; (2 << 20) + 1],
            413,
            "request_too_large",
        ),
        ("POST", "/messages", &[right], b"{}", 404, "not_found_error"),
        ("GET", MESSAGES, &[right], b"", 405, "invalid_request_error"),
    ] {
        assert_anthropic_error(&server.send(method, path, headers, body), status, kind);
    }
}

/// Beside its body, a request holds the settings that its response repeats, and the conversation to be stored.
#[test]
fn the_memory_bound_covers_what_a_response_keeps_of_its_request() {
    let server = serve_with("{{ messages[-1].content }}", &["--client-memory-mb", "8"]);
    let user = |text: String| json!({"role": "user", "content": text});
    let body =
        json!({"input": [user("a".repeat(1_900_000)), user("Hi".into())], "max_output_tokens": 1});
    server.post(RESPONSES, &with(&body, json!({"store": false}))).ok();
    server.post(RESPONSES, &body).fails(503, None, &["--client-memory-mb"]);
    until(|| server.metric("client_memory_bytes") < 100_000.0);
}

#[test]
fn each_dialects_switch_for_reasoning_reaches_the_template() {
    let server = serve_with(
        "{{ raise_exception('got ' ~ enable_thinking ~ ' ' ~ reasoning_effort ~ '.') }}",
        &[],
    );
    let [responses, messages] = short_requests();
    for ((path, body), fields, words) in [
        (&responses, json!({"reasoning": {"effort": "none"}}), "got false none."),
        (&responses, json!({"reasoning": {"effort": "high"}}), "got true high."),
        (&messages, json!({"thinking": {"type": "disabled"}}), "got false ."),
        (&messages, json!({"thinking": {"type": "adaptive"}}), "got true ."),
        (&messages, json!({"output_config": {"effort": "low"}}), "got true low."),
        (&messages, json!({}), "got  ."),
    ] {
        assert_mentions(&server.post(path, &with(body, fields)).body.to_lowercase(), &[words]);
    }
}
