//! The tools that a reply may call, and how calls are written.

use std::collections::HashSet;

use serde_json::{Value, json};

use super::reply::calls::CallFormat;
use crate::error::{InferenceError, Result};

const MOST_TOOLS: usize = 512;
const LONGEST_NAME: usize = 128;

/// Keywords that add no arguments to those in `properties`.
const NEUTRAL: [&str; 5] = ["$schema", "description", "properties", "title", "type"];

/// Whether a reply calls [tools](crate::Chat::tools).
#[derive(Clone, Debug, Default, PartialEq)]
#[non_exhaustive]
pub enum ToolChoice {
    /// The Model decides.
    #[default]
    Auto,
    /// The Model sees the tools, but whatever it writes is content.
    None,
    /// The Model calls at least one tool.
    Required,
    /// The Model calls this tool, once.
    Named(String),
    /// The Model sees all the tools, but may call only those with these names.
    Allowed {
        /// The tools that it may call.
        names: Vec<String>,
        /// Whether it must call one.
        is_required: bool,
    },
}

#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Tool {
    /// Its index among the request's tools.
    pub index: usize,
    pub name: String,
    /// A JSON Schema for objects.
    pub parameters: Value,
    /// Whether a call must meet the whole schema. If not, the schema is enforced as far as a grammar can.
    pub is_strict: bool,
}

/// The calls that a reply may make.
#[derive(Clone, Debug, PartialEq)]
pub(crate) struct Calling {
    pub format: CallFormat,
    pub tools: Vec<Tool>,
    pub is_required: bool,
    pub is_parallel: bool,
}

/// Whether a tool's name may have this character.
pub(super) fn is_in_names(c: char) -> bool {
    c.is_ascii_alphanumeric() || "_-.:/".contains(c)
}

/// Checks the `listed` tools, and gives those that the `choice` leaves.
pub(crate) fn callable(listed: &[Value], choice: &ToolChoice) -> Result<Vec<Tool>> {
    if listed.len() > MOST_TOOLS {
        let message = format!("tools has {} entries, but may have {MOST_TOOLS}", listed.len());
        return Err(InferenceError::invalid("tools", message));
    }
    let mut names = HashSet::new();
    let read = |(index, tool)| {
        let problem = match Tool::read(index, tool) {
            Ok(tool) if names.insert(tool.name.clone()) => return Ok(tool),
            Ok(tool) => format!("is named {} like an earlier one: rename it", tool.name),
            Err(problem) => problem,
        };
        Err(InferenceError::invalid("tools", format!("tools[{index}] {problem}")))
    };
    let mut tools: Vec<Tool> = listed.iter().enumerate().map(read).collect::<Result<_>>()?;
    let wanted = match choice {
        ToolChoice::Auto => return Ok(tools),
        ToolChoice::None => return Ok(Vec::new()),
        ToolChoice::Required => "a call".into(),
        ToolChoice::Allowed { names: allowed, is_required } => {
            if let Some(name) = allowed.iter().find(|&name| !names.contains(name)) {
                let message = format!(
                    "tool_choice allows \"{name:.LONGEST_NAME$}\", but tools has none of that name"
                );
                return Err(InferenceError::invalid("tool_choice", message));
            }
            let allowed: HashSet<_> = allowed.iter().collect();
            tools.retain(|tool| allowed.contains(&tool.name));
            if !is_required {
                return Ok(tools);
            }
            "a call".into()
        }
        ToolChoice::Named(name) => {
            tools.retain(|tool| tool.name == *name);
            format!("a call of \"{name:.LONGEST_NAME$}\"")
        }
    };
    let message = format!("tool_choice asks for {wanted}, but tools has no matching tool");
    Some(tools)
        .filter(|tools| !tools.is_empty())
        .ok_or(InferenceError::invalid("tool_choice", message))
}

impl Tool {
    fn read(index: usize, tool: &Value) -> Result<Self, String> {
        let function = &tool["function"];
        let (Some("function"), Some(name)) = (tool["type"].as_str(), function["name"].as_str())
        else {
            return Err(r#"must be {"type": "function", "function": {"name": ...}}"#.into());
        };
        if !(1..=LONGEST_NAME).contains(&name.len()) || !name.chars().all(is_in_names) {
            return Err(format!(
                "must have a name of 1 to {LONGEST_NAME} letters, digits and _-.:/"
            ));
        }
        let mut parameters = match &function["parameters"] {
            Value::Object(schema) => schema.clone(),
            Value::Null => Default::default(),
            _ => return Err("must have a JSON Schema as its parameters".into()),
        };
        // A function that lists no arguments takes none, although such a schema would allow any.
        let lists_none = parameters
            .get("properties")
            .map_or(parameters.is_empty(), |listed| *listed == json!({}));
        let is_neutral = |keyword: &String| NEUTRAL.contains(&keyword.as_str());
        if lists_none
            && parameters.iter().all(|(keyword, value)| is_neutral(keyword) || *value == json!([]))
        {
            parameters.insert("additionalProperties".into(), false.into());
        }
        if parameters.entry("type").or_insert("object".into()) != "object" {
            return Err(r#"must have parameters of the type "object""#.into());
        }
        let is_strict = function["strict"] == true;
        Ok(Self { index, name: name.into(), parameters: parameters.into(), is_strict })
    }
}

/// A tool for finding out what a template does with one.
pub(crate) fn probe() -> Value {
    let parameters =
        json!({"type": "object", "properties": {"x": {"type": "string", "description": "x"}}});
    json!({"type": "function", "function": {"name": "probe_tool", "description": "x", "parameters": parameters}})
}
