//! BERT, RoBERTa and XLM-R: the encoders.

use super::gpt2::gelu;
use crate::error::Result;
use crate::hub::config::Config;
use crate::model::architecture::{Activation, Limits};
use crate::model::kind::ModelKind;
use crate::ops::KvShape;

pub(super) const TYPES: [&str; 3] = ["bert", "roberta", "xlm-roberta"];

pub(in crate::model) struct Architecture {
    pub limits: Limits,
    pub shape: KvShape,
    pub inner: usize,
    pub activation: Activation,
    pub epsilon: f32,
    /// How many kinds of segment have an embedding.
    pub segments: usize,
    /// RoBERTa's positions start after this id, which also has none of its own.
    pub padding: Option<u32>,
    /// What comes before the tensors' names, unless it was saved without a head.
    pub root: &'static str,
    /// The whole names of a cross-encoder's two last layers.
    pub classifier: Option<[&'static str; 2]>,
}

impl Architecture {
    pub fn kind(&self) -> ModelKind {
        if self.classifier.is_some() { ModelKind::Reranker } else { ModelKind::Embedder }
    }

    pub fn first_position(&self) -> usize {
        self.padding.map_or(0, |id| id as usize + 1)
    }
}

pub(super) fn architecture(config: &Config, family: &str) -> Result<Architecture> {
    let class = match family {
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
        let problem =
            format!("it is a classifier with {labels} labels: use a cross-encoder, which has one");
        return Err(config.error(problem));
    }

    let is_bert = family == "bert";
    let width = config.size(&["hidden_size"], 768)?;
    let heads = config.size(&["num_attention_heads"], 12)?;
    let layers = config.layers(&["num_hidden_layers"], 12)?;
    let padding = if is_bert { None } else { config.get("pad_token_id")?.or(Some(1)) };
    let positions = config.size(&["max_position_embeddings"], 512)?;
    let context = positions.saturating_sub(padding.map_or(0, |id: u32| id as usize + 1));
    let vocabulary =
        config.size(&["vocab_size"], if family == "roberta" { 50_265 } else { 30_522 })?;
    Ok(Architecture {
        limits: Limits { context, vocabulary, width },
        shape: KvShape {
            layers,
            heads,
            kv_heads: heads,
            head_size: config.head_size(width, heads)?,
        },
        inner: config.size(&["intermediate_size"], 3072)?,
        activation: gelu(config, "hidden_act")?,
        epsilon: config.epsilon("layer_norm_eps", 1e-12)?,
        segments: config.size(&["type_vocab_size"], 2)?,
        padding,
        root: if is_bert { "bert." } else { "roberta." },
        classifier: classifies.then_some(match is_bert {
            true => ["bert.pooler.dense", "classifier"],
            false => ["classifier.dense", "classifier.out_proj"],
        }),
    })
}
