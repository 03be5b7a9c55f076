//! The flags that give an answer its form: structured output, and the setting of a chat.

use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};
use vllm_inferencer::{Chat, InferenceError, Result, StructuredOutput};

use super::input::TextFile;
use crate::api::json::Rest;

#[derive(clap::Args)]
#[group(requires = "generating", multiple = false)]
pub struct Form {
    /// Answer with JSON that this schema allows
    #[arg(long, value_name = "FILE_OR_JSON")]
    json_schema: Option<String>,

    /// Answer with text that this regular expression matches
    #[arg(long, allow_hyphen_values = true)]
    regex: Option<String>,

    /// Answer with one of these texts; give it once for each
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    pub choice: Option<Vec<String>>,
}

impl Form {
    pub fn is_given(&self) -> bool {
        self.json_schema.is_some() || self.regex.is_some() || self.choice.is_some()
    }

    pub fn read(&self) -> Result<Option<StructuredOutput>> {
        let schema = self.json_schema.as_deref().map(read_schema).transpose()?;
        let (regex, choice) = (self.regex.clone(), self.choice.clone());
        Ok(schema.or(regex.map(StructuredOutput::Regex)).or(choice.map(StructuredOutput::Choice)))
    }
}

fn read_schema(file_or_json: &str) -> Result<StructuredOutput> {
    let (name, text) = match file_or_json.trim_start().starts_with('{') {
        true => ("--json-schema", file_or_json.to_owned()),
        false => (file_or_json, TextFile::open(Path::new(file_or_json))?.into_prompt()?),
    };
    let unreadable = |error| {
        InferenceError::invalid("structured_outputs", format!("{name} is not valid JSON: {error}"))
    };
    serde_json::from_str(&text).map(StructuredOutput::JsonSchema).map_err(unreadable)
}

#[derive(clap::Args, Serialize)]
#[group(requires = "chat")]
pub struct Setting {
    /// The system message of --chat
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true)]
    system: Option<String>,

    /// Variables for the chat template, such as {"enable_thinking": false}
    #[arg(long, value_name = "JSON", value_parser = object)]
    chat_template_kwargs: Option<Rest>,
}

fn object(text: &str) -> Result<Rest, String> {
    serde_json::from_str(text).map_err(|error| format!("expected a JSON object: {error}"))
}

impl Setting {
    /// Adds to the `body` of a chat the settings that the body lacks.
    pub fn fill_in(&self, body: &mut Rest) {
        let is_system =
            |message: &Value| message["role"] == "system" || message["role"] == "developer";
        if let (Some(text), Some(Value::Array(messages))) = (&self.system, body.get_mut("messages"))
            && messages.first().is_some_and(|first| !is_system(first))
        {
            messages.insert(0, json!({"role": "system", "content": text}));
        }
        for (name, value) in self.chat_template_kwargs.iter().flatten() {
            let own = body.entry("chat_template_kwargs").or_insert(Value::Null);
            if (own.is_null() || own.is_object()) && own.get(name).is_none() {
                own[name] = value.clone();
            }
        }
    }

    /// A conversation before its first turn.
    pub fn chat(&self) -> Chat {
        let variables = self.chat_template_kwargs.iter().flatten();
        let chat = variables
            .fold(Chat::new(), |chat, (name, value)| chat.variable(name, Value::clone(value)));
        self.system.iter().fold(chat, |chat, text| chat.message("system", text))
    }
}
