//! nomic-bert: BERT with rotary positions, SwiGLU and no biases.
//!
//! Its published configurations have GPT-2's names for sizes. transformers reads BERT's.

use super::bert::{PRETRAINING, encoder};
use super::classes::require_class;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{
    Activation, Architecture, Biases, Embeddings, Limits, Names, Residual,
};
use crate::model::head::{ClassifierLayout, HeadActivation};
use crate::model::network::rope::Frequencies;
use crate::ops::KvShape;

/// Options of Nomic's own code that its text Models leave off.
const UNSET: [&str; 9] = [
    "prenorm",
    "parallel_block",
    "causal",
    "use_rms_norm",
    "qkv_proj_bias",
    "mlp_fc1_bias",
    "mlp_fc2_bias",
    "rotary_emb_interleaved",
    "rotary_emb_scale_base",
];

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    require_class(config, "NomicBert", &PRETRAINING)?;
    if config.get::<usize>("moe_every_n_layers")?.is_some_and(|every| every > 0) {
        return Err(
            config.error("the Model has experts, which are not supported: use a dense Model")
        );
    }
    UNSET.into_iter().try_for_each(|key| config.require_unset(key))?;
    config.choice("hidden_act", &["silu", "swish"])?;
    config.choice("activation_function", &["swiglu"])?;
    config.within("rotary_emb_fraction", 1.0..=1.0)?;

    let width = config.size(&["hidden_size", "n_embd"], 768)?;
    let heads = config.size(&["num_attention_heads", "n_head"], 12)?;
    let head_size = config.size(&["head_dim"], (width / heads).max(1))?;
    let layers = config.layers(&["num_hidden_layers", "n_layer"], 12)?;
    let limits = Limits {
        context: config.size(&["max_trained_positions", "max_position_embeddings"], 2048)?,
        vocabulary: config.size(&["vocab_size"], 30_528)?,
        width,
    };
    // Dynamic scaling starts beyond the trained length, where it depends on a batch's longest text.
    let mut rope = Frequencies::parameters(config)?;
    let base =
        rope.positive("rope_theta", Some(config.positive("rotary_emb_base", Some(1000.0))?))?;
    let is_dynamic = rope.get::<String>("rope_type")?.as_deref() == Some("dynamic")
        || config.get::<f32>("rotary_scaling_factor")?.is_some();
    if is_dynamic {
        rope = Config::default();
    }
    Ok(Architecture {
        inner: config.size(&["intermediate_size", "n_inner"], 3072)?,
        activation: Activation::SwiGlu,
        epsilon: config.epsilon("layer_norm_eps", config.epsilon("layer_norm_epsilon", 1e-12)?)?,
        residual: Residual::PostNorm,
        ropes: vec![Frequencies::whole(config, &rope, base, head_size)?],
        extrapolates: !is_dynamic,
        biases: Biases::default(),
        embeddings: Embeddings {
            tokens: "embeddings.word_embeddings",
            segments: Some("embeddings.token_type_embeddings"),
            segment_count: config.size(&["type_vocab_size"], 2)?,
            norm: Some("emb_ln"),
            ..Embeddings::default()
        },
        names: Names {
            root: "nomic_bert.",
            layers: "encoder.layers",
            attention_norm: "norm1",
            qkv: &["attn.Wqkv"],
            attention_out: "attn.out_proj",
            mlp_norm: "norm2",
            mlp_gate: Some("mlp.fc12"),
            mlp_up: "mlp.fc11",
            mlp_down: "mlp.fc2",
            ..Names::default()
        },
        classifier: ClassifierLayout::first_token(
            "nomic_bert.pooler.dense",
            HeadActivation::Tanh,
            "classifier",
        ),
        ..encoder(limits, KvShape { layers, heads, kv_heads: heads, head_size }, true)
    })
}
