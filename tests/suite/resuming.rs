//! `--output`: the same command goes on after any end.

use std::fs::{self, Permissions};
use std::os::unix::fs::PermissionsExt;
use std::process::{Child, Command, Stdio};

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::server::until;
use crate::common::{BINARY, Run, assert_mentions, binary, run, tiny};

struct Job {
    folder: TempDir,
    output: &'static str,
}

impl Job {
    fn new(rows: usize, output: &'static str) -> Self {
        let folder = tempfile::tempdir().unwrap();
        // One row in 50 has no Prompt, and fails.
        let row = |id: usize| {
            format!("{id},{}\n", if id % 50 == 7 { String::new() } else { format!("\"é\n{id}\"") })
        };
        fs::write(
            folder.path().join("in.csv"),
            "id,prompt\n".to_owned() + &String::from_iter((0..rows).map(row)),
        )
        .unwrap();
        Self { folder, output }
    }

    fn with_flags(&self, mut command: Command) -> Command {
        command.args([
            "--model",
            &tiny("plain"),
            "--input",
            "in.csv",
            "--output",
            self.output,
            "--temperature",
            "1",
            "--seed",
            "1",
        ]);
        command
            .args(["--max-tokens", "12", "--max-batch", "2"])
            .current_dir(&self.folder)
            .stderr(Stdio::piped());
        command
    }

    fn run(&self, flags: &[&str]) -> Run {
        run(self.with_flags(binary(&[])).args(flags))
    }

    fn written(&self) -> Vec<u8> {
        fs::read(self.folder.path().join(self.output)).unwrap_or_default()
    }

    /// A run that has added to the output.
    fn under_way(&self) -> Child {
        let (before, child) = (self.written().len(), self.with_flags(binary(&[])).spawn().unwrap());
        until(|| self.written().len() > before + 100);
        child
    }
}

pub fn send(signal: &str, child: &Child) {
    run(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())])).ok();
}

/// The binary, whose files may have so many `blocks` of 512 bytes.
pub fn with_size_limit(blocks: usize) -> Command {
    let mut command = Command::new("sh");
    command.args(["-c", &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""), "sh", BINARY]);
    command
}

#[test]
fn however_a_job_is_stopped_it_ends_as_an_unbroken_one() {
    for output in ["out.csv", "out.jsonl"] {
        let (unbroken, job) = (Job::new(2000, output), Job::new(2000, output));
        unbroken.run(&["--max-batch", "64"]).fails(2, &["40 of 2000"]);

        // A limit on the size of files fails writes as a full disk does, in the middle of a row.
        for blocks in [1, 9, 10] {
            run(&mut job.with_flags(with_size_limit(blocks)))
                .fails(1, &["cannot write --output", "of 2000 rows", "same command"]);
        }
        for signal in ["KILL", "INT", "KILL", "TERM"] {
            let child = job.under_way();
            send(signal, &child);
            let stopped = Run::from(child.wait_with_output().unwrap());
            if signal == "INT" {
                stopped.fails(1, &["interrupted after", "of 2000 rows"]);
            }
        }
        assert!(job.written().len() < unbroken.written().len());
        for _ in 0..2 {
            job.run(&["--threads", "1"]).fails(2, &["are done already", "40 of 2000"]);
            assert!(job.written() == unbroken.written());
        }
    }
}

#[test]
fn a_change_is_refused_by_name_and_touches_nothing() {
    let job = Job::new(3, "out.jsonl");
    job.run(&[]).ok();
    let written = job.written();
    job.run(&["--seed", "2", "--stop", "a"]).fails(2, &["--seed", "--stop", "--overwrite"]);
    job.run(&["--max-tokens", "3"]).fails(2, &["Changed: --max-tokens.", "--retry-failed"]);
    job.run(&["--model", &tiny("llama")]).fails(2, &["the Model", &tiny("plain")]);
    fs::write(job.folder.path().join("in.csv"), "prompt\na").unwrap();
    job.run(&[]).fails(2, &["the input's content"]);
    assert!(job.written() == written);
    job.run(&["--overwrite"]).ok();
    assert_eq!(job.written().iter().filter(|&&byte| byte == b'\n').count(), 1);
}

