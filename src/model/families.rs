//! The families of Models. Each only reads a configuration and names tensors.
//!
//! Absent keys have the defaults of transformers.

mod bert;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_neox;
mod granite;
mod lfm;
mod llama;
mod mistral;
mod qwen;
mod qwen3_5;
mod smollm3;

use serde_json::json;

use super::architecture::Architecture;
use crate::error::Result;
use crate::hub::config::Config;

type Read = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
const FAMILIES: [(&str, Read); 17] = [
    ("gpt2", gpt2::architecture),
    ("llama", llama::architecture),
    ("qwen2", qwen::qwen2),
    ("qwen3", qwen::qwen3),
    ("qwen3_5_text", qwen3_5::architecture),
    ("gemma3_text", gemma3::architecture),
    ("gemma4_text", gemma4::architecture),
    ("lfm2", lfm::lfm2),
    ("lfm3", lfm::lfm3),
    ("gpt_neox", gpt_neox::architecture),
    ("granite", granite::architecture),
    ("granitemoehybrid", granite::hybrid),
    ("mistral", mistral::architecture),
    ("smollm3", smollm3::architecture),
    ("bert", bert::architecture),
    ("roberta", bert::architecture),
    ("xlm-roberta", bert::architecture),
];

/// Each multimodal `model_type`, with its class and the family of its text part.
const MULTIMODAL: [(&str, &str, &str); 5] = [
    ("qwen3_5", "Qwen3_5ForConditionalGeneration", "qwen3_5_text"),
    ("gemma3", "Gemma3ForConditionalGeneration", "gemma3_text"),
    ("gemma4", "Gemma4ForConditionalGeneration", "gemma4_text"),
    ("lfm2_vl", "Lfm2VlForConditionalGeneration", "lfm2"),
    ("lfm3_vl", "Lfm3VlForConditionalGeneration", "lfm3"),
];

/// The configuration of a multimodal Model's text part, which is of this `family`.
fn text_part(config: &Config, class: &str, family: &str) -> Result<Config> {
    config.require_each_of("architectures", &[class])?;
    let text = config.part(&["text_config"])?;
    text.choice("model_type", &[family])?;
    let mut changes = json!({"model_type": family, "architectures": null});
    if config.get("tie_word_embeddings")? == Some(true) {
        changes["tie_word_embeddings"] = true.into();
    }
    Ok(text.overridden(Config::new(&config.path, serde_json::from_value(changes)?)))
}

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let family: Option<String> = config.get("model_type")?;
    if let Some(name) =
        family.as_deref().filter(|name| name.ends_with("moe") || name.contains("_moe_"))
    {
        return Err(config.error(format!(
            "{name:.100} has experts, which are not supported: use a dense Model"
        )));
    }
    let names = FAMILIES.iter().map(|(name, _)| *name).chain(MULTIMODAL.map(|(name, ..)| name));
    let index = config.require_one_of("model_type", family, &Vec::from_iter(names))?;
    config.require_unset("quantization_config")?;
    config.require_unset("auto_map")?;
    if let Some((_, class, family)) = index.checked_sub(FAMILIES.len()).map(|at| MULTIMODAL[at]) {
        return architecture(&text_part(config, class, family)?);
    }
    let architecture = FAMILIES[index].1(config)?;
    if config.get("is_causal")? == Some(!architecture.is_causal()) {
        return Err(config.unsupported("is_causal"));
    }
    Ok(architecture)
}
