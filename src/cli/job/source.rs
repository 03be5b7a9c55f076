//! Which kind of file `--input` is, and its rows.

use std::cell::Cell;
use std::fmt;
use std::io::BufReader;
use std::ops::ControlFlow;
use std::path::{Path, PathBuf};
use std::sync::Once;

use serde::Deserializer;
use serde::de::{SeqAccess, Visitor};
use serde_json::Value;
use vllm_inferencer::{InferenceError, Result};

use super::bounded::Bounded;
use super::header::SEPARATORS;
use super::row::{PromptTemplate, Row, Task, is_same};
use super::table;
use crate::api::json::{self, Rest};
use crate::cli::input::{TextFile, invalid};

#[derive(Clone, Copy, Debug, PartialEq, clap::ValueEnum)]
pub enum Format {
    /// A table with a header, whatever its separator
    #[value(alias = "tsv")]
    Csv,
    /// JSON Lines, or one JSON array
    #[value(alias = "jsonl")]
    Json,
    /// An OpenAI batch file
    Batch,
    /// A Prompt a line
    Text,
}

/// Extensions of files that are no text.
pub const WORKBOOKS: [&str; 7] = ["xlsx", "xlsm", "xls", "ods", "numbers", "parquet", "gz"];

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|one| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(one)))
}

/// How to read a file.
#[derive(Clone)]
pub struct Source {
    path: PathBuf,
    pub format: Format,
    /// Whether only its first line has said so.
    is_guess: bool,
    is_array: bool,
    template: Option<PromptTemplate>,
}

type Visit<'a> = &'a mut dyn FnMut(Row) -> ControlFlow<()>;

impl Source {
    /// Unless the format is `given`, the name of the file settles it, or else its `opening`.
    pub fn detect(
        path: &Path,
        opening: &str,
        given: Option<Format>,
        template: Option<PromptTemplate>,
    ) -> Result<Self> {
        let is_binary = opening.contains(['\0', char::REPLACEMENT_CHARACTER])
            && has_extension(path, &WORKBOOKS);
        if is_binary || opening.starts_with("PK\u{3}\u{4}") {
            return Err(invalid(path, "this is no text file: save it as CSV UTF-8, or unpack it"));
        }
        let is_named_a_table = has_extension(path, &["csv", "tsv", "tab"]);
        let is_plain = || opens_json(opening) || is_bare_sentences(opening);
        let by_name = match is_named_a_table && (template.is_some() || !is_plain()) {
            true => Some(Format::Csv),
            false => has_extension(path, &["jsonl", "ndjson", "json"]).then_some(Format::Json),
        };
        let known = given.or(by_name);
        let first = opening.lines().next().unwrap_or_default();
        let has_prompt_column = SEPARATORS.into_iter().any(|separator| {
            let mut names = first.split(char::from(separator));
            names.clone().count() > 1
                && !names.clone().any(|name| name.starts_with(' '))
                && names.any(|name| is_same(name.trim_matches('"'), "prompt"))
        });
        let mut format = known.unwrap_or(match () {
            () if opens_json(opening) => Format::Json,
            () if template.is_some() || has_prompt_column => Format::Csv,
            () => Format::Text,
        });
        if format == Format::Json && template.is_none() && opens_batch(opening) {
            format = Format::Batch;
        }
        let is_header = first.split(SEPARATORS.map(char::from)).any(|name| is_same(name, "prompt"));
        if known.is_none()
            && format == Format::Text
            && (is_named_a_table || is_header || first.trim() == "[")
        {
            warn_of_table(path);
        }
        let is_array = matches!(format, Format::Json | Format::Batch) && opening.starts_with('[');
        Ok(Self { path: path.into(), format, is_guess: known.is_none(), is_array, template })
    }

    /// Gives `visit` each row of the `file` that is not blank. Returns a table's separator.
    pub fn read(&self, file: TextFile, visit: Visit) -> Result<Option<u8>> {
        if self.format == Format::Csv {
            let template =
                self.template.clone().unwrap_or_else(|| PromptTemplate::column("prompt"));
            return table::read(&self.path, file.into_utf8(), &template, visit).map(Some);
        }
        (if self.is_array { self.read_array(file, visit) } else { self.read_lines(file, visit) })
            .map(|()| None)
    }