#[test]
fn a_file_that_is_not_ours_is_never_overwritten_unasked() {
    let job = Job::new(3, "out.csv");
    let path = job.folder.path().join(job.output);
    fs::write(&path, "my work").unwrap();
    job.run(&[]).fails(2, &["exists", "--overwrite"]);
    assert_eq!(job.written(), b"my work");
    job.run(&["--overwrite"]).ok();
    for edited in [[&job.written()[..], b"my note\n"].concat(), job.written().to_ascii_uppercase()]
    {
        fs::write(&path, &edited).unwrap();
        job.run(&[]).fails(2, &["has changed"]);
        assert_eq!(job.written(), edited);
    }
    job.run(&["--output", "in.csv", "--overwrite"]).fails(2, &["is the input"]);
}

#[test]
fn two_runs_cannot_write_one_file() {
    let job = Job::new(20_000, "out.csv");
    let mut first = job.under_way();
    let second = job.run(&[]);
    first.kill().unwrap();
    first.wait().unwrap();
    assert_mentions(&second.stderr, &["another run"]);
}

#[test]
fn an_input_that_is_saved_again_stops_the_job_and_both_remedies_work() {
    // The input is several times what a run reads ahead.
    let table = |word: &str| {
        let rows = (0..1000).map(|id| format!("{word} {id},{}\n", "0".repeat(400)));
        "prompt,note\n".to_owned() + &String::from_iter(rows)
    };
    let job_of = |text: &str| {
        let job = Job::new(0, "out.csv");
        fs::write(job.folder.path().join("in.csv"), text).unwrap();
        job
    };
    let (old, new) = (table("old"), table("new"));
    let [old_answers, new_answers] = [&old, &new].map(|text| {
        let unbroken = job_of(text);
        unbroken.run(&["--max-batch", "64"]).ok();
        unbroken.written()
    });
    for saved_as in ["in.csv", "replacement.csv"] {
        let job = job_of(&old);
        let [input, saved] = ["in.csv", saved_as].map(|name| job.folder.path().join(name));
        let child = job.under_way();
        send("STOP", &child);
        fs::write(&saved, &new).and_then(|()| fs::rename(&saved, &input)).unwrap();
        send("CONT", &child);
        Run::from(child.wait_with_output().unwrap())
            .fails(1, &["in.csv changed during the job", "--overwrite", "restore the file"]);
        assert!(old_answers.starts_with(&job.written()));

        fs::write(&input, &old).unwrap();
        job.run(&["--max-batch", "64"]).ok();
        assert!(job.written() == old_answers);
        fs::write(&input, &new).unwrap();
        job.run(&["--max-batch", "64", "--overwrite"]).ok();
        assert!(job.written() == new_answers);
    }
}

#[test]
fn the_output_and_the_journal_are_no_more_readable_than_the_input() {
    let job = Job::new(8, "out.csv");
    let path = |name| job.folder.path().join(name);
    let set_mode =
        |name, mode| fs::set_permissions(path(name), Permissions::from_mode(mode)).unwrap();
    let modes = || {
        ["out.csv", "out.csv.job"]
            .map(|name| path(name).metadata().unwrap().permissions().mode() & 0o777)
    };
    let usual = path("in.csv").metadata().unwrap().permissions().mode() & 0o777;
    for (input, allowed) in [(0o400, 0o600), (0o640, 0o660), (0o644, 0o666)] {
        set_mode("in.csv", input);
        let _ = fs::remove_file(path("out.csv"));
        job.run(&[]).fails(2, &["1 of 8"]);
        assert_eq!(modes(), [usual & allowed; 2]);
    }
    set_mode("in.csv", 0o600);
    for flags in [&[][..], &["--overwrite"], &["--retry-failed"]] {
        fs::write(path("out.csv.job.new"), "left by a kill").unwrap();
        ["out.csv", "out.csv.job", "out.csv.job.new"]
            .into_iter()
            .for_each(|name| set_mode(name, 0o644));
        job.run(flags).fails(2, &["1 of 8"]);
        assert_eq!(modes(), [0o600; 2]);
    }
}

#[test]
fn the_journal_has_stable_keys_and_names_the_model() {
    let job = Job::new(3, "out.csv");
    job.run(&[]).ok();
    let path = job.folder.path().join("out.csv.job");
    let journal: Value = serde_json::from_slice(&fs::read(&path).unwrap()).unwrap();
    assert_eq!(journal["vllm_inferencer_job"], 2);
    assert_eq!(journal["model"], json!({"id": tiny("plain"), "revision": null}));
    let keys = Vec::from_iter(journal["settings"].as_object().unwrap().keys().map(String::as_str));
    assert_eq!(
        keys.join(" "),
        "input_sha256 input_format max_tokens temperature seed model_fingerprint context_tokens"
    );
    crate::common::set(&path, "vllm_inferencer_job", json!(3));
    job.run(&[]).fails(2, &["not a journal that this release can read"]);
}
