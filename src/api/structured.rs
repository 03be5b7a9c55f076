//! The fields that ask for structured output: vLLM's, and OpenAI's.

use serde::Deserialize;
use serde_json::Value;
use utoipa::ToSchema;
use vllm_inferencer::{InferenceError, Result, StructuredOutput};

use super::json::Rest;

/// The form of the answer. Give exactly one field.
#[derive(Deserialize, ToSchema)]
pub struct StructuredOutputs {
    /// A JSON Schema, or a string that holds one.
    json: Option<Value>,
    /// Any JSON object.
    json_object: Option<bool>,
    regex: Option<String>,
    choice: Option<Vec<String>>,
    /// In Lark.
    grammar: Option<String>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl StructuredOutputs {
    pub fn read(&self) -> Result<StructuredOutput> {
        const FIELDS: &str = "json, json_object, regex, choice and grammar";
        let refusal = |problem: String| {
            InferenceError::invalid("structured_outputs", format!("structured_outputs{problem}"))
        };
        if let Some((name, _)) =
            self.rest.iter().find(|(_, value)| !matches!(value, Value::Null | Value::Bool(false)))
        {
            return Err(refusal(format!(".{name:.60} is not supported: the fields are {FIELDS}")));
        }
        let schema = |json: &Value| match json {
            Value::String(text) => serde_json::from_str(text)
                .map_err(|error| refusal(format!(".json is not valid JSON: {error}"))),
            schema => Ok(schema.clone()),
        };
        let given = [
            self.json.as_ref().map(schema).transpose()?.map(StructuredOutput::JsonSchema),
            (self.json_object == Some(true)).then_some(StructuredOutput::JsonObject),
            self.regex.clone().map(StructuredOutput::Regex),
            self.choice.clone().map(StructuredOutput::Choice),
            self.grammar.clone().map(StructuredOutput::Lark),
        ];
        match <[_; 1]>::try_from(Vec::from_iter(given.into_iter().flatten())) {
            Ok([only]) => Ok(only),
            Err(_) => Err(refusal(format!(" must have exactly one of {FIELDS}"))),
        }
    }
}

#[derive(Deserialize, ToSchema)]
pub struct ResponseFormat {
    /// `text`, `json_object` or `json_schema`.
    #[schema(examples("json_object"))]
    r#type: String,
    json_schema: Option<NamedSchema>,
    /// llama.cpp's place for the schema.
    schema: Option<Value>,
}

/// The schema is always enforced, whatever `strict` says.
#[derive(Deserialize, ToSchema)]
struct NamedSchema {
    schema: Option<Value>,
}

impl ResponseFormat {
    pub fn read(&self) -> Result<Option<StructuredOutput>> {
        let schema = self
            .json_schema
            .as_ref()
            .and_then(|named| named.schema.as_ref())
            .or(self.schema.as_ref());
        let problem = match (self.r#type.as_str(), schema) {
            ("text", None) => return Ok(None),
            ("json_object", None) => return Ok(Some(StructuredOutput::JsonObject)),
            ("json_object" | "json_schema", Some(schema)) => {
                return Ok(Some(StructuredOutput::JsonSchema(schema.clone())));
            }
            ("json_schema", None) => "needs a schema at json_schema.schema",
            _ => {
                "must have the type text, json_object or json_schema, and a schema only with the last"
            }
        };
        Err(InferenceError::invalid("response_format", format!("response_format {problem}")))
    }
}

/// The form in the `field` of a Responses or Messages body, whose schema stands beside its type.
pub fn read_format(format: &Rest, field: &str) -> Result<Option<StructuredOutput>> {
    let schema = format.get("schema").filter(|schema| !schema.is_null());
    match (format.get("type").and_then(Value::as_str), schema) {
        (Some("text"), None) => Ok(None),
        (Some("json_object"), None) => Ok(Some(StructuredOutput::JsonObject)),
        (Some("json_schema"), Some(schema)) => {
            Ok(Some(StructuredOutput::JsonSchema(schema.clone())))
        }
        _ => {
            let message = format!(
                r#"{field} must be {{"type": "json_schema", "schema": ...}}, or have only the type text or json_object"#
            );
            Err(InferenceError::invalid(field, message))
        }
    }
}

/// The form that a body asks for, either as `own` in its dialect's `field`, or in `structured_outputs`.
pub fn one_form(
    own: Option<StructuredOutput>,
    field: &str,
    structured_outputs: Option<&StructuredOutputs>,
) -> Result<Option<StructuredOutput>> {
    match (own, structured_outputs) {
        (Some(_), Some(_)) => {
            let message = format!("{field} and structured_outputs are both given: drop one");
            Err(InferenceError::invalid(field, message))
        }
        (None, Some(form)) => form.read().map(Some),
        (form, None) => Ok(form),
    }
}
