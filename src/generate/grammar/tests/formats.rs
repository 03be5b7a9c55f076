//! Each family's calls, as they are written, through the grammar and back through the parser.

use serde_json::Value;

use super::*;
use crate::text::Tokenizer;
use crate::text::reply::calls::{RAW_PYTHON, WRITTEN};

fn tools() -> Vec<Value> {
    let place = json!({"type": "object", "required": ["zone", "city"], "properties": {
        "zone": {"type": "integer"}, "city": {"type": "string"}, "is_far": {"type": "boolean"}}});
    let properties = json!({
        "text": {"type": "string", "description": "a"},
        "count": {"type": "integer", "description": "a"},
        "share": {"type": "number", "description": "a"},
        "urgent": {"type": "boolean", "description": "a"},
        "limit": {"anyOf": [{"type": "integer"}, {"type": "null"}], "description": "a"},
        "unit": {"type": "string", "enum": ["5", "it's", "°C"], "description": "a"},
        "code": {"type": "string", "pattern": "^[a-z]+\"?[0-9]$", "maxLength": 6, "description": "a"},
        "day": {"type": "string", "format": "date", "description": "a"},
        "tags": {"type": "array", "items": {"type": "string"}, "description": "a"},
        "place": place,
        "counts": {"type": "object", "additionalProperties": {"type": "integer"}, "description": "a"},
    });
    let tool = |name, parameters| json!({"type": "function", "function": {"name": name, "description": "a", "parameters": parameters}});
    let parameters =
        json!({"type": "object", "properties": properties, "required": ["text", "count"]});
    vec![
        tool("get", parameters.clone()),
        tool("get_all", parameters),
        tool("now", json!({"type": "object", "properties": {}})),
    ]
}

fn text() -> impl Strategy<Value = Value> {
    let pieces = [
        "a",
        "5",
        "true",
        "None",
        " ",
        "\n",
        "\t",
        "\"",
        "'",
        "\\",
        "\\n",
        "é",
        "東京",
        "😀",
        "שלום",
        "{",
        "}",
        "[",
        "]",
        "(",
        ":",
        "=",
        "<",
        ">",
        "a, b",
        "f(x)",
        "\n</param",
        "<|\"",
        "<tool_call>",
    ];
    proptest::collection::vec(proptest::sample::select(pieces.to_vec()), 0..6)
        .prop_map(|pieces| pieces.concat().into())
}

/// A tool's name and its arguments, in any order.
fn call() -> impl Strategy<Value = (&'static str, Value)> {
    let texts = proptest::collection::vec(text(), 4);
    let order = Just(Vec::from_iter(0..11_usize)).prop_shuffle();
    (0..5_usize, texts, -99..99_i32, any::<[bool; 11]>(), order).prop_map(
        |(tool, texts, number, has, order)| {
            let all = [
                ("text", texts[0].clone()),
                ("count", json!(number)),
                ("share", json!(f64::from(number) / 8.0)),
                ("urgent", json!(has[0])),
                ("limit", json!(has[1].then_some(number))),
                ("unit", json!(["5", "it's", "°C"][tool % 3])),
                ("code", json!(if has[0] { "ab\"1" } else { "z0" })),
                ("day", json!("2024-02-29")),
                ("tags", json!(texts[1..1 + tool % 3])),
                ("place", json!({"city": texts[3], "is_far": has[1], "zone": number})),
                ("counts", if has[0] { json!({"a b": 1, "é": 2}) } else { json!({}) }),
            ];
            let kept = order.into_iter().filter(|&at| tool < 4 && (at < 2 || has[at]));
            (
                ["get", "get", "get_all", "get_all", "now"][tool],
                kept.map(|at| all[at].clone()).collect(),
            )
        },
    )
}

