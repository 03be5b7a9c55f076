//! What the grammar of a schema allows.

use std::sync::Arc;

use proptest::prelude::*;
use serde_json::{Map, Value, json};

use super::{follows, guide};
use crate::StructuredOutput;
use crate::generate::grammar::compiler::Compiler;
use crate::generate::grammar::schema::validator::violation;
use crate::model::{Model, testing};
use crate::ops::testing::{fastest, seeded};
use crate::text::reply::format::ReplyFormat;

struct Checker(Arc<Compiler>, Model);

impl Checker {
    fn new() -> Self {
        let model = testing::tiny(fastest());
        Self(Compiler::new(&model), model)
    }

    fn allows(&self, schema: &Value, text: &str) -> bool {
        let form = StructuredOutput::JsonSchema(schema.clone());
        follows(&mut guide(&self.0, &self.1, &ReplyFormat::default(), Some(&form)), &self.1, text)
    }

    #[track_caller]
    fn check(&self, schema: Value, allowed: &[&str], forbidden: &[&str]) {
        for text in allowed {
            assert!(self.allows(&schema, text), "{schema} should allow {text}");
            assert_eq!(violation(&schema, text), None, "{schema} on {text}");
        }
        for text in forbidden {
            assert!(!self.allows(&schema, text), "{schema} should forbid {text}");
        }
    }
}

