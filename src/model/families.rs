//! The families of Models. Each only reads a configuration and names tensors.
//!
//! Absent keys have the defaults of transformers.

mod bert;
mod gemma3;
mod gpt2;
mod gpt_neox;
mod granite;
mod llama;
mod mistral;
mod qwen;
mod smollm3;

use super::architecture::Architecture;
use crate::error::Result;
use crate::hub::config::Config;

type Read = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
const FAMILIES: [(&str, Read); 12] = [
    ("gpt2", gpt2::architecture),
    ("llama", llama::architecture),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("gemma3_text", gemma3::architecture),
    ("gpt_neox", gpt_neox::architecture),
    ("granite", granite::architecture),
    ("mistral", mistral::architecture),
    ("smollm3", smollm3::architecture),
    ("bert", bert::architecture),
    ("roberta", bert::architecture),
    ("xlm-roberta", bert::architecture),
];

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let family = config.get("model_type")?;
    let index = config.require_one_of("model_type", family, &FAMILIES.map(|(name, _)| name))?;
    config.require_unset("quantization_config")?;
    config.require_unset("auto_map")?;
    let architecture = FAMILIES[index].1(config)?;
    if config.get("is_causal")? == Some(!architecture.is_causal()) {
        return Err(config.unsupported("is_causal"));
    }
    Ok(architecture)
}
