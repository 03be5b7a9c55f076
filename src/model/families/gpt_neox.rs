//! GPT-NeoX, and so Pythia.

use std::sync::Arc;

use super::classes::require_class;
use super::gpt2::gelu;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, Biases, Embeddings, Limits, Names, Residual};
use crate::model::head::LmHeadNames;
use crate::model::network::rope::Frequencies;
use crate::model::projections::stored_dimension;
use crate::ops::KvShape;

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    require_class(config, "GPTNeoX", &["ForCausalLM"])?;
    let width = config.size(&["hidden_size"], 6144)?;
    let heads = config.size(&["num_attention_heads"], 64)?;
    let head_size = config.head_size(width, heads)?;
    let layers = config.layers(&["num_hidden_layers"], 44)?;
    let shape = KvShape { layers, heads, kv_heads: heads, head_size };

    let rope = Frequencies::parameters(config)?;
    let rotary_size = Frequencies::rotary_size(config, &rope, "rotary_pct", head_size)?;
    let base = config.positive("rotary_emb_base", Some(10_000.0))?;
    let attention_bias = config.get("attention_bias")?.unwrap_or(true);
    let is_parallel = config.get("use_parallel_residual")?.unwrap_or(true);
    let tied = config.get("tie_word_embeddings")? == Some(true);
    let limits = Limits {
        context: config.size(&["max_position_embeddings"], 2048)?,
        vocabulary: config.size(&["vocab_size"], 50_432)?,
        width,
    };
    Ok(Architecture {
        inner: config.size(&["intermediate_size"], 24_576)?,
        activation: gelu(config, "hidden_act")?,
        epsilon: config.epsilon("layer_norm_eps", 1e-5)?,
        residual: if is_parallel { Residual::Parallel } else { Residual::PreNorm },
        ropes: vec![Frequencies::new(config, &rope, base, rotary_size, head_size)?],
        biases: Biases {
            qkv: attention_bias,
            attention_out: attention_bias,
            mlp: true,
            recurrent: false,
        },
        embeddings: Embeddings { tokens: "embed_in", ..Embeddings::default() },
        names: Names {
            root: "gpt_neox.",
            final_norm: Some("final_layer_norm"),
            layers: "layers",
            attention_norm: "input_layernorm",
            qkv: &["attention.query_key_value"],
            qkv_rows: Some(Arc::new(move |row| stored_row(row, shape, rotary_size))),
            attention_out: "attention.dense",
            mlp_norm: "post_attention_layernorm",
            mlp_up: "mlp.dense_h_to_4h",
            mlp_down: "mlp.dense_4h_to_h",
            ..Names::default()
        },
        lm_head: Some(LmHeadNames { names: &["embed_out", "lm_head"], tied }),
        ..Architecture::new(limits, shape)
    })
}

/// The checkpoint's row for our `row` of the QKV projection.
/// The checkpoint interleaves query, key and value by head.
fn stored_row(row: usize, shape: KvShape, rotary_size: usize) -> usize {
    let size = shape.head_size;
    let (part, head, dimension) = (row / shape.width(), row % shape.width() / size, row % size);
    let stored = if part == 2 { dimension } else { stored_dimension(dimension, size, rotary_size) };
    (3 * head + part) * size + stored
}
