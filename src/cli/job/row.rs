//! One row of a job's input, and how its fields make a Prompt.

use regex::Regex;
use serde_json::Value;
use vllm_inferencer::{InferenceError, Result};

use crate::api::json::Rest;

pub struct Row {
    /// Where it starts in the file, from 1. In a JSON array, its number.
    pub line: usize,
    /// A table's cells, an object's members, or a plain line as `prompt`.
    pub fields: Rest,
    pub task: Result<Task>,
}

pub enum Task {
    /// A line of a text file.
    Line(String),
    /// A Prompt that was made of the row's fields.
    Made(String),
    /// The fields are a body of one of the routes.
    Body,
    /// The fields are a line of an OpenAI batch file.
    Batch,
}

impl Row {
    pub fn of_text(line: usize, text: String) -> Self {
        Self {
            line,
            fields: [("prompt".into(), text.clone().into())].into_iter().collect(),
            task: Ok(Task::Line(text)),
        }
    }

    pub fn failed(line: usize, error: InferenceError) -> Self {
        Self { line, fields: Rest::new(), task: Err(error) }
    }

    pub fn id(&self) -> Option<&Value> {
        self.fields
            .get("id")
            .or_else(|| self.fields.iter().find(|(name, _)| is_same("id", name)).map(|(_, id)| id))
    }
}

/// Whether two columns' names differ only in case and in spaces around them.
pub fn is_same(one: &str, other: &str) -> bool {
    one.trim().to_lowercase() == other.trim().to_lowercase()
}

/// A field as a spreadsheet's cell would have it.
pub fn as_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// `name`, with a number if that is `taken`.
pub fn free_name(name: &str, taken: &[String]) -> String {
    let mut names =
        [name.to_owned()].into_iter().chain((2..).map(|number| format!("{name}_{number}")));
    names.find(|name| !taken.contains(name)).unwrap_or_default()
}

/// Text with columns' names in it.
#[derive(Clone)]
pub struct PromptTemplate {
    /// Each column, after the text that comes before it.
    parts: Vec<(String, String)>,
    end: String,
}

impl PromptTemplate {
    pub fn column(name: &str) -> Self {
        Self { parts: vec![(String::new(), name.into())], end: String::new() }
    }

    /// Braces that hold quotes, braces or nothing are text, so JSON needs no escapes. `{{name}}` is `{name}`.
    pub fn parse(template: &str) -> Result<Self, String> {
        let places = Regex::new(r#"\{(\{[^{}"\n]+\})\}|\{([^{}"\n]*[^{}"\s][^{}"\n]*)\}"#)
            .map_err(|error| error.to_string())?;
        let (mut this, mut done) = (Self { parts: Vec::new(), end: String::new() }, 0);
        for place in places.captures_iter(template) {
            this.end += &template[done..place.get_match().start()];
            done = place.get_match().end();
            match place.get(2) {
                Some(name) => {
                    this.parts.push((std::mem::take(&mut this.end), name.as_str().into()))
                }
                None => this.end += &place[1],
            }
        }
        this.end += &template[done..];
        match this.parts.is_empty() {
            true => Err("it names no column: write one in single braces, such as {text}".into()),
            false => Ok(this),
        }
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.parts.iter().map(|(_, name)| name.as_str())
    }

    pub fn fill(&self, fields: &Rest) -> Result<String> {
        let (mut prompt, mut is_blank) = (String::new(), true);
        for (before, name) in &self.parts {
            let alike =
                || fields.iter().find(|(known, _)| is_same(known, name)).map(|(_, value)| value);
            let known = || Vec::from_iter(fields.keys().map(String::as_str));
            let cell =
                as_text(fields.get(name).or_else(alike).ok_or_else(|| no_column(name, &known()))?);
            is_blank &= cell.trim().is_empty();
            prompt.extend([before, &cell].map(String::as_str));
        }
        if is_blank {
            let message =
                format!("{} is empty in this row", Vec::from_iter(self.columns()).join(", "));
            return Err(InferenceError::invalid("prompt", message));
        }
        Ok(prompt + &self.end)
    }
}

pub fn no_column(name: &str, known: &[&str]) -> InferenceError {
    let known =
        Vec::from_iter(known.iter().take(50).map(|name| format!("\"{name:.40}\""))).join(", ");
    let message = format!(
        "there is no column \"{name}\", only {known}: name one with --prompt-column or --prompt-template, or for \
         one Prompt a line set --input-format text"
    );
    InferenceError::invalid("input", message)
}
