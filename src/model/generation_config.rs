//! What `generation_config.json` says: the end Tokens, and how to sample.

use serde_json::Value;

use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::files::Files;

/// Settings that change what transformers generates and that we lack, each with its neutral value, or
/// NaN if it has none.
const UNSUPPORTED: [(&str, f64); 10] = [
    ("no_repeat_ngram_size", 0.0),
    ("num_beams", 1.0),
    ("min_length", 0.0),
    ("min_new_tokens", 0.0),
    ("forced_bos_token_id", f64::NAN),
    ("forced_eos_token_id", f64::NAN),
    ("suppress_tokens", f64::NAN),
    ("begin_suppress_tokens", f64::NAN),
    ("bad_words_ids", f64::NAN),
    ("sequence_bias", f64::NAN),
];

/// The sampling settings that a checkpoint's authors recommend.
#[derive(Clone, Default, PartialEq)]
pub(crate) struct RecommendedSampling {
    pub temperature: Option<f64>,
    pub top_k: Option<usize>,
    pub top_p: Option<f64>,
    pub min_p: Option<f64>,
    pub repetition_penalty: Option<f64>,
}

impl RecommendedSampling {
    /// `keys` are in the order of the fields.
    fn read(file: &Config, keys: [String; 5]) -> Result<Self> {
        let [temperature, top_k, top_p, min_p, penalty] = &keys;
        Ok(Self {
            temperature: file.within(temperature, 0.0..=100.0)?,
            // Both 0 and -1 mean no limit.
            top_k: file.get::<f64>(top_k)?.map(|count| count as usize),
            top_p: file.within(top_p, 0.0..=1.0)?,
            min_p: file.within(min_p, 0.0..=1.0)?,
            repetition_penalty: file.within(penalty, 0.01..=100.0)?,
        })
    }

    pub(super) fn of_gguf(metadata: &Config) -> Result<Self> {
        let keys = ["temp", "top_k", "top_p", "min_p", "penalty_repeat"];
        Self::read(metadata, keys.map(|key| format!("general.sampling.{key}")))
    }
}

/// The Tokens that end a Generation, from `generation_config.json` or else the Model's `config`, and the
/// recommended sampling.
pub(super) fn read(config: &Config, files: &Files) -> Result<(Vec<u32>, RecommendedSampling)> {
    let Some(path) = &files.generation_config else {
        return Ok((end_tokens(config)?.unwrap_or_default(), RecommendedSampling::default()));
    };
    let generation = Config::read(path)?;
    let is_active = |&(key, neutral): &(&'static str, f64)| {
        let value: Value = generation.get(key).ok()??;
        (value.as_f64().or(value.as_bool().map(f64::from)) != Some(neutral)).then_some(key)
    };
    let active = Vec::from_iter(UNSUPPORTED.iter().filter_map(is_active));
    if !active.is_empty() {
        tracing::warn!("not applied from {}: {}", path.display(), active.join(", "));
    }
    let keys = ["temperature", "top_k", "top_p", "min_p", "repetition_penalty"];
    let sampling = RecommendedSampling::read(&generation, keys.map(String::from))?;
    let ends =
        end_tokens(&generation)?.map_or_else(|| end_tokens(config), |ends| Ok(Some(ends)))?;
    Ok((ends.unwrap_or_default(), sampling))
}

fn end_tokens(file: &Config) -> Result<Option<Vec<u32>>> {
    match file.get("eos_token_id")? {
        None if file.mentions("text_config") => end_tokens(&file.part(&["text_config"])?),
        Some(Value::Array(_)) => file.get("eos_token_id"),
        _ => Ok(file.get("eos_token_id")?.map(|id| vec![id])),
    }
}
