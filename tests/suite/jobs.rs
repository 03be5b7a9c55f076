//! `--input` over tables, JSON and batch files, and the tables that `--output` writes.

use std::fs;

use serde_json::{Value, json};

use crate::common::server::Server;
use crate::common::{Run, binary, run, tiny};

/// The run, and what it wrote to the file `output`, if one is named.
pub fn job(
    model: &str,
    (name, bytes): (&str, &[u8]),
    output: &str,
    flags: &[&str],
) -> (Run, String) {
    let folder = tempfile::tempdir().unwrap();
    fs::write(folder.path().join(name), bytes).unwrap();
    let mut command = binary(&["--model", &tiny(model), "--input", name]);
    if !flags.contains(&"--embed") && !flags.contains(&"--classify") {
        command.args(["--max-tokens", "4"]);
    }
    command.args(["--output", output].iter().filter(|_| !output.is_empty()));
    let run = run(command.args(flags).current_dir(&folder));
    (run, fs::read_to_string(folder.path().join(output)).unwrap_or_default())
}

pub fn records(text: &str) -> Vec<Value> {
    text.lines().map(|line| line.parse().unwrap()).collect()
}

pub fn answers(name: &str, text: &str, flags: &[&str]) -> Vec<Value> {
    records(&job("qwen3", (name, text.as_bytes()), "", flags).0.ok())
}

pub fn each(records: &[Value], pointer: &str) -> Value {
    records.iter().map(|record| record.pointer(pointer).cloned().unwrap_or_default()).collect()
}

pub fn table(text: &str, separator: u8) -> Vec<Vec<String>> {
    let mut reader = csv::ReaderBuilder::new();
    let reader = reader.has_headers(false).delimiter(separator).from_reader(text.as_bytes());
    reader.into_records().map(|row| row.unwrap().iter().map(String::from).collect()).collect()
}

