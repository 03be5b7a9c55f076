//! What `/v1/responses` keeps, for whom and for how long, on one replica.

use std::net::TcpListener;

use serde_json::{Value, json};

use crate::common::server::{Reply, Server, until};
use crate::common::tenants::{Tenants, post_as};
use crate::common::{tiny, with};
use crate::dialects::{RESPONSES, serve, serve_with};

fn asking(fields: Value) -> Value {
    let body = json!({"input": "Hi", "max_output_tokens": 8, "seed": 1, "chat_template_kwargs": {"opening": "</think>"}});
    with(&body, fields)
}

fn send_as(server: &Server, name: &str, method: &str, response: &Value) -> Reply {
    let path = format!("{RESPONSES}/{}", response["id"].as_str().unwrap());
    server.send(method, &path, &[("x-api-key", &format!("{name}-key"))], b"")
}

/// The statuses with which the tenant gets the `response`, continues it, and refers to each of its items.
fn statuses(server: &Server, name: &str, response: &Value) -> Vec<u16> {
    let items = response["output"].as_array().unwrap().iter();
    let references =
        items.map(|item| json!({"input": [{"role": "user", "content": "Hi"}, {"type": "item_reference", "id": item["id"]}]}));
    let bodies = references.chain([json!({"previous_response_id": response["id"]})]);
    let post =
        |fields| post_as(server, name, RESPONSES, &with(&asking(fields), json!({"store": false})));
    let replies = bodies.map(post).chain([send_as(server, name, "GET", response)]);
    let mut statuses: Vec<_> = replies.map(|reply| reply.status).collect();
    statuses.dedup();
    statuses
}

#[test]
fn references_give_the_answer_that_the_whole_conversation_gives() {
    let server = serve(&[]);
    let tools = json!([{"type": "function", "name": "up", "parameters": {"type": "object", "properties": {}}}]);
    let calling = json!({
        "instructions": "Only for the first turn.", "tools": tools, "tool_choice": {"type": "function", "name": "up"},
        "thinking_token_budget": 4, "chat_template_kwargs": {"opening": "<think>"}, "max_output_tokens": null, "stream": true,
    });
    let first = server.post(RESPONSES, &asking(calling)).events().pop().unwrap()["response"].take();
    assert_eq!(send_as(&server, "", "GET", &first).ok(), first);
    let [reasoning, call] = &first["output"].as_array().unwrap()[..] else { panic!("{first}") };
    let user = json!({"role": "user", "content": "Hi"});
    let output =
        json!({"type": "function_call_output", "call_id": call["call_id"], "output": "Done"});
    let answer = |fields| server.post(RESPONSES, &asking(fields)).ok();
    let gist = |response: &Value| {
        (response["usage"]["input_tokens"].clone(), response["output"][0]["content"].clone())
    };
    let whole = answer(json!({"input": [user, reasoning, call, output]}));
    let references = json!([user, {"id": reasoning["id"]}, {"type": "item_reference", "id": call["id"]}, output]);
    assert_eq!(gist(&answer(json!({"input": references}))), gist(&whole));
    let second = answer(json!({"input": [output], "previous_response_id": first["id"]}));
    assert_eq!(gist(&second), gist(&whole));

    // A response has its own copy of the conversation before it.
    send_as(&server, "", "DELETE", &first).ok();
    assert_eq!(
        gist(&answer(json!({"previous_response_id": second["id"]}))),
        gist(&answer(json!({"input": [user, reasoning, call, output, second["output"][0], user]})))
    );
}

#[test]
fn a_gone_id_is_a_404_that_names_its_field() {
    let server = serve(&[]);
    let refusals = [
        (
            server.post(RESPONSES, &asking(json!({"previous_response_id": "resp_1"}))),
            Some("previous_response_id"),
        ),
        (server.post(RESPONSES, &asking(json!({"input": [{"id": "msg_1"}]}))), Some("input")),
        (server.get("/v1/responses/resp_1"), None),
        (server.send("DELETE", "/v1/responses/resp_1", &[], b""), None),
    ];
    for (reply, param) in refusals {
        reply.fails(404, param, &["_1", "store: false", "--response-store-ttl"]);
    }
    server.get("/v1/responses/%ff").fails(404, None, &[]);
}

