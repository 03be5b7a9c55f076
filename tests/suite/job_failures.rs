//! Which rows of a job fail, and `--retry-failed`.

use std::collections::HashSet;
use std::fs;
use std::path::PathBuf;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::server::until;
use crate::common::{Run, assert_mentions, binary, run, run_with_stdin, set, tiny, tiny_copy};
use crate::jobs::{each, job, records, table};
use crate::resuming::{send, with_size_limit};

/// Answers the `lines` on a tiny Model with a context of 4,096 Tokens and this chat template.
fn chats(template: &str, lines: &[Value], flags: &[&str]) -> Run {
    let folder = tiny_copy("qwen2");
    set(&folder.path().join("config.json"), "max_position_embeddings", json!(4096));
    fs::write(folder.path().join("chat_template.jinja"), template).unwrap();
    let input = String::from_iter(lines.iter().map(|line| format!("{line}\n")));
    let mut command = binary(&["--input", "-", "--model"]);
    run_with_stdin(command.arg(folder.path()).args(flags), input.as_bytes())
}

const TEMPLATE: &str = "{% for m in messages %}[{{ m.role }}]{{ m.content }}{% endfor %}";

fn chat(text: &str, mut more: Value) -> Value {
    more["messages"] = json!([{"role": "user", "content": text}]);
    more
}

fn batch_line(url: &str, body: Value) -> Value {
    json!({"custom_id": "a", "url": url, "body": body})
}

#[test]
fn a_cut_form_fails_its_row_and_the_job_in_every_layout() {
    let flags = ["--regex", "[a-z]{200}", "--max-tokens", "2"];
    let attempt = |name, text: &str, output| {
        let (run, written) = job("plain", (name, text.as_bytes()), output, &flags);
        run.fails(2, &["1 of 1", "was cut", "--retry-failed"]);
        written
    };
    assert_mentions(&table(&attempt("a.txt", "a", "out.csv"), b',')[1][2], &["was cut"]);
    let line = &records(&attempt("a.txt", "a", "out.jsonl"))[0];
    assert_eq!(
        (&line["error"]["code"], &line["tokens_generated"]),
        (&json!("answer_cut"), &json!(2))
    );
    let batch = batch_line("/v1/completions", json!({"prompt": "a"})).to_string();
    let line = &records(&attempt("a.jsonl", &batch, "out.jsonl"))[0];
    assert_eq!(line["error"]["code"], "answer_cut");
    assert_eq!(line["response"]["body"]["usage"]["completion_tokens"], 2);
}

#[test]
fn a_chat_row_gets_2048_tokens_by_default_and_fails_if_it_needs_more() {
    let endless = chat("Hi", json!({"ignore_eos": true}));
    let cut = chats(TEMPLATE, &[json!({"prompt": "Hi"})], &["--chat", "--regex", "~{3000}"]);
    assert_eq!(records(&cut.stdout)[0]["tokens_generated"], 2048);

    let limited = chat("Hi", json!({"ignore_eos": true, "max_tokens": 2100}));
    let cut = chats(TEMPLATE, &[endless.clone(), limited], &[]);
    cut.fails(2, &["1 of 2", "line 1", "--max-tokens"]);
    assert_eq!(each(&records(&cut.stdout), "/tokens_generated"), json!([2048, 2100]));

    let cut = chats(TEMPLATE, &[batch_line("/v1/chat/completions", endless)], &[]);
    cut.fails(2, &["1 of 1"]);
    assert_eq!(records(&cut.stdout)[0]["response"]["body"]["usage"]["completion_tokens"], 2048);

    // A limit that was not chosen for the reply cuts it, and a chosen one ends it.
    let plain = [json!({"prompt": "Hi"})];
    chats(TEMPLATE, &plain, &["--chat", "--max-tokens-limit", "1"]).fails(2, &["was cut"]);
    chats(TEMPLATE, &plain, &["--chat", "--max-tokens", "1"]).ok();
}

fn call(text: &str) -> Value {
    let parameters = json!({"type": "object", "properties": {"n": {"const": 1}}, "required": ["n"], "additionalProperties": false});
    let tools = json!([{"type": "function", "function": {"name": "up", "parameters": parameters}}]);
    chat(
        text,
        json!({"tools": tools, "tool_choice": "required", "parallel_tool_calls": false, "n": 2}),
    )
}

