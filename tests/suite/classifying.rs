//! `/classify`, `--classify` and its jobs.

use serde_json::{Value, json};
use vllm_inferencer::{Kernels, ProblemType};

use crate::common::server::Server;
use crate::common::{binary, run, tiny};
use crate::encoders::encoder;
use crate::jobs::{each, job, records, table};

const SENTIMENT: &str = "distilbert/distilbert-base-uncased-finetuned-sst-2-english";
const MULTI: &str = "modernbert_classifier";

fn floats(array: &Value) -> Vec<f32> {
    serde_json::from_value(array.clone()).unwrap()
}

#[test]
fn a_real_classifier_tells_praise_from_blame() {
    let verdict = |text| {
        let printed =
            run(&mut binary(&["--classify", "--model", SENTIMENT, "--prompt", text])).ok();
        let answer = records(&printed).remove(0);
        assert!(
            answer["probabilities"][answer["label"].as_str().unwrap()].as_f64().unwrap() > 0.99
        );
        answer["label"].clone()
    };
    assert_eq!(
        ["A lovely film.", "The parcel came late and broken."].map(verdict),
        ["POSITIVE", "NEGATIVE"]
    );
}

#[test]
fn the_route_answers_as_the_library_does_with_the_first_classifier() {
    let models = ["distilbert_regression", "bert", MULTI].map(tiny);
    let flags = models.iter().flat_map(|model| ["--model", model]);
    let server = Server::spawn(binary(&["--device", "cpu"]).args(flags)).ready();
    let (engine, texts) = (encoder(&tiny(MULTI), Kernels::Tuned), ["the cat", "", "a dog ran"]);
    assert_eq!(engine.problem_type(), ProblemType::MultiLabel);
    for route in ["/classify", "/v1/classify"] {
        let answer = server.post(route, &json!({ "input": texts })).ok();
        assert_eq!(answer["labels"], json!(["late", "broken", "=rude"]));
        for (index, expected) in engine.classify(texts).unwrap().into_iter().enumerate() {
            let entry = &answer["data"][index];
            assert_eq!(floats(&entry["probs"]), expected.probabilities);
            assert_eq!(
                json!([entry["index"], entry["label"], entry["num_classes"]]),
                json!([index, expected.label, 3])
            );
            let best = engine.labels().iter().position(|label| *label == expected.label).unwrap();
            assert!(
                expected.probabilities.iter().all(|&other| other <= expected.probabilities[best])
            );
        }
    }

    let ask = |body: Value| server.post("/classify", &body);
    // One label makes a reranker, which classifies too.
    assert_eq!(ask(json!({"input": "a", "model": models[0]})).ok()["data"][0]["num_classes"], 1);
    ask(json!({"input": "a", "model": models[1]})).fails(
        400,
        Some("model"),
        &["an embedder", "a classifier"],
    );
    ask(json!({"input": "a", "use_activation": false})).fails(400, Some("use_activation"), &[]);
    ask(json!({"input": []})).fails(400, Some("input"), &["empty"]);
    ask(json!({"input": ["a", "the cat ".repeat(400)]})).fails(
        400,
        Some("input"),
        &["input[1]", "450"],
    );
    assert_eq!(
        ask(json!({"input": "the cat ".repeat(400), "truncate": true})).ok()["usage"]["total_tokens"],
        450
    );
    server.post("/v1/embeddings", &json!({"input": "a", "model": models[2]})).fails(
        400,
        Some("model"),
        &["/classify"],
    );
}

#[test]
fn a_table_gets_the_label_and_each_labels_number() {
    let input = ("in.csv", &b"id;label;text\n007;x;the cat\n8;y;\n"[..]);
    let flags = ["--classify", "--prompt-column", "text"];
    let (done, output) = job(MULTI, input, "out.csv", &flags);
    done.fails(2, &["1 of 2"]);
    let (rows, expected) = (
        table(&output, b';'),
        encoder(&tiny(MULTI), Kernels::Tuned).classify(["the cat"]).unwrap().remove(0),
    );
    assert_eq!(
        rows[0],
        ["id", "label", "text", "label_2", "p(late)", "p(broken)", "p(=rude)", "error"]
    );
    assert_eq!((&*rows[1][0], rows[1][3].trim_start_matches('\'')), ("007", &*expected.label));
    assert_eq!(
        Vec::from_iter(rows[1][4..7].iter().map(|cell| cell.parse::<f32>().unwrap())),
        expected.probabilities
    );
    assert!(rows[2][3].is_empty() && rows[2][7].contains("empty"));

    let (_, output) = job("distilbert_regression", input, "out.csv", &flags);
    assert_eq!(table(&output, b';')[0][4], "score(LABEL_0)");
    job("bert", input, "out.csv", &flags).0.fails(2, &["is an embedder, not a classifier"]);
}

#[test]
fn json_rows_and_batch_lines_are_classified() {
    let run = |name, text: &str| {
        records(&job(MULTI, (name, text.as_bytes()), "", &["--classify"]).0.ok())
    };
    let lines = run("in.jsonl", "{\"text\": \"the cat\"}\n{\"input\": \"the cat\"}\n");
    let line = json!({"custom_id": "a", "method": "POST", "url": "/classify", "body": {"input": "the cat"}});
    let batch = run("in.jsonl", &line.to_string());
    let entry = &batch[0]["response"]["body"]["data"][0];
    assert_eq!(each(&lines, "/label"), json!([entry["label"], entry["label"]]));
    assert_eq!(floats(&each(&lines, "/probabilities/broken")), [floats(&entry["probs"])[1]; 2]);
}
