//! The bounds on the memory and the work of grammars.

use std::sync::Arc;
use std::time::Duration;

use serde_json::{Map, json};

use super::{follows, guide, settle};
use crate::generate::grammar::compiler::{Compilation, Compiler};
use crate::generate::grammar::guide::{Guidance, Guide};
use crate::generate::grammar::source::GrammarSource;
use crate::generate::wakeup::Wakeup;
use crate::model::testing;
use crate::ops::testing::fastest;
use crate::text::reply::format::ReplyFormat;
use crate::{InferenceError, StructuredOutput, Tenant};

fn source(form: &StructuredOutput) -> GrammarSource {
    GrammarSource::of(&ReplyFormat::default(), Some(form)).unwrap()
}

fn regex(
    compiler: &Arc<Compiler>,
    regex: &str,
    tenant: &str,
    salt: Option<&str>,
) -> Arc<Compilation> {
    let source = source(&StructuredOutput::Regex(regex.into()));
    compiler.compile(source, &Tenant::new(tenant, 1), salt).unwrap()
}

#[test]
fn a_grammar_is_kept_for_its_own_tenant_and_salt_within_a_bound() {
    let compiler = Compiler::new(&testing::tiny(fastest()));
    let compile = |text: &str, tenant, salt| regex(&compiler, text, tenant, salt).wait().unwrap();
    let first = compile("0", "a", None);
    assert!(Arc::ptr_eq(&first, &compile("0", "a", None)));
    assert!(!Arc::ptr_eq(&first, &compile("0", "b", None)));
    assert!(!Arc::ptr_eq(&first, &compile("0", "a", Some("salt"))));
    (1..=128).for_each(|number| drop(compile(&number.to_string(), "a", None)));
    assert!(!Arc::ptr_eq(&first, &compile("0", "a", None)));
}

#[test]
fn a_tenant_whose_grammars_fill_its_share_of_memory_is_refused_and_another_is_not() {
    let compiler = Compiler::with_memory(&testing::tiny(fastest()), 16 << 20);
    let compile =
        |count: usize, tenant| regex(&compiler, &format!("a{{{count}}}"), tenant, None).wait();
    let held = Vec::from_iter((150_000..150_064).map(|count| compile(count, "a")));
    assert!(held[0].is_ok() && matches!(held[63], Err(InferenceError::Overloaded(_))));
    assert!(compile(150_000, "b").is_ok());
}

#[test]
fn a_sequence_with_no_memory_for_its_parser_gets_the_same_masks() {
    let (model, form) =
        (testing::tiny(fastest()), StructuredOutput::Regex("[a-z ]{5,30}x{3}".into()));
    let bytes = Compiler::new(&model)
        .compile(source(&form), &Tenant::default(), None)
        .unwrap()
        .wait()
        .unwrap()
        .bytes;
    let [mut roomy, mut cramped] =
        [Compiler::new(&model), Compiler::with_memory(&model, bytes * 3 / 2 + 2)]
            .map(|compiler| guide(&compiler, &model, &ReplyFormat::default(), Some(&form)));
    let mut steps = 0;
    while [settle(&mut roomy), settle(&mut cramped)] == [Guidance::Ready, Guidance::Ready] {
        let mask = roomy.mask_after(&[], &Default::default()).unwrap();
        assert_eq!(cramped.mask_after(&[], &Default::default()).unwrap(), mask);
        assert_eq!((roomy.keeps_its_parser(), cramped.keeps_its_parser()), (steps > 0, false));
        let token = (1..320).rfind(|&id| mask.allows(id)).unwrap();
        [&mut roomy, &mut cramped].into_iter().for_each(|guide| guide.commit(token));
        steps += 1;
    }
    assert!(steps > 5 && cramped.may_end());
}

#[test]
fn a_grammar_that_forces_gigabytes_is_followed_a_token_at_a_time() {
    let doubling: String = (0..30).map(|n| format!("r{n}: r{0} r{0}\n", n + 1)).collect();
    let model = testing::tiny(fastest());
    for opening in ["/[ab]/", "\"a\""] {
        let rules =
            StructuredOutput::Lark(format!("start: {opening} r0\n{doubling}r30: /x{{2000}}/"));
        let mut guide =
            guide(&Compiler::new(&model), &model, &ReplyFormat::default(), Some(&rules));
        assert!(!follows(&mut guide, &model, "axxxxx"));
        assert_eq!(settle(&mut guide), Guidance::Ready);
    }
}

#[test]
fn a_long_counted_string_is_followed_to_its_end() {
    let model = testing::tiny(fastest());
    let form = StructuredOutput::JsonSchema(json!({"type": "string", "maxLength": 8000}));
    for (more, is_allowed) in [("", true), ("a", false)] {
        let mut guide = guide(&Compiler::new(&model), &model, &ReplyFormat::default(), Some(&form));
        let text = format!("\"{}{more}\"", "the ".repeat(2000));
        assert_eq!(follows(&mut guide, &model, &text), is_allowed);
    }
}

#[test]
fn lowering_stops_once_nobody_waits_for_it() {
    let properties = Map::from_iter((0..1000).map(|n| (n.to_string(), json!({"maximum": n}))));
    let source = source(&StructuredOutput::JsonSchema(json!({"properties": properties})));
    let asked = std::cell::Cell::new(0);
    let is_wanted = || asked.replace(asked.get() + 1) < 10;
    assert!(source.parts[0].lark(&is_wanted).is_err() && asked.get() < 20, "{}", asked.get());
    assert!(source.parts[0].lark(&|| true).is_ok());
}

#[test]
fn a_finished_step_wakes_the_engine() {
    let (model, wakeup) = (testing::tiny(fastest()), Wakeup::default());
    let grammar = regex(&Compiler::new(&model), "[a-z]+", "", None).wait().unwrap();
    let mut guide = Guide::new(grammar, Vec::new(), wakeup.clone());
    guide.commit(model.tokenizer().encode("a", false).unwrap()[0]);
    assert!(wakeup.wait(Duration::from_secs(600)));
}
