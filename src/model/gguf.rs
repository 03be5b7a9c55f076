//! A GGUF file's metadata as the `config.json` that it was converted from, so that one reader serves each family.

mod hybrids;
mod keys;
#[cfg(test)]
mod tests;

use serde_json::{Map, Value, json};

use self::keys::Keys;
use super::architecture::Architecture;
use super::families;
use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::gguf::Header;
use crate::text::Tokenizer;

/// Each `general.architecture`, with its `model_type`. Mistral's files call themselves `llama`.
const ARCHITECTURES: [(&str, &str); 12] = [
    ("llama", "llama"),
    ("qwen2", "qwen2"),
    ("qwen3", "qwen3"),
    ("qwen35", "qwen3_5_text"),
    ("gemma3", "gemma3_text"),
    ("gemma4", "gemma4_text"),
    ("lfm2", "lfm2"),
    ("lfm3", "lfm3"),
    ("granite", "granite"),
    ("smollm3", "smollm3"),
    ("gpt2", "gpt2"),
    ("gptneox", "gpt_neox"),
];

/// Keys after the architecture's name, with the keys of `config.json` that take their values as they are.
const SAME: [(&str, &str); 11] = [
    ("attention.layer_norm_rms_epsilon", "rms_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_eps"),
    ("attention.layer_norm_epsilon", "layer_norm_epsilon"),
    ("use_parallel_residual", "use_parallel_residual"),
    ("embedding_scale", "embedding_multiplier"),
    ("residual_scale", "residual_multiplier"),
    ("logit_scale", "logits_scaling"),
    ("attention.scale", "attention_multiplier"),
    ("rope.freq_base_swa", "rope_local_base_freq"),
    ("attention.causal", "is_causal"),
    ("final_logit_softcapping", "final_logit_softcapping"),
];

/// The network that the metadata describes, and its configuration. The tensors have more to say: see
/// [`weights::gguf`](super::weights::gguf).
pub(super) fn describe(header: &Header) -> Result<(Config, Architecture)> {
    let (metadata, key) = (&header.metadata, "general.architecture");
    if metadata.get::<String>("general.type")?.as_deref() == Some("adapter") {
        return Err(
            metadata.error("adapters in GGUF are not supported: use the adapter as PEFT saved it")
        );
    }
    let refused = match metadata.get::<String>(key)?.unwrap_or_default() {
        name if name.ends_with("moe") => Some(format!("{name:.100} has experts")),
        name if name == "granitehybrid" => Some(format!("{name} has Mamba layers")),
        _ => None,
    };
    if let Some(cause) = refused {
        return Err(metadata
            .error(format!("{cause}, which are not supported: use a dense Model without them")));
    }
    let known = ARCHITECTURES.map(|(name, _)| name);
    let (prefix, family) =
        ARCHITECTURES[metadata.require_one_of(key, metadata.get(key)?, &known)?];
    let keys = Keys { metadata, prefix };
    let (width, heads) =
        (keys.size("embedding_length", None)?, keys.size("attention.head_count", None)?);
    let head_size = keys.size("attention.key_length", Some(width / heads))?;
    let (inner, blocks) =
        (keys.first_size("feed_forward_length", None)?, keys.size("block_count", None)?);
    let layers = blocks.saturating_sub(keys.get("nextn_predict_layers")?.unwrap_or(0));
    keys.require("attention.value_length", head_size)?;
    keys.require("expert_count", 0)?;
    keys.require("pooling_type", 0)?;
    if metadata.mentions(&keys.full("rope.global.freq_base")) {
        let problem = "Ollama's own form of this Model leaves out settings: use a file from llama.cpp's converter";
        return Err(metadata.error(problem));
    }
    header.tensors()?;

    let mut config = json!({
        "model_type": family,
        "vocab_size": Tokenizer::check_gguf(header)?,
        "max_position_embeddings": keys.size("context_length", None)?,
        "hidden_size": width,
        "intermediate_size": inner,
        "n_inner": inner,
        "num_hidden_layers": layers,
        "num_attention_heads": heads,
        "num_key_value_heads": keys.first_size("attention.head_count_kv", Some(heads))?,
        "head_dim": head_size,
        "attention_multiplier": 1.0 / (head_size as f32).sqrt(),
        "rope_scaling": rope(&keys)?,
    });
    for (stored, ours) in SAME {
        keys.get(stored)?.into_iter().for_each(|value| config[ours] = value);
    }
    match prefix {
        "gptneox" | "qwen35" => {
            // The family truncates `head_size × rotary_pct`, so half a dimension more guards against rounding.
            let rotated = keys.size("rope.dimension_count", Some(head_size))? as f64 + 0.5;
            config["rope_scaling"]["partial_rotary_factor"] =
                (rotated / head_size as f64).min(1.0).into();
        }
        _ => keys.require("rope.dimension_count", head_size)?,
    }
    match prefix {
        "gemma3" => {
            // The file does not say. Only Gemma 3 27B, which has 62 layers, does not scale by its head size.
            config["query_pre_attn_scalar"] =
                if layers == 62 { width / heads } else { head_size }.into();
            config["sliding_window"] = keys.get("attention.sliding_window")?.unwrap_or_default();
            let pattern = "attention.sliding_window_pattern";
            match keys.list(pattern)? {
                _ if config["sliding_window"].is_null() => {
                    config["sliding_window_pattern"] = 1.into()
                }
                Some(slides) => {
                    config["layer_types"] = hybrids::layer_types(&slides, hybrids::SLIDING)
                }
                None => config["sliding_window_pattern"] = keys.get(pattern)?.unwrap_or_default(),
            }
        }
        "smollm3" => {
            let has_rope: Option<Vec<bool>> = keys.get("attention.rope_pattern")?;
            config["no_rope_layers"] =
                json!(has_rope.map(|list| Vec::from_iter(list.into_iter().map(u8::from))));
        }
        // Granite's files say with this key whether they have rotary positions.
        "granite" => keys.require("rope.scaling.finetuned", true)?,
        "qwen35" => hybrids::qwen3_5(&keys, &mut config)?,
        "gemma4" => hybrids::gemma4(&keys, &mut config)?,
        "lfm2" | "lfm3" => hybrids::lfm(&keys, header, &mut config)?,
        _ => {}
    }
    let config = Config::new(&metadata.path, serde_json::from_value::<Map<_, _>>(config)?);
    let architecture = families::architecture(&config)?;
    families::require_causal(&config, &architecture)?;
    Ok((config, architecture))
}

fn rope(keys: &Keys) -> Result<Value> {
    let factor: Option<f32> = keys.get("rope.scaling.factor")?.or(keys.get("rope.scale_linear")?);
    let is_linear =
        keys.metadata.choice(&keys.full("rope.scaling.type"), &["linear", "none"])? == "linear";
    let kind =
        if is_linear && factor.is_some_and(|factor| factor != 0.0) { "linear" } else { "default" };
    let usual = (keys.prefix != "gemma3").then_some(10_000.0);
    let base: Option<f32> = keys.get("rope.freq_base")?.or(usual);
    Ok(json!({"rope_type": kind, "factor": factor, "rope_theta": base}))
}
