//! Several Models in one server.

use std::fs;

use serde_json::{Value, json};

use crate::common::server::{Server, finish, is_silent, until};
use crate::common::{binary, cases, run, tiny, tiny_copy};

#[test]
fn model_routes_and_each_route_has_a_default_of_its_kind() {
    let names = ["bert", "plain", "llama", "xlm_reranker"].map(tiny);
    let server =
        Server::spawn(binary(&[]).args(names.iter().flat_map(|name| ["--model", name]))).ready();
    for (model, variant) in [(Value::Null, "plain"), (json!(names[2]), "llama")] {
        let case = &cases(&format!("tiny/{variant}.jsonl"))[0];
        let body = json!({"prompt": case.prompt, "max_tokens": case.max_tokens, "model": model, "temperature": 0});
        assert_eq!(server.generate(&body).ok()["completion"], case.completion);
        let answer = server.post("/v1/completions", &body).ok();
        assert_eq!(
            (&answer["model"], &answer["choices"][0]["text"]),
            (&json!(tiny(variant)), &json!(case.completion))
        );
    }
    assert_eq!(server.post("/v1/embeddings", &json!({"input": "a"})).ok()["model"], names[0]);
    let template = |name| {
        server.get(&format!("/tokenizer_info?model={name}")).ok()["chat_template"].is_string()
    };
    assert!(template(&names[2]) && !template(&names[1]));

    let ask = |route, model: &str| {
        let fields =
            json!({"prompt": "a", "input": "a", "query": "a", "documents": ["a"], "model": model});
        server.post(route, &fields)
    };
    ask("/v1/completions", "other").fails(404, Some("model"), &[&names.join("\", \"")]);
    ask("/v1/completions", &names[0]).fails(
        400,
        Some("model"),
        &["is an embedder", "/v1/embeddings"],
    );
    ask("/v1/embeddings", &names[3]).fails(400, Some("model"), &["is a reranker", "/v1/rerank"]);
    ask("/v1/rerank", &names[1]).fails(
        400,
        Some("model"),
        &["is a generator", "/v1/chat/completions"],
    );
    Server::tiny(&[]).post("/v1/embeddings", &json!({"input": "a"})).fails(
        400,
        Some("model"),
        &["needs an embedder", "--model"],
    );

    assert_eq!(server.get("/health").ok()["models"], json!(names));
    let cards = server.get("/v1/models").ok()["data"].take();
    assert_eq!([0, 1, 3].map(|at| &cards[at]["kind"]), ["embedder", "generator", "reranker"]);
    for (name, count) in names.iter().zip([1.0, 2.0, 2.0, 0.0]) {
        until(|| {
            server.metric(&format!(r#"inference_requests_total{{model="{name}",status="200"}}"#))
                == count
        });
        assert_eq!(
            server.metric(&format!(r#"vllm:num_requests_waiting{{model_name="{name}"}}"#)),
            0.0
        );
    }
}

#[test]
fn a_busy_model_does_not_starve_the_others() {
    let flags = [
        "--model",
        "gpt2",
        "--model",
        &tiny("plain"),
        "--model",
        &tiny("bert"),
        "--no-speculation",
    ];
    let server = Server::spawn(&mut binary(&flags)).ready();
    let busy = server.begin_at(
        "/v1/completions",
        "",
        &json!({"prompt": "a", "max_tokens": 1000, "ignore_eos": true}),
    );
    until(|| {
        server.metric(r#"vllm:num_requests_running{model_name="openai-community/gpt2"}"#) == 1.0
    });
    assert_eq!(
        finish(server.begin(&json!({"prompt": "a", "max_tokens": 5, "model": tiny("plain")})))["tokens_generated"],
        5
    );
    server.post("/v1/embeddings", &json!({"input": "a"})).ok();
    assert!(is_silent(&busy));
}

#[test]
fn a_tenants_budget_covers_all_the_models() {
    let folder = tempfile::tempdir().unwrap();
    let key = hex::encode(<sha2::Sha256 as sha2::Digest>::digest("key"));
    fs::write(
        folder.path().join("t"),
        format!("[tenants.ada]\nkey_sha256 = \"{key}\"\ntoken_budget = 30"),
    )
    .unwrap();
    let server = Server::tiny(&[
        "--model",
        &tiny("roberta"),
        "--tenants",
        folder.path().join("t").to_str().unwrap(),
    ]);
    let post = |route, body: Value| {
        server
            .send("POST", route, &[("authorization", "Bearer key")], body.to_string().as_bytes())
            .status
    };
    assert_eq!(server.post("/v1/embeddings", &json!({"input": "a"})).status, 401);
    assert_eq!(post("/v1/embeddings", json!({"input": vec![""; 12]})), 200);
    assert_eq!(post("/generate", json!({"prompt": "a", "max_tokens": 9})), 429);
    assert_eq!(post("/v1/embeddings", json!({"input": vec![""; 4]})), 429);
    assert_eq!(post("/v1/embeddings", json!({"input": vec![""; 3]})), 200);
}

#[test]
fn a_models_file_gives_each_its_own_settings() {
    let folder = tiny_copy("bert");
    let (path, plain, adapter) =
        (folder.path().join("models.yaml"), tiny("plain"), tiny("lora/gpt2"));
    let text = format!(
        "\u{feff}# Ours\r\nmodels:\r\n- id: ./\r\n  name: 2024\r\n\r\n- id: {plain}\r\n  name: exact\r\n  adapters:\r\n    tuned: {adapter}\r\n\
         - {{id: {plain}, name: small, quantization: INT8, max_tokens: 4}}\r\n"
    );
    fs::write(&path, text).unwrap();
    let with = |flags: &[&str]| {
        let mut command = binary(flags);
        command.arg("--models").arg(&path);
        command
    };
    let server = Server::spawn(&mut with(&[])).ready();
    assert_eq!(server.get("/health").ok()["models"], json!(["2024", "exact", "tuned", "small"]));
    assert_eq!(
        ["exact", "small"]
            .map(|name| server.get(&format!("/v1/models/{name}")).ok()["precision"].take()),
        ["f32", "int8"]
    );
    server.generate(&json!({"prompt": "a", "max_tokens": 5, "model": "small"})).fails(
        400,
        Some("max_tokens"),
        &["1 to 4"],
    );
    let text = server.generate(&json!({"prompt": "a"})).ok()["text"].take();
    assert_eq!(run(&mut with(&["--prompt", "a"])).ok(), format!("{}\n", text.as_str().unwrap()));
    assert!(run(&mut with(&["--prompt", "a", "--embed"])).ok().starts_with('['));
    assert_eq!(run(&mut with(&["--download-only"])).ok().lines().count(), 3);
    run(&mut with(&["--prompt", "a", "--lora", &format!("x={adapter}")])).ok();
    run(with(&[]).env("INFERENCER_MODEL", "gpt2"))
        .fails(2, &["cannot be used with", "INFERENCER_MODEL:"]);

    for (text, words) in [
        ("", "models"),
        ("models: []", "is empty"),
        ("- id: gpt2", "expected models:"),
        ("models:\n- gpt2", "- id:"),
        ("models:\n- name: a", "missing field `id`"),
        ("models:\n- id: gpt2\n  maxtokens: 3", "unknown field `maxtokens`"),
        ("models:\n\t- id: gpt2", "line 2"),
        ("models:\n- id: gpt2\n- id: ''", "models[1]"),
        ("models:\n- {id: gpt2, quantization: q4}", "f32 or int8"),
        ("models:\n- {id: gpt2, max_tokens: 0}", "max_tokens"),
        ("models:\n- {id: gpt2, adapters: {a: x/y, a: x/z}}", "duplicate"),
        ("models:\n- {id: gpt2, name: a}\n- {id: b/c, name: a}", "named a"),
    ] {
        fs::write(&path, text).unwrap();
        run(&mut with(&["--port", "0", "--offline"])).fails(2, &[words]);
    }
    run(&mut binary(&["--model", "a/b", "--model", "a/c", "--revision", "main"]))
        .fails(2, &["--models"]);
}
