//! BERT, and the encoders that differ from it in little but names: RoBERTa, XLM-R, MPNet and DistilBERT.

use super::classes::require_class;
use super::gpt2::gelu;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, Embeddings, Limits, Names, Residual};
use crate::model::head::{ClassifierLayout, HeadActivation};
use crate::ops::{AttentionMask, KvShape};

/// The heads, beside a classifier, whose checkpoints hold a whole encoder.
pub(super) const PRETRAINING: [&str; 2] = ["ForMaskedLM", "ForPreTraining"];

/// Layers that see in both directions. Each uses rope 0 if `has_rope`.
pub(super) fn encoder(limits: Limits, shape: KvShape, has_rope: bool) -> Architecture {
    let mut encoder = Architecture::new(limits, shape);
    for (_, layer) in encoder.attention_layers() {
        (layer.attention.mask, layer.rope) = (AttentionMask::Bidirectional, has_rope.then_some(0));
    }
    encoder
}

/// BERT's layout. `padding` is the id after which positions start, and `vocabulary` is the default size.
fn like_bert(
    config: &Config,
    stem: &str,
    padding: Option<u32>,
    vocabulary: usize,
) -> Result<Architecture> {
    require_class(config, stem, &PRETRAINING)?;
    config.choice("position_embedding_type", &["absolute"])?;
    for key in ["is_decoder", "add_cross_attention", "pruned_heads"] {
        config.require_unset(key)?;
    }
    // The second of two names is DistilBERT's.
    let width = config.size(&["hidden_size", "dim"], 768)?;
    let heads = config.size(&["num_attention_heads", "n_heads"], 12)?;
    let head_size = config.head_size(width, heads)?;
    let layers = config
        .layers(&["num_hidden_layers", "n_layers"], if stem == "DistilBert" { 6 } else { 12 })?;
    let embeddings = Embeddings {
        tokens: "embeddings.word_embeddings",
        segments: Some("embeddings.token_type_embeddings"),
        segment_count: config.size(&["type_vocab_size"], 2)?,
        positions: Some("embeddings.position_embeddings"),
        padding,
        norm: Some("embeddings.LayerNorm"),
    };
    let context =
        config.size(&["max_position_embeddings"], 512)?.saturating_sub(embeddings.first_position());
    let limits = Limits { context, vocabulary: config.size(&["vocab_size"], vocabulary)?, width };
    Ok(Architecture {
        inner: config.size(&["intermediate_size"], 3072)?,
        activation: gelu(config, "hidden_act")?,
        epsilon: config.epsilon("layer_norm_eps", 1e-12)?,
        residual: Residual::PostNorm,
        embeddings,
        names: Names {
            root: "roberta.",
            layers: "encoder.layer",
            attention_norm: "attention.output.LayerNorm",
            qkv: &["attention.self.query", "attention.self.key", "attention.self.value"],
            attention_out: "attention.output.dense",
            mlp_norm: "output.LayerNorm",
            mlp_up: "intermediate.dense",
            mlp_down: "output.dense",
            ..Names::default()
        },
        classifier: ClassifierLayout::first_token(
            "classifier.dense",
            HeadActivation::Tanh,
            "classifier.out_proj",
        ),
        ..encoder(limits, KvShape { layers, heads, kv_heads: heads, head_size }, false)
    })
}

pub(super) fn bert(config: &Config) -> Result<Architecture> {
    let mut bert = like_bert(config, "Bert", None, 30_522)?;
    bert.names.root = "bert.";
    bert.classifier =
        ClassifierLayout::first_token("bert.pooler.dense", HeadActivation::Tanh, "classifier");
    Ok(bert)
}

pub(super) fn roberta(config: &Config) -> Result<Architecture> {
    like_bert(config, "Roberta", config.get("pad_token_id")?.or(Some(1)), 50_265)
}

pub(super) fn xlm_roberta(config: &Config) -> Result<Architecture> {
    like_bert(config, "XLMRoberta", config.get("pad_token_id")?.or(Some(1)), 30_522)
}

pub(super) fn mpnet(config: &Config) -> Result<Architecture> {
    // transformers fixes the padding id, whatever the configuration says.
    let mut mpnet = like_bert(config, "MPNet", Some(1), 30_527)?;
    mpnet.embeddings.segments = None;
    mpnet.names = Names {
        root: "mpnet.",
        relative_bias: Some("encoder.relative_attention_bias"),
        attention_norm: "attention.LayerNorm",
        qkv: &["attention.attn.q", "attention.attn.k", "attention.attn.v"],
        attention_out: "attention.attn.o",
        ..mpnet.names
    };
    Ok(mpnet)
}

pub(super) fn distilbert(config: &Config) -> Result<Architecture> {
    let mut bert = like_bert(config, "DistilBert", None, 30_522)?;
    bert.embeddings.segments = None;
    Ok(Architecture {
        inner: config.size(&["hidden_dim"], 3072)?,
        activation: gelu(config, "activation")?,
        epsilon: 1e-12,
        names: Names {
            root: "distilbert.",
            layers: "transformer.layer",
            attention_norm: "sa_layer_norm",
            qkv: &["attention.q_lin", "attention.k_lin", "attention.v_lin"],
            attention_out: "attention.out_lin",
            mlp_norm: "output_layer_norm",
            mlp_up: "ffn.lin1",
            mlp_down: "ffn.lin2",
            ..Names::default()
        },
        classifier: ClassifierLayout::first_token(
            "pre_classifier",
            HeadActivation::Relu,
            "classifier",
        ),
        ..bert
    })
}
