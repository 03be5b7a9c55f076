//! GPT-NeoX, and so Pythia.

use super::gpt2::gelu;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{
    Architecture, Biases, Embeddings, HeadKind, Limits, Names, Residual,
};
use crate::model::network::rope::Frequencies;
use crate::ops::KvShape;

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    config.require_each_of("architectures", &["GPTNeoXForCausalLM"])?;
    let width = config.size(&["hidden_size"], 6144)?;
    let heads = config.size(&["num_attention_heads"], 64)?;
    let head_size = config.head_size(width, heads)?;
    let layers = config.layers(&["num_hidden_layers"], 44)?;
    let shape = KvShape { layers, heads, kv_heads: heads, head_size };

    let rope = Frequencies::parameters(config)?;
    let share: f64 =
        rope.get("partial_rotary_factor")?.or(config.get("rotary_pct")?).unwrap_or(0.25);
    let rotary_size = (head_size as f64 * share) as usize;
    if !(0.0..=1.0).contains(&share) || !rotary_size.is_multiple_of(2) {
        let problem = format!(
            "partial_rotary_factor {share} leaves no whole pairs of {head_size} dimensions"
        );
        return Err(config.error(problem));
    }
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
        biases: Biases { qkv: attention_bias, attention_out: attention_bias, mlp: true },
        embeddings: Embeddings { tokens: "embed_in", ..Embeddings::default() },
        names: Names {
            root: "gpt_neox.",
            final_norm: Some("final_layer_norm"),
            layers: "layers",
            attention_norm: "input_layernorm",
            qkv: vec![("attention.query_key_value", 3 * width)],
            qkv_rows: Some(Box::new(move |row| stored_row(row, shape, rotary_size))),
            attention_out: "attention.dense",
            mlp_norm: "post_attention_layernorm",
            mlp_up: "mlp.dense_h_to_4h",
            mlp_down: "mlp.dense_4h_to_h",
            ..Names::default()
        },
        head: HeadKind::LanguageModel { names: &["embed_out", "lm_head"], tied },
        ..Architecture::new(limits, shape)
    })
}

/// The checkpoint's row for our `row` of the QKV projection.
///
/// The checkpoint interleaves query, key and value by head, and pairs dimensions within a head's first
/// `rotary_size`. Our kernels pair dimension `i` with `i + head_size / 2`, so each half of the rotary
/// dimensions moves to the start of a half of the head. Queries and keys move alike, so their products
/// do not change.
fn stored_row(row: usize, shape: KvShape, rotary_size: usize) -> usize {
    let (size, half, pairs) = (shape.head_size, shape.head_size / 2, rotary_size / 2);
    let (part, head, dimension) = (row / shape.width(), row % shape.width() / size, row % size);
    let (side, pair) = (dimension / half, dimension % half);
    let stored = match part {
        2 => dimension,
        _ if pair < pairs => side * pairs + pair,
        _ => rotary_size + side * (half - pairs) + pair - pairs,
    };
    (3 * head + part) * size + stored
}
