//! Errors from lowering a schema.

use serde_json::Value;

/// A problem with a subschema.
#[derive(Clone)]
pub(super) struct Fault<'a> {
    pub schema: &'a Value,
    pub problem: String,
    /// False if the subschema is merely unsatisfiable, so that another option may still work.
    pub is_fatal: bool,
}

/// A problem and its location, as reported to the user.
pub(crate) struct Refusal {
    /// A JSON Pointer.
    pub place: String,
    pub problem: String,
}

impl<'a> Fault<'a> {
    pub fn fatal(schema: &'a Value, problem: String) -> Self {
        Self { schema, problem, is_fatal: true }
    }

    pub fn placed_in(self, root: &Value) -> Refusal {
        Refusal { place: pointer(root, self.schema).unwrap_or_default(), problem: self.problem }
    }
}

/// Turns a non-fatal fault, an unsatisfiable option, into `None`.
pub(super) fn possible<'a, T>(outcome: Result<T, Fault<'a>>) -> Result<Option<T>, Fault<'a>> {
    match outcome {
        Err(fault) if !fault.is_fatal => Ok(None),
        outcome => outcome.map(Some),
    }
}

/// The JSON Pointer of `part` within `whole`, found by address.
fn pointer(whole: &Value, part: &Value) -> Option<String> {
    let below = |step: &str, child| {
        let rest = pointer(child, part)?;
        Some(format!("/{}{rest}", step.replace('~', "~0").replace('/', "~1")))
    };
    match whole {
        _ if std::ptr::eq(whole, part) => Some(String::new()),
        Value::Object(members) => members.iter().find_map(|(name, child)| below(name, child)),
        Value::Array(items) => (0..).zip(items).find_map(|(at, item)| below(&at.to_string(), item)),
        _ => None,
    }
}
