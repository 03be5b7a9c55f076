//! Who gets in, and what tenants can learn of each other.

use serde_json::json;

use crate::common::server::{METRICS_KEY, Reply, Server};
use crate::common::tenants::{FOR_YEARS, Tenants, post_as};
use crate::common::{binary, run, tiny};

#[test]
fn beyond_loopback_the_server_starts_only_with_a_key_or_no_auth() {
    // With no Model to load, a server that does start ends at once.
    let (no_model, tenants) = (tempfile::tempdir().unwrap(), Tenants::new(&[("a", "")]));
    let start = |args: &[&str], variables: &[(&str, &str)]| {
        let mut command = binary(&["--host", "0.0.0.0", "--port", "0", "--model"]);
        run(command.arg(no_model.path()).args(args).envs(variables.iter().copied()))
    };
    for refused in [
        start(&[], &[]),
        start(&["--metrics-key", "a"], &[]),
        start(&[], &[("INFERENCER_NO_AUTH", "0")]),
    ] {
        refused.fails(2, &["anyone who can reach 0.0.0.0", "--api-key", "--tenants", "--no-auth"]);
        assert!(!refused.stderr.contains("listening"), "{refused:?}");
    }
    for started in [
        start(&["--no-auth"], &[]),
        start(&[], &[("INFERENCER_NO_AUTH", "1")]),
        start(&["--api-key", "a"], &[("INFERENCER_NO_AUTH", "0")]),
        start(&["--tenants", tenants.path().to_str().unwrap()], &[]),
        start(&["--host", "127.0.0.1"], &[]),
    ] {
        started.fails(1, &["listening on", "no config.json"]);
    }
}

fn get_with(server: &Server, path: &str, key: &str) -> Reply {
    server.send("GET", path, &[("authorization", &format!("Bearer {key}"))], b"")
}

#[test]
fn metrics_show_tenants_only_to_the_metrics_key() {
    let file = Tenants::new(&[("acme", ""), ("globex", "")]);
    let mut without_key =
        binary(&["--model", &tiny("plain"), "--served-model-name=m", "--tenants"]);
    let servers = [
        file.serve(&tiny("plain"), &["--served-model-name=m"]),
        Server::spawn(without_key.arg(file.path())).ready(),
    ];
    for server in &servers {
        for (tenant, tokens) in [("acme", 3), ("globex", 4)] {
            let body = json!({"prompt": "a", "max_tokens": tokens, "ignore_eos": true});
            post_as(server, tenant, "/v1/completions", &body).ok();
        }
        let others = ["acme-key", "wrong", ""].map(|key| get_with(server, "/metrics", key));
        for Reply { body, .. } in others.into_iter().chain([server.get("/metrics")]) {
            assert!(body.contains("inference_tokens_total{direction=\"out\",model=\"m\"} 7\n"));
            assert!(body.contains("\nvllm:num_requests_waiting{model_name="));
            assert!(
                ["acme", "globex", "tenant="].iter().all(|word| !body.contains(word)),
                "{body}"
            );
        }
    }
    let acme = r#"inference_tokens_total{direction="out",model="m",tenant="acme"}"#;
    assert_eq!(servers[0].metric(acme), 3.0);
    assert!(!servers[1].metrics().contains("acme"));
    get_with(&servers[0], "/v1/models", METRICS_KEY).fails(401, None, &[]);
}

#[test]
fn no_answer_names_another_tenant_or_shows_its_cached_work() {
    let limits = format!("[global]\ntoken_budget = 500\n{FOR_YEARS}");
    let file = Tenants::new(&[("globex", ""), ("acme", &limits)]);
    let server =
        file.serve(&tiny("plain"), &["--model", &tiny("bert"), "--response-cache-ttl=600"]);
    let text = "Zebras quickly vex a jumpy dwarf; Zebras quickly vex a jumpy fox.";
    let requests = [
        ("/generate", json!({"prompt": text, "max_tokens": 2})),
        ("/v1/embeddings", json!({"input": "the cat"})),
        ("/v1/completions", json!({"prompt": "a", "max_tokens": 60, "n": 10})),
        ("/generate", json!({"prompt": "a", "model": "other"})),
    ];
    let ask = |tenant| requests.each_ref().map(|(path, body)| post_as(&server, tenant, path, body));
    let (first, second) = (ask("globex"), ask("acme"));
    assert_eq!(second.each_ref().map(|reply| reply.status), [200, 200, 429, 404]);
    assert_eq!(second[0].json()["cached_tokens"], first[0].json()["cached_tokens"]);
    assert!(second[..2].iter().all(|reply| reply.headers["x-cache"] == "miss"));

    let pages = ["/health", "/livez", "/metrics", "/openapi.json", "/", "/v1/models", "/nowhere"];
    for reply in second.into_iter().chain(pages.map(|path| get_with(&server, path, "acme-key"))) {
        let whole = format!("{:?} {}", reply.headers, reply.body);
        assert!(!whole.contains("globex"), "{whole}");
    }
}
