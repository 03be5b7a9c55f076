//! How a job's rows are written: as JSON Lines, as OpenAI's output lines, or as a table.

use std::io::{self, BufRead};
use std::path::Path;

use serde::Serialize;
use serde_json::{Value, json};
use vllm_inferencer::{Question, Result};

use super::cells::{Cell, Cells};
use super::deciding;
use super::outcome::{Answered, Recorded};
use super::reading::{TABLES, has_extension};
use super::row::Task;
use super::sheet::Sheet;
use super::typed::Kind;
use crate::api::json::{self, Rest};
use crate::cli::job_flags::Format;

#[derive(Clone)]
pub enum Layout {
    Lines,
    Batch,
    Table(Sheet),
}

/// Whether an output of this name is a table.
pub fn is_table(output: &Path) -> bool {
    has_extension(output, &TABLES) || Kind::of_name(output).is_some()
}

/// Reads one record, byte for byte.
pub fn read_record(output: &mut impl BufRead, is_table: bool) -> io::Result<String> {
    let (mut record, mut quotes) = (String::new(), 0);
    loop {
        let start = record.len();
        if output.read_line(&mut record)? == 0 {
            return Err(io::Error::other("the output has fewer rows than its journal says"));
        }
        quotes += record[start..].matches('"').count();
        // An odd number of quotes leaves a table's cell open.
        if quotes % 2 == 0 || !is_table {
            return Ok(record);
        }
    }
}

impl Layout {
    pub fn of_json(format: Format) -> Self {
        if format == Format::Batch { Self::Batch } else { Self::Lines }
    }

    /// What comes before the first row.
    pub fn opening(&self) -> Result<String> {
        if let Self::Table(sheet) = self { sheet.header() } else { Ok(String::new()) }
    }

    /// A row's record, with its line ending.
    pub fn record(&self, answered: Answered) -> Result<String> {
        match self {
            Self::Table(sheet) => sheet.record(answered),
            Self::Lines => Ok(plain_record(answered)? + "\n"),
            Self::Batch => Ok(format!("{}\n", batch_record(answered))),
        }
    }

    /// Counts the cells in `records` whose formula is escaped with an apostrophe.
    pub fn guarded_cells(&self, records: &str) -> usize {
        if let Self::Table(sheet) = self { sheet.guarded_cells(records) } else { 0 }
    }

    /// Reads back what [`opening`](Self::opening) gave.
    pub fn read_opening(&self, output: &mut impl BufRead) -> io::Result<String> {
        if let Self::Table(_) = self { self.read_record(output) } else { Ok(String::new()) }
    }

    /// Reads back what [`record`](Self::record) gave, byte for byte.
    pub fn read_record(&self, output: &mut impl BufRead) -> io::Result<String> {
        read_record(output, matches!(self, Self::Table(_)))
    }

    /// The answer in a `record`, unless its row failed.
    pub fn recorded(&self, record: &str, questions: Option<&[Question]>) -> Option<Recorded> {
        if let Self::Table(sheet) = self {
            return sheet.recorded(record, questions);
        }
        let line: Value =
            serde_json::from_str(record).ok().filter(|line: &Value| line["error"].is_null())?;
        let Some(questions) = questions else {
            let body = &line["response"]["body"];
            let (choice, classified) = (&body["choices"][0], &body["data"][0]);
            let places = [
                &line["label"],
                &line["completion"],
                &classified["label"],
                &choice["text"],
                &choice["message"]["content"],
            ];
            let text = places.into_iter().find_map(Value::as_str)?;
            return Some(Recorded::Text(text.into()));
        };
        let each = questions
            .iter()
            .map(|question| deciding::probabilities(&line["answers"][&question.name]));
        each.collect::<Option<_>>().map(Recorded::Probabilities)
    }

    /// Whether a `record` is a failed row's. `has_form` says that the row asked for structured output: under
    /// a version 1 journal, a JSON line with such an answer got no error if the answer was cut.
    pub fn is_failure(&self, record: &str, has_form: bool) -> Result<bool> {
        if let Self::Table(sheet) = self {
            return Ok(sheet.is_failure(record));
        }
        let line: Value = serde_json::from_str(record)?;
        let response = &line["response"];
        let endings = [&line["finish_reason"], &response["body"]["choices"][0]["finish_reason"]];
        Ok(!line["error"].is_null()
            || response.is_object() && response["status_code"] != 200
            || has_form && endings.iter().any(|&ending| ending == "length"))
    }
}

#[derive(Serialize)]
struct PlainRecord<'a> {
    line: usize,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<&'a Cell>,
    #[serde(skip_serializing_if = "Option::is_none")]
    row: Option<&'a Cells>,
    #[serde(flatten)]
    answer: Rest,
}

fn plain_record(Answered { row, outcome, error }: Answered) -> Result<String> {
    let mut answer = outcome.map(|outcome| outcome.fields).unwrap_or_default();
    answer.extend(error.as_ref().map(json::fields_of).transpose()?.into_iter().flatten());
    let shows_cells = matches!(row.task, Ok(Task::Made(_)) | Err(_)) && !row.cells.0.is_empty();
    let (id, cells) = (row.cells.find("id"), shows_cells.then_some(&row.cells));
    Ok(serde_json::to_string(&PlainRecord { line: row.line, id, row: cells, answer })?)
}

fn batch_record(Answered { row, outcome, error }: Answered) -> Value {
    let respond = |status: u16, body| json!({"status_code": status, "request_id": row.line.to_string(), "body": body});
    let custom_id = row.cells.find("custom_id").filter(|id| matches!(id, Cell::Text(_)));
    let (response, error) = match (outcome, error) {
        (None, Some(error)) if custom_id.is_some() => {
            (Some(respond(error.status.as_u16(), json!(error))), None)
        }
        (outcome, error) => (outcome.map(|outcome| respond(200, outcome.fields.into())), error),
    };
    let error =
        error.map(|error| json!({"code": error.failure().code, "message": error.message()}));
    json!({"id": format!("batch_req_{}", row.line), "custom_id": custom_id, "response": response, "error": error})
}
