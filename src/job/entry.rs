//! The format of a journal, and the migration from version 1.

use serde::{Deserialize, Serialize};
use serde_json::Value;

use crate::api::clock::now;
use crate::api::json::Rest;

const VERSION: u32 = 2;

/// Counts over the rows written so far.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Tally {
    pub rows: usize,
    pub failed: usize,
    /// How many of the failed rows ran out of Tokens.
    pub cut: usize,
    pub first_failure: Option<String>,
    /// Whether any failure was not the input's fault.
    pub has_fault: bool,
    /// Table cells whose formula is escaped with an apostrophe.
    #[serde(default)]
    pub guarded_cells: usize,
}

/// What the output holds: `length` bytes with this hash, then some or all of the `pending` rows.
#[derive(Clone, Default, Deserialize, Serialize)]
pub struct Progress {
    /// Includes the pending rows.
    pub tally: Tally,
    pub length: u64,
    pub sha256: String,
    pub pending: String,
}

/// Only for messages. A job compares fingerprints, so a Model's folder may move.
#[derive(Clone, Deserialize, Serialize)]
pub struct ModelName {
    pub id: String,
    /// The commit on the Hub. A folder has none.
    pub revision: Option<String>,
}

/// Identifies an input's first rows, however their file is saved.
#[derive(Clone, PartialEq, Deserialize, Serialize)]
pub struct InputRows {
    /// Over all shards.
    pub count: usize,
    pub sha256: String,
}

#[derive(Deserialize, Serialize)]
pub struct Entry {
    pub vllm_inferencer_job: u32,
    /// When the job was first started, in seconds since 1970.
    pub created: u64,
    pub model: Option<ModelName>,
    /// Every setting that affects the output. A key never changes its name or meaning within a version.
    pub settings: Rest,
    /// Rows written under a version 1 journal, if the job began with one.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub version_1_rows: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    pub input_rows: Option<InputRows>,
    /// The hashes that an .xlsx or Parquet output may have, if the job is to replace that file.
    #[serde(default, skip_serializing_if = "Vec::is_empty")]
    pub written_sha256: Vec<String>,
    #[serde(flatten)]
    pub progress: Progress,
    /// The draft's progress, while `--retry-failed` renames the draft over the output.
    #[serde(skip_serializing_if = "Option::is_none")]
    pub replacement: Option<Progress>,
}

impl Entry {
    pub fn new() -> Self {
        Self {
            vllm_inferencer_job: VERSION,
            created: now(),
            model: None,
            settings: Rest::new(),
            version_1_rows: None,
            input_rows: None,
            written_sha256: Vec::new(),
            progress: Progress::default(),
            replacement: None,
        }
    }

    /// Reads the current version, and migrates older ones.
    pub fn parse(bytes: &[u8]) -> Option<Self> {
        let entry: Self = serde_json::from_slice(bytes).ok()?;
        match entry.vllm_inferencer_job {
            1 => entry.migrate_from_version_1(),
            VERSION => Some(entry),
            _ => None,
        }
    }

    /// Version 1 had flags and sentences for keys, and did not count cut answers as failures.
    fn migrate_from_version_1(mut self) -> Option<Self> {
        for (name, value) in std::mem::take(&mut self.settings) {
            let (key, value) = match (name.as_str(), value) {
                ("the input's content", value) => ("input_sha256".into(), value),
                ("the context, which --kv-cache-mb limits", value) => {
                    ("context_tokens".into(), value)
                }
                ("--input-format", format) => {
                    ("input_format".into(), format.as_str()?.to_lowercase().into())
                }
                ("the Model (its files, adapters, --precision or kernels)", value) => {
                    // An embedder had its fingerprint. A generator had pairs of an adapter's name and a
                    // fingerprint, the base's first.
                    let fingerprint = match value.as_array().and_then(|pairs| pairs.split_first()) {
                        Some((base, [])) => base[1].clone(),
                        Some((base, adapters)) => {
                            self.settings.insert("adapter_fingerprints".into(), adapters.into());
                            base[1].clone()
                        }
                        None => value,
                    };
                    ("model_fingerprint".into(), fingerprint)
                }
                (flag, value) => (flag.strip_prefix("--")?.replace('-', "_"), value),
            };
            self.settings.insert(key, value);
        }
        let tally = &mut self.progress.tally;
        tally.failed = tally.failed.checked_add(tally.cut)?;
        (self.vllm_inferencer_job, self.version_1_rows) = (VERSION, Some(tally.rows));
        Some(self)
    }

    pub fn setting(&self, key: &str) -> &Value {
        self.settings.get(key).unwrap_or(&Value::Null)
    }

    /// A setting's name in messages.
    pub fn describe(&self, key: &str) -> String {
        match (key, &self.model) {
            ("input_sha256", _) => "the input's content".into(),
            ("context_tokens", _) => "the context, which --kv-cache-mb limits".into(),
            ("typed_input", _) => "the input's kind of file".into(),
            ("decision_fingerprint", _) => "the Model's decision.json or its template".into(),
            ("literal_quotes", _) => "--quotes".into(),
            ("adapter_fingerprints", _) => "the adapters".into(),
            ("model_fingerprint", model) => {
                let name = model.as_ref().map(|ModelName { id, revision }| match revision {
                    Some(revision) => format!(", which was {id} at --revision {revision}"),
                    None => format!(", which was {id}"),
                });
                format!("the Model (its files, --precision or kernels){}", name.unwrap_or_default())
            }
            (flag, _) => format!("--{}", flag.replace('_', "-")),
        }
    }
}
