//! The promise across releases: on the CPU, the same logprobs, seeded texts, vectors, scores and
//! fingerprints. Models files, tenants files and caches of earlier releases stay valid.

use std::process::Command;

use serde::Deserialize;
use serde_json::{Value, json};

use crate::common::hub::{Hub, closed_endpoint};
use crate::common::server::Server;
use crate::common::{SMOLLM2, binary, fixture, records, run, run_with_stdin, tiny};

/// A line of the fixture, which `record_release.py` wrote.
#[derive(Deserialize)]
struct Recorded {
    model: String,
    /// The Prompt is so many bytes of the stories.
    prompt_bytes: usize,
    settings: Value,
    completion: String,
    logprob_bits: Vec<u32>,
}

fn gives_the_recorded_answers(model: &str) {
    let read = |name| std::fs::read_to_string(fixture(name)).unwrap();
    let (stories, fixture) = (read("stories.txt"), read("release.jsonl"));
    let all = fixture.lines().map(|line| serde_json::from_str::<Recorded>(line).unwrap());
    let all: Vec<_> = all.filter(|recorded| recorded.model == model).collect();
    assert_eq!(all.len(), 8);

    // Without logprobs, greedy rows take the screened head.
    let line = |recorded: &Recorded, logprobs: bool| {
        let mut body = recorded.settings.clone();
        (body["prompt"], body["logprobs"]) =
            (json!(stories[..recorded.prompt_bytes]), json!(logprobs));
        format!("{body}\n")
    };
    let input: String = all.iter().flat_map(|one| [line(one, true), line(one, false)]).collect();
    // An emulator takes half an hour for each.
    let batches = if std::env::var("EMULATED").is_ok() { &["1"][..] } else { &["1", "16"] };
    for &batch in batches {
        let flags = ["--model", model, "--device", "cpu", "--max-batch", batch, "--input", "-"];
        let output = run_with_stdin(&mut binary(&flags), input.as_bytes()).ok();
        let answers: Vec<Value> = output.lines().map(|line| line.parse().unwrap()).collect();
        assert_eq!(answers.len(), 2 * all.len());
        for (recorded, [scored, plain]) in all.iter().zip(answers.as_chunks().0) {
            let logprobs = Vec::<f32>::deserialize(&scored["logprobs"]).unwrap();
            let bits: Vec<u32> = logprobs.into_iter().map(f32::to_bits).collect();
            assert_eq!(scored["completion"], recorded.completion, "{}", recorded.settings);
            assert_eq!(plain["completion"], recorded.completion, "{}", recorded.settings);
            assert_eq!(bits, recorded.logprob_bits, "{}", recorded.settings);
        }
    }
}

#[test]
fn gpt2_gives_the_bits_of_the_first_release() {
    gives_the_recorded_answers("gpt2");
}

#[test]
fn smollm2_gives_the_bits_of_the_first_release() {
    gives_the_recorded_answers(SMOLLM2);
}

#[test]
fn a_file_with_every_block_type_gives_the_bits_of_the_first_release_that_read_it() {
    gives_the_recorded_answers("tests/fixtures/tiny/gguf/quantized.gguf");
}

/// Asserts that `answer` has all that was `recorded`. A later release may add fields.
#[track_caller]
fn assert_contains(answer: &Value, recorded: &Value, place: &str) {
    match (answer, recorded) {
        (_, Value::Object(fields)) => {
            for (name, field) in fields {
                assert_contains(&answer[name], field, &format!("{place}.{name}"));
            }
        }
        (Value::Array(items), Value::Array(recorded)) if items.len() == recorded.len() => {
            for (index, (item, recorded)) in items.iter().zip(recorded).enumerate() {
                assert_contains(item, recorded, &format!("{place}[{index}]"));
            }
        }
        _ => assert_eq!(answer, recorded, "{place}"),
    }
}

/// JSON has each FP32 number's shortest exact digits, so equal numbers are equal bits.
#[test]
fn released_models_and_tenants_files_give_the_same_vectors_scores_fingerprints_and_limits() {
    let mut command = binary(&["--device", "cpu", "--models"]);
    command.arg(fixture("release/models.yaml"));
    let server = Server::spawn(command.arg("--tenants").arg(fixture("release/tenants.toml")));
    server.await_log("serving");
    for (index, exchange) in records("release/exchanges.jsonl").iter().enumerate() {
        let [key, path] = ["key", "path"].map(|field| exchange[field].as_str().unwrap());
        let headers = [("authorization", &*format!("Bearer {key}"))];
        let reply = match &exchange["body"] {
            Value::Null => server.send("GET", path, &headers, b""),
            body => server.send("POST", path, &headers, body.to_string().as_bytes()),
        };
        assert_eq!(reply.status, exchange["status"], "line {}: {}", index + 1, reply.body);
        assert_contains(&reply.json(), &exchange["answer"], &format!("line {}", index + 1));
    }
}

#[test]
fn a_released_cache_opens_offline_without_a_hub_and_online() {
    let (_socket, no_hub) = closed_endpoint();
    for variant in ["plain", "qwen3", "bf16_sharded", "lora/gpt2", "bert", "xlm_reranker"] {
        let fingerprint = |command: &mut Command| {
            let server = Server::spawn(command.args(["--device", "cpu"]));
            server.await_log("serving");
            server.get("/health").ok()["system_fingerprint"].take()
        };
        let expected = fingerprint(&mut binary(&["--model", &tiny(variant)]));
        let hub = Hub::start(variant, &[]);
        hub.fill_cache_as_released(variant);
        assert_eq!(fingerprint(&mut hub.client(&["--offline"])), expected, "{variant}");
        run(&mut hub.client(&["--offline", "--download-only"])).ok();
        assert_eq!(fingerprint(hub.client(&[]).env("HF_ENDPOINT", &no_hub)), expected, "{variant}");
        assert_eq!(fingerprint(&mut hub.client(&[])), expected, "{variant}");
        assert_eq!(hub.requests(&["/resolve/"]), 0, "{variant}");
    }
}
