//! The kinds of structured output, and the checks on a request for one.

use serde_json::{Map, Value};

use crate::error::{InferenceError, Result};

const LONGEST_RULES: usize = 128 << 10;

/// The keywords that restrict a value.
const SHAPING: &str = "$dynamicRef $ref additionalProperties allOf anyOf const contains dependencies \
    dependentRequired dependentSchemas enum exclusiveMaximum exclusiveMinimum format if items maxItems maxLength \
    maxProperties maximum minItems minLength minProperties minimum multipleOf not oneOf pattern patternProperties \
    prefixItems properties propertyNames required type unevaluatedItems unevaluatedProperties uniqueItems";
const ANNOTATIONS: [&str; 5] = ["default", "definitions", "description", "examples", "title"];

/// A constraint on the answer. An answer that ends with [`FinishReason::Stop`](crate::FinishReason::Stop) meets it.
///
/// ```
/// use serde_json::json;
/// use vllm_inferencer::{Request, StructuredOutput};
///
/// let schema = json!({"type": "array", "items": {"type": "integer"}, "maxItems": 3});
/// let request = Request::new("Three primes: ").structured(StructuredOutput::JsonSchema(schema));
/// ```
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
#[doc(alias = "GuidedDecodingParams")]
pub enum StructuredOutput {
    /// Any JSON object.
    JsonObject,
    /// JSON that this schema allows, on one line. An answer that breaks the schema fails with the code
    /// `schema_not_met`.
    JsonSchema(Value),
    /// Text that this expression matches from end to end, in the syntax of the `regex` crate.
    Regex(String),
    /// One of these texts. Greedy Sampling takes the one that is likeliest as a whole.
    Choice(Vec<String>),
    /// Text of this grammar, in llguidance's dialect of Lark.
    Lark(String),
}

impl StructuredOutput {
    /// Whether the form is a kind of JSON.
    pub fn is_json(&self) -> bool {
        matches!(self, Self::JsonObject | Self::JsonSchema(_))
    }

    pub(crate) fn check(&self) -> Result<()> {
        let problem = match self {
            Self::Choice(texts) if texts.is_empty() => "choice is empty: give at least one text",
            Self::Regex(text) | Self::Lark(text) if text.is_empty() => {
                "the regex or grammar is empty"
            }
            Self::Regex(text) | Self::Lark(text) if text.len() > LONGEST_RULES => {
                "the regex or grammar is too large: it may have 128 KiB"
            }
            Self::Lark(rules) => {
                let packed: String = rules.split_whitespace().collect();
                if !["[temperature=", ",temperature="].iter().any(|option| packed.contains(option))
                {
                    return Ok(());
                }
                "the grammar sets a rule's temperature, which is not supported: set the request's"
            }
            Self::JsonSchema(Value::Object(schema)) if is_wrapped(schema) => {
                "the JSON Schema is wrapped in another object: give only the schema itself"
            }
            Self::JsonSchema(Value::Object(schema)) if is_sample(schema) => {
                "the JSON Schema has no keyword that shapes the answer. A schema looks like \
                 {\"type\": \"object\", \"properties\": {\"name\": {\"type\": \"string\"}}}"
            }
            Self::JsonSchema(Value::Object(_) | Value::Bool(_)) => return Ok(()),
            Self::JsonSchema(_) => "the JSON Schema must be an object",
            _ => return Ok(()),
        };
        Err(InferenceError::invalid("structured_outputs", problem))
    }
}

/// Whether `schema` is a wrapper around the real schema. Unknown keywords are ignored, so it would allow anything.
fn is_wrapped(schema: &Map<String, Value>) -> bool {
    let has = |key: &str| schema.contains_key(key);
    ["schema", "json_schema", "parameters"].into_iter().any(has)
        && !has("properties")
        && !has("$schema")
}

/// Whether `schema` is a sample of the answer, such as `{"name": "string"}`, which would allow any answer too.
fn is_sample(schema: &Map<String, Value>) -> bool {
    let is_field = |key: &String| !key.starts_with('$') && !ANNOTATIONS.contains(&key.as_str());
    !schema.contains_key("$schema")
        && !SHAPING.split(' ').any(|keyword| schema.contains_key(keyword))
        && schema.keys().any(is_field)
}
