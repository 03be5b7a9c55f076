//! Jobs that commit 2a253fc began and could not finish. Every later release must resume them.

use std::fs;

use serde::Deserialize;
use tempfile::TempDir;

use crate::common::{Run, assert_mentions, binary, copy_folder, fixture, records, run};
use crate::jobs::table;

/// A line of the fixture, which `record_jobs.py` wrote.
#[derive(Deserialize)]
struct Recorded {
    input_name: String,
    input_text: String,
    output_name: String,
    flags: String,
    journal: String,
    /// The output when the job stopped, inside a row.
    written: String,
    /// What the released binary added when it resumed the job.
    rest: String,
}

struct ReleasedJob {
    recorded: Recorded,
    folder: TempDir,
}

impl ReleasedJob {
    fn named(name: &str) -> Self {
        let case = records("released_jobs.jsonl").into_iter().find(|case| case["name"] == name);
        let recorded = Recorded::deserialize(case.unwrap()).unwrap();
        let folder = tempfile::tempdir().unwrap();
        let write = |name: &str, text| fs::write(folder.path().join(name), text).unwrap();
        write(&recorded.input_name, &recorded.input_text);
        write(&recorded.output_name, &recorded.written);
        write(&format!("{}.job", recorded.output_name), &recorded.journal);
        std::os::unix::fs::symlink(fixture("tiny"), folder.path().join("tiny")).unwrap();
        let recommending = folder.path().join("recommending");
        copy_folder(&fixture("tiny/plain"), &recommending);
        fs::write(recommending.join("generation_config.json"), r#"{"top_k": 2}"#).unwrap();
        Self { recorded, folder }
    }

    fn resume(&self, more_flags: &[&str]) -> Run {
        let Recorded { input_name, output_name, flags, .. } = &self.recorded;
        run(binary(&["--input", input_name, "--output", output_name, "--device", "cpu"])
            .args(flags.split(' '))
            .args(more_flags)
            .current_dir(&self.folder))
    }

    fn output(&self) -> String {
        fs::read_to_string(self.folder.path().join(&self.recorded.output_name)).unwrap()
    }

    /// The output that the released binary finished the job with.
    fn released_output(&self) -> String {
        format!("{}{}", self.recorded.written, self.recorded.rest)
    }
}

#[test]
fn a_job_that_no_correction_touches_ends_with_the_released_bytes_and_no_warning() {
    for (name, code) in [
        ("lines", 0),
        ("csv", 2),
        ("tsv", 2),
        ("batch", 0),
        ("vectors", 0),
        ("vector table", 2),
        ("vector batch", 0),
        ("adapter", 0),
    ] {
        let job = ReleasedJob::named(name);
        for _ in 0..2 {
            let resumed = job.resume(&[]);
            assert_eq!(resumed.code, Some(code), "{name}: {resumed:?}");
            assert_mentions(&resumed.stderr, &["are done already"]);
            assert!(!resumed.stderr.contains("WARN"), "{name}: {resumed:?}");
            assert_eq!(job.output(), job.released_output(), "{name}");
        }
    }
}

#[test]
fn a_job_that_a_correction_touches_keeps_its_rows_gets_the_rest_and_says_so() {
    let cases: [(&str, &[&str]); 10] = [
        ("chat batch", &["special Tokens", "end Token", "stop strings"]),
        ("recommended", &["generation_config.json"]),
        ("azure", &["url lacks /v1"]),
        ("cut", &["regular expressions"]),
        ("phones", &["apostrophe"]),
        ("digits", &["keep their digits"]),
        ("unnamed", &["past the header's last name"]),
        ("sentences", &["first line is the header"]),
        ("table as lines", &["look like a table"]),
        ("quotes", &["--quotes literal"]),
    ];
    for (name, corrections) in cases {
        let job = ReleasedJob::named(name);
        // The second run reads the migrated journal.
        for _ in 0..2 {
            let log = job.resume(&[]).stderr;
            assert_mentions(&log, &["are done already", "earlier release", "--overwrite"]);
            assert_mentions(&log, corrections);
            assert!(!log.contains("tools"), "{log}");
            assert!(job.output().starts_with(&job.recorded.written), "{name}");
            assert_eq!(
                job.output().lines().count(),
                job.released_output().lines().count(),
                "{name}"
            );
        }
        assert!(!job.resume(&["--overwrite"]).stderr.contains("earlier release"), "{name}");
    }
}

#[test]
fn the_remaining_rows_are_corrected_but_keep_the_tables_columns() {
    let last_row = |name| {
        let job = ReleasedJob::named(name);
        job.resume(&[]);
        // The reader refuses rows of different widths.
        table(&job.output(), b',').pop().unwrap()
    };
    assert_eq!(last_row("phones")[0], "+44 39");
    assert_eq!(last_row("unnamed")[..2], ["hi", "cat"]);
}

#[test]
fn a_released_jobs_failed_and_cut_rows_can_be_retried() {
    let job = ReleasedJob::named("cut");
    job.resume(&[]).fails(2, &["16 of 16", "--retry-failed"]);
    job.resume(&["--retry-failed", "--max-tokens", "30"]).ok();
    assert_eq!(job.output().matches(r#""finish_reason":"stop""#).count(), 16);

    let job = ReleasedJob::named("azure");
    job.resume(&["--retry-failed"]).ok();
    assert_eq!(job.output().matches(r#""status_code":200"#).count(), 8);
}

#[test]
fn a_released_job_still_refuses_changed_settings() {
    let job = ReleasedJob::named("adapter");
    job.resume(&["--max-tokens", "5", "--stop", "a"]).fails(2, &["Changed: --max-tokens; --stop."]);
    job.resume(&["--lora", "b=tiny/lora/gpt2"]).fails(2, &["the adapters; --lora"]);
    assert_eq!(job.output(), job.recorded.written);
    ReleasedJob::named("lines").resume(&["--model", "tiny/llama"]).fails(2, &["the Model"]);
}