    fn read_lines(&self, mut file: TextFile, visit: Visit) -> Result<()> {
        let mut last_shape = None;
        while let Some(line) = file.next_line()? {
            let mixed = |problem| {
                let message = format!("this line {problem}: mend the file, or set --input-format");
                Err(InferenceError::invalid("input", message))
            };
            let row = match (line.text, self.format) {
                (Ok(text), _) if text.trim().is_empty() => continue,
                (Ok(text), Format::Text) if self.is_guess && opens_json(&text) => {
                    mixed("is JSON, but the first was plain text")
                }
                (Ok(text), Format::Text) => {
                    let shape = SEPARATORS.map(|separator| count_of(separator, &text));
                    if self.is_guess
                        && last_shape.replace(shape).is_some_and(|last| is_table(last, shape))
                    {
                        warn_of_table(&self.path);
                    }
                    Ok(self.filled(Row::of_text(line.number, text)))
                }
                (Ok(text), _) if opens_json(&text) => {
                    json::object(text.as_bytes()).map(|fields| self.object(line.number, fields))
                }
                (Ok(_), _) => mixed("is not a JSON object, of which each line must hold one"),
                (Err(error), _) => Err(error),
            };
            if visit(row.unwrap_or_else(|error| Row::failed(line.number, error))).is_break() {
                break;
            }
        }
        Ok(())
    }

    /// An item at a time, so that its size does not matter.
    fn read_array(&self, file: TextFile, visit: Visit) -> Result<()> {
        struct Items<'a>(&'a mut dyn FnMut(usize, Value) -> ControlFlow<()>);

        impl<'de> Visitor<'de> for Items<'_> {
            type Value = ();

            fn expecting(&self, f: &mut fmt::Formatter) -> fmt::Result {
                f.write_str("an array")
            }

            fn visit_seq<A: SeqAccess<'de>>(self, mut items: A) -> Result<(), A::Error> {
                let mut number = 1;
                while let Some(item) = items.next_element()?
                    && self.0(number, item).is_continue()
                {
                    number += 1;
                }
                Ok(())
            }
        }

        let taken = Cell::new(0);
        let mut each = |number, item| {
            taken.set(0);
            visit(match item {
                Value::Object(fields) => self.object(number, fields),
                Value::String(text) => self.filled(Row::of_text(number, text)),
                _ => Row::failed(
                    number,
                    InferenceError::invalid("input", "this item is neither an object nor a text"),
                ),
            })
        };
        let mut parser = serde_json::Deserializer::from_reader(BufReader::new(Bounded::new(
            file.into_utf8(),
            &taken,
        )));
        let outcome = parser.deserialize_seq(Items(&mut each)).and_then(|()| parser.end());
        outcome
            .map_err(|error| invalid(&self.path, format!("not one JSON array ({error}): mend it")))
    }

    fn object(&self, line: usize, fields: Rest) -> Row {
        self.filled(Row {
            line,
            fields,
            task: Ok(if self.format == Format::Batch { Task::Batch } else { Task::Body }),
        })
    }

    fn filled(&self, row: Row) -> Row {
        match &self.template {
            Some(template) => Row { task: template.fill(&row.fields).map(Task::Made), ..row },
            None => row,
        }
    }
}

/// Whether `text` starts as a JSON object does, or an array of them.
fn opens_json(text: &str) -> bool {
    let opening: String = text.chars().filter(|c| !c.is_whitespace()).take(3).collect();
    ["{\"", "{}", "[{\""].iter().any(|json| opening.starts_with(json))
}

fn opens_batch(opening: &str) -> bool {
    let mut objects =
        serde_json::Deserializer::from_str(opening.trim_start_matches('[')).into_iter::<Rest>();
    objects
        .next()
        .and_then(Result::ok)
        .is_some_and(|first| first.contains_key("custom_id") && first.contains_key("body"))
}

/// Whether nothing in `text` is like a header, a quoted cell or a separator.
fn is_bare_sentences(text: &str) -> bool {
    let is_bare = |line: &str| {
        let mut cells = line.split(SEPARATORS.map(char::from));
        !line.starts_with('"')
            && !cells.any(|cell| is_same(cell, "prompt"))
            && SEPARATORS.iter().all(|&one| count_of(one, line) == 0)
    };
    text.lines().next().is_some_and(|first| first.trim().contains(' ')) && text.lines().all(is_bare)
}

fn warn_of_table(path: &Path) {
    static WARNED: Once = Once::new();
    WARNED.call_once(|| {
        tracing::warn!(
            "{} looks like a table or a list, but each whole line is a Prompt: name a column with --prompt-column, \
             or say what it is with --input-format",
            path.display()
        );
    });
}

/// Prose has a space after its commas.
fn count_of(separator: u8, line: &str) -> usize {
    line.trim().as_bytes().windows(2).filter(|pair| pair[0] == separator && pair[1] != b' ').count()
}

fn is_table(one: [usize; 4], other: [usize; 4]) -> bool {
    one.into_iter().zip(other).any(|(one, other)| one > 0 && other >= one)
}
