//! Reading a JSON body into its type, with errors that name the field.

use serde::Serialize;
use serde::de::DeserializeOwned;
use serde_json::{Map, Value, json};
use serde_path_to_error::Segment;
use utoipa::ToSchema;
use vllm_inferencer::{InferenceError, Result};

/// The most objects and arrays in a body. Each takes up to a kilobyte to parse, however short it is.
const MOST_CONTAINERS: usize = 1 << 15;

/// Fields that a template prints, where 3.0 and 3 are different Prompts.
const VERBATIM: [&str; 7] =
    ["messages", "tools", "documents", "chat_template_kwargs", "state", "questions", "data"];

/// The fields that a body's type does not have.
pub type Rest = Map<String, Value>;

pub fn object(body: &[u8]) -> Result<Rest> {
    if containers(body) > MOST_CONTAINERS {
        let message =
            format!("the body has over {MOST_CONTAINERS} objects and arrays: split the request");
        return Err(InferenceError::refused(None, "invalid_json", message));
    }
    let body = body.strip_prefix("\u{feff}".as_bytes()).unwrap_or(body);
    match serde_json::from_slice(body).map_err(|error| unreadable(body, error))? {
        Value::Object(fields) => Ok(fields),
        _ => {
            let message = r#"the request must be a JSON object such as {"prompt": "Hello"}"#;
            Err(InferenceError::refused(None, "invalid_json", message))
        }
    }
}

/// The `error` in a `body`. If a string has half of a surrogate pair, as text that was cut in JavaScript
/// may, the error names its field.
fn unreadable(body: &[u8], error: serde_json::Error) -> InferenceError {
    let is_surrogate =
        ["surrogate", "hex escape"].iter().any(|word| error.to_string().contains(word));
    let mut reader = serde_json::Deserializer::from_slice(body);
    let placed =
        is_surrogate.then(|| serde_path_to_error::deserialize::<_, Value>(&mut reader).err());
    let Some(path) = placed.flatten().map(|placed| placed.path().clone()) else {
        return error.into();
    };
    let Some(Segment::Map { key }) = path.iter().next() else { return error.into() };
    let message = format!(
        "not valid JSON: {:.200} has half of a UTF-16 surrogate pair, so a character was cut in two: \
         cut the text between characters",
        path.to_string()
    );
    InferenceError::refused(Some(&format!("{key:.60}")), "invalid_json", message)
}

/// Every field of `T` must be optional, so that each can be tried alone. Null means absent.
pub fn typed<T: DeserializeOwned + ToSchema>(fields: Rest) -> Result<T> {
    let mut body = Value::Object(fields);
    make_whole(&mut body);
    T::deserialize(&body).map_err(|error| {
        let schemas = Schemas::of::<T>();
        let at_fault = schemas.fields(&schemas.root).into_iter().find_map(|(name, schema)| {
            let value = body.get(name)?;
            T::deserialize(json!({ name: value })).err()?;
            let (expected, value) = (schemas.describe(schema), value.to_string());
            let message = format!("{name} must be {expected}, not {value:.60}");
            Some(InferenceError::invalid(name, message))
        });
        at_fault.unwrap_or_else(|| error.into())
    })
}

pub fn required<T>(name: &str, value: Option<T>) -> Result<T> {
    value.ok_or_else(|| {
        InferenceError::refused(Some(name), "missing_field", format!("{name} is required"))
    })
}

pub fn field_names<T: ToSchema>() -> Vec<String> {
    let schemas = Schemas::of::<T>();
    schemas.fields(&schemas.root).into_iter().map(|(name, _)| name.into()).collect()
}

/// The fields of a struct. Going through text keeps an FP32's few digits.
pub fn fields_of(value: &impl Serialize) -> Result<Rest> {
    Ok(serde_json::from_slice(&serde_json::to_vec(value)?)?)
}

/// Refuses any of the `rest`, and says which fields `T` has.
pub fn refuse_unknown<T: ToSchema>(rest: &Rest) -> Result<()> {
    let Some(name) = rest.keys().next() else { return Ok(()) };
    let (name, known) = (format!("{name:.60}"), field_names::<T>());
    let message = format!("unknown field {name}: the fields are {}", known.join(", "));
    Err(InferenceError::refused(Some(&name), "unknown_field", message))
}

/// Refuses other servers' options that would change the answer. `neutral` maps each such option to
/// the values at which the option changes nothing.
pub fn refuse_unsupported(rest: &Rest, neutral: &Value, remedy: fn(&str) -> &str) -> Result<()> {
    for (name, value) in rest {
        if let Some(Value::Array(allowed)) = neutral.get(name)
            && !value.is_null()
            && !allowed.contains(value)
        {
            let (value, remedy) = (value.to_string(), remedy(name));
            let message = format!(
                "{name} is not supported, and {value:.60} would change the answer: {remedy}"
            );
            return Err(InferenceError::refused(Some(name), "unsupported_parameter", message));
        }
    }
    Ok(())
}

