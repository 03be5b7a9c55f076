//! `/v1/systemone` and `/v1/decisions`.

use std::fs;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::server::Server;
use crate::common::tenants::{FOR_YEARS, Tenants, post_as};
use crate::common::{SMOLLM2, binary, records, tiny, tiny_copy};

const SYSTEM_ONE: &str = "/v1/systemone";
const DECISIONS: &str = "/v1/decisions";

fn serve(args: &[&str]) -> Server {
    Server::spawn(binary(&["--device", "cpu"]).args(args)).ready()
}

/// A copy of a tiny checkpoint, with a longer context and more `files`.
fn checkpoint(variant: &str, files: &Value) -> TempDir {
    let folder = tiny_copy(variant);
    let (config, key) = (folder.path().join("config.json"), r#""max_position_embeddings""#);
    let text = fs::read_to_string(&config).unwrap();
    fs::write(config, text.replace(&format!("{key}: 256"), &format!("{key}: 2048"))).unwrap();
    for (name, text) in files.as_object().unwrap() {
        fs::write(folder.path().join(name), text.as_str().unwrap()).unwrap();
    }
    folder
}

fn path(folder: &TempDir) -> &str {
    folder.path().to_str().unwrap()
}

fn choice(options: &[&str]) -> Value {
    json!({"type": "choice", "instructions": "who?", "criteria": options})
}

fn about_a_cat(question: Value) -> Value {
    json!({"state": "the cat sat", "questions": {"q": question}})
}

/// Asserts the same JSON, but for differences between numbers of under 0.001.
fn assert_close(ours: &Value, theirs: &Value) {
    match (ours, theirs) {
        (Value::Object(ours), Value::Object(theirs)) => {
            assert_eq!(Vec::from_iter(ours.keys()), Vec::from_iter(theirs.keys()));
            theirs.iter().for_each(|(key, value)| assert_close(&ours[key], value));
        }
        (Value::Number(one), Value::Number(other)) => {
            let difference = one.as_f64().unwrap() - other.as_f64().unwrap();
            assert!(difference.abs() < 1e-3, "{one} is not {other}");
        }
        _ => assert_eq!(ours, theirs),
    }
}

#[test]
fn a_chat_model_decides_as_transformers_does_and_with_over_26_options() {
    let server = serve(&["--model", SMOLLM2]);
    for case in records("decisions.jsonl").iter().filter(|case| case["model"] == SMOLLM2) {
        assert_close(&server.post(SYSTEM_ONE, &case["request"]).ok()["answers"], &case["answers"]);
    }
}

#[test]
fn a_checkpoints_settings_and_template_are_read_as_transformers_reads_them() {
    for case in records("decisions.jsonl").iter().filter(|case| case["model"] != SMOLLM2) {
        let folder = checkpoint(case["model"].as_str().unwrap(), &case["files"]);
        let answer = serve(&["--model", path(&folder)]).post(SYSTEM_ONE, &case["request"]).ok();
        assert_close(&answer["answers"], &case["answers"]);
    }
}

#[test]
fn the_state_is_computed_once_and_an_answer_has_the_same_bits_in_any_company_and_dialect() {
    let labels = json!({"decision.json": r#"{"labels": {"noul": ["y", "n"]}}"#});
    let state = "the cat sat on the mat ".repeat(40);
    let by_name = json!({
        "n": {"type": "noul", "instructions": "a cat?"},
        "c": choice(&["cat", "dog"]),
        "s": {"type": "score", "instructions": "how big?", "criteria": ["low", "high"]},
    });
    let listed = json!([
        {"type": "score", "instructions": "how big?", "levels": [{"label": "low"}, {"label": "high"}]},
        {"type": "choice", "name": "c", "instructions": "who?", "choices": [{"value": "cat"}, {"value": "dog"}]},
        {"type": "predicate", "instructions": "a cat?"},
    ]);
    for variant in ["qwen3", "qwen3_5"] {
        let folder = checkpoint(variant, &labels);
        let server = serve(&["--model", path(&folder)]);
        let openai = server.post(DECISIONS, &json!({"input": state, "questions": listed})).ok();
        let tokens = server.post("/tokenize", &json!({"prompt": state})).ok()["count"].take();
        let cached = &openai["usage"]["input_tokens_details"]["cached_tokens"];
        assert!(cached.as_u64().unwrap() >= 2 * (tokens.as_u64().unwrap() - 16), "{openai}");

        let endless = json!({"prompt": "a", "max_tokens": 500, "stream": true, "ignore_eos": true});
        let beside = server.begin_at("/v1/completions", "", &endless);
        let together = server.post(SYSTEM_ONE, &json!({"state": state, "questions": by_name})).ok();
        drop(beside);
        assert_eq!(together["usage"]["input_tokens"], openai["usage"]["input_tokens"]);
        let (together, openai) = (&together["answers"], &openai["answers"]);
        for (name, question) in by_name.as_object().unwrap() {
            let body = json!({"state": state, "questions": {"q": question}, "cache_salt": name});
            assert_eq!(server.post(SYSTEM_ONE, &body).ok()["answers"]["q"], together[name]);
        }
        assert_eq!(openai[0]["score"], together["s"]["score"]);
        assert_eq!(openai[0]["probabilities"][1]["label"], "high");
        assert_eq!(
            openai[1]["probabilities"][1],
            json!({"value": "dog", "probability": together["c"]["probabilities"]["dog"]})
        );
        assert_eq!(
            openai[2],
            json!({"type": "predicate", "name": null, "probability": together["n"]["noul"]})
        );
    }
}

#[test]
fn gguf_files_and_adapters_decide() {
    let body = about_a_cat(choice(&["cat", "dog"]));
    let answers = |model: &str| serve(&["--model", model]).post(SYSTEM_ONE, &body).ok();
    assert_close(
        &answers(&tiny("gguf/qwen3.gguf"))["answers"],
        &answers(&tiny("gguf/qwen3"))["answers"],
    );

    let lora = format!("tuned={}", tiny("lora/qwen3_5"));
    let server = serve(&["--model", &tiny("qwen3_5"), "--lora", &lora]);
    let mut named = body.clone();
    named["model"] = json!("tuned");
    let tuned = server.post(SYSTEM_ONE, &named).ok();
    assert_eq!(tuned["answers"], answers(&tiny("lora/qwen3_5"))["answers"]);
    assert_ne!(tuned["answers"], server.post(SYSTEM_ONE, &body).ok()["answers"]);
}

#[test]
fn a_calibration_corrects_the_logits_of_the_model_that_it_was_fitted_to() {
    let server = serve(&["--model", &tiny("qwen3")]);
    let ask = |calibration: Value| {
        let mut question = choice(&["cat", "dog"]);
        question["calibration"] = calibration;
        server.post(SYSTEM_ONE, &about_a_cat(question))
    };
    let log_odds = |answer: &Value| {
        let of = |option: &str| answer["answers"]["q"]["probabilities"][option].as_f64().unwrap();
        (of("cat") / of("dog")).ln()
    };
    let (plain, bias) = (ask(Value::Null).ok(), json!({"dog": -1, "cat": 0.5}));
    let own = &plain["system_fingerprint"];
    let corrected = ask(json!({"temperature": 2, "bias": bias, "fingerprint": own})).ok();
    assert!((log_odds(&corrected) - (log_odds(&plain) / 2.0 + 1.5)).abs() < 1e-9);
    for (calibration, word) in [
        (json!({"temperature": 2, "bias": bias, "fingerprint": "fp_other"}), "fp_other"),
        (json!({"temperature": 0, "bias": bias}), "temperature"),
        (json!({"temperature": 2, "bias": {"cat": 0}}), "each option"),
    ] {
        ask(calibration).fails(400, Some("questions"), &[word]);
    }
}

#[test]
fn what_cannot_be_answered_is_refused_by_name() {
    let headed = checkpoint("qwen3", &json!({"head.safetensors": ""}));
    let marked = checkpoint("qwen3", &json!({"decision_template.jinja": "a<|mark|>b<|mark|>"}));
    let damaged = checkpoint("qwen3", &json!({"decision.json": "{"}));
    let (usual, chatless) = (tiny("qwen3"), tiny("plain"));
    let models = [usual.as_str(), path(&headed), path(&marked), path(&damaged), chatless.as_str()];
    let server = serve(&Vec::from_iter(models.iter().flat_map(|&model| ["--model", model])));
    let ask = |field: &str, value: Value| {
        let mut body = about_a_cat(choice(&["cat", "dog"]));
        body[field] = value;
        server.post(SYSTEM_ONE, &body)
    };
    ask("model", json!("jev-latest")).ok();
    ask("model", json!(models[1])).fails(400, Some("model"), &["head.safetensors"]);
    ask("model", json!(models[2])).fails(400, Some("model"), &["2 marks", "hidden states"]);
    assert!(ask("model", json!(models[3])).body.contains("decision.json"));
    ask("model", json!(models[4])).fails(400, Some("model"), &["need a chat Model"]);
    for model in models {
        server.generate(&json!({"model": model, "prompt": "a", "max_tokens": 1})).ok();
    }

    ask("assets", json!({"photo": {"type": "image"}})).fails(400, Some("assets"), &["images"]);
    let photo =
        json!([{"role": "user", "content": [{"type": "input_image", "image_url": "data:,"}]}]);
    let body = json!({"input": photo, "questions": [{"type": "predicate", "instructions": "a"}]});
    server.post(DECISIONS, &body).fails(400, Some("input"), &["images"]);
    ask("state", Value::Null).fails(400, Some("state"), &["required"]);
    ask("state", json!("the cat ".repeat(200))).fails(400, Some("state"), &["256"]);
    ask("questions", json!({})).fails(400, Some("questions"), &["1 to 400"]);
    for (question, param, word) in [
        (json!({"type": "box"}), "questions", "box"),
        (json!({"type": "noul", "instruction": "a"}), "questions", "unknown field instruction"),
        (choice(&[]), "questions", "1 to 255"),
        (choice(&["cat", "cat"]), "questions", "twice"),
        (json!({"type": "noul", "instructions": "a"}), "model", "Yes, No"),
    ] {
        ask("questions", json!({"q": question})).fails(400, Some(param), &[word]);
    }
}

#[test]
fn every_questions_prompt_is_charged_and_a_cached_answer_is_the_computed_one() {
    let body =
        json!({"state": "the cat", "questions": {"a": choice(&["a", "b"]), "b": choice(&["c"])}});
    let expected = serve(&["--model", &tiny("qwen3")]).post(SYSTEM_ONE, &body).ok();
    let budget = 3 * expected["usage"]["input_tokens"].as_u64().unwrap() - 1;
    let file = Tenants::new(&[("a", &format!("token_budget = {budget}\n{FOR_YEARS}"))]);
    let server = file.serve(&tiny("qwen3"), &["--device", "cpu", "--response-cache-ttl", "600"]);
    for lookup in ["miss", "hit"] {
        let reply = post_as(&server, "a", SYSTEM_ONE, &body);
        assert_eq!(reply.ok(), expected);
        assert_eq!(reply.headers["x-cache"], lookup);
    }
    post_as(&server, "a", SYSTEM_ONE, &body).fails(429, None, &["budget"]);
    server.post(DECISIONS, &body).fails(401, None, &[]);
}

#[test]
fn a_zstd_body_is_unpacked_within_the_limit_on_bodies() {
    let server = serve(&["--model", &tiny("qwen3")]);
    let send =
        |bytes: &[u8]| server.send("POST", SYSTEM_ONE, &[("content-encoding", "zstd")], bytes);
    let pack = |text: String| zstd::encode_all(text.as_bytes(), 1).unwrap();
    let body = about_a_cat(choice(&["cat", "dog"]));
    assert_eq!(send(&pack(body.to_string())).ok(), server.post(SYSTEM_ONE, &body).ok());
    send(&pack(" ".repeat(3 << 20))).fails(413, None, &[]);
    send(b"{}").fails(400, None, &["zstd"]);
}
