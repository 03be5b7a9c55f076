//! Turning a call's arguments into JSON as they arrive, whatever their [`Syntax`].
//!
//! The grammar has shaped the text already, so anything unexpected is skipped, not reported.

use std::ops::{BitAnd, BitOr};

use regex::Regex;
use serde_json::Value;

use super::syntax::{PYTHON_WORDS, Quote, Syntax, raw_end};

/// How many `$ref`s and unions are followed to learn a parameter's types.
const MOST_VISITS: usize = 256;

#[derive(Clone, Debug)]
pub(super) struct ArgumentReader {
    syntax: &'static Syntax,
    /// The arrays and objects that are open.
    open: Vec<Container>,
    next: Expected,
    /// The latest key.
    key: String,
    /// What the schema allows for that key, once it is known.
    types: Option<Types>,
}

#[derive(Clone, Copy, Debug)]
struct Container {
    syntax: &'static Syntax,
    is_array: bool,
    is_empty: bool,
}

#[derive(Clone, Copy, Debug, PartialEq)]
enum Expected {
    Value,
    /// The container's end, or its next entry.
    Entry,
    Key,
    Text {
        quote: Quote,
        is_key: bool,
    },
    AfterKey,
    /// Arguments that are JSON already, and are passed on as they are.
    Json {
        depth: usize,
        in_string: bool,
        escaped: bool,
    },
    Nothing,
}

/// `text` as it stands between the quotes of a JSON string.
fn escaped(text: &str) -> String {
    let quoted = Value::from(text).to_string();
    quoted[1..quoted.len() - 1].into()
}

/// Takes `prefix` off `rest`, if `rest` starts with it. `None` if `rest` is too short to tell.
fn take(rest: &mut &str, prefix: &str) -> Option<bool> {
    match rest.strip_prefix(prefix) {
        Some(after) => *rest = after,
        None => return (!prefix.starts_with(*rest)).then_some(false),
    }
    Some(true)
}

fn json_word(word: &str) -> &str {
    PYTHON_WORDS.iter().find(|(python, _)| *python == word).map_or(word, |(_, json)| json)
}

impl ArgumentReader {
    pub fn new(syntax: &'static Syntax) -> Self {
        let as_it_is = Expected::Json { depth: 0, in_string: false, escaped: false };
        let next = if syntax.is_json() { as_it_is } else { Expected::Value };
        Self { syntax, open: Vec::new(), next, key: String::new(), types: None }
    }

    pub fn is_done(&self) -> bool {
        self.next == Expected::Nothing
    }

    /// Takes what is certain from the start of `held`, and returns it as JSON. `schema` is the tool's.
    pub fn read(&mut self, held: &mut String, schema: &Value) -> String {
        let (mut json, mut rest) = (String::new(), held.as_str());
        while !self.is_done() && !rest.is_empty() {
            let mut after = rest;
            let Some(next) = self.step(&mut after, &mut json, schema) else { break };
            (self.next, rest) = (next, after);
        }
        held.drain(..held.len() - rest.len());
        json
    }

    /// What follows a value that has ended.
    fn after_value(&self) -> Expected {
        if self.open.is_empty() { Expected::Nothing } else { Expected::Entry }
    }

