//! Which kind of file `--input` is, and how to read it.

use std::fmt::Display;
use std::path::{Path, PathBuf};
use std::sync::Once;

use encoding_rs::Encoding;
use vllm_inferencer::Result;

use super::cells::is_same;
use super::header::SEPARATORS;
use super::row::PromptTemplate;
use crate::api::json::Rest;
use crate::cli::input::{TextFile, invalid};
use crate::cli::job_flags::{Format, JobFlags, Quotes, Shard};

/// Extensions of binary files.
pub const BINARY: [&str; 7] = ["xlsx", "xlsm", "xls", "ods", "numbers", "parquet", "gz"];

pub const TABLES: [&str; 3] = ["csv", "tsv", "tab"];

pub fn has_extension(path: &Path, extensions: &[&str]) -> bool {
    extensions.iter().any(|one| path.extension().is_some_and(|own| own.eq_ignore_ascii_case(one)))
}

#[derive(Clone)]
pub struct Reading {
    pub path: PathBuf,
    pub format: Format,
    /// Whether the format was guessed from the first line, with no flag or known extension.
    pub is_guess: bool,
    pub is_array: bool,
    /// As `--quotes` gives it.
    pub quotes: Option<Quotes>,
    pub template: Option<PromptTemplate>,
    pub shard: Option<Shard>,
    /// As `--encoding` gives it.
    pub encoding: Option<&'static Encoding>,
    /// Whether the text was made from an .xlsx or Parquet file. A row's line is then its record's number.
    pub is_typed: bool,
    /// Whether the job began in a release that accepted ambiguous files. Its reading must not change midway.
    is_settled: bool,
}

impl Reading {
    /// For the CSV that an .xlsx or Parquet file was turned into.
    pub fn of_typed(path: &Path, flags: &JobFlags) -> Result<Self> {
        let table = Self::of_table(path, flags)?;
        Ok(Self { quotes: Some(Quotes::Csv), encoding: None, is_typed: true, ..table })
    }

    fn of_table(path: &Path, flags: &JobFlags) -> Result<Self> {
        let template = match &flags.prompt_template {
            Some(template) => Some(PromptTemplate::parse(template)?),
            None => flags.prompt_column.as_deref().map(PromptTemplate::column),
        };
        Ok(Self {
            path: path.into(),
            format: Format::Csv,
            is_guess: false,
            is_array: false,
            quotes: flags.quotes,
            template,
            shard: flags.shard,
            encoding: flags.encoding(),
            is_typed: false,
            is_settled: false,
        })
    }

    /// The format comes from `--input-format`, or else the file's extension, or else the start of the `text`.
    /// `version_1_format` is how a job with a version 1 journal has been reading this input.
    pub fn detect(
        path: &Path,
        text: &mut TextFile,
        flags: &JobFlags,
        version_1_format: Option<Format>,
    ) -> Result<Self> {
        let table = Self::of_table(path, flags)?;
        let template = &table.template;
        let opening = &text.opening()?;
        let is_binary =
            opening.contains(['\0', char::REPLACEMENT_CHARACTER]) && has_extension(path, &BINARY);
        if is_binary || opening.starts_with("PK\u{3}\u{4}") || opening.starts_with("PAR1\u{15}") {
            return Err(invalid(
                path,
                "this is not a text file: save it as CSV UTF-8 or .xlsx, or unpack it. From a pipe, .xlsx and Parquet need --output",
            ));
        }
        let is_table = has_extension(path, &TABLES)
            && version_1_format.is_none_or(|format| format == Format::Csv);
        let is_json = has_extension(path, &["jsonl", "ndjson", "json"]);
        let known = flags
            .input_format
            .or(is_table.then_some(Format::Csv))
            .or(is_json.then_some(Format::Json));
        let first_line = opening.split(['\r', '\n']).next().unwrap_or_default();
        let mut format = known.unwrap_or(match () {
            () if opens_json(opening) => Format::Json,
            () if template.is_some() => Format::Csv,
            () if version_1_format == Some(Format::Text) => Format::Text,
            () if has_prompt_column(first_line) => Format::Csv,
            () => Format::Text,
        });
        if format == Format::Json && template.is_none() && opens_batch(opening) {
            format = Format::Batch;
        }
        Ok(Self {
            format,
            is_guess: known.is_none(),
            is_array: matches!(format, Format::Json | Format::Batch) && opening.starts_with('['),
            is_settled: version_1_format.is_some(),
            ..table
        })
    }

    /// Refuses an ambiguous file, or only warns if an earlier release began the job.
    pub fn doubt(&self, problem: impl Display, remedy: &str) -> Result<()> {
        static WARNED: Once = Once::new();
        if !self.is_settled {
            return Err(invalid(&self.path, format_args!("{problem}: {remedy}")));
        }
        WARNED.call_once(|| {
            tracing::warn!(
                "{}: {problem}. An earlier release began this job, so the file is still read as that \
                 release read it. To start again, add --overwrite and {remedy}",
                self.path.display()
            );
        });
        Ok(())
    }
}

fn has_prompt_column(line: &str) -> bool {
    SEPARATORS.into_iter().any(|separator| {
        let mut names = line.split(char::from(separator));
        names.clone().count() > 1
            && !names.clone().any(|name| name.starts_with(' '))
            && names.any(|name| is_same(name.trim_matches('"'), "prompt"))
    })
}

/// Whether `text` starts as a JSON object does, or an array of them.
pub fn opens_json(text: &str) -> bool {
    let opening: String = text.chars().filter(|c| !c.is_whitespace()).take(3).collect();
    ["{\"", "{}", "[{\""].iter().any(|json| opening.starts_with(json))
}

fn opens_batch(opening: &str) -> bool {
    let mut objects =
        serde_json::Deserializer::from_str(opening.trim_start_matches('[')).into_iter::<Rest>();
    let is_batch_line = |line: Rest| line.contains_key("custom_id") && line.contains_key("body");
    objects.next().is_some_and(|first| first.is_ok_and(is_batch_line))
}
