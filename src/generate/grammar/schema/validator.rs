//! Judging a finished answer with the `jsonschema` crate, which shares no logic with the grammar.

use jsonschema::{Draft, PatternOptions, ValidationError, Validator};
use serde_json::Value;

use super::fault::Refusal;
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

/// A validator recurses as deep as the schema's references go, even to be dropped. So it lives only on
/// a thread with a large stack, and is built again for each answer.
pub(super) fn build(schema: &Value) -> Result<Validator, Refusal> {
    let (mut bare, declared) = (schema.clone(), Draft::Draft202012.detect(schema));
    let size_limit = (PATTERN_BYTES / strip(&mut bare).max(1)).min(BYTES_OF_A_PATTERN);
    let under = |draft| {
        jsonschema::options()
            .with_draft(draft)
            .should_validate_formats(true)
            .with_pattern_options(PatternOptions::fancy_regex().size_limit(size_limit))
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

/// Removes the annotations from a schema and those inside it. Returns how many patterns they have.
fn strip(schema: &mut Value) -> usize {
    let members = match schema {
        Value::Object(members) => members,
        Value::Array(items) => return items.iter_mut().map(strip).sum(),
        _ => return 0,
    };
    // Under a keyword that is not JSON Schema's, a schema may be named `title`.
    members.retain(|keyword, value| value.is_object() || !ANNOTATIONS.contains(&keyword.as_str()));
    let inside = |(keyword, value): (&String, &mut Value)| match (keyword.as_str(), value) {
        ("const" | "enum" | "dependentRequired", _) => 0,
        ("pattern", Value::String(_)) => 1,
        (keyword, Value::Object(named)) if NAMING.contains(&keyword) => {
            let own = if keyword == "patternProperties" { named.len() } else { 0 };
            own + named.values_mut().map(strip).sum::<usize>()
        }
        (_, value) => strip(value),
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
        (Ok(validator), Ok(answer)) => validator.validate(&answer).err().map(describe),
        (Err(refusal), _) => Some(refusal.problem),
        (_, Err(error)) => Some(format!("it cannot be read as JSON ({error})")),
    }
}
