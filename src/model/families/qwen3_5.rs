//! Qwen3.5: most layers are gated delta nets, and the others have gated attention.

use super::llama::{self, Defaults, LLAMA};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, AttentionGate, Mixer, NormKind, RecurrentNames};
use crate::model::network::rope::Frequencies;
use crate::ops::{DeltaShape, LARGEST_DELTA_HEAD, RecurrentKind, RecurrentShape};

const QWEN3_5: Defaults = Defaults {
    class: "Qwen3_5",
    vocabulary: 248_320,
    context: 32_768,
    inner: 12_288,
    heads: 16,
    kv_heads: Some(4),
    head_size: Some(256),
    ..LLAMA
};

const LINEAR: &str = "linear_attention";

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let mut qwen = llama::without_positions(config, &QWEN3_5)?;
    config.choice("hidden_act", &["silu", "swish"])?;
    config.require_each_of("layer_types", &[llama::FULL, LINEAR])?;
    let head_size = |key| Ok(config.within(key, 1..=LARGEST_DELTA_HEAD)?.unwrap_or(128));
    let [key_size, value_size]: [Result<usize>; 2] =
        ["linear_key_head_dim", "linear_value_head_dim"].map(head_size);
    let delta = DeltaShape {
        key_heads: config.size(&["linear_num_key_heads"], 16)?,
        value_heads: config.size(&["linear_num_value_heads"], 32)?,
        key_size: key_size?,
        value_size: value_size?,
        has_tiled_output: false,
    };
    if !delta.value_heads.is_multiple_of(delta.key_heads) {
        return Err(
            config.error("linear_num_value_heads is not a multiple of linear_num_key_heads")
        );
    }
    let taps = llama::taps(config, "linear_conv_kernel_dim", 4)?;
    let listed = config.for_each_layer::<String>("layer_types", qwen.layers.len())?;
    let interval = config.size(&["full_attention_interval"], 4)?;
    for (index, layer) in qwen.layers.iter_mut().enumerate() {
        if listed.as_ref().map_or((index + 1) % interval != 0, |list| list[index] == LINEAR) {
            layer.mixer =
                Mixer::Recurrent(RecurrentShape { taps, kind: RecurrentKind::GatedDelta(delta) });
        }
    }

    // For text, the three position ids of `mrope_section` are equal, which makes plain rotary positions.
    let (rope, size) = (Frequencies::parameters(config)?, qwen.shape.head_size);
    let rotary_size = Frequencies::rotary_size(config, &rope, "partial_rotary_factor", size)?;
    let base = config.positive("rope_theta", Some(QWEN3_5.rope_base))?;
    qwen.ropes.push(Frequencies::new(config, &rope, base, rotary_size, size)?);

    qwen.names.attention_gate = Some(AttentionGate::InQueries { rotary_size });
    qwen.names.qk_norms = Some(["self_attn.q_norm", "self_attn.k_norm"]);
    qwen.names.recurrent = RecurrentNames {
        inputs: &[
            "linear_attn.in_proj_qkv",
            "linear_attn.in_proj_b",
            "linear_attn.in_proj_a",
            "linear_attn.in_proj_z",
        ],
        convolution: "linear_attn.conv1d",
        out: "linear_attn.out_proj",
        rates: "linear_attn.A_log",
        has_log_rates: true,
        rate_biases: "linear_attn.dt_bias",
        norm: "linear_attn.norm",
    };
    qwen.biases.mlp = false;
    Ok(Architecture { norm: NormKind::ZeroCentredRms, ..qwen })
}
