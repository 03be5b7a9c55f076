//! Structured output, on every route and in the CLI.

use serde_json::{Value, json};

use crate::common::server::Server;
use crate::common::{SMOLLM2, binary, run, run_with_stdin, tiny_copy};

fn schema() -> Value {
    let inner = json!({"type": "array", "items": {"enum": ["é", 2]}, "minItems": 1, "maxItems": 2});
    json!({"type": "object", "$defs": {"inner": inner}, "required": ["z", "a"], "additionalProperties": false,
           "properties": {"z": {"type": "integer", "minimum": 3, "maximum": 40}, "a": {"$ref": "#/$defs/inner"}}})
}

#[track_caller]
fn assert_valid(text: &str) {
    let value: Value = serde_json::from_str(text).unwrap_or_else(|_| panic!("{text}"));
    assert_eq!(Vec::from_iter(value.as_object().unwrap().keys()), ["z", "a"]);
    assert!((3..=40).contains(&value["z"].as_i64().unwrap()), "{text}");
    let items = value["a"].as_array().unwrap();
    assert!(
        (1..=2).contains(&items.len()) && items.iter().all(|item| item == "é" || item == 2),
        "{text}"
    );
}

/// A tiny Model whose template knows no reasoning.
fn model(variant: &str) -> tempfile::TempDir {
    let folder = tiny_copy(variant);
    std::fs::write(folder.path().join("chat_template.jinja"), "{{ messages[0].content }}").unwrap();
    folder
}

fn serve(variant: &str) -> Server {
    Server::spawn(binary(&["--model"]).arg(model(variant).path())).ready()
}

#[test]
fn every_route_holds_every_choice_to_a_schema() {
    for variant in ["llama", "qwen2"] {
        let server = serve(variant);
        let body = json!({"prompt": "a", "temperature": 2, "structured_outputs": {"json": schema().to_string()}});
        assert_valid(server.generate(&body).ok()["completion"].as_str().unwrap());
        let format =
            json!({"type": "json_schema", "json_schema": {"name": "x", "schema": schema()}});
        let body = json!({"prompt": "a", "messages": [{"role": "user", "content": "a"}], "n": 20, "seed": 1,
                          "max_tokens": 4096, "response_format": format, "ignore_eos": true});
        for (path, text) in
            [("/v1/completions", "/text"), ("/v1/chat/completions", "/message/content")]
        {
            for choice in server.post(path, &body).ok()["choices"].as_array().unwrap() {
                assert_eq!(choice["finish_reason"], "stop");
                assert_valid(choice.pointer(text).unwrap().as_str().unwrap());
            }
        }
    }
}

#[test]
fn each_kind_of_form_is_kept_and_a_cut_answer_never_says_stop() {
    let server = serve("llama");
    let ask = |form: Value, stop: &str| {
        let answer =
            server.generate(&json!({"prompt": "a", "structured_outputs": form, "stop": stop})).ok();
        [&answer["completion"], &answer["finish_reason"]]
            .map(|text| text.as_str().unwrap().to_owned())
    };
    assert_eq!(ask(json!({"choice": ["\"</s>\" /\\ 東"]}), ""), ["\"</s>\" /\\ 東", "stop"]);
    assert_eq!(ask(json!({"regex": " a/b{3}"}), ""), [" a/bbb", "stop"]);
    assert_eq!(ask(json!({"grammar": "start: x x\nx: \"(\" \")\""}), ""), ["()()", "stop"]);
    assert!(ask(json!({"json_object": true}), "")[0].starts_with('{'));
    assert_eq!(ask(json!({"regex": "abc"}), "b"), ["a", "length"]);
    assert_eq!(ask(json!({"regex": "[ab]{400}"}), "")[1], "length");
}

