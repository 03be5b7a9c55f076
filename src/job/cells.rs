//! A row's data, kept exactly as the input has it.

use std::collections::{HashMap, HashSet};
use std::sync::LazyLock;

use regex::{Captures, Regex};
use serde::{Serialize, Serializer};
use serde_json::Value;
use serde_json::value::RawValue;
use vllm_inferencer::Result;

use crate::api::json::Rest;

#[derive(Serialize)]
#[serde(untagged)]
pub enum Cell {
    Text(String),
    /// Any other JSON value, on one line. A `Value` would round its numbers to doubles.
    Json(Box<RawValue>),
}

impl Cell {
    /// The text for a Prompt or a table. Null is empty.
    pub fn text(&self) -> &str {
        match self {
            Self::Text(text) => text,
            Self::Json(json) if json.get() == "null" => "",
            Self::Json(json) => json.get(),
        }
    }
}

/// Cells with their columns' names, in the input's order.
#[derive(Default)]
pub struct Cells(pub Vec<(String, Cell)>);

impl Cells {
    /// The members of the object in `json`, which has been parsed into `fields`.
    pub fn of_object(json: &str, fields: &Rest) -> Result<Self> {
        let typed: HashMap<String, &RawValue> = serde_json::from_str(json)?;
        let cell = |(name, value): (&String, &Value)| {
            let cell = match value {
                Value::String(text) => Cell::Text(text.clone()),
                _ => Cell::Json(compact(typed.get(name).copied().unwrap_or(RawValue::NULL))?),
            };
            Ok((name.clone(), cell))
        };
        fields.iter().map(cell).collect::<Result<_>>().map(Self)
    }

    /// The cell with exactly this name, or else with this name in another letter case.
    pub fn find(&self, name: &str) -> Option<&Cell> {
        let exact = self.0.iter().find(|(known, _)| known == name);
        let found = exact.or_else(|| self.0.iter().find(|(known, _)| is_same(known, name)));
        found.map(|(_, cell)| cell)
    }

    /// The text under each of the `columns`, which is empty where there is no cell.
    pub fn texts(&self, columns: &[String]) -> Vec<String> {
        let texts: HashMap<_, _> = self.0.iter().map(|(name, cell)| (name, cell.text())).collect();
        columns.iter().map(|name| texts.get(name).copied().unwrap_or_default().into()).collect()
    }
}

impl Serialize for Cells {
    fn serialize<S: Serializer>(&self, serializer: S) -> Result<S::Ok, S::Error> {
        serializer.collect_map(self.0.iter().map(|(name, cell)| (name, cell)))
    }
}

/// Drops the whitespace between values and the needless escapes in strings. Numbers stay as typed.
fn compact(json: &RawValue) -> Result<Box<RawValue>> {
    static STRING_OR_SPACE: LazyLock<Regex> =
        LazyLock::new(|| Regex::new(r#""(?:[^"\\]|\\.)*"|[ \t\r\n]+"#).expect("a valid pattern"));
    let compacted = STRING_OR_SPACE.replace_all(json.get(), |found: &Captures| {
        match serde_json::from_str::<Value>(&found[0]) {
            Ok(string) => string.to_string(),
            Err(_) => found[0].trim().to_owned(),
        }
    });
    Ok(RawValue::from_string(compacted.into())?)
}

/// Whether two columns' names differ only in case and in spaces around them.
pub fn is_same(one: &str, other: &str) -> bool {
    one.trim().to_lowercase() == other.trim().to_lowercase()
}

/// Gives columns distinct names, in time linear in their number.
#[derive(Default)]
pub struct ColumnNames {
    taken: HashSet<String>,
    /// The last suffix tried for each repeated name.
    numbers: HashMap<String, usize>,
}

impl ColumnNames {
    /// Takes `wanted`, or if that name is taken, the first free one of `wanted_2`, `wanted_3` and so on.
    pub fn take(&mut self, wanted: &str) -> String {
        let mut name = wanted.to_owned();
        while !self.taken.insert(name.clone()) {
            let number = self.numbers.entry(wanted.to_owned()).or_insert(1);
            *number += 1;
            name = format!("{wanted}_{number}");
        }
        name
    }
}
