//! `--input`: a file of Prompts.

use std::io::{BufRead, BufReader, Write};
use std::process::{Command, Stdio};

use crate::common::{Run, binary, cases, run, run_with_stdin, tiny};
use serde_json::{Value, json};

fn on_tiny(input: &str) -> Command {
    binary(&["--model", &tiny("plain"), "--max-tokens", "4", "--input", input])
}

fn run_file(name: &str, bytes: &[u8]) -> Run {
    let folder = tempfile::tempdir().unwrap();
    let path = folder.path().join(name);
    std::fs::write(&path, bytes).unwrap();
    run(&mut on_tiny(path.to_str().unwrap()))
}

fn field(stdout: &str, name: &str) -> Vec<Value> {
    stdout.lines().map(|line| serde_json::from_str::<Value>(line).unwrap()[name].take()).collect()
}

#[test]
fn answers_come_in_input_order_however_small_the_batch_and_queue() {
    let cases = cases("tiny/plain.jsonl");
    let asks = || cases.iter().cycle().zip([20, 1, 7, 3].into_iter().cycle()).take(600);
    let line = |(case, count): (&crate::common::Case, usize)| {
        format!("{}\n", json!({"prompt": case.prompt, "max_tokens": count}))
    };
    let file = tempfile::NamedTempFile::new().unwrap();
    std::fs::write(&file, asks().map(line).collect::<String>()).unwrap();
    for batch in ["1", "64"] {
        let limits = ["--max-batch", batch, "--max-queue", "0", "--queue-timeout", "0.001"];
        let stdout = run(on_tiny(file.path().to_str().unwrap()).args(limits)).ok();
        let expected: Vec<Value> =
            asks().map(|(case, count)| json!(case.token_ids[..count])).collect();
        assert_eq!(field(&stdout, "token_ids"), expected);
        assert_eq!(field(&stdout, "line"), (1..=600).map(Value::from).collect::<Vec<_>>());
    }
}

#[test]
fn files_as_people_save_them_give_the_same_answers() {
    // U+010A and U+0A0D have the bytes of line endings in UTF-16.
    let prompts = [" é one", "{two} \u{10a}\u{a0d}", "three 😀 "];
    let as_json = prompts.map(|prompt| json!({"prompt": prompt}).to_string());
    let expected = field(&run_file("clean.jsonl", as_json.join("\n").as_bytes()).ok(), "text");
    assert!(
        expected
            .iter()
            .zip(prompts)
            .all(|(text, prompt)| text.as_str().unwrap().starts_with(prompt))
    );

    for lines in [prompts.map(String::from), as_json] {
        for ending in ["\n", "\r\n", "\r", "\r\n \t\r\n\r\n", "\n\u{feff}"] {
            let marked = format!("\u{feff}{ending}{}{ending}", lines.join(ending));
            let saved = [
                lines.join(ending).into_bytes(),
                marked.encode_utf16().flat_map(u16::to_le_bytes).collect(),
                marked.encode_utf16().flat_map(u16::to_be_bytes).collect(),
                marked.into_bytes(),
            ];
            for bytes in saved {
                assert_eq!(
                    field(&run_file("prompts.txt", &bytes).ok(), "text"),
                    expected,
                    "{bytes:?}"
                );
            }
        }
    }
}

#[test]
fn a_bad_line_gets_an_error_record_and_the_rest_still_run() {
    let lines: [&[u8]; 7] = [
        b"not json",
        br#"{"prompt": "a"}"#,
        b"",
        br#"{"prompt": "a", "max_tokens": 0}"#,
        b"{\"prompt\": \"caf\xe9\"}",
        br#"{"promt": "a"}"#,
        br#"{"prompt": "a", "max_tokens": 2.0, "stream": true}"#,
    ];
    let run = run_file("prompts.jsonl", &lines.join(&b"\r\n"[..]));
    run.fails(2, &["4 of 6 Prompts failed, the first at line 1"]);
    assert_eq!(json!(field(&run.stdout, "line")), json!([1, 2, 4, 5, 6, 7]));
    assert_eq!(
        json!(field(&run.stdout, "tokens_generated")),
        json!([null, 4, null, null, null, 2])
    );
    let codes: Vec<Value> =
        field(&run.stdout, "error").iter().map(|error| error["code"].clone()).collect();
    assert_eq!(
        json!(codes),
        json!(["invalid_value", null, "invalid_value", "invalid_value", "unknown_field", null])
    );
}

#[test]
fn an_oversized_line_is_skipped_whole() {
    let run = run_file("prompts.txt", format!("{}\nb", "a".repeat(17 << 20)).as_bytes());
    run.fails(2, &["1 of 2"]);
    assert_eq!(json!(field(&run.stdout, "tokens_generated")), json!([null, 4]));
}

#[test]
fn a_failed_generation_exits_with_1() {
    let folder = crate::common::tiny_with_nan();
    let run = run_with_stdin(on_tiny("-").arg("--model").arg(folder.path()), b"##########\na\n");
    run.fails(1, &["1 of 2"]);
    assert_eq!(json!(field(&run.stdout, "tokens_generated")), json!([null, 4]));
}

#[test]
fn a_missing_or_empty_file_is_an_error() {
    run(&mut on_tiny("no-such-file")).fails(2, &["no-such-file", "readable file"]);
    for name in ["empty.txt", "empty.csv"] {
        run_file(name, b"\n\n").fails(2, &["no Prompts"]);
    }
}

#[test]
fn each_answer_is_written_without_waiting_for_more_input() {
    let mut child = on_tiny("-").stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    let mut answers = BufReader::new(child.stdout.take().unwrap()).lines();
    for line in 1..=3 {
        stdin.write_all(b"a\n").unwrap();
        assert_eq!(field(&answers.next().unwrap().unwrap(), "line"), [line]);
    }
    drop(stdin);
    assert!(child.wait().unwrap().success());
}

#[test]
fn json_after_a_plain_first_line_is_an_error_unless_the_format_is_given() {
    let input = b"# my Prompts\n{\"prompt\": \"a\"}\n";
    run_with_stdin(&mut on_tiny("-"), input).fails(2, &["line 2", "--input-format"]);
    run_with_stdin(on_tiny("-").args(["--input-format", "jsonl"]), input)
        .fails(2, &["1 of 2", "line 1"]);
    let as_text = run_with_stdin(on_tiny("-").args(["--input-format", "text"]), input).ok();
    assert!(field(&as_text, "text")[1].as_str().unwrap().starts_with('{'));
}

#[test]
fn a_log_gets_a_progress_line_while_no_row_ends() {
    let mut child = on_tiny("-").stdin(Stdio::piped()).spawn().unwrap();
    let mut stdin = child.stdin.take().unwrap();
    stdin.write_all(b"a\n").unwrap();
    let log = BufReader::new(child.stderr.take().unwrap());
    let reader =
        std::thread::spawn(|| log.lines().any(|line| line.unwrap().starts_with("1 row after ")));
    crate::common::server::until(|| reader.is_finished());
    assert!(reader.join().unwrap());
    drop(stdin);
    assert!(child.wait().unwrap().success());
}