#[test]
fn a_string_may_spell_any_character_as_an_escape() {
    let checker = Checker::new();
    checker.check(
        json!({"type": "object"}),
        &[r#"{"n\u00e4me": "Jos\u00e9 \ud83d\ude00 \/"}"#],
        &[r#"{"a": "\ud83d"}"#],
    );
    checker.check(
        json!({"type": "string", "maxLength": 2}),
        &[r#""\u00e9\ud83d\ude00""#],
        &[r#""abc""#],
    );
    checker.check(
        json!({"type": "string", "pattern": "^[\\p{L} \"]+$"}),
        &[r#""Jos\u00E9 \"é\"""#, r#""\u6771""#],
        &[r#""Jos\u007f""#, r#""\u00d7""#, r#""a\n""#],
    );
}

#[test]
fn optional_properties_come_anywhere_once_and_no_others_are_invented() {
    let checker = Checker::new();
    let number = json!({"type": "integer"});
    let properties =
        json!({"path": {"type": "string"}, "offset": number, "mode": number, "limit": number});
    checker.check(
        json!({"type": "object", "properties": properties, "required": ["mode", "path"]}),
        &[r#"{"path": "a", "mode": 1}"#, r#"{"limit": 5, "path": "a", "mode": 1, "offset": 20}"#],
        &[
            r#"{"mode": 1, "path": "a"}"#,
            r#"{"path": "a", "limit": 5}"#,
            r#"{"path": "a", "limit": 5, "limit": 5, "mode": 1}"#,
            r#"{"path": "a", "mode": 1, "price": 3}"#,
        ],
    );
    checker.check(
        json!({"properties": {"a": number}, "additionalProperties": {"type": "null"}, "minProperties": 2, "maxProperties": 3}),
        &[r#"{"b": null, "a": 1}"#, r#"{"b": null, "c": null, "d": null}"#],
        &[r#"{"a": 1}"#, r#"{"a": 1, "a": null}"#, r#"{"a": 1, "b": null, "c": null, "d": null}"#],
    );
    checker.check(
        json!({"properties": {"a": number}, "if": {"required": ["a"]}, "then": {"properties": {"b": number}, "required": ["b"]}}),
        &[r#"{"a": 1, "b": 2}"#],
        &[r#"{"a": 1, "c": 2}"#],
    );
}

#[test]
fn hundreds_of_optional_properties_come_in_any_order_and_never_twice() {
    let (checker, properties) =
        (Checker::new(), Map::from_iter((0..510).map(|n| (format!("p{n}"), json!({"const": 0})))));
    let schema = json!({"type": "object", "properties": properties});
    let object = |keys: &[usize]| {
        format!("{{{}}}", Vec::from_iter(keys.iter().map(|n| format!("\"p{n}\": 0"))).join(", "))
    };
    let shuffled = Vec::from_iter((0..120).map(|n| n * 77 % 510));
    checker.check(
        schema.clone(),
        &[&object(&shuffled)],
        &[&object(&[509, 3, 509]), &object(&[3, 3])],
    );
    assert!(
        violation(&schema, &object(&[&shuffled[..], &[0]].concat())).unwrap().contains("twice")
    );
}

#[test]
fn only_the_properties_that_tell_options_apart_are_forced() {
    let checker = Checker::new();
    let either = json!([{"required": ["a"]}, {"required": ["b"]}]);
    checker.check(
        json!({"properties": {"a": {"const": 1}, "b": {"const": 2}}, "oneOf": either}),
        &[r#"{"b": 2}"#],
        &["{}"],
    );
    let option = |kind| json!({"properties": {"kind": {"const": kind}, "all": {"enum": [true]}}});
    checker.check(
        json!({"oneOf": [option(1), option(2)]}),
        &[r#"{"kind": 1}"#],
        &[r#"{"all": true}"#],
    );
    let pet = |kind, own: &str| json!({"properties": {"name": {}, "kind": {"const": kind}, own: {}}, "required": ["name"]});
    for keyword in ["oneOf", "anyOf"] {
        checker.check(
            json!({keyword: [pet("cat", "lives"), pet("dog", "breed")]}),
            &[r#"{"name": 1, "kind": "dog", "breed": 2}"#],
            &[
                r#"{"name": 1, "breed": 2, "kind": "dog"}"#,
                r#"{"breed": 2, "name": 1, "kind": "dog"}"#,
            ],
        );
    }
    checker.check(json!({"type": "object", "properties": {}}), &[r#"{"free": "a:b"}"#], &[]);
}

#[test]
fn a_string_that_cannot_be_written_is_left_out_and_no_valid_one_is_forbidden() {
    let checker = Checker::new();
    let impossible = json!({"a": {"pattern": "^x$", "minLength": 5, "type": "string"}, "b": {"type": "string", "format": "uuid", "maxLength": 8}, "c": {}});
    checker.check(json!({"properties": impossible}), &[r#"{"c": 1}"#], &[]);
    let mut guide = guide(
        &checker.0,
        &checker.1,
        &ReplyFormat::default(),
        Some(&StructuredOutput::JsonSchema(json!({"properties": impossible}))),
    );
    assert!(!follows(&mut guide, &checker.1, r#"{"a": "x"}"#));
    checker.check(
        json!({"type": "string", "pattern": r"^(?!.*(^|/)\.\.(/|$)).+$"}),
        &[r#""a..""#],
        &[],
    );
}

#[test]
fn a_number_ends_within_the_digits_of_a_double() {
    let (checker, endless) = (Checker::new(), "0".repeat(45));
    checker.check(
        json!({"type": "number"}),
        &["1.989e30", "-0.5", "1989000000000000000000000000000", "0.30000000000000004", "2.5E-07"],
        &[&format!("1.9{endless}"), &format!("1{endless}"), &format!("0.{endless}"), "1e400", "01"],
    );
    checker.check(
        json!({"type": "number", "exclusiveMinimum": 0, "maximum": 1}),
        &["1", "1.0", "0.001", "1e-5", "3e-4", "2.5e-8"],
        &["0", "0.0", "1.1", "2e0", &format!("1.{endless}")],
    );
    checker.check(json!({"type": "number", "minimum": 0, "maximum": 5}), &["4.5"], &["8e-1"]);
    checker.check(
        json!({"type": "string", "format": "date-time"}),
        &[r#""2024-02-29T10:00:00.123456789+01:00""#],
        &[r#""2024-02-29T10:00:00.0000000000Z""#],
    );
    checker.check(
        json!({"type": "number", "exclusiveMinimum": 0, "maximum": 0.5}),
        &["0.5"],
        &["0", "0.51"],
    );
    checker.check(
        json!({"type": "number", "exclusiveMaximum": 1}),
        &["0.99"],
        &["1", "0.99999999999999999"],
    );
    checker.check(
        json!({"type": "number", "minimum": -3.4e38, "maximum": 3.4e38}),
        &["-3.4e38", "7"],
        &["3.5e38"],
    );
    checker.check(json!({"type": "number", "minimum": 1000}), &["1.989e30"], &["1.5", "1e2"]);
    checker.check(json!({"type": "integer", "multipleOf": 5, "exclusiveMinimum": 89, "exclusiveMaximum": 101}), &["90", "100"], &["85", "105"]);
    checker.check(
        json!({"type": "number", "multipleOf": 0.01, "minimum": 0.07, "exclusiveMaximum": 0.1}),
        &["0.07", "0.09"],
        &["0.06", "0.1"],
    );
    checker.check(
        json!({"type": "integer", "multipleOf": 1000, "minimum": 1.7e15}),
        &["1700000000000000"],
        &["1"],
    );
    checker.check(
        json!({"type": "number", "multipleOf": 2.5, "maximum": 10}),
        &["7.5", "10", "-5"],
        &["7", "12.5"],
    );
    checker.check(
        json!({"const": 9007199254740993_u64}),
        &["9007199254740993"],
        &["9007199254740992"],
    );
    checker.check(
        json!({"type": "integer", "minimum": i64::MIN, "exclusiveMaximum": 1_u64 << 63}),
        &["-9223372036854775808", "9223372036854775807"],
        &["-9223372036854775809", "9223372036854775808", "1.5"],
    );
    checker.check(
        json!({"type": "number", "multipleOf": 0.25, "exclusiveMinimum": 0}),
        &["0.75"],
        &["0", "0.7", &format!("1.{endless}")],
    );
}

#[test]
fn a_number_is_allowed_exactly_when_it_is_within_its_bounds() {
    let checker = Checker::new();
    let number = || prop_oneof![-30..30_i32, -3000..3000_i32].prop_map(|n| f64::from(n) / 20.0);
    let schemas = (number(), number(), any::<[bool; 3]>(), proptest::collection::vec(number(), 6));
    proptest!(seeded(60), |((a, b, [is_integer, open_below, open_above], values) in schemas)| {
        let (low, high) = (a.min(b) - 1.0, a.max(b) + 1.0);
        let schema = json!({
            "type": if is_integer { "integer" } else { "number" },
            if open_below { "exclusiveMinimum" } else { "minimum" }: low,
            if open_above { "exclusiveMaximum" } else { "maximum" }: high,
        });
        for value in values.into_iter().chain([low, high, low.floor(), high.ceil(), 0.0]) {
            let text = (value + 0.0).to_string();
            if text.len() < 12 {
                prop_assert_eq!(checker.allows(&schema, &text), violation(&schema, &text).is_none(), "{} on {}", schema, text);
            }
        }
    });
}

#[test]
fn what_pydantic_and_zod_write_is_enforced() {
    let checker = Checker::new();
    let colours = json!({"Colour": {"enum": ["red", "blue"], "type": "string"}});
    checker.check(
        json!({"$defs": colours, "type": "array", "items": {"$ref": "#/$defs/Colour"}, "uniqueItems": true}),
        &["[]", r#"["blue", "red"]"#],
        &[r#"["red", "red"]"#],
    );
    checker.check(
        json!({"$defs": colours, "type": "object", "propertyNames": {"$ref": "#/$defs/Colour"}, "additionalProperties": {"type": "integer"}}),
        &[r#"{"blue": 1, "red": 2}"#],
        &[r#"{"green": 1}"#, r#"{"red": 1, "red": 2}"#, r#"{"red": "1"}"#],
    );
    checker.check(
        json!({"type": "object", "propertyNames": {"type": "string", "pattern": "^\\d+$"}}),
        &[r#"{"12": []}"#],
        &[r#"{"a": 1}"#],
    );
    let pet = |kind| json!({"type": "object", "properties": {"kind": {"const": kind, "default": kind}, "age": {"type": "integer"}}});
    checker.check(
        json!({"oneOf": [pet("cat"), pet("dog")]}),
        &[r#"{"kind": "dog", "age": 3}"#],
        &[r#"{"age": 3}"#],
    );
    checker.check(json!({"type": "string", "format": "path"}), &[r#""/a b""#], &["1"]);
    checker.check(
        json!({"type": "string", "format": "uuid4"}),
        &[r#""123e4567-e89b-42d3-a456-426614174000""#],
        &[r#""123e4567-e89b-12d3-a456-426614174000""#],
    );
    checker.check(
        json!({"type": "string", "format": "date"}),
        &[r#""2024-02-29""#],
        &[r#""2024-13-01""#],
    );
    checker.check(
        json!({"type": "string", "pattern": "^(?!^[-+.]*$)[+-]?0*\\d*\\.?\\d*$"}),
        &[r#""-1.50""#],
        &[r#""""#, r#""-.""#, r#""1a""#],
    );
    checker.check(
        json!({"type": "string", "format": "email", "pattern": "^(?!\\.)(?!.*\\.\\.)[a-z.]+@[a-z]+\\.[a-z]{2,}$"}),
        &[r#""a.b@c.de""#],
        &[r#"".a@c.de""#, r#""a..b@c.de""#],
    );
    checker.check(
        json!({"type": "string", "pattern": "b+|^c"}),
        &[r#""abba""#, r#""ca""#],
        &[r#""ac""#],
    );
    checker.check(
        json!({"anyOf": [{"not": {}}, {"type": "boolean"}], "description": null}),
        &["true"],
        &["null"],
    );
    checker.check(json!({"items": [{"const": [1]}, {"type": "null"}], "additionalItems": false, "minItems": 1}), &["[[1]]", "[[1], null]"], &["[]", "[[1], null, 1]"]);
    let tree = json!({"$id": "urn:tree", "type": "object", "properties": {"kid": {"$ref": "urn:tree", "required": ["n"]}, "n": {"$ref": "#n"}}, "$defs": {"n": {"$anchor": "n", "const": 1}}});
    checker.check(
        tree,
        &[r#"{"kid": {"kid": {"n": 1}, "n": 1}}"#],
        &[r#"{"kid": {}}"#, r#"{"n": 2}"#],
    );
}

#[test]
fn patterns_and_references_need_not_be_spelled_as_the_standard_asks() {
    let (checker, draft) = (Checker::new(), "http://json-schema.org/draft-07/schema#");
    for pattern in [r"^[\w-.]\Z", "^(?P<n>[[:alpha:]])$", "(?i)^A]?$", r"\A\w\@?\z"] {
        let schema = json!({"$schema": draft, "type": "string", "pattern": pattern});
        assert!(violation(&schema, r#""a!""#).is_some_and(|cause| cause.contains("pattern")));
        checker.check(schema, &[r#""a""#], &[r#""a!""#]);
    }
    let generic = json!({"$schema": draft, "$ref": "#/definitions/Map<é, a[]>", "definitions": {"Map<é, a[]>": {"const": 1}}});
    assert!(violation(&generic, "2").is_some_and(|cause| cause.contains("const")));
    checker.check(generic, &["1"], &["2"]);
}

#[test]
fn a_failure_under_many_levels_of_options_is_explained_in_bounded_work() {
    let level = |n: usize| {
        let next = json!({"$ref": format!("#/$defs/{}", n + 1)});
        (n.to_string(), json!({"anyOf": [next, next]}))
    };
    let levels = Map::from_iter((0..40).map(level).chain([("40".into(), json!({"const": 1}))]));
    let schema = json!({"$defs": levels, "$ref": "#/$defs/0"});
    assert_eq!(violation(&schema, "1"), None);
    assert!(violation(&schema, "2").unwrap().contains("anyOf"));
}
