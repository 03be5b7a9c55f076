//! Finding the place in a JSON Schema that llguidance refused. Its messages name none.

use std::time::Instant;

use serde_json::{Map, Value};

/// Keywords whose value is a schema or an array of them.
const NESTING: [&str; 16] = [
    "additionalItems",
    "additionalProperties",
    "allOf",
    "anyOf",
    "contains",
    "else",
    "if",
    "items",
    "not",
    "oneOf",
    "prefixItems",
    "propertyNames",
    "then",
    "unevaluatedItems",
    "unevaluatedProperties",
    "contentSchema",
];

/// Keywords whose value has schemas by name.
const NAMING: [&str; 5] =
    ["$defs", "definitions", "dependentSchemas", "patternProperties", "properties"];

/// The JSON Pointer of the first schema inside `root` that `is_at_fault` by its own keywords.
pub(super) fn place(
    root: &Value,
    deadline: Instant,
    is_at_fault: &dyn Fn(Value) -> bool,
) -> Option<String> {
    let mut steps = Search { root, deadline, is_at_fault }.steps_to_fault(root)?;
    steps.push("#".into());
    steps.reverse();
    Some(steps.join("/"))
}

struct Search<'a> {
    root: &'a Value,
    deadline: Instant,
    is_at_fault: &'a dyn Fn(Value) -> bool,
}

impl Search<'_> {
    /// From the last step to the first.
    fn steps_to_fault(&self, schema: &Value) -> Option<Vec<String>> {
        let (mut alone, mut inside) = (Map::new(), Vec::new());
        for (keyword, value) in schema.as_object().filter(|_| Instant::now() < self.deadline)? {
            // What is not an object stays, to be blamed on its parent.
            let mut hollow = |step: Option<String>, child| match Value::is_object(child) {
                true => {
                    inside.push((keyword, step, child));
                    true.into()
                }
                false => Value::clone(child),
            };
            let kept = match value {
                Value::Object(named) if NAMING.contains(&keyword.as_str()) => {
                    let escaped = |name: &str| Some(name.replace('~', "~0").replace('/', "~1"));
                    Value::Object(
                        named
                            .iter()
                            .map(|(name, child)| (name.clone(), hollow(escaped(name), child)))
                            .collect(),
                    )
                }
                Value::Array(items) if NESTING.contains(&keyword.as_str()) => items
                    .iter()
                    .enumerate()
                    .map(|(at, child)| hollow(Some(at.to_string()), child))
                    .collect(),
                _ if NESTING.contains(&keyword.as_str()) => hollow(None, value),
                Value::String(target) if keyword == "$ref" && self.has(target) => continue,
                _ => value.clone(),
            };
            alone.insert(keyword.clone(), kept);
        }
        for inherited in ["$schema", "x-guidance"] {
            alone.extend(
                self.root.get(inherited).map(|value| (inherited.to_owned(), value.clone())),
            );
        }
        if (self.is_at_fault)(alone.into()) {
            return Some(Vec::new());
        }
        inside.into_iter().find_map(|(keyword, step, child)| {
            Some(
                self.steps_to_fault(child)?
                    .into_iter()
                    .chain(step)
                    .chain([keyword.clone()])
                    .collect(),
            )
        })
    }

    fn has(&self, reference: &str) -> bool {
        reference.strip_prefix('#').is_some_and(|path| self.root.pointer(path).is_some())
    }
}
