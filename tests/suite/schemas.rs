//! What a tiny Model writes for generated schemas.

use std::cell::Cell;

use proptest::collection::{btree_map, vec};
use proptest::prelude::*;
use proptest::sample::select;
use proptest::test_runner::{Config, RngSeed};
use serde_json::{Map, Value, json};
use vllm_inferencer::{FinishReason, InferenceError, Kernels, Request, StructuredOutput};

use crate::common::{engine, tiny};

fn scalar() -> impl Strategy<Value = Value> {
    let bounded = (select(&["integer", "number"]), -400..400_i32, 8..2000_i32, any::<[bool; 2]>());
    let patterns = ["^[a-cé]{1,3}$", r"^\d+-\w$", r"^(?!a)[ab]{2}$", r#"^["\\\n]x?$"#, "^(a|bc)$"];
    prop_oneof![
        select(&["null", "boolean", "integer", "number"]).prop_map(|kind| json!({"type": kind})),
        bounded.prop_map(|(kind, low, width, [open_below, open_above])| json!({
            "type": kind,
            if open_below { "exclusiveMinimum" } else { "minimum" }: f64::from(low) / 4.0,
            if open_above { "exclusiveMaximum" } else { "maximum" }: f64::from(low + width) / 4.0,
        })),
        (2..9, -20..20).prop_map(|(step, low)| json!({"type": "integer", "multipleOf": step, "minimum": low, "maximum": low + 30})),
        (0..3, 0..3).prop_map(|(least, more)| json!({"type": "string", "minLength": least, "maxLength": least + more})),
        select(patterns.to_vec()).prop_map(|pattern| json!({"type": "string", "pattern": pattern, "maxLength": 5})),
        select(&["ipv4", "uuid", "uuid4"]).prop_map(|format| json!({"type": "string", "format": format})),
        Just(json!({"enum": ["a", "é\"", 1, 12, 1.5, null, [1], {"a": []}, 9007199254740993_u64]})),
        Just(json!({"$ref": "#/$defs/list"})),
    ]
}

/// Schemas with only those keywords that a grammar can enforce.
fn schema() -> impl Strategy<Value = Value> {
    let nested = scalar().prop_recursive(3, 12, 4, |inner| {
        let properties = btree_map("[a-c]{1,2}|é\"", (inner.clone(), any::<bool>()), 1..4);
        let tagged = |(tag, value)| json!({"type": "object", "properties": {"kind": {"const": tag}, "value": value}});
        prop_oneof![
            (properties, 0..2_usize).prop_map(|(properties, least)| {
                let required = properties.iter().filter(|(_, (_, is_required))| *is_required);
                let required = Vec::from_iter(required.map(|(name, _)| name.clone()));
                let properties = Map::from_iter(properties.into_iter().map(|(name, (schema, _))| (name, schema)));
                json!({"type": "object", "properties": properties, "required": required, "minProperties": least})
            }),
            (inner.clone(), 0..2, 1..3).prop_map(|(items, least, more)| json!({"type": "array", "items": items, "minItems": least, "maxItems": least + more})),
            vec(inner.clone(), 1..3).prop_map(|tuple| json!({"type": "array", "prefixItems": tuple, "items": false})),
            vec(inner.clone(), 2..4).prop_map(|options| json!({"anyOf": options})),
            vec(inner.clone(), 2..4).prop_map(move |options| json!({"oneOf": Vec::from_iter(options.into_iter().enumerate().map(tagged))})),
            inner.clone().prop_map(|values| json!({"type": "object", "propertyNames": {"enum": ["x", "y"]}, "additionalProperties": values})),
            inner.prop_map(|value| json!({"allOf": [{"properties": {"a": value}}, {"type": "object", "required": ["a"]}]})),
            Just(json!({"type": "array", "items": {"enum": [1, 2, "a"]}, "uniqueItems": true, "minItems": 2})),
        ]
    });
    nested.prop_map(|mut schema| {
        schema["$defs"] = json!({"list": {"type": ["array", "null"], "items": {"$ref": "#/$defs/list"}, "maxItems": 1}});
        schema
    })
}

#[test]
fn every_answer_to_an_enforceable_schema_is_valid_and_no_other_ends_with_stop() {
    let engine = engine(&tiny("qwen3"), Kernels::Tuned, |_| {});
    let [finished, caught] = [Cell::new(0), Cell::new(0)];
    let config = Config {
        cases: 300,
        rng_seed: RngSeed::Fixed(1),
        failure_persistence: None,
        ..Config::default()
    };
    proptest!(config, |(mut schema in schema(), seed in any::<u64>(), is_enforceable in proptest::bool::weighted(0.8))| {
        if !is_enforceable {
            schema["not"] = json!({"maxItems": 1, "maxProperties": 1, "maxLength": 1, "maximum": 0});
        }
        let form = StructuredOutput::JsonSchema(schema.clone());
        match engine.generate(Request::new("a").up_to(250).temperature(2.0).seed(seed).structured(form)) {
            Ok(response) if response.finish_reason == FinishReason::Stop => {
                let answer: Value = response.completion.parse().unwrap();
                prop_assert!(jsonschema::is_valid(&schema, &answer), "{} for {}", answer, schema);
                finished.set(finished.get() + 1);
            }
            Ok(_) => {}
            Err(InferenceError::InvalidInput { code: "schema_not_met", .. }) if !is_enforceable => caught.set(caught.get() + 1),
            Err(error) => prop_assert!(false, "{} for {}", error, schema),
        }
    });
    assert!(finished.get() > 200 && caught.get() > 10, "{finished:?}, {caught:?}");
}
