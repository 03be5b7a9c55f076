//! The command line, as a shell sees it.

use std::process::{Command, Stdio};

use crate::common::{Run, assert_mentions, binary, cases, run, run_with_stdin, tiny};
use serde_json::{Value, json};

fn on_tiny(args: &[&str]) -> Command {
    let mut command = binary(&["--model", &tiny("plain")]);
    command.args(args);
    command
}

#[test]
fn the_owners_command_prints_the_text_and_one_line_about_it() {
    let run = run(&mut binary(&["--prompt", "Test"]));
    let last = run.stderr.lines().last().unwrap().to_owned();
    assert_mentions(&last, &["openai-community/gpt2 on ", "50 Tokens in", "Tokens/s"]);
    let stdout = run.ok();
    let case = cases("gpt2_greedy.jsonl").into_iter().find(|case| case.prompt == "Test").unwrap();
    let completion = stdout.strip_prefix("Test").unwrap().strip_suffix('\n').unwrap();
    assert!(completion.len() > 50 && case.completion.starts_with(completion), "{stdout}");
}

#[test]
fn printed_text_equals_the_whole_text_when_characters_are_split() {
    for case in cases("tiny/plain.jsonl") {
        let run = run(&mut on_tiny(&[
            "--device",
            "cpu",
            "--prompt",
            &case.prompt,
            "--max-tokens",
            &case.max_tokens.to_string(),
        ]));
        assert_eq!(run.stderr.lines().count(), 1, "{}", run.stderr);
        assert_eq!(run.ok(), format!("{}{}\n", case.prompt, case.completion));
    }
}

#[test]
fn a_prompt_may_start_with_a_hyphen() {
    for prompt in ["-5 degrees", "--help", "-"] {
        assert!(run(&mut on_tiny(&["--prompt", prompt])).ok().starts_with(prompt));
    }
}

#[test]
fn json_and_logprobs_print_the_response() {
    let case = &cases("tiny/plain.jsonl")[0];
    for (flag, logprobs) in [("--json", None), ("--logprobs", Some(3))] {
        let stdout = run(&mut on_tiny(&["--prompt", &case.prompt, "--max-tokens", "3", flag])).ok();
        let response: Value = serde_json::from_str(&stdout).unwrap();
        assert_eq!(response["token_ids"], json!(case.token_ids[..3]));
        assert_eq!(response["logprobs"].as_array().map(Vec::len), logprobs);
    }
}

#[test]
fn prompt_files_read_the_same_however_they_were_saved() {
    let expected = run(&mut on_tiny(&["--prompt", "é one\ntwo 😀\n"])).ok();
    let windows = "\u{feff}é one\r\ntwo 😀\r\n\r\n";
    let saved = [
        "é one\ntwo 😀\n\n".as_bytes().to_vec(),
        windows.as_bytes().to_vec(),
        windows.encode_utf16().flat_map(u16::to_le_bytes).collect(),
        windows.encode_utf16().flat_map(u16::to_be_bytes).collect(),
    ];
    let file = tempfile::NamedTempFile::new().unwrap();
    for bytes in saved {
        std::fs::write(&file, &bytes).unwrap();
        assert_eq!(run(on_tiny(&["--prompt-file"]).arg(file.path())).ok(), expected);
        assert_eq!(run_with_stdin(&mut on_tiny(&["--prompt-file", "-"]), &bytes).ok(), expected);
    }
}

#[test]
fn prompt_files_in_other_encodings_are_refused() {
    for bytes in [&b"caf\xe9"[..], b"h\0i\0", b"\xef\xbb\xbfcaf\xe9"] {
        run_with_stdin(&mut on_tiny(&["--prompt-file", "-"]), bytes)
            .fails(2, &["save it as UTF-8"]);
    }
}

#[test]
fn bad_usage_and_input_exit_with_2_and_print_no_result() {
    let long = "word ".repeat(100);
    let table: &[(&[&str], &[&str])] = &[
        (&["--prompt", ""], &["prompt is empty"]),
        (&["--prompt", &long], &["no room", "128"]),
        (&["--prompt", "a", "--max-tokens", "0"], &["from 1 to 512", "not 0"]),
        (&["--prompt", "a", "--max-tokens", "513"], &["--max-tokens-limit", "513"]),
        (&["--prompt", "a", "--max-tokens", "128"], &["room for 127"]),
        (&["--prompt", "a", "--max-tokens", "-1"], &["--max-tokens"]),
        (&["--prompt", "a", "--input", "b"], &["cannot be used with"]),
        (&["--prompt-file", "no-such-file"], &["no-such-file", "readable file"]),
        (&["--prompt-file", "/dev/zero"], &["over 16 MiB"]),
        (&["--prompt", "a", "--threads", "0"], &["--threads"]),
        (&["--prompt", "a", "--device", "tpu"], &["auto, cpu, cuda"]),
        (&["--prompt", "a", "--kernels", "fast"], &["tuned, exact or reference"]),
        (&["--prompt", "a", "--revision", "main"], &["drop --revision"]),
        (&["--json"], &["--prompt"]),
        (&["--cors-origin", "example.com/app"], &["without a path"]),
    ];
    for (args, words) in table {
        let run = run(&mut on_tiny(args));
        run.fails(2, words);
        assert_eq!(run.stdout, "");
    }
}

#[test]
fn flags_come_from_the_environment_too() {
    let limited = run(on_tiny(&["--prompt", "a"]).env("INFERENCER_MAX_TOKENS_LIMIT", "2"));
    assert_mentions(&limited.stderr, &[": 2 Tokens"]);
    run(on_tiny(&["--prompt", "a"]).env("INFERENCER_NO_KV_CACHE", "1")).ok();
    run(on_tiny(&[]).env("INFERENCER_REVISION", "")).fails(2, &["INFERENCER_REVISION"]);
    for name in ["INFERENCER_PORT", "INFERENCER_NO_KV_CACHE", "INFERENCER_DEVICE"] {
        run(on_tiny(&[]).env(name, "tcp://x")).fails(2, &[name, "unset"]);
    }
}

#[test]
fn cuda_without_a_gpu_is_an_error_and_auto_falls_back() {
    let without_gpu = |device| {
        run(on_tiny(&["--prompt", "a", "--device", device]).env("CUDA_VISIBLE_DEVICES", ""))
    };
    let remedy = if cfg!(feature = "cuda") { "--device cpu" } else { "--features cuda" };
    without_gpu("cuda").fails(1, &["cuda:0", remedy]);
    let auto = without_gpu("auto");
    assert_mentions(&auto.stderr, &["on cpu"]);
    auto.ok();
}

#[test]
fn a_closed_pipe_ends_the_program_quietly() {
    let (reader, writer) = std::io::pipe().unwrap();
    drop(reader);
    let run: Run = run(on_tiny(&["--prompt", "a", "--device", "cpu"]).stdout(Stdio::from(writer)));
    assert_eq!((run.code, run.stderr.as_str()), (Some(0), ""));
}

#[test]
fn nan_logits_are_an_error() {
    let folder = crate::common::tiny_with_nan();
    for kernels in ["tuned", "reference"] {
        let args = ["--prompt", "a", "--device", "cpu", "--kernels", kernels, "--model"];
        run(binary(&args).arg(folder.path())).fails(1, &["position 8", "NaN"]);
    }
}