/// Checks that the calls which `write` turns into a reply are allowed, and are parsed back equal at any split.
fn check_round_trip(format: &ReplyFormat, cases: u32, write: impl Fn(&[(&str, Value)]) -> String) {
    let model = testing::variant("qwen3", fastest());
    let compiler = Compiler::new(&model);
    proptest!(seeded(cases), |(calls in proptest::collection::vec(call(), 1..3), cut in any::<proptest::sample::Index>())| {
        let reply = write(&calls);
        prop_assert!(follows(&mut guide(&compiler, &model, format, None), &model, &reply), "{reply}");
        let whole = parse(format, [&*reply]);
        let read = |call: &str| call.split_once("[A]").map(|(name, json)| (name.to_owned(), json.parse::<Value>().ok()));
        let expected = calls.iter().map(|(name, arguments)| Some((name.to_string(), Some(arguments.clone()))));
        prop_assert!(whole.starts_with("[F]"), "{whole}");
        prop_assert_eq!(Vec::from_iter(whole.split("[F]").skip(1).map(read)), Vec::from_iter(expected), "{}", reply);
        let (head, tail) = reply.split_at(reply.floor_char_boundary(cut.index(reply.len())));
        prop_assert_eq!(&parse(format, [head, tail]), &whole);
        prop_assert_eq!(&parse(format, reply.split_inclusive(|_| true)), &whole);
    });
}

fn reply_format(format: CallFormat) -> ReplyFormat {
    let chat = Chat::new().tools(tools());
    let calling = testing::variant("qwen3", fastest()).tokenizer().calling(&chat).unwrap().unwrap();
    ReplyFormat { calling: Some(Calling { format, ..calling }), ..ReplyFormat::default() }
}

#[test]
fn any_call_in_any_format_is_allowed_and_parsed_back_equal() {
    for format in WRITTEN {
        check_round_trip(&reply_format(format), 25, |calls| {
            format.write(&Vec::from_iter(calls.iter().map(|(name, arguments)| (*name, arguments))))
        });
    }
}

#[test]
fn a_schema_is_enforced_in_every_syntax() {
    let model = testing::variant("qwen3", fastest());
    for format in WRITTEN {
        let allowed = |arguments: Value| {
            allows(&model, &reply_format(format), None, &format.write(&[("get", &arguments)]))
        };
        assert!(allowed(json!({"count": 1, "text": "a"})));
        assert!(!allowed(json!({"count": 1})) && !allowed(json!({"text": "a"})), "{format:?}");
        for (key, value) in [
            ("count", json!("x")),
            ("unit", json!("K")),
            ("code", json!("abcdef1")),
            ("code", json!("1")),
            ("day", json!("May 1")),
            ("other", json!(1)),
        ] {
            let mut arguments = json!({"text": "a", "count": 1});
            arguments[key] = value;
            assert!(!allowed(arguments), "{key} in {format:?}");
        }
    }
}

