//! `--output`: the same command goes on after any end.

use std::fs;
use std::process::{Child, Command, Stdio};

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

#[test]
fn however_a_job_is_stopped_it_ends_as_an_unbroken_one() {
    for output in ["out.csv", "out.jsonl"] {
        let (unbroken, job) = (Job::new(2000, output), Job::new(2000, output));
        unbroken.run(&["--max-batch", "64"]).fails(2, &["40 of 2000"]);

        // A limit on the size of files fails writes as a full disk does, in the middle of a row.
        for blocks in [1, 9, 10] {
            let mut limited = Command::new("sh");
            limited.args([
                "-c",
                &format!("trap '' XFSZ; ulimit -f {blocks}; exec \"$@\""),
                "sh",
                BINARY,
            ]);
            run(&mut job.with_flags(limited))
                .fails(1, &["cannot write --output", "of 2000 rows", "same command"]);
        }
        for signal in ["KILL", "INT", "KILL", "TERM"] {
            let child = job.under_way();
            run(Command::new("sh").args(["-c", &format!("kill -{signal} {}", child.id())])).ok();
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
    job.run(&["--max-tokens", "3"]).fails(2, &["Changed: --max-tokens."]);
    job.run(&["--model", &tiny("llama")]).fails(2, &["the Model"]);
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
