//! Writing a grammar in llguidance's dialect of Lark.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

/// `text` as a Lark string.
pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub(crate) fn one_of(options: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(options).join(" | ")
}

/// A JSON value as a Lark expression. Arrays and objects are split into their pieces, since the lexer
/// cannot backtrack from a long literal to another option's bracket.
pub(super) fn literal(value: &Value) -> String {
    let joined = |parts: Vec<String>| parts.join(r#" ", " "#);
    match value {
        Value::Array(items) => {
            format!(r#""[" {} "]""#, joined(items.iter().map(literal).collect()))
        }
        Value::Object(members) => {
            let members = members.iter().map(|(name, value)| member(&key(name), &literal(value)));
            format!(r#""{{" {} "}}""#, joined(members.collect()))
        }
        scalar => quoted(&scalar.to_string()),
    }
}

/// A property's name, with its JSON quotes, as a Lark string.
pub(super) fn key(name: &str) -> String {
    literal(&name.into())
}

pub(super) fn member(key: &str, value: &str) -> String {
    format!(r#"{key} ": " {value}"#)
}

/// The definitions of a grammar so far.
#[derive(Default)]
pub(super) struct Rules {
    pub text: String,
    /// Rule names by kind and body, so that equal bodies are defined once.
    names: HashMap<String, String>,
    count: usize,
}

impl Rules {
    /// A name for a rule that is yet to be defined.
    pub fn reserve(&mut self) -> String {
        self.count += 1;
        format!("r{}", self.count)
    }

    pub fn define(&mut self, name: &str, body: &str) {
        let _ = writeln!(self.text, "{name}: {body}");
    }

    /// The name of a rule with this `body`.
    pub fn rule(&mut self, body: String) -> String {
        self.named("r", body)
    }

    /// The name of a terminal with this `body`, which the lexer matches as a whole.
    pub fn terminal(&mut self, body: String) -> String {
        self.named("T", body)
    }

    /// The name of a rule for a string or number whose `schema` llguidance compiles itself.
    pub fn delegated(&mut self, mut schema: Value) -> String {
        schema["x-guidance"] = json!({"whitespace_flexible": false});
        self.rule(format!("%json {schema}"))
    }

    fn named(&mut self, kind: &str, body: String) -> String {
        let key = format!("{kind}{body}");
        if let Some(name) = self.names.get(&key) {
            return name.clone();
        }
        let name = self.reserve().replace('r', kind);
        self.define(&name, &body);
        self.names.insert(key, name.clone());
        name
    }
}
