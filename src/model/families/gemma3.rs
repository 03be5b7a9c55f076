//! Gemma 3's text Models. Most layers have a sliding window, and rotary positions of their own.

use super::gpt2::TANH_GELUS;
use super::llama::{self, Defaults, FULL, SLIDING};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Activation, Architecture, NormKind};
use crate::model::network::rope::Frequencies;
use crate::ops::{Attention, AttentionMask};

pub(super) const GEMMA3: Defaults = Defaults {
    class: "Gemma3",
    vocabulary: 262_208,
    context: 131_072,
    width: 2304,
    inner: 9216,
    layers: 26,
    heads: 8,
    kv_heads: Some(4),
    head_size: Some(256),
    rope_base: 1e6,
    tied: true,
};

/// What Gemma 3 and 4 have in common: GeGLU, scaled embeddings, and a norm on each side of each sublayer.
pub(super) fn sandwiched(config: &Config, defaults: &Defaults) -> Result<Architecture> {
    let mut gemma = llama::without_positions(config, defaults)?;
    config.choice("hidden_activation", &TANH_GELUS)?;
    config.require_each_of("layer_types", &[FULL, SLIDING])?;
    gemma.scales.embedding = (gemma.limits.width as f32).sqrt();
    gemma.names.qk_norms = Some(["self_attn.q_norm", "self_attn.k_norm"]);
    gemma.names.mlp_norm = "pre_feedforward_layernorm";
    gemma.names.attention_out_norm = Some("post_attention_layernorm");
    gemma.names.mlp_out_norm = Some("post_feedforward_layernorm");
    gemma.biases.mlp = false;
    Ok(Architecture { activation: Activation::GeGlu, ..gemma })
}

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let mut gemma = sandwiched(config, &GEMMA3)?;
    for key in ["attn_logit_softcapping", "final_logit_softcapping"] {
        config.require_unset(key)?;
    }

    let listed = config.for_each_layer::<String>("layer_types", gemma.layers.len())?;
    let pattern = config.size(&["sliding_window_pattern"], 6)?;
    let size = config.size(&["sliding_window"], 4096)?;
    // EmbeddingGemma sees both ways.
    let (window, full) = match config.get("use_bidirectional_attention")? {
        Some(true) => (AttentionMask::TwoSidedWindow(size / 2), AttentionMask::Bidirectional),
        _ => (AttentionMask::SlidingWindow(size), AttentionMask::Causal),
    };
    let scale = 1.0 / config.positive("query_pre_attn_scalar", Some(256.0))?.sqrt();
    for (index, layer) in gemma.attention_layers() {
        let slides =
            listed.as_ref().map_or((index + 1) % pattern != 0, |list| list[index] == SLIDING);
        let mask = if slides { window } else { full };
        (layer.attention, layer.rope) = (Attention { scale, mask }, Some(slides.into()));
    }

    let by_type = config.part(&["rope_parameters"])?;
    let full = by_type.part(&[FULL])?.overridden(config.part(&["rope_scaling"])?);
    for (rope, key, base) in [
        (full, "rope_theta", GEMMA3.rope_base),
        (by_type.part(&[SLIDING])?, "rope_local_base_freq", 10_000.0),
    ] {
        let base = config.positive(key, Some(base))?;
        gemma.ropes.push(Frequencies::whole(config, &rope, base, gemma.shape.head_size)?);
    }
    Ok(Architecture { norm: NormKind::ZeroCentredRms, ..gemma })
}