#[test]
fn a_form_that_cannot_be_kept_is_refused_with_its_place() {
    let server = serve("llama");
    let inside = |schema: Value| json!({"json": {"type": "object", "properties": {"ok": {}, "a/b": {"items": schema, "type": "array", "minItems": 1}}, "required": ["a/b"]}});
    let place = "#/properties/a~1b/items";
    for (form, words) in [
        (inside(json!({"type": "string", "pattern": "("})), &[place][..]),
        (inside(json!({"type": "string", "minLength": 99_999})), &[place, "minLength"]),
        (inside(json!({"type": "strin"})), &[place, "strin"]),
        (inside(json!({"type": "integer", "minimum": 3, "maximum": 2})), &[place, "unsatisfiable"]),
        (inside(json!({"$ref": "other.json#/x"})), &[place, "outside itself"]),
        (inside(json!({"$ref": "#/$defs/absent"})), &[place, "absent"]),
        (json!({"json": false}), &["unsatisfiable"]),
        (json!({"json": {"description": "a".repeat(1 << 20)}}), &["too large"]),
        (json!({"json": {"name": "x", "schema": {}}}), &["wrapped"]),
        (json!({"json": {"name": "string", "title": "string"}}), &["no keyword that shapes"]),
        (json!({"json": "{"}), &["not valid JSON"]),
        (json!({"json": 3}), &["must be an object"]),
        (json!({"regex": "("}), &["the regex"]),
        (json!({"grammar": "start: absent"}), &["the grammar", "absent"]),
        (
            json!({"grammar": "start: %json {\"x-guidance\": {\"lenient\": true}, \"not\": {}}"}),
            &["not"],
        ),
        (json!({"choice": []}), &["empty"]),
        (json!({"regex": "a", "choice": ["a"]}), &["exactly one"]),
        (json!({"whitespace_pattern": " "}), &["whitespace_pattern"]),
    ] {
        let body = json!({"prompt": "a", "stream": true, "structured_outputs": form});
        server.generate(&body).fails(400, Some("structured_outputs"), words);
    }
    for format in [
        json!({"type": "json_schema"}),
        json!({"type": "yaml"}),
        json!({"type": "json_schema", "json_schema": {"schema": {"not": {}}}}),
    ] {
        server.post("/v1/completions", &json!({"prompt": "a", "response_format": format})).fails(
            400,
            Some("response_format"),
            &[],
        );
    }
}

#[test]
fn the_longest_chains_that_are_allowed_do_not_overflow_a_stack() {
    let server = serve("llama");
    let chain = |links: usize, link: &dyn Fn(Value) -> Value| {
        let next = |n: usize| (n.to_string(), link(json!({"$ref": format!("#/$defs/{}", n + 1)})));
        let all = (0..links).map(next).chain([(links.to_string(), json!({"const": 7}))]);
        json!({"json": {"$defs": Value::Object(all.collect()), "$ref": "#/$defs/0"}})
    };
    let rules = |name: &str| {
        let links: String = (0..8000).map(|n| format!("{name}{n}:{name}{}\n", n + 1)).collect();
        json!({"grammar": format!("start:{name}0\n{links}{name}8000:\"7\"")})
    };
    for form in
        [chain(16_000, &|to| to), chain(8000, &|to| json!({"items": to})), rules("a"), rules("A")]
    {
        let reply =
            server.generate(&json!({"prompt": "a", "max_tokens": 2, "structured_outputs": form}));
        assert!(
            [200, 400].contains(&reply.status) && !reply.body.contains("is too large"),
            "{}",
            reply.body
        );
    }
    let body = json!({"prompt": "a", "structured_outputs": chain(20_000, &|to| to)});
    server.generate(&body).fails(400, Some("structured_outputs"), &["too large", "objects"]);
}

#[test]
fn the_flags_apply_to_a_prompt_a_chat_and_each_line_of_a_file() {
    let (folder, text) =
        (model("llama"), format!("\u{feff}{:#}\n", schema()).replace('\n', "\r\n"));
    let (file, model) = (folder.path().join("schema.json"), folder.path().display().to_string());
    for bytes in [text.encode_utf16().flat_map(u16::to_le_bytes).collect(), text.into_bytes()] {
        std::fs::write(&file, bytes).unwrap();
        assert_valid(
            &run(
                binary(&["--model", &model, "--chat", "--prompt", "a", "--json-schema"]).arg(&file)
            )
            .ok(),
        );
    }
    let with = |flags: &[&str]| run(binary(&["--model", &model, "--prompt", "a"]).args(flags));
    assert_valid(&with(&["--json-schema", &schema().to_string()]).ok()[1..]);
    assert_eq!(with(&["--regex", "-x"]).ok(), "a-x\n");
    let cut = with(&["--regex", "x{900}"]);
    assert!(cut.code == Some(2) && cut.stderr.contains("raise --max-tokens"), "{}", cut.stderr);
    with(&["--regex", "a", "--choice", "a"]).fails(2, &["--regex", "--choice"]);
    with(&["--json-schema", "absent.json"]).fails(2, &["absent.json"]);
    with(&["--json-schema", "{\"not\": {}}"]).fails(2, &["JSON Schema", "unsatisfiable"]);

    let lines =
        b"{\"prompt\": \"a\"}\n{\"prompt\": \"a\", \"structured_outputs\": {\"regex\": \"7\"}}";
    let output = run_with_stdin(
        &mut binary(&["--model", &model, "--input", "-", "--choice", "yes", "--choice", "no"]),
        lines,
    )
    .ok();
    let answers: Vec<Value> =
        output.lines().map(|line| serde_json::from_str(line).unwrap()).collect();
    assert!(
        ["yes", "no"].contains(&answers[0]["completion"].as_str().unwrap())
            && answers[1]["completion"] == "7"
    );
}

