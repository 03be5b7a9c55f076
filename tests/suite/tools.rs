//! Tool calls and reasoning on `/v1/chat/completions`.

use serde_json::{Value, json};

use crate::common::server::Server;
use crate::common::{assert_mentions, binary, tiny_for_chat};

const CHAT: &str = "/v1/chat/completions";

fn serve(template: Option<&str>) -> Server {
    Server::spawn(binary(&["--model"]).arg(tiny_for_chat(template).path())).ready()
}

fn tool(name: &str) -> Value {
    let parameters = json!({"type": "object", "properties": {"n": {"enum": [1, "}"]}}, "required": ["n"], "additionalProperties": false});
    json!({"type": "function", "function": {"name": name, "parameters": parameters}})
}

fn asking(choice: Value) -> Value {
    json!({"messages": [{"role": "user", "content": "Hi"}], "tools": [tool("up"), tool("down")],
           "tool_choice": choice, "seed": 1, "n": 8, "chat_template_kwargs": {"opening": "</think>"}})
}

/// Each choice's message and finish reason, once whole and once joined from a stream, which must agree.
fn replies(server: &Server, mut body: Value) -> Vec<Value> {
    let brief = |choice: &Value| {
        let (message, calls) = (&choice["message"], choice["message"]["tool_calls"].as_array());
        let calls = calls.into_iter().flatten().inspect(|call| assert!(call["id"].is_string()));
        json!({"content": message["content"], "reasoning_content": message["reasoning_content"],
               "calls": Vec::from_iter(calls.map(|call| &call["function"])), "finish_reason": choice["finish_reason"]})
    };
    let whole: Vec<_> =
        server.post(CHAT, &body).ok()["choices"].as_array().unwrap().iter().map(brief).collect();
    body["stream"] = true.into();
    let mut joined =
        vec![json!({"content": null, "reasoning_content": null, "calls": []}); whole.len()];
    let append = |to: &mut Value, more: &Value| {
        more.as_str()
            .inspect(|more| *to = format!("{}{more}", to.as_str().unwrap_or_default()).into());
    };
    for chunk in server.post(CHAT, &body).chunks() {
        let choice = &chunk["choices"][0];
        let (reply, delta) =
            (&mut joined[choice["index"].as_u64().unwrap() as usize], &choice["delta"]);
        ["content", "reasoning_content"]
            .iter()
            .for_each(|key| append(&mut reply[key], &delta[key]));
        for call in delta["tool_calls"].as_array().into_iter().flatten() {
            reply["calls"].as_array_mut().unwrap().extend(call.get("id").map(|_| json!({})));
            let so_far = &mut reply["calls"][call["index"].as_u64().unwrap() as usize];
            ["name", "arguments"]
                .iter()
                .for_each(|key| append(&mut so_far[key], &call["function"][key]));
        }
        reply["finish_reason"] = choice["finish_reason"].clone();
    }
    assert_eq!(joined, whole);
    whole
}

