//! How a job's rows are written: as JSON Lines, as OpenAI's output lines, or as a table.

use std::borrow::Cow;

use csv::{QuoteStyle, WriterBuilder};
use serde_json::{Value, json};
use vllm_inferencer::{InferenceError, Result};

use super::header::MOST_COLUMNS;
use super::outcome::Outcome;
use super::row::{Row, Task, as_text, free_name};
use super::survey::Survey;
use crate::api::error::ApiError;
use crate::api::json::{self, Rest};

pub enum Layout {
    Lines,
    Batch,
    Table(Table),
}

pub struct Table {
    separator: u8,
    has_mark: bool,
    inputs: Vec<String>,
    /// Of the schema.
    properties: Vec<String>,
    labels: Vec<String>,
}

impl Layout {
    /// What comes before the first row.
    pub fn opening(&self) -> Result<String> {
        let Self::Table(table @ Table { inputs, properties, labels, .. }) = self else {
            return Ok(String::new());
        };
        let mut names = inputs.clone();
        let shares = labels.iter().map(|label| format!("p({label})"));
        // Ours keep their names before a property does.
        let [answer, error] = ["answer", "error"].map(|name| free_name(name, inputs));
        names.extend([error.clone(), answer]);
        for name in properties.iter().cloned().chain(shares) {
            names.push(free_name(&name, &names));
        }
        names[inputs.len()..].rotate_left(1);
        Ok(format!("{}{}", if table.has_mark { "\u{feff}" } else { "" }, table.line(names)?))
    }

    pub fn line(&self, row: Row, outcome: Result<Outcome, ApiError>) -> Result<String> {
        let record = match self {
            Self::Table(table) => return table.row(&row, outcome),
            Self::Lines => plain_record(row, outcome)?,
            Self::Batch => batch_record(&row, outcome),
        };
        Ok(format!("{record}\n"))
    }
}

fn plain_record(row: Row, outcome: Result<Outcome, ApiError>) -> Result<Value> {
    let mut record = Rest::from_iter([("line".into(), row.line.into())]);
    record.extend(row.id().map(|id| ("id".into(), id.clone())));
    if matches!(row.task, Ok(Task::Made(_)) | Err(_)) && !row.fields.is_empty() {
        record.insert("row".into(), row.fields.into());
    }
    record.extend(
        outcome.map_or_else(|error| json::fields_of(&error), |outcome| Ok(outcome.fields))?,
    );
    Ok(record.into())
}

fn batch_record(row: &Row, outcome: Result<Outcome, ApiError>) -> Value {
    let respond = |status: u16, body| json!({"status_code": status, "request_id": row.line.to_string(), "body": body});
    let custom_id = row.fields.get("custom_id").filter(|id| id.is_string());
    let (response, error) = match outcome {
        Ok(outcome) => (respond(200, outcome.fields.into()), Value::Null),
        Err(error) if custom_id.is_some() => {
            (respond(error.status.as_u16(), json!(error)), Value::Null)
        }
        Err(error) => {
            (Value::Null, json!({"code": error.failure().code, "message": error.message()}))
        }
    };
    json!({"id": format!("batch_req_{}", row.line), "custom_id": custom_id, "response": response, "error": error})
}

impl Table {
    /// Unless it is to have tabs, it is saved as the input was.
    pub fn new(
        survey: &Survey,
        has_tabs: bool,
        schema: Option<&Value>,
        labels: &[String],
    ) -> Result<Self> {
        if survey.columns.len() > MOST_COLUMNS {
            let message = format!(
                "the rows have over {MOST_COLUMNS} different fields: write JSON Lines instead"
            );
            return Err(InferenceError::invalid("output", message));
        }
        let properties = schema.and_then(|schema| {
            // Pydantic puts a recursive model behind a reference.
            let referred =
                schema["$ref"].as_str().and_then(|place| schema.pointer(place.strip_prefix('#')?));
            referred.unwrap_or(schema)["properties"].as_object()
        });
        let mut distinct = Vec::new();
        labels
            .iter()
            .for_each(|label| distinct.extend((!distinct.contains(label)).then(|| label.clone())));
        Ok(Self {
            separator: if has_tabs {
                b'\t'
            } else {
                survey.separator.filter(|&own| own != b'\t').unwrap_or(b',')
            },
            has_mark: survey.has_mark,
            inputs: survey.columns.clone(),
            properties: properties.into_iter().flatten().map(|(name, _)| name.clone()).collect(),
            labels: distinct,
        })
    }

    fn row(&self, row: &Row, outcome: Result<Outcome, ApiError>) -> Result<String> {
        let (outcome, error) = match outcome {
            Ok(outcome) if outcome.is_cut => {
                (outcome, "the answer was cut: raise --max-tokens or drop --stop".into())
            }
            Ok(outcome) => (outcome, String::new()),
            Err(error) => (Outcome::default(), error.message().to_owned()),
        };
        let object = if self.properties.is_empty() {
            Rest::new()
        } else {
            serde_json::from_str(&outcome.answer).unwrap_or_default()
        };
        let shares = outcome
            .fields
            .get("probabilities")
            .and_then(Value::as_object)
            .cloned()
            .unwrap_or_default();
        let cells = |names: &[String], fields: &Rest| {
            Vec::from_iter(
                names.iter().map(|name| fields.get(name).map(as_text).unwrap_or_default()),
            )
        };
        let (inputs, properties) =
            (cells(&self.inputs, &row.fields), cells(&self.properties, &object));
        self.line(
            [inputs, vec![outcome.answer], properties, cells(&self.labels, &shares), vec![error]]
                .concat(),
        )
    }

    fn line(&self, cells: Vec<String>) -> Result<String> {
        let mut line = Vec::new();
        let cells: Vec<_> = cells.iter().map(|cell| as_plain_text(cell)).collect();
        // A spreadsheet that expects another separator would start a cell after it.
        let is_safe = !cells.iter().any(|cell| cell.contains([',', ';', '\t']));
        let quotes = if is_safe { QuoteStyle::Necessary } else { QuoteStyle::NonNumeric };
        let mut writer = WriterBuilder::new()
            .delimiter(self.separator)
            .quote_style(quotes)
            .from_writer(&mut line);
        writer
            .write_record(cells.iter().map(|cell| cell.as_bytes()))
            .map_err(std::io::Error::from)?;
        drop(writer);
        Ok(String::from_utf8_lossy(&line).into())
    }
}

/// An apostrophe keeps a spreadsheet from running a cell as a formula. A number needs none.
fn as_plain_text(cell: &str) -> Cow<'_, str> {
    let start = cell.trim_start();
    let is_number = start.replacen(',', ".", 1).parse::<f64>().is_ok_and(f64::is_finite);
    match start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠']) && !is_number {
        true => format!("'{cell}").into(),
        false => cell.into(),
    }
}
