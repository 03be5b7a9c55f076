//! GPT-2.

use super::classes::require_class;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Activation, Architecture, Embeddings, Limits, Names};
use crate::model::head::LmHeadNames;
use crate::ops::{Attention, KvShape};

/// Names in transformers for GELU in its tanh form.
pub(super) const TANH_GELUS: [&str; 3] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"];

/// The form of GELU under `key`. By default the exact one.
pub(super) fn gelu(config: &Config, key: &str) -> Result<Activation> {
    let name = config.choice(key, &[&["gelu"][..], &TANH_GELUS].concat())?;
    Ok(if name == "gelu" { Activation::ErfGelu } else { Activation::TanhGelu })
}

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    require_class(config, "GPT2", &["LMHeadModel", "DoubleHeadsModel"])?;
    config.choice("activation_function", &TANH_GELUS)?;
    config.require_unset("add_cross_attention")?;
    config.require_unset("pruned_heads")?;

    let width = config.size(&["hidden_size", "n_embd"], 768)?;
    let heads = config.size(&["num_attention_heads", "n_head"], 12)?;
    let head_size = config.head_size(width, heads)?;
    let layers = config.layers(&["num_hidden_layers", "n_layer"], 12)?;
    let by_size = if config.get("scale_attn_weights")? == Some(false) { 1 } else { head_size };
    let is_by_depth = config.get("scale_attn_by_inverse_layer_idx")? == Some(true);
    let tied = config.get("tie_word_embeddings")?.unwrap_or(true);
    let limits = Limits {
        context: config.size(&["max_position_embeddings", "n_positions"], 1024)?,
        vocabulary: config.size(&["vocab_size"], 50257)?,
        width,
    };
    let mut gpt2 = Architecture {
        inner: config.size(&["n_inner"], 4 * width)?,
        epsilon: config.epsilon("layer_norm_epsilon", 1e-5)?,
        embeddings: Embeddings { tokens: "wte", positions: Some("wpe"), ..Embeddings::default() },
        names: Names {
            root: "transformer.",
            is_transposed: true,
            final_norm: Some("ln_f"),
            layers: "h",
            attention_norm: "ln_1",
            qkv: &["attn.c_attn"],
            attention_out: "attn.c_proj",
            mlp_norm: "ln_2",
            mlp_up: "mlp.c_fc",
            mlp_down: "mlp.c_proj",
            ..Names::default()
        },
        lm_head: Some(LmHeadNames { names: &["lm_head"], tied }),
        ..Architecture::new(limits, KvShape { layers, heads, kv_heads: heads, head_size })
    };
    for (index, layer) in gpt2.attention_layers() {
        let depth = if is_by_depth { (index + 1) as f32 } else { 1.0 };
        (layer.attention, layer.rope) =
            (Attention::causal(1.0 / ((by_size as f32).sqrt() * depth)), None);
    }
    Ok(gpt2)
}