#[test]
fn a_table_gives_the_same_answers_however_it_was_saved() {
    let expected = each(&answers("p.json", r#"["one\ntwo", "a, \"b\"; é"]"#, &[]), "/text");
    let clean = "id|prompt\n7|\"one\ntwo\"\n8|\"a, \"\"b\"\"; é\"\n";
    for (name, separator) in [("t.csv", ","), ("T.CSV", ";"), ("t.tsv", "\t"), ("t.txt", "\t")] {
        let clean = clean.replace('|', separator);
        let mut saved = vec![
            clean.clone(),
            format!("\u{feff}{}", clean.replace('\n', "\r\n")),
            clean.replace("prompt", "Prompt"),
        ];
        if name != "t.txt" {
            saved.push(format!("Tickets, March{separator}\n{separator}\n{clean}{separator}\n\n"));
            saved.push(format!("sep={separator}\n{clean}"));
        }
        let utf16 = format!("\u{feff}{clean}").encode_utf16().flat_map(u16::to_le_bytes).collect();
        for bytes in saved.into_iter().map(String::into_bytes).chain([utf16]) {
            let found = records(&job("qwen3", (name, &bytes), "", &[]).0.ok());
            assert_eq!(
                (each(&found, "/text"), each(&found, "/id")),
                (expected.clone(), json!(["7", "8"])),
                "{bytes:?}"
            );
        }
    }
    assert_eq!(each(&answers("t.csv", &clean.replace('|', ","), &[]), "/line"), json!([2, 4]));
}

#[test]
fn a_rows_prompt_comes_from_a_column_or_a_template() {
    let text = "Subject,Body\nLate,No parcel\n";
    let prompt = |flags: &[&str]| {
        let answer = &answers("t.csv", text, flags)[0];
        answer["text"]
            .as_str()
            .unwrap()
            .strip_suffix(answer["completion"].as_str().unwrap())
            .unwrap()
            .to_owned()
    };
    assert_eq!(prompt(&["--prompt-column", "body"]), "No parcel");
    assert_eq!(
        prompt(&["--prompt-template", r#"{"a": 1} {{x}} {Subject}: {Body}"#]),
        r#"{"a": 1} {x} Late: No parcel"#
    );
    for flags in [&[][..], &["--prompt-template", "{Topic}"]] {
        job("qwen3", ("t.csv", text.as_bytes()), "", flags)
            .0
            .fails(2, &["\"Subject\", \"Body\"", "--prompt-column"]);
    }
}

#[test]
fn a_broken_or_disguised_table_is_named() {
    let attempt = |name, bytes: &[u8]| job("plain", (name, bytes), "", &[]).0;
    attempt("t.csv", b"id,prompt\n1,a\n2,\"b\n3,c\n").fails(2, &["line 3", "never closed"]);
    attempt("t.csv", b"id,prompt\n1,a, and b\n2,c\n").fails(2, &["1 of 2", "line 2", "3 cells"]);
    attempt("t.tsv", b"id\tprompt\n1\t\"a\n2\tb\n3\ta 5\" screen\n")
        .fails(2, &["line 2", "closed before"]);
    attempt("t.csv", b"id,prompt\n1,a\nid,prompt,team\n3,c,x\n").fails(2, &["2 of 3", "line 3"]);
    attempt("t.csv", b"id,text,type\n1,a,prompt\n2,b,chat\n")
        .fails(2, &["\"id\", \"text\", \"type\""]);
    attempt("t.csv", b"text\nthe cat\n").fails(2, &["only \"text\""]);
    attempt("t.csv", b"id,prompt\n1,caf\xe9\n").fails(2, &["CSV UTF-8"]);
    attempt("t.csv", b"prompt,prompt\na,b\n").fails(2, &["several columns"]);
    attempt("t.xlsx", b"PK\x03\x04").fails(2, &["save it as CSV"]);
}

#[test]
fn a_file_named_as_a_table_is_always_a_table() {
    let attempt = |name, text: &str, flags| job("plain", (name, text.as_bytes()), "", flags).0;
    let reviews = "Customer review\nIt was great";
    for name in ["t.csv", "t.tsv"] {
        let refused = attempt(name, reviews, &[]);
        refused.fails(2, &["only \"Customer review\"", "--prompt-column", "--input-format text"]);
        assert_eq!(refused.stdout, "");
    }
    attempt("t.csv", "{\"prompt\": \"a\"}", &[]).fails(2, &["no column \"prompt\""]);
    let found = answers("t.csv", reviews, &["--prompt-column", "customer review"]);
    assert_eq!(each(&found, "/row/Customer review"), json!(["It was great"]));
}

#[test]
fn a_table_is_never_answered_as_lines_unless_that_is_asked_for() {
    let tables = [
        "id,text\n1,a\n",
        "1\ta\n2\tb\n",
        "Tickets\nid;text\n1;a\n2;b\n",
        "Tickets\nid,prompt\n1,a\n",
        "prompt\na\n",
        "id, prompt\n1, a\n",
        "[\n\"a\"\n]",
        "[\"a\", \"b\"]",
    ];
    for text in tables {
        let (refused, _) = job("plain", ("t.txt", text.as_bytes()), "", &[]);
        refused.fails(2, &["look like a table", "--input-format"]);
        assert_eq!(refused.stdout, "");
        assert_eq!(answers("t.txt", text, &["--input-format", "text"]).len(), text.lines().count());
    }
    for prose in ["Well, a\nSo, b\n", "Add 1,000\nAdd 2,500\n", "a\nb\nf(x,y)\ng(x,y)\n"] {
        assert_eq!(answers("t.txt", prose, &[]).len(), prose.lines().count());
    }
}

#[test]
fn rows_above_a_single_columns_header_are_not_dropped_as_a_title() {
    job("plain", ("t.csv", b"quick\nfast\nprompt\nswift\n"), "", &[])
        .0
        .fails(2, &["line 3 may be the header", "--input-format text"]);
    assert_eq!(each(&answers("t.csv", "Words\n\nprompt\nswift\n", &[]), "/line"), json!([4]));
}

#[test]
fn a_tsv_whose_quotes_read_both_ways_is_refused_until_the_flag_says_which() {
    let texts = ["\"Never again", "fine", "the screen is 15\""];
    let numbered = format!("id\tprompt\n1\t{}\n2\t{}\n3\t{}\n", texts[0], texts[1], texts[2]);
    for text in [numbered, format!("prompt\r\n{}", texts.join("\r\n"))] {
        let (refused, _) = job("plain", ("t.tsv", text.as_bytes()), "", &[]);
        refused.fails(2, &["quote", "line 2", "--quotes csv", "--quotes literal"]);
        assert_eq!(refused.stdout, "");
        let literal = answers("t.tsv", &text, &["--quotes", "literal"]);
        assert_eq!(each(&literal, "/row/prompt"), json!(texts));
        assert_eq!(each(&literal, "/line"), json!([2, 3, 4]));
        assert_eq!(answers("t.tsv", &text, &["--quotes", "csv"]).len(), 1);
    }
    // Quotes may also join two cells, or rows that leave out their empty last cell.
    for rows in ["1\t\"Big\t15\"\n", "1\t\"Big\n2\t15\"\n"] {
        let text = format!("id\tprompt\tnote\n{rows}");
        job("plain", ("t.tsv", text.as_bytes()), "", &[]).0.fails(2, &["--quotes literal"]);
    }
    assert_eq!(answers("t.tsv", "id\tprompt\n1\t\"a\tb\"\n", &[])[0]["row"]["prompt"], "a\tb");
}

#[test]
fn a_batch_lines_url_may_be_another_providers() {
    let line =
        |url, body: &Value| format!("{}\n", json!({"custom_id": "a", "url": url, "body": body}));
    let (chat, text) =
        (json!({"messages": [{"role": "user", "content": "Hi"}]}), json!({"prompt": "Hi"}));
    let batch = [
        line("/chat/completions", &chat),
        line("/openai/deployments/a/chat/completions?api-version=1", &chat),
        line("completions/", &text),
    ];
    assert_eq!(
        each(&answers("b.jsonl", &batch.concat(), &[]), "/response/body/object"),
        json!(["chat.completion", "chat.completion", "text_completion"])
    );
    let vectors = line("/embeddings", &json!({"input": "Hi"}));
    let found = records(&job("bert", ("b.jsonl", vectors.as_bytes()), "", &["--embed"]).0.ok());
    assert_eq!(found[0]["response"]["body"]["data"][0]["object"], "embedding");
}

#[test]
fn a_batch_file_is_known_by_its_first_object_however_long() {
    let body = json!({"prompt": "a", "user": "a".repeat(50_000)});
    let line = json!({"body": body, "custom_id": "x", "method": "POST", "url": "/v1/completions"});
    for text in [line.to_string(), format!("{:#}", json!([line]))] {
        assert_eq!(answers("b.json", &text, &[])[0]["response"]["status_code"], 200);
    }
}

#[test]
fn a_line_may_be_any_generating_body_and_its_id_comes_back() {
    let server = Server::spawn(&mut binary(&["--model", &tiny("qwen3")])).ready();
    let settings = json!({"temperature": 0, "max_tokens": 4});
    let with = |mut body: Value, more: &Value| {
        body.as_object_mut().unwrap().extend(more.as_object().unwrap().clone());
        body
    };
    let chat = with(json!({"messages": [{"role": "user", "content": "Hi"}]}), &settings);
    let completion = with(json!({"prompt": ["a", "b"], "echo": true, "logprobs": 1}), &settings);
    let routes = [("/v1/chat/completions", &chat), ("/v1/completions", &completion)];
    let served = json!(routes.map(|(url, body)| server.post(url, body).ok()["choices"].take()));

    let lines = [with(json!({"id": 7}), &chat), with(json!({"id": "b"}), &completion)];
    for (name, text) in [
        ("a.jsonl", format!("{}\n{}", lines[0], lines[1])),
        ("a.json", format!("{:#}", json!(lines))),
    ] {
        let found = answers(name, &text, &[]);
        assert_eq!(
            (each(&found, "/choices"), each(&found, "/id")),
            (served.clone(), json!([7, "b"]))
        );
    }

    let line = |(url, body)| {
        format!(
            "{}\n",
            json!({"custom_id": url, "method": "POST", "url": url, "body": with(json!({"model": "gpt-4o"}), body)})
        )
    };
    let batch = routes.map(line).concat() + &line(("/v1/images", &chat));
    let (run, _) = job("qwen3", ("batch.jsonl", batch.as_bytes()), "", &[]);
    run.fails(2, &["1 of 3", "url must be"]);
    let found = records(&run.stdout);
    assert_eq!(each(&found[..2], "/response/body/choices"), served);
    assert_eq!(each(&found, "/response/status_code"), json!([200, 200, 400]));
    assert_eq!(found[0]["custom_id"], routes[0].0);
}

#[test]
fn the_flags_of_a_chat_apply_to_every_kind_of_row() {
    let flags = ["--chat", "--system", "Be brief", "--choice", "yes", "--choice", "no"];
    let alone =
        run(binary(&["--model", &tiny("qwen3"), "--json", "--max-tokens", "4", "-p", "Hi"])
            .args(flags))
        .ok();
    let files = [
        ("a.txt", "Hi"),
        ("a.csv", "prompt\nHi"),
        ("a.jsonl", r#"{"prompt": "Hi"}"#),
        ("a.jsonl", r#"{"messages": [{"role": "user", "content": "Hi"}]}"#),
    ];
    for (name, text) in files {
        assert_eq!(answers(name, text, &flags)[0]["text"], records(&alone)[0]["text"], "{text}");
    }
    let vectors = |(name, text): (&str, &str)| {
        each(&records(&job("bert", (name, text.as_bytes()), "", &["--embed"]).0.ok()), "/embedding")
    };
    assert!(vectors(files[0])[0].is_array() && vectors(files[0]) == vectors(files[1]));
    job("plain", ("a.txt", b"Hi"), "", &["--chat"]).0.fails(2, &["no chat template"]);
}

#[test]
fn a_table_has_the_inputs_columns_the_answer_its_properties_and_the_error() {
    let schema = r#"{"type": "object", "properties": {"id": {"const": -3}, "sum": {"const": "=A+1"}}, "required": ["id", "sum"], "additionalProperties": false}"#;
    let input = "\u{feff}id;prompt\n007;\"a\nb\"\n8;\n".as_bytes();
    let (run, written) =
        job("plain", ("t.csv", input), "out.csv", &["--json-schema", schema, "--max-tokens", "40"]);
    run.fails(2, &["1 of 2"]);
    let expected = [
        ["id", "prompt", "answer", "id_2", "sum", "error"],
        ["007", "a\nb", r#"{"id": -3, "sum": "=A+1"}"#, "-3", "'=A+1", ""],
        ["8", "", "", "", "", "prompt is empty in this row"],
    ];
    assert_eq!(table(written.strip_prefix('\u{feff}').unwrap(), b';'), expected);
}

#[test]
fn no_generated_cell_is_a_formula() {
    for formula in ["=A1", "+A1", "-A1", "@A1", "\t=A1", " =A1"] {
        let (_, written) =
            job("plain", ("a.txt", b"a"), "out.tsv", &["--choice", formula, "--max-tokens", "9"]);
        assert_eq!(table(&written, b'\t')[1], ["a", &format!("'{formula}"), ""]);
    }
}

#[test]
fn each_labels_probability_is_its_share_of_the_models_own() {
    let (labels, server) = (["cat", "the dog", "x"], Server::tiny(&[]));
    let ids = |text: &str| {
        server.post("/tokenize", &json!({"prompt": text})).ok()["tokens"]
            .as_array()
            .unwrap()
            .clone()
    };
    let likelihoods = labels.map(|label| {
        let body = json!({"prompt": ([ids("Once"), ids(label)].concat()), "echo": true, "logprobs": 0, "max_tokens": 0});
        let scores = server.post("/v1/completions", &body).ok()["choices"][0]["logprobs"]["token_logprobs"].take();
        scores.as_array().unwrap()[ids("Once").len()..].iter().map(|score| score.as_f64().unwrap()).sum::<f64>().exp()
    });
    let flags: Vec<_> = labels
        .iter()
        .flat_map(|label| ["--choice", label])
        .chain(["--logprobs", "--max-tokens", "9"])
        .collect();
    let rows = table(&job("plain", ("a.txt", b"Once"), "out.csv", &flags).1, b',');
    assert_eq!(rows[0], ["prompt", "answer", "p(cat)", "p(the dog)", "p(x)", "error"]);
    for (cell, likelihood) in rows[1][2..].iter().zip(likelihoods) {
        let share = likelihood / likelihoods.iter().sum::<f64>();
        assert!((cell.parse::<f64>().unwrap() / share - 1.0).abs() < 1e-4, "{cell} is not {share}");
    }
}
