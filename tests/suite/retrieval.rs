//! `/v1/embeddings`, `/v1/rerank` and `--embed`.

use serde_json::{Value, json};
use vllm_inferencer::{EncodeRequest, Kernels};

use crate::common::server::{Server, until};
use crate::common::{binary, run, run_with_stdin, tiny};
use crate::encoders::{encoder, from_base64};

const EMBED: &str = "/v1/embeddings";

fn serve(flags: &[&str]) -> Server {
    let models = [
        "--device",
        "cpu",
        "--model",
        &tiny("roberta"),
        "--model",
        &tiny("xlm_reranker"),
        "--model",
        &tiny("bert"),
    ];
    Server::spawn(binary(&models).args(["--served-model-name", "e"]).args(flags)).ready()
}

fn floats(array: &Value) -> Vec<f32> {
    serde_json::from_value(array.clone()).unwrap()
}

fn vectors(answer: &Value) -> Vec<Vec<f32>> {
    answer["data"].as_array().unwrap().iter().map(|entry| floats(&entry["embedding"])).collect()
}

#[test]
fn embeddings_come_as_floats_or_base64_from_text_or_ids() {
    let (server, texts) = (serve(&[]), ["the cat", "", "a dog ran"]);
    let expected = encoder(&tiny("roberta"), Kernels::Tuned).embed(texts).unwrap();
    let answer = server.post(EMBED, &json!({"input": texts, "user": "ada"})).ok();
    assert_eq!(vectors(&answer), expected);
    assert_eq!((&answer["model"], &answer["data"][2]["index"]), (&json!("e"), &json!(2)));

    let ids = texts
        .map(|text| server.post("/tokenize", &json!({ "prompt": text })).ok()["tokens"].take());
    assert_eq!(
        answer["usage"]["total_tokens"],
        ids.iter().map(|ids| ids.as_array().unwrap().len()).sum::<usize>()
    );
    assert_eq!(server.post(EMBED, &json!({ "input": ids })).ok(), answer);
    let one = server.post(EMBED, &json!({"input": ids[0], "encoding_format": "base64"})).ok();
    assert_eq!(from_base64(&one["data"][0]["embedding"]), expected[0]);

    let cut = |model: &str| {
        vectors(
            &server.post(EMBED, &json!({"input": "the cat", "dimensions": 5, "model": model})).ok(),
        )
        .remove(0)
    };
    assert_eq!(cut("e"), expected[0][..5]);
    assert!((cut(&tiny("bert")).iter().map(|x| x * x).sum::<f32>() - 1.0).abs() < 1e-5);
}

#[test]
fn too_long_a_text_is_named_unless_it_may_be_cut() {
    let (strict, lenient) = (serve(&[]), serve(&["--truncate"]));
    let (long, longer) = ("a ".repeat(60), "a ".repeat(90_000));
    let refused = strict.post(EMBED, &json!({"input": ["a", long]}));
    refused.fails(
        400,
        Some("input"),
        &["input[1] has", "48 tokens", "\"truncate\": true", "--truncate"],
    );
    assert_eq!(refused.json()["error"]["code"], "context_length_exceeded");
    lenient.post(EMBED, &json!({"input": long, "truncate": false})).fails(
        400,
        Some("input"),
        &["input[0]"],
    );

    let cut = lenient.post(EMBED, &json!({ "input": longer })).ok();
    assert_eq!(cut["usage"]["prompt_tokens"], 48);
    assert_eq!(strict.post(EMBED, &json!({"input": long, "truncate": true})).ok(), cut);
    assert_eq!(strict.post(EMBED, &json!({"input": long, "truncate_prompt_tokens": -1})).ok(), cut);
    assert_eq!(
        strict.post(EMBED, &json!({"input": long, "truncate_prompt_tokens": 9})).ok()["usage"]["prompt_tokens"],
        9
    );

    // WordPiece drops whitespace, so bytes say nothing of a text's Tokens.
    let embed =
        |text: String| strict.post(EMBED, &json!({"input": text, "model": tiny("bert")})).ok();
    assert_eq!(embed(format!("a{}a", " ".repeat(50_000))), embed("a a".into()));
    let padded = json!({"input": " ".repeat(1 << 18), "model": tiny("bert")});
    strict.post(EMBED, &padded).fails(400, Some("input"), &["131072 bytes"]);
    let body = json!({"query": "a", "documents": ["a", "a", long]});
    strict.post("/rerank", &body).fails(
        400,
        Some("documents"),
        &["documents[2]", "with the query"],
    );
    lenient.post("/rerank", &body).ok();
}

