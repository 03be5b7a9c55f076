//! The flags of a job.

use std::num::NonZeroUsize;
use std::path::PathBuf;

use encoding_rs::{Encoding, UTF_8};
use serde::{Deserialize, Serialize};

#[derive(clap::Args)]
#[group(requires = "rows")]
pub struct JobFlags {
    /// The format of --input [default: by the file's extension, else by its first line]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub input_format: Option<Format>,

    /// What a quote at the start of a table's cell means [default: csv, but an ambiguous TSV file is refused]
    #[arg(long, value_name = "MEANING", ignore_case = true)]
    pub quotes: Option<Quotes>,

    /// The sheet of an .xlsx --input, if several have data
    #[arg(long, value_name = "NAME")]
    pub sheet: Option<String>,

    /// The encoding of a text --input, such as windows-1252 for Excel's plain CSV [default: utf-8]
    #[arg(long, value_name = "LABEL", value_parser = encoding)]
    encoding: Option<&'static Encoding>,

    /// The column that holds each row's Prompt [default: prompt]
    #[arg(long, value_name = "NAME")]
    pub prompt_column: Option<String>,

    /// Each row's Prompt, with its columns in braces: "Classify: {subject} {body}"
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "prompt_column")]
    pub prompt_template: Option<String>,

    /// Write the answers here: a table if it is named .csv, .tsv, .xlsx or .parquet, else JSON Lines. The same command resumes
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// Start --output again, whatever it holds
    #[arg(long, requires = "output")]
    pub overwrite: bool,

    /// Run the failed rows of --output again, with another --max-tokens if one is given. Other rows are kept
    #[arg(long, requires = "output", conflicts_with = "overwrite")]
    pub retry_failed: bool,

    /// Compare a question's answers with the right labels in a column; give it once for each question
    #[arg(long, value_name = "QUESTION=COLUMN", value_parser = truth)]
    pub truth: Vec<(String, String)>,

    /// Fit corrections to the rows with a --truth, and write the questions with those that help to this file
    #[arg(long, value_name = "FILE", requires_all = ["truth", "questions"], conflicts_with = "shard")]
    pub calibrate: Option<PathBuf>,

    /// Compute N rows of a finished --output again, and fail on a difference. Nothing is written
    #[arg(long, value_name = "N", requires = "output", allow_negative_numbers = true)]
    #[arg(conflicts_with_all = ["overwrite", "retry_failed", "calibrate"])]
    pub verify: Option<NonZeroUsize>,

    /// Answer only part I of N of the rows, counting from 0
    #[arg(long, value_name = "I/N", value_parser = shard)]
    pub shard: Option<Shard>,

    /// Join the outputs of all of a job's shards into --output
    #[arg(long, value_name = "FILE", num_args = 1.., requires = "output")]
    #[arg(conflicts_with_all = ["shard", "verify", "retry_failed", "truth", "prompt", "prompt_file"])]
    pub merge: Vec<PathBuf>,
}

impl JobFlags {
    /// `None` for UTF-8.
    pub fn encoding(&self) -> Option<&'static Encoding> {
        self.encoding.filter(|&encoding| encoding != UTF_8)
    }
}

fn encoding(label: &str) -> Result<&'static Encoding, &'static str> {
    // Python spells labels such as latin-1 and utf_8.
    [label.to_owned(), label.replace('_', "-"), label.replace(['-', '_'], "")]
        .iter()
        .find_map(|label| Encoding::for_label_no_replacement(label.as_bytes()))
        .ok_or("expected a label such as windows-1252, macintosh, shift_jis, gbk or utf-16le")
}

fn truth(text: &str) -> Result<(String, String), &'static str> {
    let (question, column) = text.split_once('=').ok_or("expected QUESTION=COLUMN")?;
    Ok((question.into(), column.into()))
}

/// Every `count`th row, beginning with the row at `index`.
#[derive(Clone, Copy, PartialEq, Deserialize, Serialize)]
pub struct Shard {
    pub index: usize,
    pub count: usize,
}

impl Shard {
    /// How many of an input's `rows` are this shard's.
    pub fn share_of(self, rows: usize) -> usize {
        rows.saturating_sub(self.index).div_ceil(self.count.max(1))
    }
}

fn shard(text: &str) -> Result<Shard, &'static str> {
    let numbers =
        text.split_once('/').and_then(|(index, count)| index.parse().ok().zip(count.parse().ok()));
    match numbers {
        Some((index, count)) if index < count && count <= 1000 => Ok(Shard { index, count }),
        _ => Err("expected I/N with I from 0 to N - 1 and N up to 1000, such as 0/4"),
    }
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum, Deserialize, Serialize)]
#[serde(rename_all = "lowercase")]
pub enum Format {
    /// A table with a header, whatever its separator
    #[value(alias = "tsv")]
    Csv,
    /// JSON Lines, or one JSON array
    #[value(alias = "jsonl")]
    Json,
    /// An OpenAI batch file
    Batch,
    /// One Prompt per line
    Text,
}

#[derive(Clone, Copy, PartialEq, clap::ValueEnum)]
pub enum Quotes {
    /// Quotes enclose a cell, which may then hold separators and line breaks
    Csv,
    /// Quotes are ordinary characters, and each line is a row
    Literal,
}
