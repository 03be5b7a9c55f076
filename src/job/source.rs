//! The rows of `--input`, in any format.

use std::cell::Cell;
use std::fmt;
use std::io::BufReader;

use serde::Deserializer;
use serde::de::{Error, SeqAccess, Visitor};
use serde_json::value::RawValue;
use vllm_inferencer::{InferenceError, Result};

use super::bounded::Bounded;
use super::cells::Cells;
use super::disguise::TableSigns;
use super::reading::{Reading, opens_json};
use super::row::{Row, Task};
use super::table;
use crate::api::json;
use crate::cli::input::{TextFile, invalid};
use crate::cli::job_flags::Format;

type Visit<'a> = &'a mut dyn FnMut(Row) -> Result<()>;

/// Gives `visit` each row of the `file` that is not blank and is in the shard. Returns a table's separator.
pub fn read(reading: &Reading, file: TextFile, visit: Visit) -> Result<Option<u8>> {
    let mut index = 0;
    read_every_shard(reading, file, &mut |mut row| {
        index += 1;
        if reading.shard.is_some_and(|shard| (index - 1) % shard.count != shard.index) {
            return Ok(());
        }
        // The decoder puts this character in place of bytes that the encoding lacks.
        if let Some(encoding) = reading.encoding
            && row.cells.0.iter().any(|(_, cell)| cell.text().contains(char::REPLACEMENT_CHARACTER))
        {
            let message = format!("this row is not {}: name another --encoding", encoding.name());
            row.task = Err(InferenceError::invalid("input", message));
        }
        visit(row)
    })
}

pub fn read_every_shard(reading: &Reading, file: TextFile, visit: Visit) -> Result<Option<u8>> {
    match reading.format {
        Format::Csv => table::read(reading, file.into_utf8(), visit).map(Some),
        _ if reading.is_array => read_array(reading, file, visit).map(|()| None),
        _ => read_lines(reading, file, visit).map(|()| None),
    }
}

fn read_lines(reading: &Reading, mut file: TextFile, visit: Visit) -> Result<()> {
    let mut signs = TableSigns::default();
    while let Some(line) = file.next_line()? {
        let mixed = |problem| {
            let message = format!("this line {problem}: mend the file, or set --input-format");
            Err(InferenceError::invalid("input", message))
        };
        let row = match (line.text, reading.format) {
            (Ok(text), _) if text.trim().is_empty() => continue,
            (Ok(text), Format::Text) if reading.is_guess && opens_json(&text) => {
                mixed("is JSON, but the first was plain text")
            }
            (Ok(text), Format::Text) => {
                if reading.is_guess && signs.add(&text) {
                    reading.doubt(
                        "the lines look like a table or a JSON array, and not like one Prompt each",
                        "set --input-format to csv, json or text, or name the Prompts' column with \
                         --prompt-column",
                    )?;
                }
                Ok(filled(reading, Row::of_text(line.number, text)))
            }
            (Ok(text), _) if opens_json(&text) => object(reading, line.number, &text),
            (Ok(_), _) => mixed("is not a JSON object, of which each line must hold one"),
            (Err(error), _) => Err(error),
        };
        visit(row.unwrap_or_else(|error| Row::failed(line.number, error)))?;
    }
    Ok(())
}

/// Reads an item at a time, so that the array's size does not matter.
fn read_array(reading: &Reading, file: TextFile, visit: Visit) -> Result<()> {
    /// Calls a function with each item's number and JSON, until the function returns false.
    struct Items<'a>(&'a mut dyn FnMut(usize, &str) -> bool);

    impl<'de> Visitor<'de> for Items<'_> {
        type Value = ();

        fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
            f.write_str("an array")
        }

        fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
            let mut number = 1;
            while let Some(item) = items.next_element::<Box<RawValue>>()? {
                if !self.0(number, item.get()) {
                    return Err(A::Error::custom("stopped"));
                }
                number += 1;
            }
            Ok(())
        }
    }

    let (taken, mut visited) = (Cell::new(0), Ok(()));
    let mut each = |number, item: &str| {
        taken.set(0);
        let row = match item.as_bytes().first() {
            Some(b'{') => object(reading, number, item),
            Some(b'"') => serde_json::from_str(item)
                .map(|text| filled(reading, Row::of_text(number, text)))
                .map_err(InferenceError::from),
            _ => Err(InferenceError::invalid("input", "this item is neither an object nor a text")),
        };
        visited = visit(row.unwrap_or_else(|error| Row::failed(number, error)));
        visited.is_ok()
    };
    let bytes = BufReader::new(Bounded { source: file.into_utf8(), taken: &taken });
    let mut parser = serde_json::Deserializer::from_reader(bytes);
    let parsed = parser.deserialize_seq(Items(&mut each)).and_then(|()| parser.end());
    visited?;
    parsed.map_err(|error| {
        invalid(&reading.path, format!("not one JSON array ({error}): fix the file"))
    })
}

fn object(reading: &Reading, line: usize, text: &str) -> Result<Row> {
    let fields = json::object(text.as_bytes())?;
    let cells = Cells::of_object(text, &fields)?;
    let task =
        if reading.format == Format::Batch { Task::Batch(fields) } else { Task::Body(fields) };
    Ok(filled(reading, Row { line, cells, task: Ok(task) }))
}

/// The row with the template's Prompt, if there is a template.
fn filled(reading: &Reading, row: Row) -> Row {
    match &reading.template {
        Some(template) => {
            Row { task: template.fill(&row.cells, str::to_owned).map(Task::Made), ..row }
        }
        None => row,
    }
}