#[test]
fn delete_removes_a_response_with_all_of_its_items() {
    let server = serve(&[]);
    let tools = json!([{"type": "function", "name": "up", "parameters": {"type": "object", "properties": {}}}]);
    let calling = json!({"tools": tools, "tool_choice": "required", "logit_bias": {"300": 100}, "max_output_tokens": null});
    let response = server.post(RESPONSES, &asking(calling)).ok();
    assert_eq!(response["output"].as_array().unwrap().len(), 16);
    assert_eq!(statuses(&server, "", &response), [200]);
    assert_eq!(send_as(&server, "", "DELETE", &response).ok()["deleted"], true);
    assert_eq!(statuses(&server, "", &response), [404]);
}

#[test]
fn nothing_is_kept_with_store_false_or_without_a_store_or_past_the_time_limit() {
    for (flags, store) in [(&[][..], false), (&["--response-store-mb", "0"], true)] {
        let server = serve(flags);
        let response = server.post(RESPONSES, &asking(json!({"store": store}))).ok();
        assert_eq!(response["store"], false);
        assert_eq!(statuses(&server, "", &response), [404]);
    }
    let server = serve(&["--response-store-ttl", "0.2"]);
    let response = server.post(RESPONSES, &asking(json!({}))).ok();
    assert_eq!(response["store"], true);
    until(|| send_as(&server, "", "GET", &response).status == 404);
    assert_eq!(statuses(&server, "", &response), [404]);
}

#[test]
fn a_tenant_can_neither_read_nor_delete_nor_crowd_out_anothers_response() {
    let file = Tenants::new(&[("a", ""), ("b", "")]);
    let server = file.serve(&tiny("llama"), &["--response-store-mb", "1"]);
    let of_a = post_as(&server, "a", RESPONSES, &asking(json!({}))).ok();
    assert_eq!(statuses(&server, "b", &of_a), [404]);
    send_as(&server, "b", "DELETE", &of_a).fails(404, None, &[]);

    let large = asking(json!({"metadata": {"a": "a".repeat(300_000)}}));
    let of_b = [(); 4].map(|()| post_as(&server, "b", RESPONSES, &large).ok());
    assert_eq!(
        of_b.each_ref().map(|one| send_as(&server, "b", "GET", one).status),
        [404, 200, 200, 200]
    );
    assert_eq!(statuses(&server, "a", &of_a), [200]);
}

fn referring(response: &Value) -> Value {
    asking(json!({"input": [{"id": response["output"][0]["id"]}]}))
}

#[test]
fn an_item_outlasts_its_tenants_large_responses_and_lives_for_as_long_as_it_is_used() {
    let server = serve(&["--response-store-mb", "1"]);
    let first = server.post(RESPONSES, &asking(json!({}))).ok();
    for _ in 0..4 {
        server.post(RESPONSES, &asking(json!({"metadata": {"a": "a".repeat(300_000)}}))).ok();
    }
    send_as(&server, "", "GET", &first).fails(404, None, &[]);
    server.post(RESPONSES, &referring(&first)).ok();

    let server = serve(&["--response-store-ttl", "3"]);
    let [used, unused] = [(); 2].map(|()| server.post(RESPONSES, &asking(json!({}))).ok());
    let uses = || server.post(RESPONSES, &referring(&used)).status == 200;
    until(|| uses() && send_as(&server, "", "GET", &unused).status == 404);
    assert!(uses());
    server.post(RESPONSES, &referring(&unused)).fails(404, Some("input"), &[]);
}

/// The template leaves the history out of the Prompt, so the context is no limit.
#[test]
fn references_are_limited_in_number_and_in_bytes() {
    let server = serve_with("{{ messages[-1].content }}", &[]);
    let mut response = server.post(RESPONSES, &asking(json!({}))).ok();
    let items = vec![json!({"id": response["output"][0]["id"]}); 4097];
    server.post(RESPONSES, &asking(json!({"input": items}))).fails(
        400,
        Some("input"),
        &["over 4096"],
    );

    let input = json!([{"role": "user", "content": "a".repeat(1_500_000)}, {"role": "user", "content": "Hi"}]);
    let after = |earlier: &Value| {
        server.post(
            RESPONSES,
            &asking(json!({"input": input, "previous_response_id": earlier["id"]})),
        )
    };
    for _ in 0..3 {
        response = after(&response).ok();
    }
    after(&response).fails(400, Some("input"), &["over 4 MiB"]);
}

#[test]
fn while_redis_is_down_a_replica_keeps_its_own_responses_and_calls_no_other_gone() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let server = serve(&["--redis-url", &format!("redis://{}", silent.local_addr().unwrap())]);
    let response = server.post(RESPONSES, &asking(json!({}))).ok();
    assert_eq!(statuses(&server, "", &response), [200]);
    server.get("/v1/responses/resp_1").fails(503, None, &["Redis"]);
}
