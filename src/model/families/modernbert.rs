//! ModernBERT. Most layers have a window on both sides, and rotary positions of their own.

use super::bert::{PRETRAINING, encoder};
use super::classes::require_class;
use super::gpt2::gelu;
use super::llama::{FULL, SLIDING};
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{
    Activation, Architecture, Biases, Embeddings, Limits, Names, NormKind,
};
use crate::model::head::{ClassifierLayout, HeadActivation, HiddenLayer};
use crate::model::network::pooling::PoolingMode;
use crate::model::network::rope::Frequencies;
use crate::ops::{AttentionMask, KvShape};

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    require_class(config, "ModernBert", &PRETRAINING)?;
    config.require_each_of("layer_types", &[FULL, SLIDING])?;
    let is_set = |key| config.get(key).map(|flag| flag == Some(true));
    let width = config.size(&["hidden_size"], 768)?;
    let heads = config.size(&["num_attention_heads"], 12)?;
    let head_size = config.head_size(width, heads)?;
    let layers = config.layers(&["num_hidden_layers"], 22)?;
    let limits = Limits {
        context: config.size(&["max_position_embeddings"], 8192)?,
        vocabulary: config.size(&["vocab_size"], 50_368)?,
        width,
    };
    let attention_bias = is_set("attention_bias")?;
    let mut bert = Architecture {
        inner: config.size(&["intermediate_size"], 1152)?,
        activation: match config.get::<String>("hidden_activation")?.as_deref() {
            Some("silu" | "swish") => Activation::SwiGlu,
            _ if gelu(config, "hidden_activation")? == Activation::ErfGelu => Activation::ErfGeGlu,
            _ => Activation::GeGlu,
        },
        norm: if is_set("norm_bias")? { NormKind::Layer } else { NormKind::UnbiasedLayer },
        epsilon: config.epsilon("norm_eps", 1e-5)?,
        biases: Biases {
            qkv: attention_bias,
            attention_out: attention_bias,
            mlp: is_set("mlp_bias")?,
            recurrent: false,
        },
        embeddings: Embeddings {
            tokens: "embeddings.tok_embeddings",
            norm: Some("embeddings.norm"),
            ..Embeddings::default()
        },
        names: Names {
            root: "model.",
            final_norm: Some("final_norm"),
            layers: "layers",
            attention_norm: "attn_norm",
            skips_first_norm: true,
            qkv: &["attn.Wqkv"],
            attention_out: "attn.Wo",
            mlp_norm: "mlp_norm",
            mlp_gate: Some("mlp.Wi"),
            mlp_up: "mlp.Wi",
            mlp_down: "mlp.Wo",
            ..Names::default()
        },
        classifier: classifier(config)?,
        ..encoder(limits, KvShape { layers, heads, kv_heads: heads, head_size }, true)
    };

    let listed = config.for_each_layer::<String>("layer_types", layers)?;
    let pattern = config.size(&["global_attn_every_n_layers"], 3)?;
    let window = AttentionMask::TwoSidedWindow(config.size(&["local_attention"], 128)? / 2);
    for (index, layer) in bert.attention_layers() {
        if listed.as_ref().map_or(index % pattern != 0, |list| list[index] == SLIDING) {
            (layer.attention.mask, layer.rope) = (window, Some(1));
        }
    }
    let by_type = config.part(&["rope_parameters"])?;
    for (kind, key, base) in
        [(FULL, "global_rope_theta", 160_000.0), (SLIDING, "local_rope_theta", 10_000.0)]
    {
        let rope = by_type.part(&[kind])?.overridden(config.part(&["rope_scaling"])?);
        bert.ropes.push(Frequencies::whole(
            config,
            &rope,
            config.positive(key, Some(base))?,
            head_size,
        )?);
    }
    Ok(bert)
}

fn classifier(config: &Config) -> Result<ClassifierLayout> {
    let activation = match config
        .choice("classifier_activation", &["gelu", "silu", "gelu_new", "gelu_pytorch_tanh"])?
        .as_str()
    {
        "gelu" => HeadActivation::ErfGelu,
        "silu" => HeadActivation::Silu,
        _ => HeadActivation::TanhGelu,
    };
    let is_biased = config.get("classifier_bias")? == Some(true);
    let is_mean = config.choice("classifier_pooling", &["cls", "mean"])? == "mean";
    Ok(ClassifierLayout {
        pooling: if is_mean { PoolingMode::Mean } else { PoolingMode::First },
        hidden: Some(HiddenLayer {
            name: "head.dense",
            is_biased,
            activation,
            norm: Some("head.norm"),
        }),
        out: "classifier",
        is_biased: true,
    })
}
