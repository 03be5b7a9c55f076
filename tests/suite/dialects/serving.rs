//! Keys, quotas, metrics and the memory bound, on `/v1/responses` and `/v1/messages`.

use serde_json::json;

use super::answers::{count, text};
use super::bodies::short_requests;
use super::{MESSAGES, RESPONSES, serve_with};
use crate::common::server::{Reply, Server, until};
use crate::common::tenants::{FOR_YEARS, Tenants, post_as};
use crate::common::{binary, tiny, with};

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