#[test]
fn bad_bodies_are_refused_by_field() {
    let server = serve(&[]);
    for (route, body, param, words) in [
        (EMBED, json!({}), "input", "required"),
        (EMBED, json!({"input": []}), "input", "empty"),
        (EMBED, json!({"input": ["a", 1]}), "input", "must be a string"),
        (EMBED, json!({"input": vec!["a"; 2049]}), "input", "2048"),
        (EMBED, json!({"input": "a ".repeat(1 << 19)}), "input", "has about"),
        (EMBED, json!({"input": [[0, 5, 2], [79, 84]]}), "input", "input[1] is not this Model's"),
        (EMBED, json!({"input": [0, 9906, 2]}), "input", "check_embedding_ctx_length=False"),
        (EMBED, json!({"input": "a", "dimensions": 25}), "dimensions", "1 to 24"),
        (EMBED, json!({"input": "a", "dimensions": 0}), "dimensions", "1 to 24"),
        (EMBED, json!({"input": "a", "encoding_format": "hex"}), "encoding_format", "base64"),
        (EMBED, json!({"input": "a", "prompt_name": "query"}), "prompt_name", "it has none"),
        (
            EMBED,
            json!({"input": "a", "truncate_prompt_tokens": 2}),
            "truncate_prompt_tokens",
            "2 special",
        ),
        (
            EMBED,
            json!({"input": "a", "truncate_prompt_tokens": -2}),
            "truncate_prompt_tokens",
            "-1",
        ),
        (EMBED, json!({"input": "a", "normalize": false}), "normalize", "not supported"),
        ("/v1/rerank", json!({"documents": ["a"]}), "query", "required"),
        ("/v1/rerank", json!({"query": " ", "documents": ["a"]}), "query", "empty"),
        ("/v1/rerank", json!({"query": "a", "documents": "a"}), "documents", "array"),
        (
            "/v1/rerank",
            json!({"query": "a", "documents": [], "top_n": -1}),
            "top_n",
            "whole number",
        ),
    ] {
        server.post(route, &body).fails(400, Some(param), &[words]);
    }
}

#[test]
fn reranking_puts_the_best_first() {
    let (server, documents) = (serve(&[]), ["the cat", "a dog", "rain fell", "the cat"]);
    let engine = encoder(&tiny("xlm_reranker"), Kernels::Tuned);
    let scores = engine.encode(&EncodeRequest::rerank("who", documents)).unwrap().concat();
    let mut expected: Vec<_> = scores.into_iter().enumerate().collect();
    expected.sort_by(|a, b| b.1.total_cmp(&a.1));
    let results =
        |route, body| server.post(route, &body).ok()["results"].as_array().unwrap().clone();
    let pair = |result: &Value| {
        serde_json::from_value(json!([result["index"], result["relevance_score"]])).unwrap()
    };

    let all = results("/v1/rerank", json!({"query": "who", "documents": documents}));
    assert_eq!(all.iter().map(pair).collect::<Vec<(usize, f32)>>(), expected);
    let objects = documents.map(|text| json!({ "text": text }));
    let best = results(
        "/rerank",
        json!({"query": "who", "documents": objects, "top_n": 1, "return_documents": true}),
    );
    assert_eq!(
        (best.len(), pair(&best[0]), &best[0]["document"]),
        (1, expected[0], &objects[expected[0].0])
    );
    assert!(results("/rerank", json!({"query": "who", "documents": []})).is_empty());
}

