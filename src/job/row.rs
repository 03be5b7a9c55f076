//! One row of a job's input, and how its cells make a Prompt.

use std::path::Path;

use regex::Regex;
use serde_json::Value;
use vllm_inferencer::{InferenceError, Result};

use super::cells::{Cell, Cells};
use crate::api::json::Rest;

/// The fields by which a body sets its own Max Tokens.
const LIMIT_FIELDS: [&str; 2] = ["max_tokens", "max_completion_tokens"];

pub struct Row {
    /// Where the row starts in the file, from 1. In a JSON array, the item's number.
    pub line: usize,
    /// A table's cells, an object's members, or a plain line as `prompt`.
    pub cells: Cells,
    pub task: Result<Task>,
}

pub enum Task {
    /// A line of a text file.
    Line(String),
    /// A Prompt that the template made from the row's cells.
    Made(String),
    /// An HTTP request body.
    Body(Rest),
    /// A line of an OpenAI batch file.
    Batch(Rest),
}

impl Row {
    pub fn of_text(line: usize, text: String) -> Self {
        let cells = Cells(vec![("prompt".into(), Cell::Text(text.clone()))]);
        Self { line, cells, task: Ok(Task::Line(text)) }
    }

    pub fn failed(line: usize, error: InferenceError) -> Self {
        Self { line, cells: Cells::default(), task: Err(error) }
    }

    /// The request body, if the row is one or holds one.
    pub fn body(&self) -> Option<&Rest> {
        match &self.task {
            Ok(Task::Body(body)) => Some(body),
            Ok(Task::Batch(line)) => line.get("body")?.as_object(),
            _ => None,
        }
    }

    /// Removes the body's own Max Tokens, so that `--max-tokens` applies.
    pub fn drop_own_limit(&mut self) {
        let body = match &mut self.task {
            Ok(Task::Body(body)) => Some(body),
            Ok(Task::Batch(line)) => line.get_mut("body").and_then(Value::as_object_mut),
            _ => None,
        };
        if let Some(body) = body {
            body.retain(|name, _| !LIMIT_FIELDS.contains(&name.as_str()));
        }
    }
}

/// Whether the `body` has a value other than null for the field.
pub fn sets(body: &Rest, field: &str) -> bool {
    body.get(field).is_some_and(|value| !value.is_null())
}

pub fn sets_limit(body: &Rest) -> bool {
    LIMIT_FIELDS.iter().any(|field| sets(body, field))
}

/// Whether the `body` asks for structured output of its own.
pub fn sets_form(body: &Rest) -> bool {
    let kind = body.get("response_format").and_then(|format| format["type"].as_str());
    sets(body, "structured_outputs") || kind.is_some_and(|kind| kind != "text")
}

/// A JSON value as a table cell.
pub fn as_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => other.to_string(),
    }
}

/// Text with column names as placeholders.
#[derive(Clone)]
pub struct PromptTemplate {
    placeholders: Vec<Placeholder>,
    /// The text after the last placeholder.
    end: String,
}

#[derive(Clone)]
struct Placeholder {
    text_before: String,
    column: String,
}

impl PromptTemplate {
    pub fn column(name: &str) -> Self {
        let only = Placeholder { text_before: String::new(), column: name.into() };
        Self { placeholders: vec![only], end: String::new() }
    }

    /// Braces that hold quotes, braces or nothing are text, so JSON needs no escapes. `{{name}}` is `{name}`.
    pub fn parse(template: &str) -> Result<Self> {
        let braces = Regex::new(r#"\{(\{[^{}"\n]+\})\}|\{([^{}"\n]*[^{}"\s][^{}"\n]*)\}"#)
            .expect("a valid pattern");
        let (mut placeholders, mut text, mut done) = (Vec::new(), String::new(), 0);
        for found in braces.captures_iter(template) {
            text += &template[done..found.get_match().start()];
            done = found.get_match().end();
            match found.get(2) {
                Some(name) => {
                    let text_before = std::mem::take(&mut text);
                    placeholders.push(Placeholder { text_before, column: name.as_str().into() });
                }
                None => text += &found[1],
            }
        }
        if placeholders.is_empty() {
            let message =
                "--prompt-template names no column: write one in single braces, such as {text}";
            return Err(InferenceError::invalid("prompt_template", message));
        }
        Ok(Self { placeholders, end: text + &template[done..] })
    }

    pub fn columns(&self) -> impl Iterator<Item = &str> {
        self.placeholders.iter().map(|placeholder| placeholder.column.as_str())
    }

    /// The Prompt for these `cells`, each of which goes through `prepare` first.
    pub fn fill(&self, cells: &Cells, prepare: fn(&str) -> String) -> Result<String> {
        let (mut prompt, mut is_blank) = (String::new(), true);
        for Placeholder { text_before, column } in &self.placeholders {
            let known = || Vec::from_iter(cells.0.iter().map(|(name, _)| name.as_str()));
            let cell = cells.find(column).ok_or_else(|| no_column(column, &known()))?.text();
            is_blank &= cell.trim().is_empty();
            prompt += text_before;
            prompt += &prepare(cell);
        }
        if is_blank {
            let message =
                format!("{} is empty in this row", Vec::from_iter(self.columns()).join(", "));
            return Err(InferenceError::invalid("prompt", message));
        }
        Ok(prompt + &self.end)
    }
}

pub fn no_prompts(path: &Path) -> InferenceError {
    InferenceError::invalid("input", format!("{} has no Prompts", path.display()))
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
