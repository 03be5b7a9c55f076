//! GPT-NeoX, and so Pythia.

use super::gpt2::gelu;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{
    Architecture, Biases, Embeddings, HeadKind, LayerKind, Limits, Names, NormKind, Residual,
    Scales,
};
use crate::model::network::rope::Frequencies;
use crate::ops::{Attention, KvShape};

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
    let turned = (head_size as f64 * share) as usize;
    if !(0.0..=1.0).contains(&share) || !turned.is_multiple_of(2) {
        let problem = format!(
            "partial_rotary_factor {share} leaves no whole pairs of {head_size} dimensions"
        );
        return Err(config.error(problem));
    }
    let base = config.positive("rotary_emb_base", Some(10_000.0))?;
    let attention = Attention::causal(1.0 / (head_size as f32).sqrt());
    let attention_bias = config.get("attention_bias")?.unwrap_or(true);
    let is_parallel = config.get("use_parallel_residual")?.unwrap_or(true);
    let tied = config.get("tie_word_embeddings")? == Some(true);
    Ok(Architecture {
        limits: Limits {
            context: config.size(&["max_position_embeddings"], 2048)?,
            vocabulary: config.size(&["vocab_size"], 50_432)?,
            width,
        },
        shape,
        inner: config.size(&["intermediate_size"], 24_576)?,
        activation: gelu(config, "hidden_act")?,
        norm: NormKind::Layer,
        epsilon: config.epsilon("layer_norm_eps", 1e-5)?,
        residual: if is_parallel { Residual::Parallel } else { Residual::PreNorm },
        layers: vec![LayerKind { attention, rope: Some(0) }; layers],
        ropes: vec![Frequencies::new(config, &rope, base, [turned, head_size])?],
        scales: Scales::NONE,
        biases: Biases { qkv: attention_bias, attention_out: attention_bias, mlp: true },
        embeddings: Embeddings { tokens: "embed_in", ..Embeddings::default() },
        names: Names {
            root: "gpt_neox.",
            final_norm: Some("final_layer_norm"),
            layers: "layers",
            attention_norm: "input_layernorm",
            qkv: vec![("attention.query_key_value", 3 * width)],
            qkv_rows: Some(Box::new(move |row| stored_row(row, shape, turned))),
            attention_out: "attention.dense",
            mlp_norm: "post_attention_layernorm",
            mlp_up: "mlp.dense_h_to_4h",
            mlp_down: "mlp.dense_4h_to_h",
            ..Names::default()
        },
        head: HeadKind::LanguageModel { names: &["embed_out", "lm_head"], tied },
    })
}

/// A checkpoint has each head's query, key and value together, and pairs the dimensions that it turns
/// among themselves. We pair a head's halves, so half of those move to the start of each. Queries and keys
/// move alike, which leaves their products as they were.
fn stored_row(row: usize, shape: KvShape, turned: usize) -> usize {
    let (size, half, pairs) = (shape.head_size, shape.head_size / 2, turned / 2);
    let (part, head, dimension) = (row / shape.width(), row % shape.width() / size, row % size);
    let (side, pair) = (dimension / half, dimension % half);
    let stored = match part {
        2 => dimension,
        _ if pair < pairs => side * pairs + pair,
        _ => turned + side * (half - pairs) + pair - pairs,
    };
    (3 * head + part) * size + stored
}
