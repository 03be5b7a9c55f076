//! Replies fed through their grammar and their parser, which must agree.

mod bounds;
mod formats;
mod schemas;

use std::sync::Arc;

use proptest::prelude::*;
use serde_json::json;

use super::compiler::Compiler;
use super::guide::{Guidance, Guide};
use super::source::GrammarSource;
use crate::model::{Model, testing};
use crate::ops::testing::{fastest, seeded};
use crate::text::reply::calls::{CallFormat, HERMES, LLAMA};
use crate::text::reply::format::{Reasoning, ReplyFormat};
use crate::text::{Calling, Chat};
use crate::{ReplyParser, ReplyPart, StructuredOutput};

fn with_tools(format: CallFormat, is_required: bool, reasoning: Reasoning) -> ReplyFormat {
    let parameters = json!({"properties": {"x": {"type": "string"}}, "required": ["x"]});
    let tool =
        |name| json!({"type": "function", "function": {"name": name, "parameters": parameters}});
    let chat = Chat::new().tools([tool("get"), tool("get_all")]);
    let calling = testing::variant("qwen3", fastest()).tokenizer().calling(&chat).unwrap().unwrap();
    let calling = Calling { format, is_required, is_parallel: format == HERMES, ..calling };
    ReplyFormat { reasoning, calling: Some(calling), ..ReplyFormat::default() }
}

pub(super) fn settle(guide: &mut Guide) -> Guidance {
    std::iter::repeat_with(|| guide.poll().unwrap()).find(|now| *now != Guidance::Pending).unwrap()
}

/// Whether the grammar lets a Model write all of `text`, in some Tokens, and end there.
fn allows(
    model: &Model,
    format: &ReplyFormat,
    form: Option<&StructuredOutput>,
    text: &str,
) -> bool {
    follows(&mut guide(&Compiler::new(model), model, format, form), model, text)
}

pub(super) fn guide(
    compiler: &Arc<Compiler>,
    model: &Model,
    format: &ReplyFormat,
    form: Option<&StructuredOutput>,
) -> Guide {
    let compiled =
        compiler.compile(GrammarSource::of(format, form).unwrap(), &Default::default(), None);
    Guide::new(compiled.unwrap().wait().unwrap(), model.end_tokens.clone(), Default::default())
}

pub(super) fn follows(guide: &mut Guide, model: &Model, text: &str) -> bool {
    let mut rest = text.as_bytes();
    while settle(guide) == Guidance::Ready {
        let mask = guide.mask_after(&[], &Default::default()).unwrap();
        let spelled = (1..320)
            .filter(|&id| mask.allows(id))
            .map(|id| (model.tokenizer().bytes_of(id).unwrap(), id));
        let Some((bytes, id)) =
            spelled.filter(|(bytes, _)| !bytes.is_empty() && rest.starts_with(bytes)).max()
        else {
            return rest.is_empty() && mask.allows(model.end_tokens[0]);
        };
        rest = &rest[bytes.len()..];
        guide.commit(id);
    }
    rest.is_empty()
}

/// Parses `pieces` into a compact string, merging adjacent parts of the same kind.
fn parse<'a>(format: &ReplyFormat, pieces: impl IntoIterator<Item = &'a str>) -> String {
    let mut parser = ReplyParser::new(Arc::new(format.clone()));
    let mut parts: Vec<_> = pieces.into_iter().flat_map(|piece| parser.push(piece)).collect();
    parts.extend(parser.finish());
    let (mut all, mut last) = (String::new(), "");
    for part in parts {
        let (kind, text) = match part {
            ReplyPart::Reasoning(text) => ("[R]", text),
            ReplyPart::Content(text) => ("[C]", text),
            ReplyPart::Call(text) => ("[F]", text),
            ReplyPart::Arguments(text) => ("[A]", text),
        };
        all += if std::mem::replace(&mut last, kind) == kind { "" } else { kind };
        all += &text;
    }
    all
}

