//! Validates a finished answer with the `jsonschema` crate, which shares no logic with the grammar.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;
use std::sync::{Arc, LazyLock, OnceLock};

use fancy_regex::Regex;
use jsonschema::{Draft, Keyword, PatternOptions, ValidationError, Validator};
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;

use super::fault::Refusal;
use super::pattern;
use super::references::NAMING;

/// Keywords that do not affect validity. A wrong type there, such as a null `description`, is tolerated.
const ANNOTATIONS: [&str; 11] = [
    "$comment",
    "$schema",
    "contentEncoding",
    "contentMediaType",
    "default",
    "deprecated",
    "description",
    "examples",
    "readOnly",
    "title",
    "writeOnly",
];

/// The limit on the compiled size of all of a schema's `patternProperties` together.
const KEY_PATTERN_BYTES: usize = 16 << 20;

/// A `pattern` is compiled on first use. A small regex is cached, and a larger one is recompiled for
/// each string. So a validator's memory grows with the answer, not with the schema.
const KEPT_PATTERN_BYTES: usize = 128 << 10;
const LARGEST_PATTERN_BYTES: usize = 32 << 20;

/// Escaped in `$ref`s: generators name definitions such as `Record<string,any>`, and do not escape them.
const NOT_IN_A_URI: &AsciiSet = &CONTROLS
    .add(b' ')
    .add(b'"')
    .add(b'<')
    .add(b'>')
    .add(b'[')
    .add(b']')
    .add(b'{')
    .add(b'|')
    .add(b'}');

/// Replaces `pattern`. The crate's own keyword takes only JavaScript's syntax, and compiles eagerly.
const PATTERN: &str = "x-pattern";

struct Pattern {
    text: String,
    kept: OnceLock<Option<Regex>>,
}

impl Pattern {
    /// `None` if the pattern is too large to compile, or backtracks too far.
    fn matches(&self, text: &str) -> Option<bool> {
        match self.kept.get_or_init(|| pattern::matcher(&self.text, KEPT_PATTERN_BYTES)) {
            Some(kept) => kept.is_match(text).ok(),
            None => pattern::matcher(&self.text, LARGEST_PATTERN_BYTES)?.is_match(text).ok(),
        }
    }
}

