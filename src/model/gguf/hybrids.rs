//! The metadata of the families whose layers differ in kind, as keys of their `config.json`.

use serde_json::{Value, json};

use super::keys::Keys;
use crate::error::Result;
use crate::hub::gguf::Header;

pub(super) const SLIDING: &str = "sliding_attention";

/// Full attention where a flag is 0, and otherwise layers of this `kind`.
pub(super) fn layer_types(flags: &[usize], kind: &str) -> Value {
    flags.iter().map(|&flag| if flag == 0 { "full_attention" } else { kind }).collect()
}

pub(super) fn qwen3_5(keys: &Keys, config: &mut Value) -> Result<()> {
    let value_heads = keys.size("ssm.time_step_rank", None)?;
    config["linear_num_value_heads"] = value_heads.into();
    config["linear_value_head_dim"] = (keys.size("ssm.inner_size", None)? / value_heads).into();
    config["linear_num_key_heads"] = keys.size("ssm.group_count", None)?.into();
    config["linear_key_head_dim"] = keys.size("ssm.state_size", None)?.into();
    config["linear_conv_kernel_dim"] = keys.size("ssm.conv_kernel", None)?.into();
    config["full_attention_interval"] = keys.size("full_attention_interval", Some(4))?.into();
    if let Some(flags) = keys.list("attention.recurrent_layers")? {
        config["layer_types"] = layer_types(&flags, "linear_attention");
    }
    Ok(())
}

/// Which layers have a window, its size, and both ropes. A tensor says which frequencies are unused.
fn windows(keys: &Keys, config: &mut Value) -> Result<()> {
    let pattern = "attention.sliding_window_pattern";
    let slides = keys.list(pattern)?;
    let slides = slides
        .ok_or_else(|| keys.metadata.error(format!("{} must be a list", keys.full(pattern))))?;
    config["layer_types"] = layer_types(&slides, SLIDING);
    config["sliding_window"] = keys.size("attention.sliding_window", None)?.into();
    let base: Option<f32> = keys.get("rope.freq_base_swa")?;
    config["rope_parameters"] =
        json!({"full_attention": config["rope_scaling"].take(), SLIDING: {"rope_theta": base}});
    Ok(())
}

pub(super) fn gemma4(keys: &Keys, config: &mut Value) -> Result<()> {
    if keys
        .list("attention.head_count_kv")?
        .is_some_and(|heads| heads.iter().any(|&one| one != heads[0]))
    {
        return Err(keys
            .metadata
            .error("key heads that differ by layer are not supported: use Gemma 4 E2B or E4B"));
    }
    windows(keys, config)?;
    let size = keys.size("attention.key_length_swa", None)?;
    keys.require("rope.dimension_count_swa", size)?;
    config["global_head_dim"] = std::mem::replace(&mut config["head_dim"], size.into());
    config["num_kv_shared_layers"] = keys.get("attention.shared_kv_layers")?.unwrap_or_default();
    config["hidden_size_per_layer_input"] =
        keys.get("embedding_length_per_layer_input")?.unwrap_or(json!(0));
    config["vocab_size_per_layer_input"] = config["vocab_size"].clone();
    let inner = keys.list("feed_forward_length")?;
    config["use_double_wide_mlp"] = inner.is_some_and(|sizes| sizes.first() != sizes.last()).into();
    Ok(())
}

pub(super) fn lfm(keys: &Keys, header: &Header, config: &mut Value) -> Result<()> {
    let kv_heads = keys.list("attention.head_count_kv")?.unwrap_or_default();
    if keys.prefix == "lfm3" {
        windows(keys, config)?;
        let tensors = header.tensors()?;
        let has = |end| tensors.iter().any(|tensor| tensor.name.ends_with(end));
        // The first part of a split file may list no tensors. Published Models have both.
        config["use_attention_gate"] = (!has(".attn_q.weight") || has(".attn_gate.weight")).into();
        config["use_sandwich_norm"] =
            (!has(".ffn_norm.weight") || has(".post_ffw_norm.weight")).into();
    } else {
        keys.require("attention.sliding_window", 0)?;
        config["layer_types"] = layer_types(&vec![0; kv_heads.len()], "");
        config["block_auto_adjust_ff_dim"] = false.into();
    }
    for (kind, heads) in config["layer_types"].as_array_mut().into_iter().flatten().zip(kv_heads) {
        if heads == 0 {
            *kind = "conv".into();
        }
    }
    config["conv_L_cache"] = keys.size("shortconv.l_cache", None)?.into();
    Ok(())
}
