//! BERT, RoBERTa and XLM-R, as embedders and as cross-encoders.

use super::gpt2::gelu;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Architecture, Embeddings, HeadKind, Limits, Names, Residual};
use crate::ops::{Attention, AttentionMask, KvShape};

pub(super) fn architecture(config: &Config) -> Result<Architecture> {
    let family: String = config.get("model_type")?.unwrap_or_default();
    let class = match family.as_str() {
        "bert" => "Bert",
        "roberta" => "Roberta",
        _ => "XLMRoberta",
    };
    let known = ["ForSequenceClassification", "Model", "ForMaskedLM", "ForPreTraining"]
        .map(|head| format!("{class}{head}"));
    config.require_each_of("architectures", &known.each_ref().map(String::as_str))?;
    config.choice("position_embedding_type", &["absolute"])?;
    for key in ["is_decoder", "add_cross_attention", "pruned_heads"] {
        config.require_unset(key)?;
    }
    let classifies =
        config.get::<Vec<String>>("architectures")?.unwrap_or_default().contains(&known[0]);
    let named = config.part(&["id2label"])?.entries().count();
    let labels = config.size(&["num_labels"], if named == 0 { 2 } else { named })?;
    if classifies && labels != 1 {
        let problem = format!(
            "the Model is a classifier with {labels} labels: use a cross-encoder, which has one"
        );
        return Err(config.error(problem));
    }

    let is_bert = family == "bert";
    let width = config.size(&["hidden_size"], 768)?;
    let heads = config.size(&["num_attention_heads"], 12)?;
    let head_size = config.head_size(width, heads)?;
    let layers = config.layers(&["num_hidden_layers"], 12)?;
    let attention =
        Attention { scale: 1.0 / (head_size as f32).sqrt(), mask: AttentionMask::Bidirectional };
    let embeddings = Embeddings {
        tokens: "embeddings.word_embeddings",
        segments: Some("embeddings.token_type_embeddings"),
        segment_count: config.size(&["type_vocab_size"], 2)?,
        positions: Some("embeddings.position_embeddings"),
        padding: if is_bert { None } else { config.get("pad_token_id")?.or(Some(1)) },
        norm: Some("embeddings.LayerNorm"),
    };
    let positions = config.size(&["max_position_embeddings"], 512)?;
    let context = positions.saturating_sub(embeddings.first_position());
    let vocabulary =
        config.size(&["vocab_size"], if family == "roberta" { 50_265 } else { 30_522 })?;
    let qkv = &["attention.self.query", "attention.self.key", "attention.self.value"];
    let limits = Limits { context, vocabulary, width };
    let mut bert = Architecture {
        inner: config.size(&["intermediate_size"], 3072)?,
        activation: gelu(config, "hidden_act")?,
        epsilon: config.epsilon("layer_norm_eps", 1e-12)?,
        residual: Residual::PostNorm,
        embeddings,
        names: Names {
            root: if is_bert { "bert." } else { "roberta." },
            layers: "encoder.layer",
            attention_norm: "attention.output.LayerNorm",
            qkv,
            attention_out: "attention.output.dense",
            mlp_norm: "output.LayerNorm",
            mlp_up: "intermediate.dense",
            mlp_down: "output.dense",
            ..Names::default()
        },
        head: match (classifies, is_bert) {
            (false, _) => HeadKind::Pooling,
            (true, true) => HeadKind::Classifier { dense: "bert.pooler.dense", out: "classifier" },
            (true, false) => {
                HeadKind::Classifier { dense: "classifier.dense", out: "classifier.out_proj" }
            }
        },
        ..Architecture::new(limits, KvShape { layers, heads, kv_heads: heads, head_size })
    };
    bert.attention_layers()
        .for_each(|(_, layer)| (layer.attention, layer.rope) = (attention, None));
    Ok(bert)
}
