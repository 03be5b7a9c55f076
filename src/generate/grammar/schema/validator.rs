//! Judging a finished answer with the `jsonschema` crate, which shares no logic with the grammar.

use std::panic::{AssertUnwindSafe, catch_unwind, resume_unwind};
use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use jsonschema::{Draft, Keyword, PatternOptions, ValidationError, Validator};
use jsonschema_regex::is_valid_ecma_regex;
use percent_encoding::{AsciiSet, CONTROLS, utf8_percent_encode};
use serde_json::Value;

use super::fault::Refusal;
use super::pattern;
use super::references::NAMING;

/// Keywords that say nothing about validity. A wrong type there, such as a null `description`, is no fault.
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

/// The compiled size of all of a schema's patterns together, and of any one.
const PATTERN_BYTES: usize = 256 << 20;
const BYTES_OF_A_PATTERN: usize = 32 << 20;

/// Generators name definitions after types such as `Record<string,any>`, and do not escape the references.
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

/// Stands for `pattern` where that is not in JavaScript's syntax, which the crate insists on.
const OTHER_PATTERN: &str = "x-pattern";

struct OtherPattern(fancy_regex::Regex);

impl<'i> Keyword<'i> for OtherPattern {
    fn validate(&self, instance: &'i Value) -> Result<(), ValidationError<'i>> {
        let mismatch = || ValidationError::custom(format!("{instance} does not match the pattern"));
        self.is_valid(instance).then_some(()).ok_or_else(mismatch)
    }

    fn is_valid(&self, instance: &'i Value) -> bool {
        instance.as_str().is_none_or(|text| self.0.is_match(text).unwrap_or(false))
    }
}

/// Stands beside each `anyOf` and `oneOf`. To explain a failure, the crate collects the errors of every
/// option at every depth, which can take exponential time. This keyword counts that work.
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

/// A validator recurses as deep as the schema's references go, even to be dropped. So it lives only on
/// a thread with a large stack, and is built again for each answer.
pub(super) fn build(schema: &Value) -> Result<Validator, Refusal> {
    let (mut bare, declared) = (schema.clone(), Draft::Draft202012.detect(schema));
    let size_limit = (PATTERN_BYTES / tidy(&mut bare).max(1)).min(BYTES_OF_A_PATTERN);
    let under = |draft| {
        let spent = Arc::default();
        jsonschema::options()
            .with_draft(draft)
            .should_validate_formats(true)
            .with_pattern_options(PatternOptions::fancy_regex().size_limit(size_limit))
            .with_keyword(OTHER_PATTERN, move |_, text: &Value, _| {
                let regex = text.as_str().and_then(|text| pattern::matcher(text, size_limit));
                let regex =
                    regex.ok_or_else(|| ValidationError::schema(format!("{text} is no regex")))?;
                Ok(Box::new(OtherPattern(regex)))
            })
            .with_keyword(FUEL, move |_, _, _| Ok(Box::new(Fuel(Arc::clone(&spent)))))
            .build(&bare)
    };
    let first = if declared == Draft::Unknown { Draft::Draft202012 } else { declared };
    // Generators write an older draft's tuples and exclusive bounds without saying so.
    under(first).or_else(|error| {
        let mut older = [Draft::Draft7, Draft::Draft4].into_iter().filter(|&draft| draft != first);
        older.find_map(|draft| under(draft).ok()).ok_or_else(|| Refusal {
            place: error.instance_path().to_string(),
            problem: format!("it is not valid JSON Schema ({:.300})", error.to_string()),
        })
    })
}

/// Mends what real schemas get wrong without changing their meaning, in a schema and those inside it.
/// Returns how many patterns they have.
fn tidy(schema: &mut Value) -> usize {
    let members = match schema {
        Value::Object(members) => members,
        Value::Array(items) => return items.iter_mut().map(tidy).sum(),
        _ => return 0,
    };
    // Under a keyword that is not JSON Schema's, a schema may be named `title`.
    members.retain(|keyword, value| value.is_object() || !ANNOTATIONS.contains(&keyword.as_str()));
    if members.get("pattern").and_then(Value::as_str).is_some_and(|text| !is_valid_ecma_regex(text))
    {
        let pattern = members.shift_remove("pattern");
        members.insert(OTHER_PATTERN.into(), pattern.unwrap_or_default());
    }
    if ["anyOf", "oneOf"].iter().any(|&union| members.get(union).is_some_and(Value::is_array)) {
        members.insert(FUEL.into(), true.into());
    }
    let inside = |(keyword, value): (&String, &mut Value)| match (keyword.as_str(), value) {
        ("const" | "enum" | "dependentRequired", _) => 0,
        ("pattern" | OTHER_PATTERN, Value::String(_)) => 1,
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
        format!("the keyword {keyword} at #{place} is not met: {:.300}", error.to_string())
    };
    match (build(schema), serde_json::from_str::<Value>(answer)) {
        (Ok(validator), Ok(answer)) if validator.is_valid(&answer) => None,
        (Ok(validator), Ok(answer)) => {
            let explain = AssertUnwindSafe(|| validator.validate(&answer).err().map(describe));
            let explained = catch_unwind(explain).ok().flatten();
            Some(explained.unwrap_or("a keyword inside an anyOf or a oneOf is not met".into()))
        }
        (Err(refusal), _) => Some(refusal.problem),
        (_, Err(error)) => Some(format!("it cannot be read as JSON ({error})")),
    }
}