#[test]
fn grammar_and_parser_agree_on_what_is_a_call() {
    let call = |name: &str, x: &str| {
        format!(
            "<tool_call>\n{{\"name\": \"{name}\", \"arguments\": {{\"x\": {x}}}}}\n</tool_call>"
        )
    };
    let (get, tricky) = (call("get", "\"a\""), call("get_all", r#""}\"\\ </tool_call>""#));
    let (bare, got) = (r#"{"name": "get", "parameters": {"x": "a"}}"#, r#"[F]get[A]{"x": "a"}"#);
    let auto = with_tools(HERMES, false, Reasoning::Optional);
    let required = with_tools(HERMES, true, Reasoning::Begun);
    let (llama, llama_required) =
        (with_tools(LLAMA, false, Reasoning::None), with_tools(LLAMA, true, Reasoning::None));
    let lookalike = r#"Use <tool_call> tags: {"name": "get", "arguments": {}}"#;
    let model = testing::variant("qwen3", fastest());
    for (format, text, expected) in [
        (&auto, "Yo\n".into(), Some("[C]Yo\n".into())),
        (&auto, lookalike.into(), Some(format!("[C]{lookalike}"))),
        (
            &auto,
            format!("Wait.\n{get}\n{tricky}"),
            Some(format!(r#"[C]Wait.{got}[F]get_all[A]{{"x": "}}\"\\ </tool_call>"}}"#)),
        ),
        (
            &auto,
            format!("<think>\n<tool_call>{{é\n</think>\n\n{get}\n"),
            Some(format!("[R]<tool_call>{{é{got}")),
        ),
        (&auto, "a <think>b</think>".into(), Some("[C]a <think>b</think>".into())),
        (&auto, call("put", "\"a\""), None),
        (&auto, call("get", "1"), None),
        (&auto, format!("{get}\nand more"), Some(got.into())),
        (&auto, format!("{get} and a good deal more"), None),
        (&auto, call("get", r#""a", "y": 1"#), None),
        (&auto, "<think>unfinished".into(), None),
        (&required, format!("So.</think>\n\n{get}"), Some(format!("[R]So.{got}"))),
        (&required, "So.</think>\n\nYo".into(), None),
        (&llama, bare.into(), Some(got.into())),
        (&llama, format!("<|python_tag|>{bare}"), Some(got.into())),
        (&llama, bare.replacen('{', r#"{"type": "function", "#, 1), Some(got.into())),
        (&llama, format!("Say {bare}"), Some(format!("[C]Say {bare}"))),
        (&llama, r#"{"name": "getty"}"#.into(), Some(r#"[C]{"name": "getty"}"#.into())),
        (&llama, bare.replace("\"a\"", "1"), None),
        (&llama_required, bare.into(), Some(got.into())),
        (&llama_required, "Yo".into(), None),
    ] {
        let (text, expected): (String, Option<String>) = (text, expected);
        assert_eq!(allows(&model, format, None, &text), expected.is_some(), "{text}");
        if let Some(expected) = expected {
            assert_eq!(parse(format, [&*text]), expected);
            assert_eq!(parse(format, text.split_inclusive(|_| true)), expected);
        }
    }
}

#[test]
fn a_form_starts_after_the_reasoning_and_may_give_way_to_a_call() {
    let (model, form) =
        (testing::variant("qwen3", fastest()), StructuredOutput::Regex("\n?[0-9]+".into()));
    let format =
        ReplyFormat { is_structured: true, ..with_tools(HERMES, false, Reasoning::Optional) };
    let call = "<tool_call>\n{\"name\": \"get\", \"arguments\": {\"x\": \"\"}}\n</tool_call>";
    for (text, expected) in [
        ("12", "[C]12"),
        ("<think>a</think>\n\n\n7", "[R]a[C]\n7"),
        (call, r#"[F]get[A]{"x": ""}"#),
    ] {
        assert!(allows(&model, &format, Some(&form), text), "{text}");
        assert_eq!(parse(&format, [text]), expected);
    }
    for text in ["a", "<think>1</think>\n\na", "<think>1"] {
        assert!(!allows(&model, &format, Some(&form), text), "{text}");
    }
}

#[test]
fn what_a_form_matched_is_all_content_and_no_rule_ends_it_early() {
    let (model, anything) =
        (testing::variant("qwen3", fastest()), StructuredOutput::Regex("(?s).+".into()));
    let format = ReplyFormat {
        is_structured: true,
        reasoning: Reasoning::Optional,
        ..ReplyFormat::default()
    };
    assert!(allows(&model, &format, Some(&anything), "\n<think>a"));
    assert_eq!(parse(&format, ["\n<think>a"]), "[C]\n<think>a");
    let rules = StructuredOutput::Lark("start: a \"END\"\na[stop=\"\"]: /[a-z]+/".into());
    assert!(!allows(&model, &ReplyFormat::default(), Some(&rules), "abc"));
}

#[test]
fn where_a_reply_is_cut_into_pieces_makes_no_difference() {
    let words = [
        "<think>",
        "</think>",
        "<tool_call>",
        "\n",
        " ",
        "{",
        "}",
        "\"",
        "\\",
        "é",
        "<",
        r#""name": "get""#,
        r#", "arguments": {"#,
    ];
    let formats = [Reasoning::Optional, Reasoning::Begun]
        .map(|reasoning| with_tools(HERMES, false, reasoning));
    proptest!(seeded(3000), |(pieces in proptest::collection::vec(proptest::sample::select(words.to_vec()), 0..14), at in 0..2_usize)| {
        let whole = pieces.concat();
        prop_assert_eq!(parse(&formats[at], whole.split_inclusive(|_| true)), parse(&formats[at], [&*whole]));
    });
}
