//! Metrics, the request log, keys, quotas and the response cache, on one replica.

use std::collections::HashMap;
use std::fs;
use std::io::Read;
use std::net::TcpListener;

use crate::common::hub::{Fault, Hub};
use crate::common::server::{Reply, Server, until};
use crate::common::tenants::{FOR_YEARS, Tenants, post_as};
use crate::common::{binary, edit_weights, run, set, tiny, tiny_copy, tiny_with_nan};
use serde_json::{Value, json};
use tempfile::TempDir;
use vllm_inferencer::{Device, ModelLoader, Precision};

/// Over two blocks of the KV Cache.
const LONG: &str = "Zebras quickly vex a jumpy dwarf; Zebras quickly vex a jumpy fox.";

/// The series of `/metrics`, less their `model` or `model_name` label.
fn metrics(server: &Server) -> HashMap<String, f64> {
    let series = |line: &str| {
        let (name, value) = line.rsplit_once(' ').unwrap();
        let parts = name
            .split(['{', ',', '}'])
            .filter(|part| !part.is_empty() && !part.starts_with("model"));
        (parts.collect::<Vec<_>>().join(" ").replace('"', ""), value.parse().unwrap())
    };
    server.metrics().lines().filter(|line| !line.starts_with('#')).map(series).collect()
}

fn number(value: &Value) -> f64 {
    value.as_f64().unwrap()
}

fn retry_after(reply: &Reply) -> u64 {
    reply.headers["retry-after"].to_str().unwrap().parse().unwrap()
}

