//! The forms that an answer can be held to.

use serde_json::Value;

use crate::error::{InferenceError, Result};

const LONGEST_RULES: usize = 128 << 10;

/// The form of an answer. One that ends with [`FinishReason::Stop`](crate::FinishReason::Stop) has it.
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
            Self::JsonSchema(Value::Object(schema)) => {
                // Unknown keywords mean nothing, so such a schema would allow anything.
                let wraps = ["schema", "json_schema", "parameters"]
                    .iter()
                    .any(|key| schema.contains_key(*key));
                if !wraps || schema.contains_key("properties") || schema.contains_key("$schema") {
                    return Ok(());
                }
                "the JSON Schema is wrapped in another object: give only the schema itself"
            }
            Self::JsonSchema(schema) if !schema.is_boolean() => "the JSON Schema must be an object",
            _ => return Ok(()),
        };
        Err(InferenceError::invalid("structured_outputs", problem))
    }
}
