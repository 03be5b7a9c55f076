//! The flags of a job.

use std::path::PathBuf;

use vllm_inferencer::{InferenceError, Result};

use super::quotes::Quotes;
use super::reading::Format;
use super::row::PromptTemplate;

#[derive(clap::Args)]
#[group(requires = "input")]
pub struct JobFlags {
    /// What --input is [default: by the file's extension, else by its first line]
    #[arg(long, value_name = "FORMAT", ignore_case = true)]
    pub input_format: Option<Format>,

    /// What a quote at the start of a table's cell means [default: csv, but a TSV file that reads both ways is refused]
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

impl JobFlags {
    pub fn template(&self) -> Result<Option<PromptTemplate>> {
        let refuse = |problem| {
            InferenceError::invalid("prompt_template", format!("--prompt-template: {problem}"))
        };
        let template = self
            .prompt_template
            .as_deref()
            .map(PromptTemplate::parse)
            .transpose()
            .map_err(refuse)?;
        Ok(template.or(self.prompt_column.as_deref().map(PromptTemplate::column)))
    }
}
