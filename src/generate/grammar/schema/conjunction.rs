//! All the schemas that one value must meet, with queries over their combined keywords.

use std::collections::HashSet;

use serde_json::Value;

use super::fault::Fault;

pub(super) const TYPES: [&str; 7] =
    ["null", "boolean", "integer", "number", "string", "array", "object"];

#[derive(Clone, Default)]
pub(super) struct Conjunction<'a> {
    /// Flattened: `$ref` and `allOf` are followed, and schemas with no other constraint are omitted.
    pub schemas: Vec<&'a Value>,
    /// The `anyOf` and `oneOf` lists whose chosen option is already in `schemas`.
    pub decided: Vec<*const Value>,
    /// Discriminators: the properties that tell the options of a `oneOf` or `anyOf` apart.
    pub tags: Vec<&'a str>,
}

impl<'a> Conjunction<'a> {
    /// The value of `keyword` in each schema that has it.
    pub fn all(&self, keyword: &'static str) -> impl Iterator<Item = &'a Value> {
        self.schemas.iter().filter_map(move |&schema| schema.get(keyword))
    }

    pub fn has(&self, keyword: &'static str) -> bool {
        self.all(keyword).next().is_some()
    }

    /// The tightest bounds that the keywords named `least` and `most` give.
    pub fn counts(&self, least: &'static str, most: &'static str) -> (usize, Option<usize>) {
        let counts = |keyword| self.all(keyword).filter_map(Value::as_f64).map(|n| n as usize);
        (counts(least).max().unwrap_or(0), counts(most).min())
    }

    /// The lists of `oneOf` and `anyOf` from which no option is chosen yet.
    pub fn undecided(&self) -> impl Iterator<Item = &'a Value> {
        let lists = self.all("oneOf").chain(self.all("anyOf"));
        lists.filter(|&list| list.is_array() && !self.decided.contains(&(list as *const _)))
    }

    pub fn unsatisfiable(&self, why: impl std::fmt::Display) -> Fault<'a> {
        let schema = self.schemas.last().copied().unwrap_or(&Value::Null);
        Fault { schema, problem: format!("it is unsatisfiable, since {why}"), is_fatal: false }
    }

    /// Whether a value may have the type `kind`, one of [`TYPES`]. `number` includes `integer`.
    pub fn allows_type(&self, kind: &str) -> bool {
        let covers = |name: &Value| name == kind || name == "number" && kind == "integer";
        let is_unknown = |name: &Value| !TYPES.iter().any(|known| name == known);
        let negations = self.all("not").filter_map(Value::as_object);
        let mut only_types =
            negations.filter(|not| not.len() == 1).filter_map(|not| not.get("type"));
        self.all("type")
            .all(|names| list(names).iter().any(|name| covers(name) || is_unknown(name)))
            && !only_types.any(|names| list(names).iter().any(covers))
    }

    /// The values that `const` and `enum` allow. `None` without either keyword.
    pub fn literals(&self) -> Option<Vec<&'a Value>> {
        let enums = self.all("enum").filter_map(Value::as_array).map(Vec::as_slice);
        let mut lists = self.all("const").map(std::slice::from_ref).chain(enums);
        let (first, others) = (lists.next()?, Vec::from_iter(lists.map(spellings)));
        let mut seen = HashSet::new();
        let is_kept = |value: &&Value| {
            let text = spelling(value);
            others.iter().all(|other| other.contains(&text))
                && self.fits(value)
                && seen.insert(text)
        };
        Some(first.iter().filter(is_kept).collect())
    }

    /// Whether a literal has an allowed type, size and length.
    fn fits(&self, value: &Value) -> bool {
        match value {
            Value::Null => self.allows_type("null"),
            Value::Bool(_) => self.allows_type("boolean"),
            Value::Array(_) => self.allows_type("array"),
            Value::Object(_) => self.allows_type("object"),
            Value::String(text) => {
                let (least, most) = self.counts("minLength", "maxLength");
                let lengths = least..=most.unwrap_or(usize::MAX);
                self.allows_type("string") && lengths.contains(&text.chars().count())
            }
            Value::Number(number) => number.as_f64().is_some_and(|number| {
                let bounds = |keyword| self.all(keyword).filter_map(Value::as_f64);
                self.allows_type(if number.fract() == 0.0 { "integer" } else { "number" })
                    && bounds("minimum").all(|bound| number >= bound)
                    && bounds("maximum").all(|bound| number <= bound)
                    && bounds("exclusiveMinimum").all(|bound| number > bound)
                    && bounds("exclusiveMaximum").all(|bound| number < bound)
            }),
        }
    }
}

/// A key for comparing values, on which 1 and 1.0 are equal.
fn spelling(value: &Value) -> String {
    value.to_string().trim_end_matches(".0").into()
}

fn spellings(values: &[Value]) -> HashSet<String> {
    values.iter().map(spelling).collect()
}

/// The items of an array, or a lone value.
pub(super) fn list(value: &Value) -> &[Value] {
    value.as_array().map_or(std::slice::from_ref(value), Vec::as_slice)
}