    /// Reads one piece. `None`, with nothing written, if more text is needed.
    fn step(&mut self, rest: &mut &str, json: &mut String, schema: &Value) -> Option<Expected> {
        let own = self.open.last().map_or(self.syntax, |container| container.syntax);
        match self.next {
            Expected::Value => self.value(rest, json, schema),
            Expected::Entry => {
                let container = self.open.last_mut()?;
                if take(rest, if container.is_array { "]" } else { own.braces[1] })? {
                    json.push(if container.is_array { ']' } else { '}' });
                    self.open.pop();
                    return Some(self.after_value());
                }
                if !container.is_empty {
                    take(rest, own.separator)?;
                    *json += ", ";
                }
                container.is_empty = false;
                Some(if container.is_array { Expected::Value } else { Expected::Key })
            }
            Expected::Key => {
                take(rest, own.around_key[0])?;
                (self.key, self.types) = (String::new(), None);
                for &quote in own.of_keys().quotes {
                    if take(rest, quote.open())? {
                        json.push('"');
                        return Some(Expected::Text { quote, is_key: true });
                    }
                }
                let (key, after) = rest.split_at(rest.find(own.around_key[1])?);
                (self.key, *rest) = (escaped(key), after);
                *json += &format!("\"{}\"", self.key);
                Some(Expected::AfterKey)
            }
            Expected::AfterKey => {
                take(rest, own.around_key[1])?;
                *json += ": ";
                Some(Expected::Value)
            }
            Expected::Text { quote, is_key } => {
                let (text, is_last) = string_piece(rest, quote)?;
                *json += &text;
                self.key += if is_key { &text } else { "" };
                json.extend(is_last.then_some('"'));
                Some(match (is_last, is_key) {
                    (false, _) => self.next,
                    (true, true) => Expected::AfterKey,
                    (true, false) => self.after_value(),
                })
            }
            Expected::Json { mut depth, mut in_string, mut escaped } => {
                let end = rest.bytes().position(|byte| {
                    match byte {
                        _ if escaped => escaped = false,
                        b'\\' => escaped = true,
                        b'"' => in_string = !in_string,
                        b'{' if !in_string => depth += 1,
                        b'}' if !in_string => depth = depth.saturating_sub(1),
                        _ => {}
                    }
                    byte == b'}' && depth == 0
                });
                let (text, after) = rest.split_at(end.map_or(rest.len(), |at| at + 1));
                (*rest, _) = (after, json.push_str(text));
                Some(
                    end.map_or(Expected::Json { depth, in_string, escaped }, |_| Expected::Nothing),
                )
            }
            Expected::Nothing => None,
        }
    }

    fn value(&mut self, rest: &mut &str, json: &mut String, schema: &Value) -> Option<Expected> {
        let syntax = self.open.last().map_or(self.syntax, |container| container.syntax.inner());
        if !syntax.terminator.is_empty() {
            let types = *self.types.get_or_insert_with(|| Types::of_property(schema, &self.key));
            if types != Types::STRING {
                let (text, after) = rest.split_once(syntax.terminator)?;
                *rest = after;
                *json += &types.read(text);
                return Some(self.after_value());
            }
        }
        for &quote in syntax.quotes.iter().filter(|_| !self.open.is_empty()) {
            if take(rest, quote.open())? {
                json.push('"');
                return Some(Expected::Text { quote, is_key: false });
            }
        }
        for (is_array, opening) in [(false, syntax.braces[0]), (true, "[")] {
            if take(rest, opening)? {
                json.push(if is_array { '[' } else { '{' });
                self.open.push(Container { syntax, is_array, is_empty: true });
                return Some(Expected::Entry);
            }
        }
        let length = rest.find(|c: char| !c.is_ascii_alphanumeric() && !"+-.".contains(c))?;
        *json += json_word(&rest[..length]);
        *rest = &rest[length.max(rest.chars().next()?.len_utf8())..];
        Some(if length == 0 { Expected::Value } else { self.after_value() })
    }
}

/// The next part of a string's text, escaped for JSON, and whether the string has ended.
fn string_piece(rest: &mut &str, quote: Quote) -> Option<(String, bool)> {
    let close = match quote {
        Quote::Raw { close, then, .. } => {
            let end = raw_end(rest, close, then);
            let (Ok(length) | Err(length @ 1..)) = end else { return None };
            let text = escaped(&rest[..length]);
            *rest = &rest[length + end.map_or(0, |_| close.len())..];
            return Some((text, end.is_ok()));
        }
        _ => quote.open(),
    };
    if take(rest, close)? {
        return Some((String::new(), true));
    }
    let Some(escape) = rest.strip_prefix('\\') else {
        let (text, after) =
            rest.split_at(rest.find(|c| c == '\\' || close.contains(c)).unwrap_or(rest.len()));
        *rest = after;
        return Some((escaped(text), false));
    };
    let mut letters = escape.chars();
    let text = match letters.next()? {
        '\'' => "'".into(),
        kind @ ('x' | 'U') => {
            let count = if kind == 'x' { 2 } else { 8 };
            let digits = String::from_iter(letters.by_ref().take(count));
            let code = u32::from_str_radix(&digits, 16).ok().and_then(char::from_u32);
            (digits.chars().count() == count).then(|| escaped(&String::from_iter(code)))?
        }
        as_in_json => format!("\\{as_in_json}"),
    };
    *rest = letters.as_str();
    Some((text, false))
}

/// A set of JSON's types, as bits in the order of [`Types::NAMES`].
#[derive(Clone, Copy, Debug, PartialEq)]
struct Types(u8);

impl Types {
    const NAMES: [&str; 7] = ["string", "number", "boolean", "null", "array", "object", "integer"];
    const STRING: Self = Self(1);
    const ANY: u8 = 0x3f;

