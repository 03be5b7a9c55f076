//! The families of Models. Each only reads a configuration and names tensors.
//!
//! Absent keys have the defaults of transformers.

mod bert;
mod classes;
mod gemma3;
mod gemma4;
mod gpt2;
mod gpt_neox;
mod granite;
mod lfm;
mod llama;
mod mistral;
mod modernbert;
mod nomic_bert;
mod qwen;
mod qwen3_5;
mod smollm3;

use serde_json::json;

use super::architecture::{Architecture, LayerKind};
use crate::error::Result;
use crate::hub::config::Config;
use crate::ops::AttentionMask;

type Read = fn(&Config) -> Result<Architecture>;

/// By `model_type`.
const FAMILIES: [(&str, Read); 21] = [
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
    ("bert", bert::bert),
    ("roberta", bert::roberta),
    ("xlm-roberta", bert::xlm_roberta),
    ("mpnet", bert::mpnet),
    ("distilbert", bert::distilbert),
    ("modernbert", modernbert::architecture),
    ("nomic_bert", nomic_bert::architecture),
];

/// Each multimodal `model_type`, with the start of its classes' names and the family of its text part.
const MULTIMODAL: [(&str, &str, &str); 5] = [
    ("qwen3_5", "Qwen3_5", "qwen3_5_text"),
    ("gemma3", "Gemma3", "gemma3_text"),
    ("gemma4", "Gemma4", "gemma4_text"),
    ("lfm2_vl", "Lfm2Vl", "lfm2"),
    ("lfm3_vl", "Lfm3Vl", "lfm3"),
];

/// The configuration of a multimodal Model's text part, which is of this `family`.
fn text_part(config: &Config, class: &str, family: &str) -> Result<Config> {
    classes::require_class(config, class, &["ForConditionalGeneration"])?;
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
    // Nomic's files still point to the code that transformers has since taken in.
    if FAMILIES.get(index).is_none_or(|(name, _)| *name != "nomic_bert") {
        config.require_unset("auto_map")?;
    }
    if let Some((_, class, family)) = index.checked_sub(FAMILIES.len()).map(|at| MULTIMODAL[at]) {
        return architecture(&text_part(config, class, family)?);
    }
    let mut architecture = FAMILIES[index].1(config)?;
    let is_plain = |layer: &LayerKind| {
        layer.attention().is_some_and(|own| own.attention.mask == AttentionMask::Causal)
    };
    if config.get("is_causal")? == Some(false) && architecture.layers.iter().all(is_plain) {
        architecture
            .attention_layers()
            .for_each(|(_, layer)| layer.attention.mask = AttentionMask::Bidirectional);
    }
    if config.get("is_causal")? == Some(!architecture.is_causal()) {
        return Err(config.unsupported("is_causal"));
    }
    Ok(architecture)
}

/// Refuses to generate with a network that sees later Tokens.
pub(super) fn require_causal(config: &Config, architecture: &Architecture) -> Result<()> {
    match architecture.is_causal() {
        true => Ok(()),
        false if config.mentions("is_causal") => Err(config.unsupported("is_causal")),
        false => Err(config.unsupported("use_bidirectional_attention")),
    }
}
