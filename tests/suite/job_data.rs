//! A job returns the user's data as it came.

use serde_json::json;

use crate::common::assert_mentions;
use crate::jobs::{answers, each, job, table};

#[test]
fn json_numbers_keep_their_digits_in_the_id_the_prompt_and_a_table() {
    let rows = [
        r#"{"id": 98765432109876543210, "prompt": "a"}"#,
        r#"{"id": 1.10, "prompt": "a"}"#,
        r#"{"id": [ -0, 1E3, {"\u00e9 \"": 0.50} ], "prompt": "a"}"#,
    ];
    let ids = ["98765432109876543210", "1.10", r#"[-0,1E3,{"é \"":0.50}]"#];
    let array = format!("[{}]", rows.join(",").replace(", ", ",\r\n"));
    for (name, text) in [("a.jsonl", rows.join("\n")), ("a.json", array)] {
        let run = |output, flags| job("qwen3", (name, text.as_bytes()), output, flags);
        let (bodies, made) = (run("", &[]).0.ok(), run("", &["--prompt-template", "{id}!"]).0.ok());
        let cells = table(&run("out.csv", &[]).1, b',');
        for (at, id) in ids.iter().enumerate() {
            assert_mentions(bodies.lines().nth(at).unwrap(), &[&format!("\"id\":{id},")]);
            let prompt = format!("\"text\":{}", json!(format!("{id}!")));
            assert_mentions(
                made.lines().nth(at).unwrap(),
                &[&format!("\"row\":{{\"id\":{id},"), prompt.trim_end_matches('"')],
            );
            assert_eq!(cells[at + 1][0], *id);
        }
    }
}

#[test]
fn a_schemas_column_has_the_digits_of_the_answer() {
    let line = json!({"prompt": "a", "structured_outputs": {"regex": r#"\{"price": 1\.10\}"#}});
    let schema = r#"{"type": "object", "properties": {"price": {"type": "number"}}}"#;
    let flags = ["--json-schema", schema, "--max-tokens", "30"];
    let (_, written) = job("plain", ("a.jsonl", line.to_string().as_bytes()), "out.csv", &flags);
    assert_eq!(table(&written, b',')[1][2..], [r#"{"price": 1.10}"#, "1.10", ""]);
}

#[test]
fn only_a_cell_that_could_call_something_is_changed_and_the_closing_line_counts_those() {
    let unchanged = [
        "+44 20 7946 0101",
        "-1,250.00",
        "-12%",
        "-",
        "-1e5",
        "a\r\nb",
        "a\rb",
        "a\nb",
        " ",
        "007",
    ];
    let guarded = ["=SUM(1,2)", "-2+3+cmd|' /C calc'!A0", "@Имя"];
    let rows = unchanged.iter().chain(&guarded).map(|cell| format!("a,\"{cell}\"\r\n"));
    let input = "prompt,cell\r\n".to_owned() + &String::from_iter(rows);
    let (run, written) = job("plain", ("t.csv", input.as_bytes()), "out.csv", &["--regex", "x"]);
    let cells = Vec::from_iter(table(&written, b',').into_iter().skip(1).map(|row| row[1].clone()));
    assert_eq!(cells[..unchanged.len()], unchanged);
    assert_eq!(cells[unchanged.len()..], guarded.map(|cell| format!("'{cell}")));
    assert_mentions(run.stderr.lines().last().unwrap(), &["Tokens/s", "apostrophe", " 3 cells"]);

    let found = answers("t.csv", &input, &[]);
    assert_eq!(each(&found, "/row/cell"), json!([&unchanged[..], &guarded].concat()));
    assert_eq!(each(&found, "/line"), json!([2, 3, 4, 5, 6, 7, 9, 11, 13, 14, 15, 16, 17]));
}

#[test]
fn a_cell_under_no_name_is_kept() {
    let written = |text: &str| {
        let flags = ["--prompt-column", "text", "--regex", "x"];
        let (run, written) = job("plain", ("t.csv", text.as_bytes()), "out.csv", &flags);
        (run.code, table(&written, b','))
    };
    let (code, rows) = written("text,Pets,,\nhi,,,\nhello,cat,dog,\n");
    assert_eq!(code, Some(0));
    let header = ["text", "Pets", "column_3", "answer", "error"];
    assert_eq!(rows, [header, ["hi", "", "", "x", ""], ["hello", "cat", "dog", "x", ""]]);

    // A cell past the header's end may be the rest of an unquoted one, so its row fails.
    let (code, rows) = written("text,Pets\nhello,cat,dog\n");
    assert_eq!(code, Some(2));
    assert_eq!(rows[1][..4], ["hello", "cat", "dog", ""]);
}

/// Searching a list for each free name takes cubic time, with which this test would seem to hang.
#[test]
fn the_most_columns_may_all_have_one_name() {
    let input = format!("prompt,a_3{}\nhi,1{}\n", ",a".repeat(16_382), ",2".repeat(16_382));
    let (run, written) = job("plain", ("t.csv", input.as_bytes()), "out.csv", &[]);
    run.ok();
    let rows = table(&written, b',');
    assert_eq!(rows[0][..5], ["prompt", "a_3", "a", "a_2", "a_4"]);
    assert_eq!(rows[0][16_383..], ["a_16383", "answer", "error"]);
    assert_eq!(rows[1][16_383], "2");
}