#[test]
fn metrics_count_what_was_served() {
    let server = Server::tiny(&["--served-model-name", "tiny", "--kv-cache-mb", "1"]);
    let body = json!({"prompt": LONG, "max_tokens": 40, "temperature": 0, "ignore_eos": true});
    let usages = [(); 2].map(|()| server.post("/v1/completions", &body).ok()["usage"].clone());
    server.generate(&json!({})).fails(400, Some("prompt"), &[]);
    server.get("/nowhere").fails(404, None, &[]);
    let (prompt, cached) = (
        number(&usages[0]["prompt_tokens"]),
        number(&usages[1]["prompt_tokens_details"]["cached_tokens"]),
    );
    assert!(cached >= 32.0);

    until(|| metrics(&server)["vllm:kv_cache_usage_perc"] == 0.0);
    let all = metrics(&server);
    for (series, expected) in [
        ("inference_requests_total status=200", 2.0),
        ("inference_requests_total status=400", 1.0),
        ("inference_requests_total status=500", 0.0),
        ("inference_duration_seconds_count operation=queue", 2.0),
        ("inference_duration_seconds_count operation=first_token", 2.0),
        ("inference_duration_seconds_count operation=between_tokens", 78.0),
        ("inference_duration_seconds_count operation=total", 2.0),
        ("inference_tokens_total direction=in tenant=default", 2.0 * prompt),
        ("inference_tokens_total direction=out tenant=default", 80.0),
        ("kv_cache_hits_total", cached),
        ("cache_misses_total", 2.0 * prompt - cached),
        ("vllm:num_requests_running", 0.0),
        ("vllm:num_requests_waiting", 0.0),
        ("vllm:cache_config_info block_size=16 num_gpu_blocks=128", 1.0),
    ] {
        assert_eq!(all.get(series), Some(&expected), "{series} in {all:#?}");
    }
    assert!(
        (1.0..=all["draft_tokens_proposed_total"]).contains(&all["draft_tokens_accepted_total"])
    );
    assert!(
        !all.contains_key("gpu_memory_used_bytes")
            && !all.contains_key("inference_requests_total status=404")
    );
    assert!(
        server
            .get("/metrics")
            .body
            .contains(r#"inference_requests_total{model="tiny",status="200"} 2"#)
    );
}

#[test]
fn gauges_follow_a_busy_engine_and_clients_that_leave() {
    let server = Server::gpt2(&["--no-kv-cache", "--max-batch", "1"]);
    let endless = json!({"prompt": "Once upon a time", "max_tokens": 512});
    let clients = [(); 3].map(|()| server.begin(&endless));
    let load = || {
        let all = metrics(&server);
        let share = all["vllm:kv_cache_usage_perc"];
        (
            all["vllm:num_requests_running"],
            all["vllm:num_requests_waiting"],
            share > 0.0 && share < 1.0,
        )
    };
    until(|| load() == (1.0, 2.0, true));
    drop(clients);
    until(|| load() == (0.0, 0.0, false));
    until(|| metrics(&server).get("inference_requests_total status=499") == Some(&3.0));
}

#[test]
fn liveness_and_metrics_answer_while_loading() {
    let hub = Hub::start("plain", &[Fault::Hold]);
    let server = Server::spawn(&mut hub.client(&[]));
    assert_eq!(
        ["/livez", "/metrics", "/health"].map(|path| server.get(path).status),
        [200, 200, 503]
    );
    hub.release();
}

#[test]
fn the_json_log_has_a_line_a_request_and_no_prompt_or_key() {
    const TRACE: &str = "00-0af7651916cd43dd8448eb211c80319c-b7ad6b7169203331-01";
    let damaged = tiny_with_nan();
    let args = ["--log-format", "json", "--api-key", "hunter2-key", "--model"];
    let server = Server::spawn(binary(&args).arg(damaged.path())).ready();
    let send = |id: &str, path: &str, key: &str, body: Value| {
        let headers = [("x-request-id", id), ("traceparent", TRACE), ("authorization", key)];
        let reply = server.send("POST", path, &headers, body.to_string().as_bytes());
        assert_eq!(reply.headers["x-request-id"], id);
        reply
    };
    let key = "Bearer hunter2-key";
    let good =
        send("good", "/generate?hunter2", key, json!({"prompt": "hunter2", "max_tokens": 1})).ok();
    send("typo", "/generate", key, json!({"prompt": ["hunter2"]}));
    send("lost", "/hunter2", key, json!({}));
    send("stranger", "/generate", "Bearer hunter2", json!({"prompt": "hunter2"}));
    let body = json!({"prompt": "a", "stream": true, "temperature": 0, "ignore_eos": true});
    assert_eq!(send("broken", "/v1/completions", key, body).status, 200);
    let ids =
        [(); 2].map(|()| server.send("GET", "/livez", &[("x-request-id", "a b")], b"").headers);
    assert_ne!(ids[0]["x-request-id"], ids[1]["x-request-id"]);

    server.signal("TERM");
    let log = server.wait().stderr;
    assert!(!log.contains("hunter2"), "{log}");
    let lines: Vec<Value> = log.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    for (id, expected) in [
        (
            "good",
            json!({"status": 200, "route": "/generate", "tenant": "default", "traceparent": TRACE, "tokens_in": good["prompt_tokens"], "tokens_out": 1}),
        ),
        ("typo", json!({"status": 400, "error": "invalid_value"})),
        ("lost", json!({"status": 404, "route": null})),
        ("stranger", json!({"status": 401, "tenant": null})),
        ("broken", json!({"status": 500, "error": "generation_failed"})),
    ] {
        let own: Vec<_> = lines.iter().filter(|line| line["request_id"] == id).collect();
        assert_eq!(own.len(), 1, "{id} in {log}");
        for (field, value) in expected.as_object().unwrap() {
            assert_eq!(&own[0][field], value, "{}", own[0]);
        }
    }
}

#[test]
fn a_failure_to_start_is_json_too() {
    let failed = run(&mut binary(&["--log-format", "json", "--api-key", ""]));
    assert_eq!(serde_json::from_str::<Value>(&failed.stderr).unwrap()["level"], "ERROR");
}

#[test]
fn every_route_needs_the_key_unless_it_is_described_as_open() {
    let server = Server::tiny(&["--api-key", "right\n"]);
    let mut open = Vec::new();
    for (path, methods) in server.get("/openapi.json").ok()["paths"].as_object().unwrap() {
        let (method, operation) = methods.as_object().unwrap().iter().next().unwrap();
        let body: &[u8] = if method == "post" { b"{}" } else { b"" };
        let send = |headers: &[_]| {
            server.send(&method.to_uppercase(), &path.replace("{id}", "a"), headers, body)
        };
        if operation.get("security").is_some() {
            assert_eq!(send(&[]).status, 200);
            open.push(path.clone());
            continue;
        }
        send(&[]).fails(401, None, &["Authorization: Bearer"]);
        for wrong in ["Bearer wrong", "Bearer ", "Bearer righ", "Basic right", "right"] {
            assert_eq!(send(&[("authorization", wrong)]).headers["www-authenticate"], "Bearer");
        }
        assert_ne!(send(&[("authorization", "bearer right")]).status, 401);
    }
    open.sort();
    assert_eq!(open, ["/health", "/livez", "/metrics"]);
    server.send("POST", "/generate", &[], &vec![b' '; 8 << 20]).fails(401, None, &[]);
}

#[test]
fn bad_settings_are_refused_and_secrets_are_not_repeated() {
    let fails = |args: &[&str], words: &[&str]| {
        let outcome = run(&mut binary(args));
        outcome.fails(2, words);
        assert!(!outcome.stderr.contains("hunter2"), "{outcome:?}");
    };
    fails(&["--api-key", " "], &["--api-key", "empty"]);
    fails(&["--api-key", "hunter2 é"], &["ASCII"]);
    fails(&["--api-key", "hunter2", "--tenants", "a"], &["cannot be used with"]);
    fails(&["--api-key", "hunter2", "--no-auth"], &["--no-auth cannot be used with"]);
    fails(&["--metrics-key", ""], &["--metrics-key", "INFERENCER_METRICS_KEY", "empty"]);
    fails(&["--metrics-key", "hunter2 é"], &["ASCII"]);
    fails(&["--tenants", "no-such-file"], &["no-such-file"]);
    fails(&["--tenants", &tiny("plain")], &["not a regular file"]);
    fails(&["--redis-url", "http://:hunter2@localhost"], &["redis://"]);
    fails(&["--response-cache-ttl", "0"], &["seconds"]);
    run(binary(&[]).env("INFERENCER_API_KEY", "")).fails(2, &["INFERENCER_API_KEY", "empty"]);
    let secrets = ["INFERENCER_API_KEY", "INFERENCER_METRICS_KEY", "INFERENCER_REDIS_URL"]
        .map(|name| (name, "hunter2"));
    assert!(!run(binary(&["--help"]).envs(secrets)).ok().contains("hunter2"));
}

#[test]
fn requests_a_minute_are_limited_for_each_tenant() {
    let file = Tenants::new(&[("a", "requests_per_minute = 3"), ("b", "")]);
    let server = file.serve(&tiny("plain"), &[]);
    let ask = |name| post_as(&server, name, "/tokenize", &json!({"prompt": "a"}));
    let replies = [(); 7].map(|()| ask("a"));
    assert_eq!(replies.iter().filter(|reply| reply.status == 200).count(), 3);
    let refused = replies.iter().find(|reply| reply.status != 200).unwrap();
    refused.fails(429, None, &["3 requests a minute"]);
    assert!((1..=60).contains(&retry_after(refused)));
    ask("b").ok();
}

#[test]
fn a_budget_is_charged_what_was_used_and_is_never_overdrawn() {
    let file = Tenants::new(&[("a", &format!("token_budget = 30\n{FOR_YEARS}"))]);
    let server = file.serve(&tiny("plain"), &[]);
    let ask = |max_tokens: usize, mut body: Value| {
        (body["prompt"], body["max_tokens"]) = (json!([1, 2]), json!(max_tokens));
        post_as(&server, "a", "/v1/completions", &body)
    };
    let hopeless = ask(15, json!({"n": 2}));
    hopeless.fails(429, None, &["32 Tokens", "whole budget is 30"]);
    assert_eq!(hopeless.headers["x-should-retry"], "false");
    assert_eq!(ask(28, json!({"logit_bias": {"0": 100}})).ok()["usage"]["total_tokens"], 3);
    ask(5, json!({"n": 2, "ignore_eos": true, "stream": true})).chunks();
    ask(5, json!({"temperature": -1})).fails(400, Some("temperature"), &[]);
    let refused = ask(14, json!({}));
    refused.fails(429, None, &["16 Tokens", "more than is left"]);
    assert!(retry_after(&refused) > 60 && !refused.headers.contains_key("x-should-retry"));
    ask(13, json!({"ignore_eos": true})).ok();
    ask(0, json!({})).fails(429, None, &[]);
}

#[test]
fn a_chat_with_no_length_may_use_the_rest_of_a_budget_without_holding_it() {
    const CHAT: &str = "/v1/chat/completions";
    let budget = |tokens| format!("token_budget = {tokens}\n{FOR_YEARS}");
    let file = Tenants::new(&[("a", &budget(150)), ("b", &budget(30_000))]);
    let folder = tiny_copy("llama");
    set(&folder.path().join("config.json"), "max_position_embeddings", json!(40_000));
    let server = file.serve(folder.path().to_str().unwrap(), &["--response-cache-ttl", "600"]);
    let mut body = json!({"messages": [{"role": "user", "content": "a"}], "ignore_eos": true, "n": 2, "seed": 1});
    let answer = post_as(&server, "a", CHAT, &body).ok();
    assert_eq!(
        (&answer["usage"]["total_tokens"], &answer["choices"][1]["finish_reason"]),
        (&json!(150), &json!("length"))
    );
    post_as(&server, "a", CHAT, &body).fails(429, None, &[]);
    file.write(&[("a", &budget(400)), ("b", &budget(30_000))]);
    until(|| post_as(&server, "a", CHAT, &body).json()["usage"]["total_tokens"] == 250);

    let _endless = server.begin_at(CHAT, "Authorization: Bearer b-key\r\n", &body);
    until(|| metrics(&server)["vllm:num_requests_running"] > 0.0);
    (body["max_tokens"], body["ignore_eos"], body["logit_bias"]) =
        (5000.into(), false.into(), json!({"2": 100}));
    post_as(&server, "b", CHAT, &body).ok();
}

#[test]
fn one_tenant_cannot_fill_the_queue() {
    let file = Tenants::new(&[("a", "concurrent_requests = 2"), ("b", "concurrent_requests = 1")]);
    let server = file.serve("gpt2", &["--no-kv-cache", "--max-batch", "3", "--max-queue", "0"]);
    let endless = json!({"prompt": "Once upon a time", "max_tokens": 512, "stream": true});
    let clients =
        [(); 2].map(|()| server.begin_at("/generate", "Authorization: Bearer a-key\r\n", &endless));
    until(|| metrics(&server).get("inference_tokens_total direction=out tenant=a") >= Some(&4.0));
    let ask = |name| post_as(&server, name, "/generate", &json!({"prompt": "a", "max_tokens": 1}));
    let refused = ask("a");
    refused.fails(429, None, &["2 requests at once"]);
    assert_eq!(retry_after(&refused), 1);
    (0..3).for_each(|_| _ = ask("b").ok());
    drop(clients);
    until(|| ask("a").status == 200);
}

#[test]
fn requests_for_many_choices_leave_another_tenant_room_in_the_pool() {
    let file = Tenants::new(&[("a", "concurrent_requests = 3"), ("b", "")]);
    // 1,808 positions, of which each of these choices may need 201.
    let server = file.serve("gpt2", &["--no-kv-cache", "--kv-cache-mb", "128"]);
    let wide =
        json!({"prompt": "a", "n": 100, "max_tokens": 200, "ignore_eos": true, "stream": true});
    let mut clients = [(); 3]
        .map(|()| server.begin_at("/v1/completions", "Authorization: Bearer a-key\r\n", &wide));
    clients.iter_mut().for_each(|client| client.read_exact(&mut [0]).unwrap());
    assert_eq!(metrics(&server)["vllm:num_requests_waiting"], 0.0);
    post_as(&server, "b", "/generate", &json!({"prompt": "a", "max_tokens": 1})).ok();
}

#[test]
fn a_full_queue_costs_none_of_the_requests_in_a_minute() {
    let file = Tenants::new(&[("a", ""), ("b", "requests_per_minute = 1")]);
    let server = file.serve("gpt2", &["--no-kv-cache", "--max-batch", "1", "--max-queue", "0"]);
    let body = json!({"prompt": "Once upon a time", "max_tokens": 512});
    let _client = server.begin_at("/generate", "Authorization: Bearer a-key\r\n", &body);
    until(|| metrics(&server)["vllm:num_requests_running"] == 1.0);
    (0..4).for_each(|_| post_as(&server, "b", "/generate", &body).fails(503, None, &[]));
}

#[test]
fn with_a_key_the_page_works_through_a_proxy_with_a_name() {
    let server = Server::tiny(&["--api-key", "a"]);
    let ask = |origin| {
        let headers =
            [("host", "llm.example.com"), ("origin", origin), ("authorization", "Bearer a")];
        server.send("POST", "/generate", &headers, br#"{"prompt": "a"}"#).status
    };
    assert_eq!(["https://llm.example.com", "https://other.example.com"].map(ask), [200, 403]);
}

#[test]
fn tenants_reload_and_a_bad_file_keeps_the_old_ones() {
    let budget = |tokens| format!("token_budget = {tokens}\n{FOR_YEARS}");
    let file = Tenants::new(&[("a", &budget(4)), ("b", "")]);
    let server = file.serve(&tiny("plain"), &[]);
    let body = json!({"prompt": [1], "max_tokens": 1});
    let statuses =
        || ["a", "b", "c"].map(|name| post_as(&server, name, "/v1/completions", &body).status);
    assert_eq!(metrics(&server)["inference_tokens_total direction=in tenant=b"], 0.0);
    assert_eq!(statuses(), [200, 200, 401]);

    file.write(&[("c", "requests_a_minute = 5")]);
    server.signal("HUP");
    assert!(server.await_log("keeping the old tenants").contains("line 3"));
    assert_eq!((statuses(), metrics(&server)["tenants_file_rejected"]), ([200, 200, 401], 1.0));
    fs::remove_file(file.path()).unwrap();
    server.await_log("keeping the old tenants");

    file.write(&[("a", &budget(6)), ("c", "")]);
    server.await_log("reloaded");
    assert_eq!([statuses(), statuses()], [[200, 401, 200], [429, 401, 200]]);
    assert_eq!(metrics(&server)["tenants_file_rejected"], 0.0);
}

#[test]
fn tenants_share_no_cache_entries() {
    let file = Tenants::new(&[("a", ""), ("b", "")]);
    let server =
        file.serve(&tiny("plain"), &["--response-cache-ttl", "600", "--model", &tiny("bert")]);
    let embed = |name| {
        post_as(&server, name, "/v1/embeddings", &json!({"input": "a"})).headers["x-cache"] == "hit"
    };
    assert_eq!(["a", "b", "b"].map(embed), [false, false, true]);
    let ask = |name, max_tokens: usize| {
        let reply =
            post_as(&server, name, "/generate", &json!({"prompt": LONG, "max_tokens": max_tokens}));
        (reply.headers["x-cache"] == "hit", reply.ok()["cached_tokens"] != 0)
    };
    assert_eq!([ask("a", 1), ask("b", 1)], [(false, false); 2]);
    assert_eq!([ask("b", 1), ask("b", 2)], [(true, false), (false, true)]);
}

#[test]
fn a_cached_answer_is_the_computed_one_and_is_billed_as_that() {
    let model = tiny("llama");
    let cached = Server::spawn(&mut binary(&[
        "--model",
        &model,
        "--no-prefix-cache",
        "--response-cache-ttl",
        "600",
    ]))
    .ready();
    let plain = Server::spawn(&mut binary(&["--model", &model, "--no-prefix-cache"])).ready();
    let end_token = fs::read_to_string(format!("{model}/generation_config.json")).unwrap();
    let end_token = serde_json::from_str::<Value>(&end_token).unwrap()["eos_token_id"].clone();
    let end_token = end_token.get(0).unwrap_or(&end_token).to_string();
    let completion = |more: Value| {
        let mut body = json!({"prompt": "a b", "max_tokens": 6, "seed": 1});
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        ("/v1/completions", body)
    };
    let requests = [
        ("/generate", json!({"prompt": "a b", "logprobs": true})),
        ("/generate", json!({"prompt": "a b", "stream": true})),
        (
            "/v1/chat/completions",
            json!({"messages": [{"role": "user", "content": "a"}], "max_tokens": 6, "temperature": 0}),
        ),
        completion(json!({})),
        completion(json!({"seed": 2})),
        completion(json!({"prompt": "a c"})),
        completion(json!({"prompt": ["a b", "c"], "n": 2})),
        completion(json!({"n": 2})),
        completion(
            json!({"max_tokens": 5, "stream": true, "stream_options": {"include_usage": true}}),
        ),
        completion(json!({"temperature": 0.5})),
        completion(json!({"top_k": 2})),
        completion(json!({"top_p": 0.5})),
        completion(json!({"repetition_penalty": 2})),
        completion(json!({"presence_penalty": 1})),
        completion(json!({"frequency_penalty": 1})),
        completion(json!({"logit_bias": {end_token: 100}})),
        completion(json!({"stop": "e"})),
        completion(json!({"ignore_eos": true})),
        completion(json!({"add_special_tokens": false})),
        completion(json!({"echo": true})),
        completion(json!({"echo": true, "logprobs": 3})),
    ];
    let lasting = |reply: Reply| {
        assert_eq!(reply.status, 200, "{}", reply.body);
        let parts = reply.body.split("data: ").filter_map(|part| serde_json::from_str(part).ok());
        let strip = |mut part: serde_json::Map<String, Value>| {
            part.retain(|field, _| !["id", "created", "time_ms"].contains(&field.as_str()));
            part
        };
        parts.map(strip).collect::<Vec<_>>()
    };
    for expected in ["miss", "hit"] {
        for (path, body) in &requests {
            let reply = cached.post(path, body);
            assert_eq!(reply.headers["x-cache"], expected, "{body}");
            let answer = lasting(reply);
            assert!(!answer.is_empty() && answer == lasting(plain.post(path, body)), "{body}");
        }
    }
    let (ours, theirs) = (metrics(&cached), metrics(&plain));
    for series in
        ["in", "out"].map(|way| format!("inference_tokens_total direction={way} tenant=default"))
    {
        assert_eq!(ours[&series], theirs[&series]);
    }
    assert_eq!(2.0 * ours["cache_misses_total"], theirs["cache_misses_total"]);
    let (path, unseeded) = completion(json!({"seed": null}));
    assert!(!cached.post(path, &unseeded).headers.contains_key("x-cache"));
}

#[test]
fn a_failed_answer_is_not_cached() {
    let damaged = tiny_with_nan();
    let server =
        Server::spawn(binary(&["--response-cache-ttl", "600", "--model"]).arg(damaged.path()))
            .ready();
    for _ in 0..2 {
        let reply =
            server.post("/v1/completions", &json!({"prompt": "a", "seed": 1, "ignore_eos": true}));
        reply.fails(500, None, &["NaN"]);
        assert_eq!(reply.headers["x-cache"], "miss");
    }
}

#[test]
fn a_fingerprint_follows_the_content_of_a_model_and_not_its_place() {
    let loader =
        |folder: &TempDir| ModelLoader::new(folder.path().to_str().unwrap()).device(Device::Cpu);
    let fingerprint = |folder: &TempDir| loader(folder).load().unwrap().fingerprint().unwrap();
    let folder = tiny_copy("plain");
    let mut seen = vec![fingerprint(&folder)];
    assert_eq!(seen[0], fingerprint(&tiny_copy("plain")));
    seen.push(loader(&folder).precision(Precision::Int8).load().unwrap().fingerprint().unwrap());

    let stale = loader(&folder).load().unwrap();
    edit_weights(folder.path(), |tensors| {
        let bias = tensors.get_mut("transformer.ln_f.bias").unwrap();
        *bias = (&*bias + 1.0).unwrap();
    });
    seen.push(fingerprint(&folder));
    for (file, key, value) in [
        ("tokenizer.json", "normalizer", json!({"type": "Lowercase"})),
        ("config.json", "layer_norm_epsilon", json!(0.5)),
        ("generation_config.json", "eos_token_id", json!(5)),
    ] {
        set(&folder.path().join(file), key, value);
        seen.push(fingerprint(&folder));
    }
    assert!(stale.fingerprint().unwrap_err().to_string().contains("changed after it was loaded"));
    seen.sort();
    seen.dedup();
    assert_eq!(seen.len(), 6);
}

#[test]
fn limits_and_the_cache_work_beside_a_redis_that_never_answers() {
    let silent = TcpListener::bind("127.0.0.1:0").unwrap();
    let url = format!("redis://:hunter2@{}", silent.local_addr().unwrap());
    let file = Tenants::new(&[("a", &format!("token_budget = 4\n{FOR_YEARS}"))]);
    let server = file.serve(&tiny("plain"), &["--redis-url", &url, "--response-cache-ttl", "600"]);
    assert!(!server.await_log("Redis is down").contains("hunter2"));
    let body = json!({"prompt": [1], "max_tokens": 1, "seed": 1});
    let replies = [(); 3].map(|()| post_as(&server, "a", "/v1/completions", &body));
    assert_eq!(replies.each_ref().map(|reply| reply.status), [200, 200, 429]);
    assert_eq!(replies[1].headers["x-cache"], "hit");
    assert_eq!(metrics(&server)["redis_circuit_open"], 1.0);
}