#[test]
fn a_reply_that_is_cut_inside_its_reasoning_or_a_call_fails_under_any_limit() {
    let reasons = format!("{TEMPLATE}<think>");
    let lines = [json!({"prompt": "Hi"}), chat("Hi", json!({}))];
    chats(&reasons, &lines, &["--chat", "--max-tokens", "3"]).fails(2, &["2 of 2", "was cut"]);

    let whole = records(&chats(TEMPLATE, &[call("Hi")], &[]).ok());
    let too_few = (whole[0]["tokens_generated"].as_u64().unwrap() - 3).to_string();
    chats(TEMPLATE, &[call("Hi")], &["--max-tokens", &too_few]).fails(2, &["was cut"]);
}

#[test]
fn call_ids_are_the_same_in_every_run_and_differ_between_rows_choices_and_turns() {
    let ids = |lines: &[Value]| {
        let answers = records(&chats(TEMPLATE, lines, &[]).ok());
        let choices = answers.iter().flat_map(|answer| answer["choices"].as_array().unwrap());
        Vec::from_iter(choices.map(|choice| choice["message"]["tool_calls"][0]["id"].to_string()))
    };
    let first = ids(&[call("Hi"), call("Hi")]);
    assert_eq!(first, ids(&[call("Hi"), call("Hi")]));
    let all = [first, ids(&[call("Hi again")])].concat();
    assert_eq!(HashSet::<&String>::from_iter(&all).len(), 6);
}

/// A job in which every third row needs 20 Tokens, and every 50th has no Prompt.
struct Job {
    folder: TempDir,
    output: &'static str,
}

impl Job {
    fn new(rows: usize, output: &'static str) -> Self {
        let row = |id: usize| {
            let mut body = json!({"prompt": if id % 50 == 49 { String::new() } else { format!("\"é\r\n{id}") }});
            if id.is_multiple_of(3) {
                body["structured_outputs"] = json!({"regex": "~{20}"});
            }
            if output == "batch.jsonl" {
                body["seed"] = json!(1);
                body = batch_line("/v1/completions", body);
            }
            format!("{body}\n")
        };
        let job = Self { folder: tempfile::tempdir().unwrap(), output };
        fs::write(job.folder.path().join("in.jsonl"), String::from_iter((0..rows).map(row)))
            .unwrap();
        job
    }

    fn with_flags(&self, mut command: Command, flags: &[&str]) -> Command {
        command.args(["--model", &tiny("plain"), "--input", "in.jsonl", "--output", self.output]);
        command.args(flags).current_dir(&self.folder);
        command
    }

    fn run(&self, flags: &[&str]) -> Run {
        run(&mut self.with_flags(binary(&[]), flags))
    }

    /// The output's path with this `ending`.
    fn path(&self, ending: &str) -> PathBuf {
        self.folder.path().join(format!("{}{ending}", self.output))
    }

    fn written(&self) -> String {
        fs::read_to_string(self.path("")).unwrap()
    }

    /// Each row's record, without the time at which a batch was begun.
    fn rows(&self) -> Vec<Value> {
        if self.output.ends_with(".csv") {
            return table(&self.written(), b',').into_iter().skip(1).map(Value::from).collect();
        }
        let mut rows = records(&self.written());
        rows.iter_mut()
            .for_each(|row| _ = row.pointer_mut("/response/body/created").map(Value::take));
        rows
    }

    fn files(&self) -> usize {
        fs::read_dir(&self.folder).unwrap().count()
    }
}

const SHORT: [&str; 2] = ["--max-tokens", "4"];
const RETRY: [&str; 3] = ["--retry-failed", "--max-tokens", "30"];