#[test]
fn an_answer_that_breaks_its_schema_is_an_error_whole_and_streamed() {
    let server = serve("llama");
    let twice = json!({"type": "array", "prefixItems": [{"const": 1}, {"const": 1}], "minItems": 2, "maxItems": 2, "uniqueItems": true});
    let one_key = json!({"type": "object", "patternProperties": {"^a$": {"const": 1}}, "minProperties": 2, "maxProperties": 2});
    for (schema, keyword) in [(twice, "uniqueItems"), (one_key, "minProperties")] {
        let mut body = json!({"prompt": "a", "structured_outputs": {"json": schema.to_string()}});
        let reply = server.generate(&body);
        reply.fails(400, None, &[keyword]);
        assert_eq!(reply.json()["error"]["code"], "schema_not_met");
        body["stream"] = true.into();
        assert_eq!(
            server.generate(&body).events().pop().unwrap()["error"]["code"],
            "schema_not_met"
        );
    }
}

#[test]
fn a_form_that_the_last_allowed_token_completes_ends_with_stop() {
    let body = json!({"prompt": "a", "max_tokens": 1, "structured_outputs": {"regex": "[a-c]"}});
    assert_eq!(serve("qwen2").generate(&body).ok()["finish_reason"], "stop");
}

#[test]
fn a_digit_is_ascii_and_forced_text_has_the_tokenizers_own_tokens() {
    let server = serve("llama");
    let body = json!({"prompt": "a", "temperature": 2, "n": 16, "seed": 1, "max_tokens": 40, "structured_outputs": {"regex": r"\d{8}"}});
    for choice in server.post("/v1/completions", &body).ok()["choices"].as_array().unwrap() {
        assert!(choice["text"].as_str().unwrap().parse::<u32>().is_ok(), "{choice}");
    }
    // This vocabulary is SentencePiece's, with a Token for each byte beside those for letters.
    let text = "it was the one ring";
    let own = server
        .post("/tokenize", &json!({"prompt": format!("\n{text}"), "add_special_tokens": false}))
        .ok();
    for form in [json!({"regex": text}), json!({"choice": [text]})] {
        let answer = server.generate(&json!({"prompt": "a", "structured_outputs": form})).ok();
        assert_eq!(
            answer["token_ids"].as_array().unwrap()[..],
            own["tokens"].as_array().unwrap()[2..],
            "{form}"
        );
    }
}

#[test]
fn many_grammars_that_force_long_texts_take_little_memory() {
    let server = &serve("qwen3");
    let ask = |count: usize| {
        let form = json!({"regex": format!("a{{{count}}}")});
        server.generate(&json!({"prompt": "a", "max_tokens": 4, "structured_outputs": form})).ok()
    };
    ask(3);
    let before = server.resident_kib();
    let mut peak = before;
    std::thread::scope(|scope| {
        let clients = Vec::from_iter((0..64).map(|at| scope.spawn(move || ask(150_000 + at / 2))));
        while !clients.iter().all(|client| client.is_finished()) {
            peak = peak.max(server.resident_kib());
        }
    });
    assert!(peak < before + (512 << 10), "{peak} KiB from {before}");
}

#[test]
fn a_real_model_keeps_what_it_meant() {
    let server = Server::spawn(&mut binary(&["--model", SMOLLM2])).ready();
    let ask = |text: &str, mut body: Value| {
        (body["messages"], body["temperature"]) =
            (json!([{"role": "user", "content": text}]), json!(0));
        body["max_tokens"] = 60.into();
        server.post("/v1/chat/completions", &body).ok()["choices"][0]["message"].take()
    };
    let parsed = |text: &Value| text.as_str().unwrap().parse::<Value>().unwrap();
    let copy = ask(
        r#"Repeat this JSON exactly: {"name": "Jos\u00e9"}"#,
        json!({"response_format": {"type": "json_object"}}),
    );
    assert_eq!(parsed(&copy["content"]), json!({"name": "José"}));

    let properties = json!({"path": {"type": "string"}, "offset": {"type": "integer"}, "limit": {"type": "integer"}});
    let function = json!({"name": "read_file", "parameters": {"type": "object", "properties": properties, "required": ["path"]}});
    let tools =
        json!({"tools": [{"type": "function", "function": function}], "tool_choice": "required"});
    let call = ask("Call read_file with path a.txt, limit 5, offset 20.", tools);
    assert_eq!(
        parsed(&call["tool_calls"][0]["function"]["arguments"]),
        json!({"path": "a.txt", "limit": 5, "offset": 20})
    );

    let mass = ask(
        "What is the mass of the Sun in kg?",
        json!({"structured_outputs": {"json": {"type": "number"}}}),
    );
    assert!(
        parsed(&mass["content"]).is_number() && mass["content"].as_str().unwrap().len() < 25,
        "{mass}"
    );
}
