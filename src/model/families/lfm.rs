//! LFM2 and LFM3: most layers are gated short convolutions.

use super::llama::{self, Defaults, FULL, SLIDING};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{
    Architecture, AttentionGate, Biases, Mixer, Names, RecurrentNames,
};
use crate::model::network::rope::Frequencies;
use crate::ops::{AttentionMask, RecurrentKind, RecurrentShape};

const LFM2: Defaults = Defaults {
    class: "Lfm2",
    vocabulary: 65_536,
    context: 128_000,
    width: 2560,
    inner: 12_288,
    layers: 32,
    heads: 32,
    kv_heads: Some(8),
    head_size: None,
    rope_base: 1e6,
    tied: true,
};

const LFM3: Defaults = Defaults {
    class: "Lfm3",
    vocabulary: 128_000,
    width: 2048,
    inner: 7680,
    layers: 24,
    heads: 16,
    kv_heads: Some(4),
    head_size: Some(128),
    ..LFM2
};

const CONVOLUTION: &str = "conv";

/// What both have in common. `usual_type` gives a layer's type if `layer_types` is absent.
fn hybrid(
    config: &Config,
    defaults: &Defaults,
    taps: usize,
    usual_type: impl Fn(usize) -> &'static str,
) -> Result<(Architecture, Vec<String>)> {
    let mut lfm = llama::without_positions(config, defaults)?;
    let count = lfm.layers.len();
    let types = config.for_each_layer("layer_types", count)?;
    let types: Vec<String> =
        types.unwrap_or_else(|| (0..count).map(|at| usual_type(at).into()).collect());
    let kind = RecurrentKind::ShortConvolution { width: lfm.limits.width };
    let convolution =
        Mixer::Recurrent(RecurrentShape { taps: llama::taps(config, "conv_L_cache", taps)?, kind });
    for (layer, _) in lfm.layers.iter_mut().zip(&types).filter(|(_, name)| *name == CONVOLUTION) {
        layer.mixer = convolution;
    }
    lfm.epsilon = config.epsilon("norm_eps", config.epsilon("rms_norm_eps", 1e-5)?)?;
    lfm.biases =
        Biases { mlp: false, recurrent: config.get("conv_bias")? == Some(true), ..lfm.biases };
    lfm.names = Names {
        final_norm: Some("embedding_norm"),
        attention_norm: "operator_norm",
        mlp_norm: "ffn_norm",
        mlp_gate: Some("feed_forward.w1"),
        mlp_up: "feed_forward.w3",
        mlp_down: "feed_forward.w2",
        recurrent: RecurrentNames {
            inputs: &["conv.in_proj"],
            convolution: "conv.conv",
            out: "conv.out_proj",
            ..RecurrentNames::default()
        },
        ..lfm.names
    };
    Ok((lfm, types))
}

pub(super) fn lfm2(config: &Config) -> Result<Architecture> {
    config.require_each_of("layer_types", &[FULL, CONVOLUTION])?;
    let attending: Option<Vec<usize>> = config.get("full_attn_idxs")?;
    let usual_type = |at| {
        if attending.as_ref().is_none_or(|all| all.contains(&at)) { FULL } else { CONVOLUTION }
    };
    let (mut lfm, _) = hybrid(config, &LFM2, 3, usual_type)?;
    let base = config.positive("rope_theta", Some(LFM2.rope_base))?;
    lfm.ropes.push(Frequencies::whole(
        config,
        &Frequencies::parameters(config)?,
        base,
        lfm.shape.head_size,
    )?);
    lfm.names.qk_norms = Some(["self_attn.q_layernorm", "self_attn.k_layernorm"]);
    lfm.names.attention_out = "self_attn.out_proj";

    lfm.inner = config.size(&["block_ff_dim"], lfm.inner)?;
    if config.get("block_auto_adjust_ff_dim")? != Some(false) {
        lfm.inner = 2 * lfm.inner / 3;
        // A null multiplier also turns the rounding off.
        let key = "block_ffn_dim_multiplier";
        if let Some(factor) =
            config.within(key, 0.0..=64.0)?.or((!config.mentions(key)).then_some(1.0_f64))
        {
            let multiple = config.size(&["block_multiple_of"], 256)?;
            lfm.inner = ((factor * lfm.inner as f64) as usize).next_multiple_of(multiple);
        }
    }
    Ok(Architecture { inner: lfm.inner.max(1), ..lfm })
}

pub(super) fn lfm3(config: &Config) -> Result<Architecture> {
    config.require_each_of("layer_types", &[FULL, SLIDING, CONVOLUTION])?;
    let usual_type = |at: usize| match at % 4 {
        2 => FULL,
        0 if at > 0 => SLIDING,
        _ => CONVOLUTION,
    };
    let (mut lfm, types) = hybrid(config, &LFM3, 7, usual_type)?;
    let window = AttentionMask::SlidingWindow(config.size(&["sliding_window"], 256)?);
    for (_, layer) in lfm.attention_layers().filter(|(index, _)| types[*index] == SLIDING) {
        (layer.attention.mask, layer.rope) = (window, Some(1));
    }
    lfm.ropes = Frequencies::by_layer_type(config, 0.5, [lfm.shape.head_size; 2])?;
    lfm.names.qk_norms = Some(["self_attn.q_norm", "self_attn.k_norm"]);
    if config.get("use_attention_gate")? != Some(false) {
        lfm.names.attention_gate = Some(AttentionGate::ByHead("self_attn.gate_proj"));
    }
    if config.get("use_sandwich_norm")? != Some(false) {
        lfm.names.attention_out_norm = Some("post_operator_norm");
        lfm.names.mlp_out_norm = Some("post_ffn_norm");
    }
    Ok(lfm)
}
