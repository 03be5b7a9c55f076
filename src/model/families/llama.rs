//! Llama, and what the families that descend from it have in common.

use super::classes::require_class;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{
    Activation, Architecture, Biases, Embeddings, Limits, Names, NormKind,
};
use crate::model::head::LmHeadNames;
use crate::model::network::rope::Frequencies;
use crate::ops::KvShape;

pub(super) const FULL: &str = "full_attention";
pub(super) const SLIDING: &str = "sliding_attention";

/// Real convolutions cover 3 to 7 positions.
const MOST_TAPS: usize = 64;

/// How the names of a family's classes start in transformers, and its defaults for absent keys.
pub(super) struct Defaults {
    pub class: &'static str,
    pub vocabulary: usize,
    pub context: usize,
    pub width: usize,
    pub inner: usize,
    pub layers: usize,
    pub heads: usize,
    /// `None` means `heads`.
    pub kv_heads: Option<usize>,
    /// `None` means `width / heads`.
    pub head_size: Option<usize>,
    pub rope_base: f32,
    pub tied: bool,
}

pub(super) const LLAMA: Defaults = Defaults {
    class: "Llama",
    vocabulary: 32_000,
    context: 2048,
    width: 4096,
    inner: 11_008,
    layers: 32,
    heads: 32,
    kv_heads: None,
    head_size: None,
    rope_base: 10_000.0,
    tied: false,
};

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    descendant(config, &LLAMA)
}

/// A Llama with other `defaults`.
pub(super) fn descendant(config: &Config, defaults: &Defaults) -> Result<Architecture> {
    let mut architecture = without_positions(config, defaults)?;
    // Granite 4.0 has the second name.
    config.require_each_of("layer_types", &[FULL, "attention"])?;
    config.choice("hidden_act", &["silu", "swish"])?;
    config.require_unset("use_sliding_window")?;
    let (rope, head_size) = (Frequencies::parameters(config)?, architecture.shape.head_size);
    let base = config.positive("rope_theta", Some(defaults.rope_base))?;
    architecture.ropes.push(Frequencies::whole(config, &rope, base, head_size)?);
    Ok(architecture)
}

/// The positions that a causal convolution covers.
pub(super) fn taps(config: &Config, key: &str, default: usize) -> Result<usize> {
    Ok(config.within(key, 1..=MOST_TAPS)?.unwrap_or(default))
}

/// A Llama without ropes. Every layer uses rope 0, which the caller must add.
pub(super) fn without_positions(config: &Config, defaults: &Defaults) -> Result<Architecture> {
    require_class(config, defaults.class, &["ForCausalLM"])?;
    config.require_unset("rope_interleaved")?;

    let width = config.size(&["hidden_size"], defaults.width)?;
    let heads = config.size(&["num_attention_heads"], defaults.heads)?;
    let usual = defaults.kv_heads.filter(|_| !config.mentions("num_key_value_heads"));
    let kv_heads = config.size(&["num_key_value_heads"], usual.unwrap_or(heads))?;
    if !heads.is_multiple_of(kv_heads) {
        let problem = format!(
            "num_attention_heads {heads} is not a multiple of num_key_value_heads {kv_heads}"
        );
        return Err(config.error(problem));
    }
    let head_size =
        config.size(&["head_dim"], defaults.head_size.unwrap_or((width / heads).max(1)))?;
    let layers = config.layers(&["num_hidden_layers"], defaults.layers)?;
    let shape = KvShape { layers, heads, kv_heads, head_size };
    let attention_bias = config.get("attention_bias")? == Some(true);
    let mlp_bias = config.get("mlp_bias")? == Some(true);
    let tied = config.get("tie_word_embeddings")?.unwrap_or(defaults.tied);
    let limits = Limits {
        context: config.size(&["max_position_embeddings"], defaults.context)?,
        vocabulary: config.size(&["vocab_size"], defaults.vocabulary)?,
        width,
    };
    Ok(Architecture {
        inner: config.size(&["intermediate_size"], defaults.inner)?,
        activation: Activation::SwiGlu,
        norm: NormKind::Rms,
        epsilon: config.epsilon("rms_norm_eps", 1e-6)?,
        biases: Biases {
            qkv: attention_bias,
            attention_out: attention_bias,
            mlp: mlp_bias,
            recurrent: false,
        },
        embeddings: Embeddings { tokens: "embed_tokens", ..Embeddings::default() },
        names: Names {
            root: "model.",
            final_norm: Some("norm"),
            layers: "layers",
            attention_norm: "input_layernorm",
            qkv: &["self_attn.q_proj", "self_attn.k_proj", "self_attn.v_proj"],
            attention_out: "self_attn.o_proj",
            mlp_norm: "post_attention_layernorm",
            mlp_gate: Some("mlp.gate_proj"),
            mlp_up: "mlp.up_proj",
            mlp_down: "mlp.down_proj",
            ..Names::default()
        },
        lm_head: Some(LmHeadNames { names: &["lm_head"], tied }),
        ..Architecture::new(limits, shape)
    })
}
