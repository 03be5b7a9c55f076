//! `--questions`, and the counts, accuracy and calibration at the end of a labelling job.

use std::fs;
use std::process::Command;

use serde_json::{Value, json};
use tempfile::TempDir;

use crate::common::server::Server;
use crate::common::{Run, assert_mentions, binary, run, tiny_copy};
use crate::jobs::{job, records, table};

const QUESTIONS: &str = "
pet: {type: choice, instructions: 'who?', criteria: [cat, dog]}
sat: {type: noul, instructions: 'sat?', criteria: {true: a, false: b}}
size: {type: score, instructions: 'big?', criteria: [low, high]}
";

/// A tiny Model's folder with `q.yaml`, and `in.csv` whose rows have a `prompt` and a `gold` column.
pub struct Desk(pub TempDir);

impl Desk {
    pub fn new(truths: &[&str]) -> Self {
        let desk = Self(tiny_copy("qwen3"));
        desk.write("decision.json", r#"{"labels": {"noul": ["Y", "N"]}}"#);
        let row = |(at, truth)| format!("\"the cat\n{at}\",{truth}\n");
        let rows = String::from_iter(truths.iter().enumerate().map(row));
        desk.write("in.csv", format!("prompt,gold\n{rows}"));
        desk.write("q.yaml", QUESTIONS);
        desk
    }

    pub fn write(&self, name: &str, content: impl AsRef<[u8]>) {
        fs::write(self.0.path().join(name), content).unwrap();
    }

    pub fn read(&self, name: &str) -> String {
        fs::read_to_string(self.0.path().join(name)).unwrap()
    }

    fn binary(&self) -> Command {
        let mut command = binary(&["--device", "cpu", "--model"]);
        command.arg(self.0.path()).current_dir(&self.0);
        command
    }

    /// The `flags` are split at spaces.
    pub fn run(&self, flags: &str) -> Run {
        run(self.binary().args(flags.split_whitespace()))
    }

    pub fn ask(&self, flags: &str) -> Run {
        self.run(&format!("--input in.csv --questions q.yaml {flags}"))
    }
}

/// The label that the tiny Model gives most rows, and the other one.
fn favourite_pet() -> (&'static str, &'static str) {
    let lines = records(&Desk::new(&[""; 20]).ask("").ok());
    let cats = lines.iter().filter(|line| line["answers"]["pet"]["choice"] == "cat").count();
    if cats > 10 { ("cat", "dog") } else { ("dog", "cat") }
}

#[test]
fn a_prompt_a_line_and_a_table_get_the_routes_answers() {
    let desk = Desk::new(&["", ""]);
    let questions: Value = yaml_serde::from_str(QUESTIONS).unwrap();
    let body = json!({"state": "the cat\n1", "questions": questions});
    let server = Server::spawn(&mut desk.binary()).ready();
    let expected = &server.post("/v1/systemone", &body).ok()["answers"];
    desk.write("state.txt", "the cat\n1");
    desk.write("body.json", body.to_string());
    desk.write("in.jsonl", r#"{"id": 7, "state": "the cat\n1"}"#);
    for flags in
        ["--prompt-file state.txt --questions body.json", "--input in.jsonl --questions q.yaml"]
    {
        assert_eq!(&records(&desk.run(flags).ok())[0]["answers"], expected);
    }
    desk.ask("--output out.csv").ok();
    let rows = table(&desk.read("out.csv"), b',');
    assert_eq!(
        rows[0].join(" "),
        "prompt gold pet pet.confidence pet.p(cat) pet.p(dog) sat sat.confidence sat.p(true) sat.p(false) \
         size size.confidence size.p(0) size.p(1) size.score error"
    );
    assert_eq!(rows[2][2], expected["pet"]["choice"]);
    for (at, place) in [
        (3, "/pet/confidence"),
        (5, "/pet/probabilities/dog"),
        (8, "/sat/noul"),
        (14, "/size/score"),
    ] {
        assert_eq!(rows[2][at], expected.pointer(place).unwrap().to_string());
    }
    desk.write("q.yaml", QUESTIONS.replace("cat, dog", "dog, cat"));
    desk.ask("--output out.csv").fails(2, &["Changed: --questions."]);
}

#[test]
fn the_accuracy_is_of_the_rows_with_a_truth_in_every_kind_of_output() {
    let desk = Desk::new(&["cat", " Dog", "DOG", "", "bird", "dog"]);
    let lines = records(&desk.ask("").ok());
    let is = |row: usize, label: &str| usize::from(lines[row]["answers"]["pet"]["choice"] == label);
    let right = is(0, "cat") + is(1, "dog") + is(2, "dog") + is(5, "dog");
    let cats: usize = (0..6).map(|row| is(row, "cat")).sum();
    // The last run finds its rows done already.
    for output in ["", "--output o.jsonl", "--output o.parquet", "--output o.csv", "--output o.csv"]
    {
        let accuracy = format!("({right} of 4); always guessing \"dog\" gets 75.0%");
        let strays = "1 row whose truth is no label, such as \"bird\"";
        desk.ask(&format!("--truth pet=Gold {output}"))
            .fails(0, &[&accuracy, strays, &format!("cat {cats}"), "was taken for"]);
    }
    Desk::new(&["Yes", "no", "TRUE", "1"])
        .ask("--truth sat=gold")
        .fails(0, &["of 4); always guessing \"true\" gets 75.0%"]);
    let stars = Desk::new(&["1", "1", "2.0", "0"]);
    stars.write("q.yaml", "stars: {type: score, criteria: [1, 2]}");
    stars.ask("--truth stars=gold").fails(0, &["of 3); always guessing \"0\" gets 66.7%"]);
    desk.ask("--truth pets=gold").fails(2, &["\"pets\"", "\"size\""]);
    desk.ask("--truth pet=label").fails(2, &["\"label\"", "\"gold\""]);
    desk.run("--input in.csv --truth pet=gold").fails(2, &["needs --questions"]);
}

#[test]
fn a_job_says_when_nearly_all_rows_got_one_label() {
    let counts = |rows: usize, output| {
        let input = "a\n".repeat(rows);
        job("qwen3", ("in.txt", input.as_bytes()), output, &["--choice", "a", "--choice", "b"])
            .0
            .stderr
    };
    for output in ["", "out.csv"] {
        assert_mentions(&counts(12, output), &["answer: ", " 12, ", "nearly all rows got"]);
    }
    assert!(!counts(3, "").contains("nearly all"));
}

#[test]
fn a_calibration_is_kept_only_if_it_helps_and_then_changes_the_answers() {
    let (favourite, other) = favourite_pet();
    let desk = Desk::new(&[other; 20]);
    desk.ask("--truth pet=gold --calibrate c.yaml")
        .fails(0, &["100.0% after calibration, which is kept"]);
    let first = desk.read("c.yaml");
    desk.ask("--truth sat=gold --calibrate c.yaml").ok();
    assert_eq!(desk.read("c.yaml"), first);
    let flags = "--input in.csv --questions c.yaml --truth pet=gold";
    desk.run(flags).fails(0, &["accuracy 100.0% (20 of 20)"]);
    desk.run(&format!("{flags} --calibrate d.json")).fails(0, &["which is dropped"]);
    desk.run(&format!("{flags} --calibrate q.yaml")).fails(2, &["as --calibrate wrote them"]);
    let earlier: Value = yaml_serde::from_str(&desk.read("c.yaml")).unwrap();
    assert_eq!(desk.read("d.json").parse::<Value>().unwrap(), earlier);
    assert!(earlier["sat"]["calibration"].is_null());
    desk.run(&format!("{flags} --kernels reference")).fails(2, &["was fitted to the Model"]);

    let few = Desk::new(&[favourite; 9]);
    few.ask("--truth pet=gold --calibrate c.yaml")
        .fails(0, &["fewer than 10 rows", "no new correction"]);
    for (name, cause) in [("in.csv", "does not hold these"), ("q.yaml", "is the --questions file")]
    {
        let before = few.read(name);
        few.ask(&format!("--truth pet=gold --calibrate {name}")).fails(2, &[cause]);
        assert_eq!(few.read(name), before);
    }
}

#[test]
fn a_broken_questions_file_is_refused_with_its_cause() {
    let desk = Desk::new(&[""]);
    for (text, cause) in [
        ("a: {type: noul}\na: {type: noul}", "duplicate"),
        ("a: {type: pick}", "noul, choice or score"),
        ("", "must map names to questions"),
        ("{", "neither JSON nor YAML"),
    ] {
        desk.write("q.yaml", text);
        desk.ask("").fails(2, &[cause]);
    }
}