#[test]
fn calls_follow_their_schemas_and_the_choice_in_every_format() {
    for template in [None, Some("hermes.jinja"), Some("llama3.jinja")] {
        let server = serve(template);
        let calls = |body: Value| -> Vec<Vec<Value>> {
            let check = |reply: Value| {
                assert_eq!(
                    (&reply["finish_reason"], &reply["content"]),
                    (&json!("tool_calls"), &Value::Null)
                );
                let calls = reply["calls"].as_array().unwrap();
                assert!(calls.iter().all(|call| call["arguments"] == r#"{"n": 1}"#
                    || call["arguments"] == r#"{"n": "}"}"#));
                calls.iter().map(|call| call["name"].clone()).collect()
            };
            replies(&server, body).into_iter().map(check).collect()
        };
        let mut required = asking(json!("required"));
        required["logit_bias"] = json!({"300": 100});
        let any = calls(required.clone());
        assert!(any.concat().iter().all(|name| name == "up" || name == "down"));
        let most = if template == Some("llama3.jinja") { 1 } else { 16 };
        assert!(any.iter().all(|calls| calls.len() == most), "{any:?}");
        required["parallel_tool_calls"] = false.into();
        assert!(calls(required.clone()).iter().all(|calls| calls.len() == 1));
        assert_eq!(
            calls(asking(json!({"type": "function", "function": {"name": "down"}}))),
            [["down"]; 8]
        );

        let mut allowed = required.clone();
        let only = json!({"mode": "required", "tools": [{"type": "function", "function": {"name": "up"}}]});
        allowed["tool_choice"] = json!({"type": "allowed_tools", "allowed_tools": only});
        allowed["tools"][0].as_object_mut().unwrap().remove("type");
        allowed["stop"] = json!(["\"n\"", "\n"]);
        assert_eq!(calls(allowed), [["up"]; 8]);

        required["max_tokens"] = 9.into();
        assert!(replies(&server, required).iter().all(|reply| reply["finish_reason"] == "length"));
        for choice in ["none", "auto"] {
            let mut body = asking(json!(choice));
            body["max_tokens"] = 9.into();
            assert!(
                replies(&server, body)
                    .iter()
                    .all(|reply| reply["content"].is_string() && reply["calls"] == json!([]))
            );
        }
    }
}

#[test]
fn reasoning_has_its_own_field_and_a_form_starts_after_it() {
    let server = serve(Some("hermes.jinja"));
    let messages = json!([{"role": "user", "content": "Hi"}]);
    let body = json!({"messages": messages, "chat_template_kwargs": {"opening": "<think>\n"}, "seed": 1, "max_tokens": 9,
                      "structured_outputs": {"choice": ["yes"]}});
    let [reply] = &replies(&server, body)[..] else { panic!() };
    assert!(
        reply["reasoning_content"].is_string()
            && reply["content"] == ""
            && reply["finish_reason"] == "length"
    );

    let begun = json!([messages[0], {"role": "assistant", "content": "<think>So.</think>"}]);
    let body = json!({"messages": begun, "continue_final_message": true, "seed": 1, "structured_outputs": {"choice": ["yes"]}});
    assert_eq!(
        replies(&server, body)[0],
        json!({"content": "yes", "reasoning_content": null, "calls": [], "finish_reason": "stop"})
    );
}

#[test]
fn a_template_without_tools_is_told_of_them_and_of_their_results() {
    let (server, mut body) = (serve(None), asking(json!("auto")));
    let call = json!({"id": "a", "type": "function", "function": {"name": "up", "arguments": "{\"n\":1}"}});
    let result = |text| json!({"role": "tool", "tool_call_id": "a", "content": text});
    body["messages"] = json!([{"role": "system", "content": "Be brief."}, {"role": "user", "content": "Hi"},
        {"role": "assistant", "content": null, "tool_calls": [call]}, result("A"), result("B")]);
    let tokens = server.post("/tokenize", &body).ok()["tokens"].take();
    let prompt = server.post("/detokenize", &json!({"tokens": tokens})).ok()["prompt"].take();
    assert_mentions(
        prompt.as_str().unwrap(),
        &[
            "[system]Be brief.\n\nYou can call",
            r#"{"name": "down", "parameters""#,
            "[assistant]<tool_call>\n{\"name\": \"up\", \"arguments\": {\"n\": 1}}\n</tool_call>[user]Result:\nA\n\nResult:\nB\n\nBased on",
        ],
    );
    (body["max_tokens"], body["return_token_ids"]) = (1.into(), true.into());
    assert_eq!(server.post(CHAT, &body).ok()["prompt_token_ids"], tokens);

    body["response_format"] = json!({"type": "json_object"});
    assert_mentions(&prompt_of(&server, &body), &["Result:\nB\n\nUnless", "only JSON"]);
    let tokens = server.post("/tokenize", &body).ok()["tokens"].take();
    assert_eq!(server.post(CHAT, &body).ok()["prompt_token_ids"], tokens);
}

#[test]
fn bad_tools_are_refused_by_their_place() {
    let server = serve(None);
    let with = |parameters: Value| json!([tool("a"), {"type": "function", "function": {"name": "b", "strict": true, "parameters": parameters}}]);
    let calling = |arguments: &str| json!([{"role": "assistant", "tool_calls": [{"function": {"name": "a", "arguments": arguments}}]}]);
    for (name, value, words) in [
        (
            "tools",
            with(json!({"properties": {"x": {"type": "float"}}})),
            &["tools[1] (b)", "#/properties/x", "float"][..],
        ),
        ("tools", with(json!({"type": "array"})), &["tools[1]", "object"]),
        ("tools", json!([tool("a"), tool("a")]), &["tools[1]", "rename"]),
        ("tools", json!([tool("a\"")]), &["tools[0]", "name"]),
        ("tools", json!([{"type": "web_search"}]), &["tools[0]", "function"]),
        ("tool_choice", json!({"type": "function", "function": {"name": "left"}}), &["left"]),
        ("tool_choice", json!("any"), &["required"]),
        ("messages", calling("[1]"), &["messages[0]", "arguments"]),
    ] {
        let mut body = asking(json!("auto"));
        body[name] = value;
        server.post(CHAT, &body).fails(400, Some(name), words);
    }
}

fn prompt_of(server: &Server, body: &Value) -> String {
    let tokens = server.post("/tokenize", body).ok()["tokens"].take();
    server.post("/detokenize", &json!({"tokens": tokens})).ok()["prompt"].as_str().unwrap().into()
}

#[test]
fn a_tool_that_is_not_strict_is_never_refused_for_its_schema() {
    let server = serve(None);
    let broken = [
        json!({"type": "float"}),
        json!({"$ref": "https://example.com/other.json"}),
        json!({"$ref": "#/$defs/absent"}),
        json!({"type": "string", "pattern": "(", "minLength": "3"}),
        json!({"type": "string", "format": "date", "maxLength": 3}),
        json!({"type": "integer", "minimum": 3, "maximum": 2}),
        json!({"type": "string", "minLength": 99_999}),
        json!(7),
    ];
    for schema in broken {
        let mut body = asking(json!({"type": "function", "function": {"name": "up"}}));
        body["tools"][1]["function"]["parameters"] =
            json!({"properties": {"x": schema}, "required": ["x"]});
        (body["tool_choice"], body["max_tokens"], body["n"]) =
            (json!("required"), json!(60), json!(2));
        server.post(CHAT, &body).ok();
    }
}

#[test]
fn only_a_strict_tools_call_must_meet_its_whole_schema() {
    let (server, mut body) =
        (serve(None), asking(json!({"type": "function", "function": {"name": "up"}})));
    body["tools"][0]["function"]["parameters"]["not"] = json!({"required": ["n"]});
    assert_eq!(server.post(CHAT, &body).ok()["choices"][0]["finish_reason"], "tool_calls");
    body["tools"][0]["function"]["strict"] = true.into();
    server.post(CHAT, &body).fails(400, None, &["tools[0] (up)", "keyword not"]);
}

#[test]
fn tools_work_with_a_template_that_has_no_system_role_and_strict_turns() {
    let template = "{% for m in messages %}{% if m.role != ['user', 'assistant'][loop.index0 % 2] %}\
        {{ raise_exception('roles must alternate') }}{% endif %}[{{ m.role }}]{{ m.content }}{% endfor %}";
    let (server, mut body) = (serve(Some(template)), asking(json!("auto")));
    let cut = json!({"id": "a", "type": "function", "function": {"name": "up", "arguments": "{\"text\": \"The sea"}});
    body["messages"] = json!([{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "Wait."},
        {"role": "assistant", "tool_calls": [cut]}, {"role": "tool", "content": "A"}, {"role": "user", "content": "And?"}]);
    let prompt = prompt_of(&server, &body);
    assert_mentions(
        &prompt,
        &[
            "[user]You can call",
            "directly.\n\nHi[assistant]Wait.\n\n<tool_call>",
            "The sea",
            "Based on this result",
            "\n\nAnd?",
        ],
    );
}

#[test]
fn reasoning_can_be_switched_hidden_and_bounded_and_stop_strings_spare_it() {
    let template =
        "{{ reasoning_effort }}{{ '</think>' if enable_thinking is false else '<think>' }}";
    let server = serve(Some(template));
    let mut body = json!({"messages": [{"role": "user", "content": "Hi"}], "temperature": 0, "max_tokens": 40});
    for (effort, prompt) in [("none", "none</think>"), ("low", "low<think>")] {
        body["reasoning_effort"] = effort.into();
        assert_eq!(prompt_of(&server, &body), prompt);
    }
    let letter = server.post("/tokenize", &json!({"prompt": "x"})).ok()["tokens"][0].to_string();
    (body["logit_bias"], body["thinking_token_budget"]) = (json!({letter: 100}), json!(3));
    body["stop"] = "xx".into();
    let stopped =
        json!({"content": "", "reasoning_content": "xxx", "calls": [], "finish_reason": "stop"});
    assert_eq!(replies(&server, body.clone()), [stopped]);

    (body["include_reasoning"], body["stop"]) = (false.into(), "\n\n".into());
    body["structured_outputs"] = json!({"choice": ["yes", "x, y"]});
    let hidden =
        json!({"content": "x, y", "reasoning_content": null, "calls": [], "finish_reason": "stop"});
    body["structured_outputs"]["choice"][0] = "no way at all".into();
    assert_eq!(replies(&server, body.clone()), [hidden]);

    for (field, value) in
        [("reasoning_effort", json!("some")), ("thinking_token_budget", json!(-2))]
    {
        let mut body = body.clone();
        body[field] = value;
        server.post(CHAT, &body).fails(400, Some(field), &[field]);
    }
}
