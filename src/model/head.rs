//! Which head reads a backbone's hidden states: what a family offers, and what a Model's files choose.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::kind::ModelKind;
use super::network::pooling::PoolingMode;
use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::files::{file_error, read_text};
use crate::hub::source::ModelSource;

pub(super) const CLASSIFIER_CLASS: &str = "ForSequenceClassification";
pub(super) const MODEL_SETTINGS: &str = "config_sentence_transformers.json";
const MODULES: &str = "modules.json";
const MOST_LABELS: usize = 1 << 16;

/// A decoder's language-model head. Like a classifier's, its names do not take the backbone's root.
#[derive(Clone, Copy)]
pub(super) struct LmHeadNames {
    /// The checkpoint may use any one of these.
    pub names: &'static [&'static str],
    pub tied: bool,
}

/// A family's `…ForSequenceClassification` head.
#[derive(Clone, Copy)]
pub(super) struct ClassifierLayout {
    pub pooling: PoolingMode,
    pub hidden: Option<HiddenLayer>,
    pub out: &'static str,
    pub is_biased: bool,
}

/// A classifier's layer between the pooled vector and the logits.
#[derive(Clone, Copy)]
pub(super) struct HiddenLayer {
    pub name: &'static str,
    pub is_biased: bool,
    pub activation: HeadActivation,
    /// A norm after the activation, of the backbone's kind.
    pub norm: Option<&'static str>,
}

#[derive(Clone, Copy)]
pub(super) enum HeadActivation {
    Identity,
    Tanh,
    Relu,
    Sigmoid,
    Silu,
    ErfGelu,
    TanhGelu,
}

impl ClassifierLayout {
    pub const OF_DECODERS: Self =
        Self { pooling: PoolingMode::Last, hidden: None, out: "score", is_biased: false };

    /// BERT's kind of head, which reads the first Token.
    pub fn first_token(name: &'static str, activation: HeadActivation, out: &'static str) -> Self {
        let hidden = Some(HiddenLayer { name, is_biased: true, activation, norm: None });
        Self { pooling: PoolingMode::First, hidden, out, is_biased: true }
    }
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
pub(super) struct Module {
    pub path: String,
    r#type: String,
}

impl Module {
    pub fn class(&self) -> &str {
        class(&self.r#type)
    }
}

/// Python's modules move between releases, so only a class's own name counts.
pub(super) fn class(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}

/// What a Model's files say that it is for.
pub(super) struct Task {
    pub kind: ModelKind,
    /// A sentence-transformers folder's `modules.json`, and its entries.
    pub modules: Option<(PathBuf, Vec<Module>)>,
    /// The labels of a classification head, by id. Empty if the Model is not run with one.
    pub labels: Vec<String>,
    /// Whether the Model is named as a Qwen3-Reranker, whose first releases declare nothing in their files.
    pub is_qwen3_reranker: bool,
}

impl Task {
    pub const GENERATION: Self = Self {
        kind: ModelKind::Generator,
        modules: None,
        labels: Vec::new(),
        is_qwen3_reranker: false,
    };

    /// `is_decoder` says whether the family has a language-model head.
    pub fn read(source: &ModelSource, config: &Config, is_decoder: bool) -> Result<Self> {
        let classes: Vec<String> = config.get("architectures")?.unwrap_or_default();
        let classifies = classes.iter().any(|class| class.ends_with(CLASSIFIER_CLASS));
        let family: String = config.get("model_type")?.unwrap_or_default();
        // GPT-2's classes all end in `Model`, and generate with the tied head.
        let is_bare = |class: &String| family != "gpt2" && class.ends_with("Model");
        let generates = is_decoder && !classifies && !classes.iter().any(is_bare);
        let found = if generates { source.file_if_known(MODULES) } else { source.file(MODULES) }?;
        let modules = found.map(read_modules).transpose()?;
        let is_qwen3_reranker =
            family == "qwen3" && source.short_name().to_lowercase().contains("qwen3-reranker");

        let has = |class| modules.iter().flat_map(|(_, all)| all).any(|one| one.class() == class);
        let mut labels = Vec::new();
        let kind = if has("LogitScore") {
            ModelKind::Reranker
        } else if has("Pooling") {
            let settings = source.file(MODEL_SETTINGS)?.map(|path| Config::read(&path));
            match settings.transpose()?.unwrap_or_default().get::<String>("model_type")? {
                Some(class) if class == "CrossEncoder" => ModelKind::Reranker,
                _ => ModelKind::Embedder,
            }
        } else if classifies {
            labels = read_labels(config)?;
            if labels.len() == 1 { ModelKind::Reranker } else { ModelKind::Classifier }
        } else if modules.is_some() || !is_decoder {
            ModelKind::Embedder
        } else if !generates {
            return Err(config.error(format!(
                "architectures has {}, which has no head, and there is no {MODULES} to say how to \
                 make a vector: use a whole sentence-transformers folder",
                classes.join(", ")
            )));
        } else if is_qwen3_reranker {
            ModelKind::Reranker
        } else {
            ModelKind::Generator
        };
        Ok(Self { kind, modules, labels, is_qwen3_reranker })
    }
}

fn read_modules(path: PathBuf) -> Result<(PathBuf, Vec<Module>)> {
    match serde_json::from_str(&read_text(&path)?) {
        Ok(modules) => Ok((path, modules)),
        Err(error) => {
            Err(file_error(&path, format!("not a list of modules ({error}): copy it again")))
        }
    }
}

/// `id2label`, or else the names that transformers makes up.
fn read_labels(config: &Config) -> Result<Vec<String>> {
    let named: BTreeMap<String, serde_json::Value> = config.get("id2label")?.unwrap_or_default();
    let count = config.size(&["num_labels"], if named.is_empty() { 2 } else { named.len() })?;
    if count > MOST_LABELS {
        return Err(config.error(format!("{count} labels are over the limit of {MOST_LABELS}")));
    }
    let label = |id: usize| match named.get(&id.to_string()) {
        _ if named.len() != count => Ok(format!("LABEL_{id}")),
        Some(name) => Ok(name.as_str().map_or_else(|| name.to_string(), str::to_owned)),
        None => Err(config.error(format!("id2label has no label for id {id}: number them from 0"))),
    };
    (0..count).map(label).collect()
}