#[test]
fn a_retry_runs_only_the_failed_rows_with_the_new_limit() {
    for output in ["out.csv", "out.jsonl", "batch.jsonl"] {
        let (job, long) = (Job::new(60, output), Job::new(60, output));
        long.run(&RETRY).fails(2, &["no rows to retry"]);
        long.run(&RETRY[1..]).fails(2, &["1 of 60"]);
        job.run(&SHORT).fails(2, &["21 of 60", "--retry-failed"]);
        let (before, written) = (job.rows(), job.written());
        assert_ne!(before[1], long.rows()[1]);

        // Without --max-tokens, the job's own applies.
        job.run(&["--retry-failed"]).fails(2, &["retrying 21 failed rows", "21 of 60"]);
        assert_eq!(job.written(), written);
        job.run(&[&RETRY[..], &["--seed", "2"]].concat()).fails(2, &["Changed: --seed."]);

        job.run(&RETRY).fails(2, &["1 of 60", "line 50"]);
        let pairs = before.into_iter().zip(long.rows()).enumerate();
        let expected = pairs.map(|(id, (short, long))| if id % 3 == 0 { long } else { short });
        assert_eq!(job.rows(), Vec::from_iter(expected));
        job.run(&SHORT).fails(2, &["60 of 60 rows are done", "1 of 60"]);
        assert_eq!(job.files(), 3);
    }
}

#[test]
fn a_retrys_limit_overrides_a_failed_rows_own_and_applies_to_unfinished_rows() {
    let job = Job::new(0, "out.jsonl");
    let cut = json!({"prompt": "a", "max_tokens": 2, "structured_outputs": {"regex": "~{20}"}});
    let plain = "{\"prompt\": \"a\"}\n".repeat(200);
    fs::write(job.folder.path().join("in.jsonl"), format!("{cut}\n{plain}")).unwrap();
    run(&mut job.with_flags(with_size_limit(16), &[&SHORT[..], &["--max-batch", "1"]].concat()))
        .fails(1, &["cannot write --output"]);
    job.run(&RETRY).ok();
    let lengths = each(&job.rows(), "/tokens_generated");
    assert_eq!(
        json!([lengths[0], lengths[1], lengths[200], lengths[201]]),
        json!([20, 4, 30, null])
    );
}

#[test]
fn however_a_retry_is_stopped_it_loses_nothing() {
    let (unbroken, job) = (Job::new(1500, "out.csv"), Job::new(1500, "out.csv"));
    for one in [&unbroken, &job] {
        one.run(&SHORT).fails(2, &["520 of 1500"]);
    }
    unbroken.run(&RETRY).fails(2, &["30 of 1500"]);
    let (before, slowly) = (job.written(), [&RETRY[..], &["--max-batch", "1"]].concat());

    run(&mut job.with_flags(with_size_limit(9), &slowly)).fails(1, &["cannot write --output"]);
    for signal in ["KILL", "INT", "TERM"] {
        let drafted = || job.path(".job.retry").metadata().unwrap().len();
        let (start, child) = (drafted(), job.with_flags(binary(&[]), &slowly).spawn().unwrap());
        until(|| drafted() > start + 1000);
        send(signal, &child);
        assert_mentions(
            &Run::from(child.wait_with_output().unwrap()).stderr,
            &["an earlier retry"],
        );
        assert!(job.written() == before);
        job.run(&SHORT).fails(2, &["520 of 1500"]);
    }
    job.run(&RETRY).fails(2, &["an earlier retry", "30 of 1500"]);
    assert!(job.written() == unbroken.written());
    assert_eq!(job.files(), 3);
}

#[test]
fn a_kill_on_either_side_of_a_retrys_rename_leaves_a_job_that_goes_on() {
    let job = Job::new(9, "out.jsonl");
    let journal = || serde_json::from_slice::<Value>(&fs::read(job.path(".job")).unwrap()).unwrap();
    job.run(&SHORT).fails(2, &["3 of 9"]);
    let (old, mut describing_both) = (job.written(), journal());
    job.run(&RETRY).ok();
    let new = job.written();
    describing_both["replacement"] = journal();
    for (output, code) in [(&old, 2), (&new, 0)] {
        fs::write(job.path(""), output).unwrap();
        fs::write(job.path(".job"), describing_both.to_string()).unwrap();
        assert_eq!((job.run(&SHORT).code, &job.written()), (Some(code), output));
        job.run(&RETRY).ok();
        assert_eq!(job.written(), new);
    }
}
