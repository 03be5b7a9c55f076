//! The promise across releases: on the CPU, the logprob bits and the seeded texts of the first one.

use std::process::{Command, Stdio};

use serde::Deserialize;
use serde_json::{Value, json};

use crate::common::{SMOLLM2, binary, fixture, run_with_stdin};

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

/// Our own binary, or the command in `EMULATED` that runs one for another CPU.
fn under_test() -> Command {
    let Ok(emulated) = std::env::var("EMULATED") else { return binary(&[]) };
    let mut command = Command::new("env");
    command.args(emulated.split_whitespace()).stdout(Stdio::piped()).stderr(Stdio::piped());
    command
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
        let output = run_with_stdin(under_test().args(flags), input.as_bytes()).ok();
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