    fn named(name: &Value) -> u8 {
        Self::NAMES
            .iter()
            .position(|known| name == known)
            .map_or(Self::ANY, |at| if at == 6 { 2 } else { 1 << at })
    }

    fn of_value(value: &Value) -> u8 {
        match value {
            Value::String(_) => 1,
            Value::Number(_) => 2,
            Value::Bool(_) => 4,
            Value::Null => 8,
            Value::Array(_) => 16,
            Value::Object(_) => 32,
        }
    }

    /// The types that the `root` schema allows for a property, whose `key` is escaped for JSON.
    fn of_property(root: &Value, key: &str) -> Self {
        let key: String = serde_json::from_str(&format!("\"{key}\"")).unwrap_or_default();
        Self(Self::allowed(root, root, Some(&key), &mut { MOST_VISITS }).unwrap_or(Self::ANY))
    }

    /// The types of the value that `schema` describes or, with a `key`, of that property of the value. `None` if
    /// the schema says nothing about them.
    fn allowed(root: &Value, schema: &Value, key: Option<&str>, visits: &mut usize) -> Option<u8> {
        *visits = visits.checked_sub(1).filter(|_| schema.is_object())?;
        let list = |keyword: &str| schema[keyword].as_array().into_iter().flatten();
        let mut demands = Vec::new();
        if let Some(key) = key {
            let mut patterns = schema["patternProperties"].as_object().into_iter().flatten();
            let is_match =
                |pattern: &str| Regex::new(pattern).is_ok_and(|regex| regex.is_match(key));
            let matching = || patterns.find(|(pattern, _)| is_match(pattern)).map(|(_, own)| own);
            let own = schema["properties"]
                .get(key)
                .or_else(matching)
                .unwrap_or(&schema["additionalProperties"]);
            demands.push(Self::allowed(root, own, None, visits));
        } else {
            let names = list("type").chain(schema.get("type").filter(|name| name.is_string()));
            demands.push(names.map(Self::named).reduce(u8::bitor));
            demands.push(
                list("enum").chain(schema.get("const")).map(Self::of_value).reduce(u8::bitor),
            );
        }
        // A branch that lacks the property is not the one that the Model has taken.
        let mut of_branch = |branch| {
            Self::allowed(root, branch, key, visits).or(key.is_none().then_some(Self::ANY))
        };
        let conditional = ["then", "else"]
            .into_iter()
            .filter_map(|keyword| schema.get(keyword))
            .filter(|_| key.is_some());
        let branches = list("anyOf").chain(list("oneOf")).chain(conditional);
        demands.push(branches.filter_map(&mut of_branch).reduce(u8::bitor));
        let target = schema["$ref"].as_str().and_then(|path| root.pointer(path.strip_prefix('#')?));
        demands
            .extend(list("allOf").chain(target).map(|part| Self::allowed(root, part, key, visits)));
        demands.into_iter().flatten().reduce(u8::bitand)
    }

    /// Unquoted `text` as JSON: a value of another allowed type if it reads as one, and otherwise a string.
    fn read(self, text: &str) -> String {
        let word = json_word(text);
        match serde_json::from_str::<Value>(word) {
            Ok(value)
                if Self::of_value(&value) & self.0 > Self::STRING.0 && word.trim() == word =>
            {
                word.into()
            }
            _ => Value::from(text).to_string(),
        }
    }
}

#[cfg(test)]
mod tests {
    use serde_json::json;

    use super::*;

    #[test]
    fn the_schema_decides_whether_an_unquoted_5_is_a_number() {
        let (text, other) =
            (json!({"properties": {"x": {"type": "string"}}}), json!({"properties": {"y": {}}}));
        for (schema, expected) in [
            (json!({"oneOf": [text, other]}), r#""5""#),
            (json!({"if": other, "then": text}), r#""5""#),
            (json!({"patternProperties": {"^x": {"enum": ["5"]}}}), r#""5""#),
            (json!({"$ref": "#/$defs/a", "$defs": {"a": text}}), r#""5""#),
            (json!({"properties": {"x": {"type": ["string", "null"]}}}), r#""5""#),
            (json!({"properties": {"x": {"anyOf": [{"type": "integer"}, {"type": "null"}]}}}), "5"),
            (other, "5"),
        ] {
            assert_eq!(Types::of_property(&schema, "x").read("5"), expected, "{schema}");
        }
    }
}
