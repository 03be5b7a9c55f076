//! The routes of a running server.

mod common;

use common::server::{Server, finish, is_silent};
use common::{binary, cases};
use serde_json::json;

#[test]
fn generate_and_health_answer_as_specified() {
    let server = Server::gpt2(&["--device", "cpu"]);
    let mut response =
        server.generate(&json!({"prompt": "Once upon a time", "max_tokens": 3})).ok();
    assert!(response["time_ms"].take().is_u64());
    let expected = json!({
        "text": "Once upon a time, the world", "tokens_generated": 3, "time_ms": null,
        "completion": ", the world", "token_ids": [11, 262, 995], "prompt_tokens": 4,
        "cached_tokens": 0, "finish_reason": "length",
    });
    assert_eq!(response, expected);
    let version = env!("CARGO_PKG_VERSION");
    assert_eq!(
        server.get("/health").ok(),
        json!({"status": "ok", "model": "openai-community/gpt2", "device": "cpu", "version": version,
               "revision": "607a30d783dfa663caf39e06633721c8d4cfcd7e", "precision": "f32",
               // Users record this, so it never changes.
               "system_fingerprint": "fp_ad12e96b055fa4b8"})
    );
}

#[test]
fn max_tokens_defaults_to_50_or_the_room_that_is_left() {
    let server = Server::tiny(&[]);
    let response = server
        .generate(&json!({"prompt": "Once upon a time", "max_tokens": null, "logprobs": true}))
        .ok();
    assert_eq!(response["tokens_generated"], 50);
    assert_eq!(response["logprobs"].as_array().unwrap().len(), 50);
    let response = server.generate(&json!({"prompt": "#".repeat(125)})).ok();
    assert_eq!(
        (&response["tokens_generated"], &response["finish_reason"]),
        (&json!(3), &json!("length"))
    );
}

#[test]
fn the_body_is_json_whatever_its_content_type() {
    let server = Server::tiny(&[]);
    for kind in ["application/json", "application/x-www-form-urlencoded", "text/plain"] {
        let body = "\u{feff}{\"prompt\": \"a\"}";
        server.send("POST", "/generate", &[("Content-Type", kind)], body.as_bytes()).ok();
    }
}

#[test]
fn bad_requests_get_400_with_the_field_and_the_server_carries_on() {
    let server = Server::tiny(&["--max-tokens-limit", "100"]);
    let table: &[(_, _, &[&str])] = &[
        (json!({}), Some("prompt"), &["required"]),
        (json!({"prompt": null}), Some("prompt"), &["required"]),
        (json!({"prompt": ""}), Some("prompt"), &["empty"]),
        (json!({"prompt": 5}), Some("prompt"), &["a string", "5"]),
        (json!({"prompt": ["a"]}), Some("prompt"), &["a string"]),
        (json!({"promt": "a"}), Some("promt"), &["unknown field", "prompt"]),
        (json!({"prompt": "a", "max_tokens": 0}), Some("max_tokens"), &["1 to 100", "not 0"]),
        (json!({"prompt": "a", "max_tokens": 101}), Some("max_tokens"), &["1 to 100", "101"]),
        (json!({"prompt": "a", "max_tokens": -1}), Some("max_tokens"), &["-1"]),
        (json!({"prompt": "a", "max_tokens": 1.5}), Some("max_tokens"), &["1.5"]),
        (json!({"prompt": "a", "max_tokens": 1e30}), Some("max_tokens"), &["whole number"]),
        (json!({"prompt": "a", "max_tokens": "3"}), Some("max_tokens"), &["whole number"]),
        (json!({"prompt": "a", "logprobs": 1}), Some("logprobs"), &["true or false"]),
        (json!({"prompt": "#".repeat(128)}), Some("prompt"), &["128 Tokens", "no room"]),
        (
            json!({"prompt": "#".repeat(120), "max_tokens": 9}),
            Some("max_tokens"),
            &["120", "room for 8"],
        ),
        (json!({"prompt": "#".repeat(2_000_000)}), Some("prompt"), &["2000000 bytes"]),
        (json!({"prompt": "a", "x": vec![json!({}); 40_000]}), None, &["32768 objects"]),
        (json!({"prompt": "\"}".repeat(80_000)}), Some("prompt"), &["160000 bytes"]),
        (json!(["a"]), None, &["JSON object"]),
    ];
    for (body, param, words) in table {
        server.generate(body).fails(400, *param, words);
    }
    let deep = "[".repeat(100_000);
    for body in [&b""[..], b"prompt=a", b"{\"prompt\": \"\xff\"}", deep.as_bytes()] {
        server.send("POST", "/generate", &[], body).fails(400, None, &["not valid JSON"]);
    }
    server.generate(&json!({"prompt": "a"})).ok();
}