#[test]
fn pythons_single_quotes_are_read_with_or_without_escapes() {
    let model = testing::variant("qwen3", fastest());
    for (format, text, json) in [
        (
            RAW_PYTHON,
            "'', place={'zone': 1, 'city': 'a'}",
            r#""", "place": {"zone": 1, "city": "a"}"#,
        ),
        (
            WRITTEN[2],
            r#"'it\'s\n\x01"\U0001f600', tags=['\\']"#,
            r#""it's\n\u0001\"😀", "tags": ["\\"]"#,
        ),
        (RAW_PYTHON, "'it's\n\\n\"', tags=['\\n']", r#""it's\n\\n\"", "tags": ["\n"]"#),
    ] {
        let (format, reply) = (
            reply_format(format),
            format!("Wait.<|tool_call_start|>[get(count=1, text={text})]<|tool_call_end|>"),
        );
        assert!(allows(&model, &format, None, &reply), "{reply}");
        assert_eq!(
            parse(&format, reply.split_inclusive(|_| true)),
            format!(r#"[C]Wait.[F]get[A]{{"count": 1, "text": {json}}}"#)
        );
    }
}

#[test]
fn the_parser_takes_any_text_in_any_format_and_pieces_make_no_difference() {
    for format in WRITTEN.into_iter().chain([RAW_PYTHON]) {
        let (header, reply) = (format.header("get", "000000000"), reply_format(format));
        let words = [
            "<parameter=",
            "count",
            "text",
            ">\n",
            "\n</parameter>\n",
            "</function>",
            "<|\"|>",
            "{",
            "}",
            "[",
            "]",
            "(",
            ")",
            ",",
            " ",
            ":",
            "=",
            "'",
            "\"",
            "\\",
            "x",
            "é",
            "5",
        ];
        proptest!(seeded(300), |(pieces in proptest::collection::vec(proptest::sample::select(words.to_vec()), 0..16))| {
            let whole = format!("{header}{}", pieces.concat());
            prop_assert_eq!(parse(&reply, whole.split_inclusive(|_| true)), parse(&reply, [&*whole]));
        });
    }
}

#[test]
#[ignore = "needs llama.cpp's templates: run `make gguf-check`"]
fn any_call_that_a_real_template_renders_is_allowed_and_parsed_back_equal() {
    let folder = std::env::var("LLAMA_CPP_MODELS").unwrap();
    // Each template, what ends a turn with calls, and how the Model reasons.
    for (name, end, reasoning) in [
        ("Qwen3.5-4B", "<|im_end|>", "Hm\n</think>\n\n"),
        ("Qwen3-Coder", "<|im_end|>", "<think>Hm</think>"),
        ("google-gemma-4-31B-it", "<|tool_response>", "<|channel>thought\nHm\n<channel|>"),
        ("LFM2-8B-A1B", "<|im_end|>", "<think>Hm</think>"),
        ("LFM2.5-Instruct", "<|im_end|>", "<think>Hm</think>"),
        ("LFM2.5-8B-A1B", "<|im_end|>", "<think>Hm</think>"),
        ("LFM3", "<|im_end|>", "Hm</think>"),
        ("ibm-granite-granite-3.3-2B-Instruct", "<|end_of_text|>", "<think>Hm</think>"),
        ("ibm-granite-granite-4.0", "<|end_of_text|>", "<think>Hm</think>"),
        ("mistralai-Mistral-Nemo-Instruct-2407", "<|endoftext|>", "<think>Hm</think>"),
        ("Mistral-Small-3.2-24B-Instruct-2506", "<|endoftext|>", "<think>Hm</think>"),
        ("mistralai-Ministral-3-14B-Reasoning-2512", "<|endoftext|>", "[THINK]Hm[/THINK]"),
    ] {
        println!("{name}");
        let source = std::fs::read_to_string(format!("{folder}/templates/{name}.jinja")).unwrap();
        let tokenizer: Tokenizer = testing::tokenizer("qwen3").with_template(source);
        let question =
            Chat::new().message("user", "Hi").tools(tools()).variable("enable_thinking", true);
        let format =
            ReplyFormat::of(&question, &tokenizer.render(&question).unwrap(), &tokenizer, false)
                .unwrap();
        assert_eq!(parse(&format, [reasoning, "Yes"]), "[R]Hm[C]Yes");

        let format = ReplyFormat { reasoning: Reasoning::None, ..format };
        let call_format = format.calling.as_ref().unwrap().format;
        check_round_trip(&format, 60, |calls| {
            let call = |(at, (name, arguments)): (usize, &(&str, Value))| {
                let mut arguments = arguments.clone();
                if call_format == HERMES {
                    // This format's required properties keep their schema's order.
                    for members in [arguments.get_mut("place")]
                        .into_iter()
                        .flatten()
                        .filter_map(Value::as_object_mut)
                    {
                        *members = members.clone().into_iter().rev().collect();
                    }
                    let mut members = Vec::from_iter(arguments.as_object().unwrap().clone());
                    members.sort_by_key(|(key, _)| key != "text");
                    arguments = members.into_iter().collect();
                }
                json!({"id": format!("call_{at}"), "type": "function", "function": {"name": name, "arguments": arguments}})
            };
            let message = json!({"role": "assistant", "content": "", "tool_calls": Vec::from_iter(calls.iter().enumerate().map(call))});
            let answered = question
                .clone()
                .message_with(message.as_object().unwrap().clone())
                .add_generation_prompt(false);
            let text = tokenizer.render(&answered).unwrap();
            let turn = &text[text.find("Hi").unwrap()..text.rfind(end).unwrap()];
            turn[turn.find(call_format.openings[0]).unwrap()..].into()
        });
    }
}