impl<'i> Keyword<'i> for Pattern {
    fn validate(&self, instance: &'i Value) -> Result<(), ValidationError<'i>> {
        match instance.as_str().map_or(Some(true), |text| self.matches(text)) {
            Some(true) => Ok(()),
            Some(false) => {
                Err(ValidationError::custom(format!("{instance} does not match {}", self.text)))
            }
            None => Err(ValidationError::custom("the pattern is too costly to check")),
        }
    }

    fn is_valid(&self, instance: &'i Value) -> bool {
        self.validate(instance).is_ok()
    }
}

/// Added beside each `anyOf` and `oneOf`. To explain a failure, the crate collects the errors of every
/// option at every depth, which can take exponential time. This keyword counts and bounds that work.
const FUEL: &str = "x-fuel";
const MOST_UNIONS_EXPLAINED: usize = 2000;

struct Fuel(Arc<AtomicUsize>);

impl<'i> Keyword<'i> for Fuel {
    fn validate(&self, _: &'i Value) -> Result<(), ValidationError<'i>> {
        if self.0.fetch_add(1, Relaxed) > MOST_UNIONS_EXPLAINED {
            // The crate has no other way to be stopped. Unlike a panic, this logs nothing.
            resume_unwind(Box::new(()));
        }
        Ok(())
    }

    fn is_valid(&self, _: &'i Value) -> bool {
        true
    }
}

/// A validator recurses as deep as the schema's references go, even when dropped. So it lives only on a
/// thread with a large stack, and is rebuilt for each answer.
pub(super) fn build(schema: &Value) -> Result<Validator, Refusal> {
    let (mut bare, declared) = (schema.clone(), Draft::Draft202012.detect(schema));
    let size_limit = KEY_PATTERN_BYTES / tidy(&mut bare).max(1);
    let under = |draft| {
        let spent = Arc::default();
        jsonschema::options()
            .with_draft(draft)
            .should_validate_formats(true)
            .with_pattern_options(PatternOptions::fancy_regex().size_limit(size_limit))
            .with_keyword(PATTERN, |_, text: &Value, _| match text.as_str() {
                Some(text) if pattern::is_readable(text) => {
                    Ok(Box::new(Pattern { text: text.into(), kept: OnceLock::new() }))
                }
                _ => Err(ValidationError::schema(format!("{text} is not a valid regex"))),
            })
            .with_keyword(FUEL, move |_, _, _| Ok(Box::new(Fuel(Arc::clone(&spent)))))
            .build(&bare)
    };
    let first = if declared == Draft::Unknown { Draft::Draft202012 } else { declared };
    // Schema generators use older drafts' tuples and exclusive bounds without declaring the draft.
    under(first).or_else(|error| {
        let mut older = [Draft::Draft7, Draft::Draft4].into_iter().filter(|&draft| draft != first);
        older.find_map(|draft| under(draft).ok()).ok_or_else(|| Refusal {
            place: error.instance_path().to_string().replace(PATTERN, "pattern"),
            problem: format!("it is not valid JSON Schema ({:.300})", error.to_string()),
        })
    })
}

/// Recursively repairs common mistakes in a schema, keeping its meaning, and inserts [`PATTERN`] and
/// [`FUEL`]. Returns the number of `patternProperties` entries.
fn tidy(schema: &mut Value) -> usize {
    let members = match schema {
        Value::Object(members) => members,
        Value::Array(items) => return items.iter_mut().map(tidy).sum(),
        _ => return 0,
    };
    // Objects stay: under a non-standard keyword, a subschema may be named `title`.
    members.retain(|keyword, value| value.is_object() || !ANNOTATIONS.contains(&keyword.as_str()));
    if members.get("pattern").is_some_and(Value::is_string) {
        let pattern = members.shift_remove("pattern");
        members.insert(PATTERN.into(), pattern.unwrap_or_default());
    }
    if ["anyOf", "oneOf"].iter().any(|&union| members.get(union).is_some_and(Value::is_array)) {
        members.insert(FUEL.into(), true.into());
    }
    let inside = |(keyword, value): (&String, &mut Value)| match (keyword.as_str(), value) {
        ("const" | "enum" | "dependentRequired", _) => 0,
        ("$ref", Value::String(reference)) => {
            *reference = utf8_percent_encode(reference, NOT_IN_A_URI).to_string();
            0
        }
        (keyword, Value::Object(named)) if NAMING.contains(&keyword) => {
            let own = if keyword == "patternProperties" { named.len() } else { 0 };
            own + named.values_mut().map(tidy).sum::<usize>()
        }
        (_, value) => tidy(value),
    };
    members.iter_mut().map(inside).sum()
}

/// How the `answer` breaks the `schema`, if it does.
pub(crate) fn violation(schema: &Value, answer: &str) -> Option<String> {
    let describe = |error: ValidationError| {
        let (keyword, place) = (error.kind().keyword(), error.schema_path());
        let keyword = format!("{keyword} at #{place}").replace(PATTERN, "pattern");
        format!("the keyword {keyword} is not met: {:.300}", error.to_string())
    };
    match (build(schema), serde_json::from_str::<Value>(answer)) {
        (Ok(validator), Ok(value)) if validator.is_valid(&value) => (written_keys(answer)
            > keys(&value))
        .then(|| "an object has one of its properties twice".into()),
        (Ok(validator), Ok(answer)) => {
            let explain = AssertUnwindSafe(|| validator.validate(&answer).err().map(describe));
            let explained = catch_unwind(explain).ok().flatten();
            Some(explained.unwrap_or("a keyword inside an anyOf or a oneOf is not met".into()))
        }
        (Err(refusal), _) => Some(refusal.problem),
        (_, Err(error)) => Some(format!("it cannot be read as JSON ({error})")),
    }
}

/// Counts the keys in JSON text, including duplicates, which parsing drops.
fn written_keys(json: &str) -> usize {
    static STRING_OR_COLON: LazyLock<regex::Regex> =
        LazyLock::new(|| regex::Regex::new(r#""(?:[^"\\]|\\.)*"|:"#).expect("the regex is valid"));
    STRING_OR_COLON.find_iter(json).filter(|found| found.as_str() == ":").count()
}

fn keys(value: &Value) -> usize {
    match value {
        Value::Object(members) => members.len() + members.values().map(keys).sum::<usize>(),
        Value::Array(items) => items.iter().map(keys).sum(),
        _ => 0,
    }
}