#[test]
fn other_errors_have_the_same_shape() {
    let server = Server::tiny(&[]);
    server.get("/nope").fails(404, None, &["/nope"]);
    let wrong = server.get("/generate");
    wrong.fails(405, None, &["GET"]);
    assert_eq!(wrong.headers["allow"], "POST");
    server.send("POST", "/health", &[], b"").fails(405, None, &["POST"]);
    for size in [(2 << 20) + 1, 10 << 20] {
        server.send("POST", "/generate", &[], &vec![b' '; size]).fails(413, None, &["2097152"]);
    }
}

#[test]
fn browsers_may_call_only_from_the_same_or_a_listed_origin() {
    let from = |server: &Server, origin: &str| {
        server.send("POST", "/generate", &[("Origin", origin)], br#"{"prompt": "a"}"#)
    };
    let closed = Server::tiny(&[]);
    for origin in ["https://app.example", "null", "http://127.0.0.1:1"] {
        from(&closed, origin).fails(403, None, &[origin, "--cors-origin"]);
    }
    from(&closed, &format!("http://{}", closed.address)).ok();

    let rebound = [("Host", "app.example"), ("Origin", "http://app.example")];
    closed.send("GET", "/health", &rebound, b"").fails(403, None, &[]);

    let open = Server::tiny(&["--cors-origin", "https://App.example/,https://b.example"]);
    assert_eq!(
        from(&open, "https://app.example").headers["access-control-allow-origin"],
        "https://app.example"
    );
    from(&open, "https://c.example").fails(403, None, &[]);
    let preflight = [("Origin", "https://b.example"), ("Access-Control-Request-Method", "POST")];
    let reply = open.send("OPTIONS", "/generate", &preflight, b"");
    assert_eq!(reply.status, 200);
    assert_eq!(reply.headers["access-control-allow-methods"], "POST");
}

#[test]
fn nan_logits_fail_one_request_only() {
    let folder = common::tiny_with_nan();
    let server = Server::spawn(binary(&["--model"]).arg(folder.path())).ready();
    let short = json!({"prompt": "a", "max_tokens": 5});
    let before = server.generate(&short).ok();
    server.generate(&json!({"prompt": "a", "max_tokens": 20})).fails(500, None, &["NaN"]);
    assert_eq!(server.generate(&short).ok()["token_ids"], before["token_ids"]);
}

#[test]
fn concurrent_clients_each_get_their_own_answer() {
    let server = Server::tiny(&[]);
    let cases = cases("tiny/plain.jsonl");
    let begin = |case: &common::Case| {
        server.begin(&json!({"prompt": case.prompt, "max_tokens": case.max_tokens}))
    };
    let sockets: Vec<_> = cases.iter().cycle().take(30).map(begin).collect();
    for (socket, case) in sockets.into_iter().zip(cases.iter().cycle()) {
        assert_eq!(finish(socket)["token_ids"], json!(case.token_ids));
    }
}

#[test]
fn health_answers_during_a_long_generation() {
    let server = Server::gpt2(&["--no-kv-cache"]);
    let long = server.begin(&json!({"prompt": "Once upon a time", "max_tokens": 512}));
    for _ in 0..20 {
        assert_eq!(server.get("/health").ok()["status"], "ok");
    }
    assert!(is_silent(&long));
}

/// The KiB that each of several `rounds` of so many `requests` adds to the server. The least counts:
/// a leak shows in every round, and an allocator's growth does not.
fn least_growth(server: &Server, rounds: usize, requests: usize, max_tokens: usize) -> u64 {
    // Few words, since the Tokenizer keeps up to 10,000 that it has seen.
    let round = |round| {
        let before = server.resident_kib();
        for n in 0..requests {
            server
                .generate(
                    &json!({"prompt": format!("{round} {}", n % 32), "max_tokens": max_tokens}),
                )
                .ok();
        }
        server.resident_kib().saturating_sub(before)
    };
    (0..rounds).map(round).min().unwrap()
}

#[test]
fn a_hundred_requests_do_not_grow_memory() {
    let server = Server::gpt2(&[]);
    // Long enough for the int8 copies to be built.
    server.generate(&json!({"prompt": "Hello"})).ok();
    let growth = least_growth(&server, 4, 25, 2);
    assert!(growth <= 25, "25 requests took {growth} KiB");
}

#[test]
fn no_request_leaves_64_bytes_behind() {
    let growth = least_growth(&Server::tiny(&[]), 4, 1024, 2);
    assert!(growth < 64, "1,024 requests took {growth} KiB");
}
