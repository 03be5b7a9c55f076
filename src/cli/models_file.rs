//! The `--models` file.

use std::fmt::Display;
use std::path::Path;

use serde::Deserialize;
use vllm_inferencer::{InferenceError, Precision, Result};
use yaml_serde::{Mapping, Value};

use super::input::TextFile;

const LARGEST_FILE: usize = 1 << 20;

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "models: and below it a list of entries, each with an id")]
struct File {
    models: Vec<RawEntry>,
}

#[derive(Deserialize)]
#[serde(deny_unknown_fields, expecting = "an entry such as `- id: openai-community/gpt2`")]
struct RawEntry {
    id: String,
    name: Option<String>,
    revision: Option<String>,
    quantization: Option<String>,
    max_tokens: Option<usize>,
    adapters: Option<Mapping>,
}

/// One Model. The flags supply the fields that are left out.
#[derive(Default)]
pub struct Entry {
    pub id: String,
    pub name: Option<String>,
    pub revision: Option<String>,
    pub precision: Option<Precision>,
    pub max_tokens_limit: Option<usize>,
    /// Each adapter's name, and its id or folder.
    pub adapters: Vec<(String, String)>,
}

/// Returns at least one entry.
pub fn read(path: &Path) -> Result<Vec<Entry>> {
    let refuse = |problem: &dyn Display| {
        InferenceError::invalid(
            "models",
            format!("cannot use --models {}: {problem}", path.display()),
        )
    };
    let text = TextFile::open(path)?.into_prompt()?;
    if text.len() > LARGEST_FILE {
        return Err(refuse(&format_args!("the file is over {} MiB", LARGEST_FILE >> 20)));
    }
    let File { models } = yaml_serde::from_str(&text).map_err(|error| refuse(&error))?;
    if models.is_empty() {
        return Err(refuse(&"models is empty: list at least one"));
    }
    let folder = path.parent().unwrap_or(Path::new(""));
    let entry = |(at, raw): (usize, RawEntry)| {
        raw.into_entry(folder).map_err(|problem| refuse(&format_args!("models[{at}]: {problem}")))
    };
    models.into_iter().enumerate().map(entry).collect()
}

impl RawEntry {
    /// Paths that start with a dot are relative to the file's `folder`.
    fn into_entry(self, folder: &Path) -> Result<Entry, String> {
        let Self { id, name, revision, quantization, max_tokens, adapters } = self;
        let pair =
            |(name, id): (Value, Value)| Some((name.as_str()?.to_owned(), id.as_str()?.to_owned()));
        let adapters: Option<Vec<_>> = adapters.into_iter().flatten().map(pair).collect();
        let adapters =
            adapters.ok_or("adapters must map names to ids or folders: put numbers in quotes")?;
        let texts = [&id].into_iter().chain(&name).chain(&revision);
        if texts
            .chain(adapters.iter().flat_map(|(name, id)| [name, id]))
            .any(|text| text.trim().is_empty())
        {
            return Err("an id, a name or a revision is empty: fill it in or drop it".into());
        }
        if let Some(limit) = max_tokens.filter(|limit| !(1..=1 << 24).contains(limit)) {
            return Err(format!("max_tokens must be from 1 to {}, not {limit}", 1 << 24));
        }
        let precision = |name: String| {
            name.to_lowercase()
                .parse()
                .map_err(|error| format!("quantization: {error}, not {name}"))
        };
        let locate = |id: &str| match id.starts_with('.') {
            true => folder.join(id).display().to_string(),
            false => id.to_owned(),
        };
        Ok(Entry {
            name: name.or_else(|| id.starts_with('.').then(|| id.clone())),
            id: locate(&id),
            revision,
            precision: quantization.map(precision).transpose()?,
            max_tokens_limit: max_tokens,
            adapters: adapters.into_iter().map(|(name, id)| (name, locate(&id))).collect(),
        })
    }
}
