//! Writing a grammar in llguidance's dialect of Lark.

use std::collections::HashMap;
use std::fmt::Write;

use serde_json::{Value, json};

use crate::text::reply::syntax::{PYTHON_WORDS, Syntax};

/// `text` as a Lark string.
pub(crate) fn quoted(text: &str) -> String {
    Value::from(text).to_string().replace('\x7f', "\\u007f")
}

pub(crate) fn one_of(options: impl IntoIterator<Item = String>) -> String {
    Vec::from_iter(options).join(" | ")
}

/// [`quoted`], or nothing for an empty `text`.
pub(crate) fn lexeme(text: &str) -> String {
    if text.is_empty() { String::new() } else { quoted(text) }
}

/// Any one of these `texts`, as a Lark expression. If there is none, JSON's spelling of `fallback`.
fn any_of(texts: Vec<String>, fallback: &str) -> String {
    match &texts[..] {
        [] => quoted(&Value::from(fallback).to_string()),
        [only] => quoted(only),
        _ => format!("({})", one_of(texts.iter().map(|text| quoted(text)))),
    }
}

/// A JSON value as a Lark expression. Arrays and objects are split into their pieces, since the lexer
/// cannot backtrack from a long literal to another option's bracket.
pub(super) fn literal(syntax: &'static Syntax, value: &Value) -> String {
    let joined = |parts: Vec<String>| parts.join(&format!(" {} ", lexeme(syntax.separator)));
    let inner = |value| literal(syntax.inner(), value);
    match value {
        Value::String(text) => any_of(syntax.strings(text), text),
        Value::Array(items) => {
            format!(
                r#""[" {} "]" {}"#,
                joined(items.iter().map(inner).collect()),
                lexeme(syntax.terminator)
            )
        }
        Value::Object(members) => {
            let members = members
                .iter()
                .map(|(name, value)| member(syntax, &key(syntax, name), &inner(value)));
            let [open, close] = syntax.braces.map(lexeme);
            format!("{open} {} {close} {}", joined(members.collect()), lexeme(syntax.terminator))
        }
        word => {
            let word = word.to_string();
            let python =
                PYTHON_WORDS.iter().filter(|(_, json)| syntax.has_python_words && *json == word);
            let spellings = [word.as_str()].into_iter().chain(python.map(|(python, _)| *python));
            any_of(spellings.map(|word| format!("{word}{}", syntax.terminator)).collect(), "")
        }
    }
}

/// A property's name as a Lark expression.
pub(super) fn key(syntax: &'static Syntax, name: &str) -> String {
    any_of(syntax.keys(name), name)
}

pub(super) fn member(syntax: &Syntax, key: &str, value: &str) -> String {
    let [before, after] = syntax.around_key.map(lexeme);
    format!("{before} {key} {after} {value}")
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
