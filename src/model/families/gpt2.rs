//! GPT-2.

use crate::error::Result;
use crate::model::architecture::{Architecture, Limits, Names};
use crate::model::config::Config;
use crate::ops::{KvShape, Order};

/// Classes of transformers whose weights hold a language-model head, or can tie one.
const CLASSES: [&str; 3] = ["GPT2LMHeadModel", "GPT2DoubleHeadsModel", "GPT2Model"];

/// Names in transformers for GELU in its tanh form.
const TANH_GELUS: [&str; 3] = ["gelu_new", "gelu_pytorch_tanh", "gelu_fast"];

/// Absent keys have the defaults of transformers.
pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    config.require_each_of("architectures", &CLASSES)?;
    let activation = config.get("activation_function")?.or_else(|| Some("gelu_new".into()));
    config.require_one_of("activation_function", activation, &TANH_GELUS)?;
    config.require_unset("add_cross_attention")?;
    config.require_unset("pruned_heads")?;

    let width = config.size(&["hidden_size", "n_embd"], 768)?;
    let heads = config.size(&["num_attention_heads", "n_head"], 12)?;
    if !width.is_multiple_of(heads) {
        return Err(config.error(format!("n_embd {width} is not a multiple of n_head {heads}")));
    }
    let layers = config.size(&["num_hidden_layers", "n_layer"], 12)?;
    Ok(Architecture {
        limits: Limits {
            context: config.size(&["max_position_embeddings", "n_positions"], 1024)?,
            vocabulary: config.size(&["vocab_size"], 50257)?,
            width,
        },
        shape: KvShape { layers, heads, kv_heads: heads, head_size: width / heads },
        inner: config.size(&["n_inner"], 4 * width)?,
        epsilon: config.epsilon("layer_norm_epsilon", 1e-5)?,
        scale_by_head_size: config.get("scale_attn_weights")?.unwrap_or(true),
        scale_by_depth: config.get("scale_attn_by_inverse_layer_idx")?.unwrap_or(false),
        tied: config.get("tie_word_embeddings")?.unwrap_or(true),
        layer_norm: true,
        rope: None,
        qkv_bias: true,
        out_bias: true,
        mlp_bias: true,
        names: Names {
            root: |checkpoint| {
                if checkpoint.has("transformer.wpe.weight") { "transformer." } else { "" }
            },
            order: Order::InputsByOutputs,
            embedding: "wte",
            positions: Some("wpe"),
            final_norm: "ln_f",
            layers: "h",
            attention_norm: "ln_1",
            qkv: vec![("attn.c_attn", 3 * width)],
            head_norms: None,
            attention_out: "attn.c_proj",
            mlp_norm: "ln_2",
            mlp_gate: None,
            mlp_up: "mlp.c_fc",
            mlp_down: "mlp.c_proj",
        },
    })
}
