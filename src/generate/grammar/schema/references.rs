//! What each `$ref` of a schema points to. Nothing is fetched.

use std::collections::HashMap;

use referencing::{Draft, Registry, Resolver, Retrieve, Uri};
use serde_json::Value;

use super::fault::Fault;

const BASE: &str = "json-schema:///";

/// Resolves every external document to null, so that only the `$ref` to it fails, not the whole registry.
struct Outside;

impl Retrieve for Outside {
    fn retrieve(&self, _: &Uri<String>) -> Result<Value, Box<dyn std::error::Error + Send + Sync>> {
        Ok(Value::Null)
    }
}

fn draft_of(root: &Value) -> Draft {
    Draft::default().detect(root)
}

/// The index of a schema's ids and anchors, or `None` if one of those is malformed.
pub(super) fn registry(root: &Value) -> Option<Registry<'_>> {
    let resource = draft_of(root).create_resource_ref(root);
    Registry::new().retriever(Outside).add(BASE, resource).ok()?.prepare().ok()
}

#[derive(Default)]
pub(super) struct References<'a> {
    /// Each `$ref`'s target, keyed by the address of the schema that holds the `$ref`.
    targets: HashMap<*const Value, &'a Value>,
    /// The schemas whose `$ref` leads nowhere, in the order of the document.
    dangling: Vec<&'a Value>,
}

impl<'a> References<'a> {
    pub fn resolve(root: &'a Value, registry: Option<&'a Registry<'a>>) -> Self {
        let base = referencing::uri::from_str(BASE).ok();
        let resolver = registry.zip(base).map(|(registry, base)| registry.resolver(base));
        let mut references = Self::default();
        references.visit(root, root, resolver.as_ref());
        references
    }

    fn visit(&mut self, root: &'a Value, value: &'a Value, resolver: Option<&Resolver<'a>>) {
        let members = match value {
            Value::Object(members) => members,
            Value::Array(items) => {
                return items.iter().for_each(|item| self.visit(root, item, resolver));
            }
            _ => return,
        };
        let resource = draft_of(root).create_resource_ref(value);
        let scope = resolver.and_then(|outer| outer.in_subresource(resource).ok());
        let resolver = scope.as_ref().or(resolver);
        if let Some(reference) = value["$ref"].as_str() {
            let found = resolver.and_then(|resolver| resolver.lookup(reference).ok());
            let target = found.map(|found| found.contents());
            match target.or_else(|| root.pointer(reference.strip_prefix('#')?)) {
                Some(target @ (Value::Object(_) | Value::Bool(_))) => {
                    self.targets.insert(value, target);
                }
                _ => self.dangling.push(value),
            }
        }
        let is_data = |keyword: &str| ["const", "default", "enum", "examples"].contains(&keyword);
        for (keyword, child) in members {
            match child {
                Value::Object(named) if NAMING.contains(&keyword.as_str()) => {
                    named.values().for_each(|child| self.visit(root, child, resolver));
                }
                _ if is_data(keyword) => {}
                _ => self.visit(root, child, resolver),
            }
        }
    }

    pub fn target(&self, schema: &Value) -> Option<&'a Value> {
        self.targets.get(&std::ptr::from_ref(schema)).copied()
    }

    pub fn require_all(&self) -> Result<(), Fault<'a>> {
        let Some(&schema) = self.dangling.first() else { return Ok(()) };
        let reference = schema["$ref"].as_str().unwrap_or_default();
        let problem = match reference.starts_with('#') {
            true => format!("$ref points to {reference}, which does not exist"),
            false => format!("it refers outside itself, to {reference}: put that schema in $defs"),
        };
        Err(Fault::fatal(schema, problem))
    }
}

/// Keywords whose value maps names to schemas.
pub(super) const NAMING: [&str; 6] =
    ["$defs", "definitions", "dependencies", "dependentSchemas", "patternProperties", "properties"];
