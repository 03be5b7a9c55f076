//! The flags of a job.

use std::path::PathBuf;

use serde::{Deserialize, Serialize};

#[derive(clap::Args)]
#[group(requires = "input")]
pub struct JobFlags {
    /// The format of --input [default: by the file's extension, else by its first line]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub input_format: Option<Format>,

    /// What a quote at the start of a table's cell means [default: csv, but an ambiguous TSV file is refused]
    #[arg(long, value_name = "MEANING", ignore_case = true)]
    pub quotes: Option<Quotes>,

    /// The column that holds each row's Prompt [default: prompt]
    #[arg(long, value_name = "NAME")]
    pub prompt_column: Option<String>,

    /// Each row's Prompt, with its columns in braces: "Classify: {subject} {body}"
    #[arg(long, value_name = "TEXT", allow_hyphen_values = true, conflicts_with = "prompt_column")]
    pub prompt_template: Option<String>,

    /// Write the answers here: a table if it is named .csv or .tsv, else JSON Lines. The same command resumes
    #[arg(long, value_name = "FILE")]
    pub output: Option<PathBuf>,

    /// Start --output again, whatever it holds
    #[arg(long, requires = "output")]
    pub overwrite: bool,

    /// Run the failed rows of --output again, with another --max-tokens if one is given. Other rows are kept
    #[arg(long, requires = "output", conflicts_with = "overwrite")]
    pub retry_failed: bool,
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
