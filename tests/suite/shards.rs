//! `--shard`, `--merge` and `--verify`, added rows, and `--encoding`.

use std::fs;
use std::os::unix::fs::PermissionsExt;

use serde_json::json;
use sha2::{Digest, Sha256};

use crate::common::set;
use crate::labelling::Desk;

#[test]
fn merged_shards_are_the_bytes_of_a_single_run() {
    let desk = Desk::new(&["a"; 4]);
    desk.write("in.csv", desk.read("in.csv") + " ,fails\nlast,b\n");
    let bytes = |name: String| fs::read(desk.0.path().join(name)).unwrap();
    // With 7 shards, the last has no rows.
    for (ending, count) in [("csv", 2), ("jsonl", 7), ("xlsx", 2), ("parquet", 2)] {
        desk.ask(&format!("--output one.{ending}")).fails(2, &["1 of 6 Prompts failed"]);
        let part = |at| {
            desk.ask(&format!("--shard {at}/{count} --output {at}.{ending}"));
            format!("{at}.{ending} ")
        };
        let parts = String::from_iter((0..count).rev().map(part));
        desk.run(&format!("--merge {parts} --output all.{ending}"))
            .fails(2, &["merged 6 rows", "1 of 6 Prompts failed, the first at line 10"]);
        assert_eq!(bytes(format!("all.{ending}")), bytes(format!("one.{ending}")));
        desk.ask(&format!("--output all.{ending} --verify 9")).fails(0, &["verified 5 rows"]);
    }
}

#[test]
fn a_merge_refuses_a_missing_unfinished_or_foreign_part() {
    let desk = Desk::new(&["a"; 4]);
    for flags in ["0/2 --output 0.csv", "1/2 --output 1.csv", "1/3 --output third.csv"] {
        desk.ask(&format!("--shard {flags}")).ok();
    }
    desk.ask("--shard 1/2 --output other.csv --prompt-column gold").ok();
    desk.ask("--output whole.csv").ok();
    let merge = |parts: &str| desk.run(&format!("--merge {parts} --output all.csv"));
    merge("0.csv").fails(2, &["--shard 1/2 is missing"]);
    merge("0.csv 0.csv").fails(2, &["the same shard"]);
    merge("0.csv third.csv").fails(2, &["another job", "the number of shards"]);
    merge("0.csv other.csv").fails(2, &["another job", "--prompt-column"]);
    merge("0.csv whole.csv").fails(2, &["not written with --shard"]);
    desk.run("--merge 0.csv 1.csv --output 1.csv --overwrite").fails(2, &["is the input"]);
    desk.run("--merge 0.csv 1.csv --output whole.csv").fails(2, &["--overwrite"]);
    let tally = json!({"rows": 1, "failed": 0, "cut": 0, "has_fault": false});
    set(&desk.0.path().join("1.csv.job"), "tally", tally);
    merge("0.csv 1.csv").fails(2, &["unfinished, with 1 of 2 rows"]);
    desk.write("1.csv", desk.read("1.csv") + "\n");
    merge("0.csv 1.csv").fails(2, &["1.csv has changed"]);
    assert!(!desk.0.path().join("all.csv").exists());
    desk.ask("--shard 2/2").fails(2, &["from 0"]);
}

#[test]
fn verifying_computes_rows_again_and_writes_nothing() {
    let desk = Desk::new(&["a"; 4]);
    desk.ask("--output out.jsonl").ok();
    desk.ask("--output out.jsonl --verify 2 --threads 1 --max-batch 1")
        .fails(0, &["verified 2 rows"]);
    // Another machine's last answer differs, and its journal agrees with that answer.
    let mut output = desk.read("out.jsonl");
    let digit = output.rfind("0.").unwrap();
    output.replace_range(digit..=digit, "1");
    desk.write("out.jsonl", &output);
    set(
        &desk.0.path().join("out.jsonl.job"),
        "sha256",
        hex::encode(Sha256::digest(&output)).into(),
    );
    let journal = desk.read("out.jsonl.job");
    desk.ask("--output out.jsonl --verify 2").fails(1, &["1 of 2 rows differ", "line 8"]);
    assert_eq!((desk.read("out.jsonl"), desk.read("out.jsonl.job")), (output, journal));
    desk.ask("--output none.jsonl --verify 2").fails(2, &["none.jsonl cannot be read"]);
}

#[test]
fn rows_added_at_the_end_are_just_more_work() {
    let desk = Desk::new(&[]);
    let job = |output: &str| desk.run(&format!("--input in.json --max-tokens 2 --output {output}"));
    desk.write("in.json", r#"[{"prompt": "a"}, {"prompt": "b"}]"#);
    job("out.csv").ok();
    for other in [r#"["a", "B", "c"]"#, r#"["a"]"#, r#"["a", "b", {"prompt": "c", "id": 3}]"#] {
        desk.write("in.json", other);
        job("out.csv").fails(2, &["the input's content"]);
    }
    desk.write("in.json", r#"[{"prompt": "a"}, {"prompt": "b"}, {"prompt": "c"}]"#);
    job("out.csv --verify 1").fails(2, &["unfinished, with 2 of 3 rows"]);
    job("out.csv").fails(0, &["2 of 3 rows are done already"]);
    job("fresh.csv").ok();
    assert_eq!(desk.read("out.csv"), desk.read("fresh.csv"));
}

#[test]
fn a_workbook_that_the_job_did_not_write_is_never_replaced() {
    let desk = Desk::new(&["a"]);
    desk.write("out.xlsx", "mine");
    desk.ask("--output out.xlsx").fails(2, &["has no journal", "--overwrite"]);
    desk.ask("--output out.xlsx --overwrite").ok();
    let output = desk.0.path().join("out.xlsx");
    fs::set_permissions(&output, fs::Permissions::from_mode(0o600)).unwrap();
    desk.ask("--output out.xlsx").fails(0, &["done already"]);
    assert_eq!(output.metadata().unwrap().permissions().mode() & 0o777, 0o600);
    desk.ask("--input out.xlsx --output out.xlsx --overwrite").fails(2, &["is the input"]);
    desk.write("out.xlsx", "edited");
    desk.ask("--output out.xlsx").fails(2, &["has changed since it was written"]);
    assert_eq!(desk.read("out.xlsx"), "edited");
    fs::remove_file(output).unwrap();
    desk.ask("--output out.xlsx --verify 1").fails(2, &["is missing"]);
    desk.ask("--output out.xlsx").fails(0, &["done already"]);
}

#[test]
fn a_named_encoding_gives_the_answers_of_utf_8() {
    let desk = Desk::new(&[]);
    desk.write("in.csv", "\u{feff}prompt,note\ncafé,€\n");
    desk.ask("--output utf8.csv").ok();
    desk.ask("--output marked.csv --encoding cp1252").ok();
    desk.write("in.csv", b"prompt,note\ncaf\xe9,\x80\n");
    desk.ask("").fails(2, &["is not UTF-8", "--encoding"]);
    desk.ask("--output named.csv --encoding Latin-1").ok();
    assert_eq!(
        [desk.read("named.csv"), desk.read("marked.csv")],
        [(); 2].map(|()| desk.read("utf8.csv"))
    );
    desk.ask("--encoding shift_jis").fails(2, &["this row is not Shift_JIS"]);
    desk.ask("--encoding ansi").fails(2, &["such as windows-1252"]);
}
