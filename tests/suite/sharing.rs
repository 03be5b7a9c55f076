//! Tenants beside each other, and the limits of users and of everybody.

use serde_json::{Value, json};

use crate::common::server::{finish, is_silent, until};
use crate::common::tenants::{FOR_YEARS, Tenants, post_as};
use crate::common::tiny;

const AS_A: &str = "Authorization: Bearer a-key\r\n";

fn endless() -> Value {
    json!({"prompt": "Once upon a time", "max_tokens": 512})
}

#[test]
fn a_full_server_refuses_the_tenant_that_filled_it_and_serves_the_newcomer() {
    let file = Tenants::new(&[("a", ""), ("b", "")]);
    let server = file.serve("gpt2", &["--no-kv-cache", "--max-batch", "2", "--max-queue", "2"]);
    let waiting = || server.metric("vllm:num_requests_waiting");
    let begin = |number: u32| {
        let client = server.begin_at("/generate", AS_A, &endless());
        until(|| {
            (server.metric("vllm:num_requests_running"), waiting())
                == (number.min(2).into(), number.saturating_sub(2).into())
        });
        client
    };
    let [first, second, third, newest] = [1, 2, 3, 4].map(begin);
    post_as(&server, "a", "/generate", &endless()).fails(503, None, &["4 places"]);
    let answer =
        post_as(&server, "b", "/generate", &json!({"prompt": "Once upon a time", "max_tokens": 3}))
            .ok();
    assert_eq!(answer["completion"], ", the world");
    assert!(finish(newest)["error"]["message"].as_str().unwrap().contains("more than its share"));
    assert!([first, second, third].iter().all(is_silent));
}

#[test]
fn a_higher_priority_gets_more_of_the_batch() {
    let file = Tenants::new(&[
        ("a", "priority = \"low\""),
        ("b", "priority = \"High\""),
        ("c", "priority = \"low\""),
    ]);
    for (other, preempted) in [("b", 7.0), ("c", 4.0)] {
        let server = file.serve("gpt2", &["--no-speculation", "--max-batch", "9"]);
        let flood = |name| {
            [(); 9].map(|()| {
                server.begin_at(
                    "/generate",
                    &format!("Authorization: Bearer {name}-key\r\n"),
                    &endless(),
                )
            })
        };
        let _first = flood("a");
        until(|| server.metric("vllm:num_requests_running") == 9.0);
        let _second = flood(other);
        let tokens = || {
            server.metric(&format!(r#"inference_tokens_total{{direction="out",model="openai-community/gpt2",tenant="{other}"}}"#))
        };
        until(|| server.metric("preemptions_total") >= preempted);
        let before = tokens();
        until(|| tokens() > before + 20.0);
        assert_eq!(server.metric("preemptions_total"), preempted);
    }
}

#[test]
fn each_user_has_a_limit_within_the_tenants() {
    let file = Tenants::new(&[
        ("a", "user_requests_per_minute = 2\nrequests_per_minute = 7"),
        ("b", "user_requests_per_minute = 1"),
    ]);
    let server = file.serve(&tiny("plain"), &[]);
    let ask = |name, path, user: Value| {
        post_as(&server, name, path, &json!({"prompt": "a", "max_tokens": 1, "user": user}))
    };
    ask("a", "/generate", json!("7")).ok();
    ask("a", "/v1/completions", json!(7)).ok();
    for _ in 0..9 {
        ask("a", "/v1/completions", json!("7")).fails(
            429,
            None,
            &["this user may make 2 requests"],
        );
    }
    ask("b", "/generate", json!("7")).ok();
    for user in [json!("other"), json!("other"), Value::Null, Value::Null, Value::Null] {
        ask("a", "/generate", user).ok();
    }
    ask("a", "/generate", json!("new")).fails(429, None, &["this key may make 7"]);
}

#[test]
fn global_limits_hold_over_all_tenants_and_a_refusal_costs_none_of_them() {
    let own = format!("requests_per_minute = 2\ntoken_budget = 10\n{FOR_YEARS}");
    let short = json!({"prompt": [1, 2], "max_tokens": 3, "ignore_eos": true});
    for (limit, words) in [
        ("requests_per_minute = 3".into(), "service may make 3"),
        (format!("token_budget = 15\n{FOR_YEARS}"), "service's budget of 15"),
    ] {
        let file = Tenants::new(&[("a", &own), ("b", &format!("{own}\n[global]\n{limit}"))]);
        let server = file.serve(&tiny("plain"), &[]);
        let ask = |name| post_as(&server, name, "/v1/completions", &short);
        ["a", "a", "b"].into_iter().for_each(|name| _ = ask(name).ok());
        (0..3).for_each(|_| ask("b").fails(429, None, &[words]));
        file.write(&[("b", &own)]);
        until(|| ask("b").status == 200);
        ask("b").fails(429, None, &["this key"]);
    }

    let file = Tenants::new(&[("a", ""), ("b", "[global]\nconcurrent_requests = 1")]);
    let server = file.serve("gpt2", &["--no-kv-cache"]);
    let client = server.begin_at("/generate", AS_A, &endless());
    post_as(&server, "b", "/v1/completions", &short).fails(
        429,
        None,
        &["service may have 1 requests at once"],
    );
    drop(client);
    until(|| post_as(&server, "b", "/v1/completions", &short).status == 200);
}

#[test]
fn a_tenant_that_leaves_its_large_schemas_behind_holds_up_no_other() {
    let file = Tenants::new(&[("a", ""), ("b", "")]);
    let server = file.serve(&tiny("qwen3"), &[]);
    for prefix in ["p", "q", "r", "s"] {
        let names = Vec::from_iter((0..16_000).map(|number| format!("{prefix}{number}")));
        let properties =
            serde_json::Map::from_iter(names.iter().map(|name| (name.clone(), json!({}))));
        let schema = json!({"properties": properties, "required": names});
        drop(server.begin_at(
            "/generate",
            AS_A,
            &json!({"prompt": "a", "structured_outputs": {"json": schema}}),
        ));
    }
    let body = json!({"prompt": "a", "structured_outputs": {"choice": ["yes"]}});
    assert_eq!(post_as(&server, "b", "/generate", &body).ok()["completion"], "yes");
}