/// As [`refuse_unsupported`], for objects inside a body. Each comes with its field's name and its `neutral`.
pub fn refuse_nested<const N: usize>(objects: [(&str, Option<&Rest>, Value); N]) -> Result<()> {
    for (field, rest, neutral) in objects {
        let refusal =
            rest.and_then(|rest| refuse_unsupported(rest, &neutral, |_| "leave it out").err());
        if let Some(InferenceError::InvalidInput { param: Some(name), code, message, .. }) = refusal
        {
            let place = format!("{field}.{name}");
            return Err(InferenceError::refused(Some(&place), code, format!("{field}.{message}")));
        }
    }
    Ok(())
}

/// The `value` as JSON text, which takes far less memory than a parsed value.
pub fn compact(value: &impl serde::Serialize) -> Result<Box<serde_json::value::RawValue>> {
    Ok(serde_json::value::to_raw_value(value)?)
}

/// How many objects and arrays `json` closes.
fn containers(json: &[u8]) -> usize {
    let (mut count, mut in_string, mut bytes) = (0, false, json.iter());
    while let Some(byte) = bytes.next() {
        match byte {
            b'\\' => _ = bytes.next(),
            b'"' => in_string = !in_string,
            b'}' | b']' if !in_string => count += 1,
            _ => {}
        }
    }
    count
}

/// Data-frame libraries write 3 as 3.0.
fn make_whole(value: &mut Value) {
    match value {
        Value::Array(items) => items.iter_mut().for_each(make_whole),
        Value::Object(members) => {
            let ours = members.iter_mut().filter(|(name, _)| !VERBATIM.contains(&name.as_str()));
            ours.for_each(|(_, value)| make_whole(value))
        }
        _ => {
            let is_whole = |x: &f64| x.fract() == 0.0 && x.abs() < 2_f64.powi(53);
            if let Some(whole) = value.as_f64().filter(is_whole) {
                *value = Value::from(whole as i64);
            }
        }
    }
}

/// A type's JSON Schema, and the schemas that it refers to.
struct Schemas {
    root: Value,
    named: Map<String, Value>,
}

impl Schemas {
    fn of<T: ToSchema>() -> Self {
        let mut named = Vec::new();
        T::schemas(&mut named);
        let entry = |(name, schema)| (format!("#/components/schemas/{name}"), json!(schema));
        Self { root: json!(T::schema()), named: named.into_iter().map(entry).collect() }
    }

    fn resolve<'a>(&'a self, schema: &'a Value) -> &'a Value {
        schema["$ref"].as_str().and_then(|name| self.named.get(name)).unwrap_or(schema)
    }

    fn fields<'a>(&'a self, schema: &'a Value) -> Vec<(&'a str, &'a Value)> {
        let schema = self.resolve(schema);
        let own = schema["properties"].as_object().into_iter().flatten();
        let flattened = list(&schema["allOf"]).iter().flat_map(|part| self.fields(part));
        flattened.chain(own.map(|(name, schema)| (name.as_str(), schema))).collect()
    }

    /// What `schema` allows, in words.
    fn describe(&self, schema: &Value) -> String {
        let schema = self.resolve(schema);
        let mut kinds: Vec<String> =
            list(&schema["oneOf"]).iter().map(|one| self.describe(one)).collect();
        kinds.extend(list(&schema["type"]).iter().map(|kind| match kind.as_str() {
            Some("string") => "a string".into(),
            Some("boolean") => "true or false".into(),
            Some("number") => "a number".into(),
            Some("integer") if schema["minimum"] == 0 => {
                "a whole number that is not negative".into()
            }
            Some("integer") => "a whole number".into(),
            Some("array") => format!("an array (each {})", self.describe(&schema["items"])),
            Some("object") => {
                let field = |(name, schema)| format!("{name}: {}", self.describe(schema));
                let mut fields: Vec<String> = self.fields(schema).into_iter().map(field).collect();
                let others = schema.get("additionalProperties").filter(|each| each.is_object());
                fields.extend(others.map(|each| field(("each value", each))));
                format!("an object ({})", fields.join("; "))
            }
            _ => String::new(),
        }));
        kinds.retain(|kind| !kind.is_empty());
        if schema.get("type").is_none() && schema.get("oneOf").is_none() {
            kinds.push("JSON".into());
        }
        kinds.join(" or ")
    }
}

/// The items of an array, a lone value, or nothing for null.
fn list(value: &Value) -> &[Value] {
    match value {
        Value::Null => &[],
        Value::Array(items) => items,
        _ => std::slice::from_ref(value),
    }
}
