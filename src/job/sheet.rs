//! An output that is a table: its columns, and cells that are safe to open in a spreadsheet.

use std::collections::HashSet;

use csv::{QuoteStyle, StringRecord, WriterBuilder};
use serde_json::Value;
use vllm_inferencer::{EncoderEngine, InferenceError, ProblemType, Question, Result};

use super::cells::{Cells, ColumnNames};
use super::header::{self, MOST_COLUMNS};
use super::outcome::{Answered, Recorded};
use super::row::as_text;
use super::survey::Survey;
use super::typed::Holds;
use super::{deciding, staging};
use crate::cli::job_flags::Quotes;

#[derive(Clone)]
pub struct Sheet {
    separator: u8,
    has_bom: bool,
    inputs: Vec<String>,
    /// The JSON schema's top-level properties.
    properties: Vec<String>,
    labels: Vec<String>,
    /// The name of the answer's column, and what goes before a label in the name of its column.
    headings: [&'static str; 2],
    /// The questions' columns, which replace the answer's.
    decided: Vec<(String, Holds)>,
    /// Whether the table is only [staged](staging) for another kind of file. Its first column is then the row's line.
    is_staged: bool,
}

impl Sheet {
    /// Without `has_tabs`, the separator is the input's, or a comma if the input has tabs or is not a table.
    pub fn new(
        survey: &Survey,
        has_bom: bool,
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
                schema["$ref"].as_str().and_then(|uri| schema.pointer(uri.strip_prefix('#')?));
            referred.unwrap_or(schema)["properties"].as_object()
        });
        let input_separator = survey.separator.filter(|&own| own != b'\t');
        Ok(Self {
            separator: if has_tabs { b'\t' } else { input_separator.unwrap_or(b',') },
            has_bom,
            inputs: survey.columns.clone(),
            properties: properties.into_iter().flatten().map(|(name, _)| name.clone()).collect(),
            labels: distinct(labels),
            headings: ["answer", "p"],
            decided: Vec::new(),
            is_staged: false,
        })
    }

    pub fn ask(&mut self, questions: &[Question]) {
        self.decided = questions.iter().flat_map(deciding::columns).collect();
    }

    pub fn stage(&mut self) {
        (self.separator, self.has_bom, self.is_staged) = (b',', false, true);
    }

    /// Makes the columns those of a `classifier`.
    pub fn classify_with(&mut self, classifier: &EncoderEngine) {
        let is_regression = classifier.problem_type() == ProblemType::Regression;
        (self.labels, self.headings) =
            (distinct(classifier.labels()), ["label", if is_regression { "score" } else { "p" }]);
    }

    pub fn columns(&self) -> Vec<(String, Holds)> {
        let mut unique = ColumnNames::default();
        let mut take = |name: &str, holds| (unique.take(name), holds);
        let mut all = Vec::from_iter(self.inputs.iter().map(|name| take(name, Holds::Input)));
        // Reserved first, so that a property of the same name gets the suffix.
        let [answer, number] = self.headings;
        all.extend(self.decided.is_empty().then(|| take(answer, Holds::Text)));
        let error = take("error", Holds::Text);
        all.extend(self.decided.iter().map(|(name, holds)| take(name, *holds)));
        all.extend(self.properties.iter().map(|name| take(name, Holds::Text)));
        all.extend(
            self.labels.iter().map(|label| take(&format!("{number}({label})"), Holds::Number)),
        );
        all.push(error);
        all
    }

    pub fn header(&self) -> Result<String> {
        let heading = |(name, holds): (String, Holds)| match self.is_staged {
            true => staging::heading(&name, holds),
            false => name,
        };
        let line = self.is_staged.then(|| "line".into());
        let names = line.into_iter().chain(self.columns().into_iter().map(heading)).collect();
        Ok(format!("{}{}", if self.has_bom { "\u{feff}" } else { "" }, self.line(names)?))
    }

    /// Drops the last input columns that an already written `header` lacks. Returns whether there were any.
    pub fn fit_to(&mut self, header: &str) -> bool {
        let width = self.parse(header).next().map_or(0, |names| names.len());
        let inputs = width.saturating_sub(self.properties.len() + self.labels.len() + 2);
        let is_narrower = inputs < self.inputs.len();
        self.inputs.truncate(inputs);
        is_narrower
    }

    pub fn record(&self, Answered { row, outcome, error }: Answered) -> Result<String> {
        let mut outcome = outcome.unwrap_or_default();
        let object = (!self.properties.is_empty()).then(|| serde_json::from_str(&outcome.answer));
        let properties = match object {
            Some(Ok(fields)) => Cells::of_object(&outcome.answer, &fields)?,
            _ => Cells::default(),
        };
        let shares = outcome.fields.get("probabilities").unwrap_or(&Value::Null);
        let mut cells = row.cells.texts(&self.inputs);
        outcome.decided.resize(self.decided.len(), String::new());
        cells.extend(self.decided.is_empty().then_some(outcome.answer));
        cells.extend(outcome.decided);
        cells.extend(properties.texts(&self.properties));
        cells.extend(self.labels.iter().map(|label| as_text(&shares[label])));
        cells.push(error.map(|error| error.message().into()).unwrap_or_default());
        self.line(self.is_staged.then(|| row.line.to_string()).into_iter().chain(cells).collect())
    }

    /// The answer in a `record`, unless its row failed.
    pub fn recorded(&self, record: &str, questions: Option<&[Question]>) -> Option<Recorded> {
        let cells =
            self.parse(record).next().filter(|cells| cells.iter().next_back() == Some(""))?;
        let mut cells = cells.iter().skip(usize::from(self.is_staged) + self.inputs.len());
        let Some(questions) = questions else { return Some(Recorded::Text(cells.next()?.into())) };
        let each = questions.iter().map(|question| {
            let own = Vec::from_iter(cells.by_ref().take(deciding::columns(question).len()));
            let shares = own.get(deciding::LEADING_COLUMNS..)?.get(..question.options.len())?;
            shares.iter().map(|share| share.parse().ok()).collect()
        });
        each.collect::<Option<_>>().map(Recorded::Probabilities)
    }

    /// The last column holds the error.
    pub fn is_failure(&self, record: &str) -> bool {
        self.parse(record).any(|cells| cells.iter().next_back() != Some(""))
    }

    pub fn guarded_cells(&self, records: &str) -> usize {
        let is_guarded =
            |cell: &&str| !self.is_staged && cell.strip_prefix('\'').is_some_and(is_formula);
        self.parse(records).map(|cells| cells.iter().filter(is_guarded).count()).sum()
    }

    fn parse(&self, records: &str) -> impl Iterator<Item = StringRecord> {
        header::reader(records.as_bytes(), self.separator, Quotes::Csv).into_records().flatten()
    }

    fn line(&self, mut cells: Vec<String>) -> Result<String> {
        // An apostrophe makes a spreadsheet show the cell as text.
        cells
            .iter_mut()
            .filter(|cell| !self.is_staged && is_formula(cell))
            .for_each(|cell| cell.insert(0, '\''));
        // A spreadsheet that expects another separator would split an unquoted cell there.
        let is_safe = !cells.iter().any(|cell| cell.contains([',', ';', '\t']));
        let quotes = if is_safe { QuoteStyle::Necessary } else { QuoteStyle::NonNumeric };
        let mut line = Vec::new();
        let mut writer = WriterBuilder::new()
            .delimiter(self.separator)
            .quote_style(quotes)
            .from_writer(&mut line);
        writer.write_record(cells).map_err(std::io::Error::from)?;
        drop(writer);
        Ok(String::from_utf8_lossy(&line).into())
    }
}

fn distinct(labels: &[String]) -> Vec<String> {
    let mut seen = HashSet::new();
    labels.iter().filter(|&label| seen.insert(label)).cloned().collect()
}

/// Whether a spreadsheet would evaluate the `cell`. Plain numbers do not count.
pub fn is_expression(cell: &str) -> bool {
    let start = cell.trim_start();
    start.starts_with(['=', '+', '-', '@', '＝', '＋', '－', '＠'])
        && !start.replacen(',', ".", 1).parse::<f64>().is_ok_and(f64::is_finite)
}

/// Whether the `cell` could call a function, a program or another cell. Each of those has a letter in its name.
pub fn is_formula(cell: &str) -> bool {
    is_expression(cell) && cell.contains(char::is_alphabetic)
}