#[test]
fn coheres_v2_requests_are_answered() {
    let server = serve(&[]);
    let mut body = json!({"query": "who", "documents": ["the cat", "a dog"], "priority": 0});
    let results = |route, body: &Value| server.post(route, body).ok()["results"].take();
    assert_eq!(results("/v2/rerank", &body), results("/v1/rerank", &body));
    let counted =
        format!(r#"inference_requests_total{{model="{}",status="200"}}"#, tiny("xlm_reranker"));
    until(|| server.metric(&counted) == 2.0);

    body["documents"][1] = "a dog ran ".repeat(400).into();
    server.post("/v2/rerank", &body).fails(400, Some("documents"), &["documents[1]"]);
    let with = |field: &str, value: Value| {
        let mut body = body.clone();
        body[field] = value;
        body
    };
    assert_eq!(
        results("/v2/rerank", &with("max_tokens_per_doc", json!(4096))),
        results("/v1/rerank", &with("truncate", json!(true)))
    );
    for (field, value) in [("max_tokens_per_doc", json!(3)), ("relevant_spans", json!({}))] {
        server.post("/v2/rerank", &with(field, value)).fails(400, Some(field), &[field]);
    }
}

#[test]
fn the_response_cache_keeps_single_texts_and_each_is_billed() {
    let server = serve(&["--response-cache-ttl", "600"]);
    let embed = |body: Value| {
        let reply = server.post(EMBED, &body);
        (reply.headers["x-cache"] == "hit", reply.ok())
    };
    let answers = [json!(["a", "b"]), json!(["c", "a"]), json!(["b", "c", "a"])]
        .map(|input| embed(json!({ "input": input })));
    assert_eq!(answers.each_ref().map(|(hit, _)| *hit), [false, false, true]);
    let [first, second, third] = answers.each_ref().map(|(_, answer)| vectors(answer));
    assert_eq!([&first[0], &first[1], &second[0]], [&third[2], &third[0], &third[1]]);
    assert_eq!(second[1], first[0]);
    let tokens: f64 =
        answers.iter().map(|(_, answer)| answer["usage"]["total_tokens"].as_f64().unwrap()).sum();
    assert_eq!(
        server.metric(r#"inference_tokens_total{direction="in",model="e",tenant="default"}"#),
        tokens
    );
    assert!(
        !embed(json!({"input": "a", "dimensions": 3})).0
            && !embed(json!({"input": "a", "model": tiny("bert")})).0
    );
}

#[test]
fn the_cli_embeds_a_prompt_or_a_file() {
    let embed = |flags: &[&str]| {
        let mut command = binary(&["--embed", "--device", "cpu", "--model", &tiny("bert")]);
        command.args(flags);
        command
    };
    let expected = encoder(&tiny("bert"), Kernels::Tuned).embed(["the cat", "a dog"]).unwrap();
    let printed: Vec<f32> =
        serde_json::from_str(&run(&mut embed(&["--prompt", "the cat"])).ok()).unwrap();
    assert_eq!(printed, expected[0]);
    let lines = |stdout: &str| {
        Vec::from_iter(stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()))
    };
    for file in
        ["the cat\r\n\r\na dog", "{\"input\": \"the cat\"}\n\n{\"id\": 7, \"text\": \"a dog\"}\n"]
    {
        let lines = lines(&run_with_stdin(&mut embed(&["--input", "-"]), file.as_bytes()).ok());
        assert_eq!(Vec::from_iter(lines.iter().map(|line| floats(&line["embedding"]))), expected);
        assert_eq!(lines[1]["line"], 3);
    }

    let file = format!("{}\na dog", "a ".repeat(99));
    let failed = run_with_stdin(&mut embed(&["--input", "-"]), file.as_bytes());
    failed.fails(2, &["line 1", "--truncate"]);
    assert_eq!(floats(&lines(&failed.stdout)[1]["embedding"]), expected[1]);
    let cut = lines(
        &run_with_stdin(
            &mut embed(&["--input", "-", "--truncate", "--dimensions", "4"]),
            file.as_bytes(),
        )
        .ok(),
    );
    assert_eq!((&cut[0]["prompt_tokens"], floats(&cut[0]["embedding"]).len()), (&json!(40), 4));
    run(&mut embed(&["--input", "-", "--prompt-name", "other"])).fails(2, &["document, query"]);
    run(&mut embed(&["--prompt", "a", "--temperature", "1"])).fails(2, &["cannot be used with"]);
    run(&mut embed(&[])).fails(2, &["--prompt"]);
}
