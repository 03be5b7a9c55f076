//! How an encoder's texts are read and its outputs made: length, prompts, pooling, the head and its activation.

mod input;
mod modules;

use std::collections::BTreeMap;
use std::path::PathBuf;

pub(crate) use self::input::{InputFormat, MessageFormat};
use super::architecture::Architecture;
use super::head::{HeadActivation, HiddenLayer, MODEL_SETTINGS, Task, class};
use super::kind::ModelKind;
use super::network::encoder_input::EncoderInput;
use super::network::pooled_head::HeadLayer;
use super::network::pooling::{Pooler, PoolingMode, normalise};
use super::weights::reader::Projection;
use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::files::file_error;
use crate::hub::source::ModelSource;

pub(crate) struct PoolingConfig {
    pub kind: ModelKind,
    pub input: InputFormat,
    /// Texts that go before an input, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// Whether a prompt's positions are pooled too.
    pub pools_prompt: bool,
    pub(super) pooler: Pooler,
    pub(super) layers: Vec<HeadLayer>,
    normalises: bool,
    /// The length that the head's output is truncated to.
    pub dimensions: usize,
    /// Whether a reranker's score goes through a sigmoid.
    has_sigmoid: bool,
    /// Empty without a classification head.
    pub labels: Vec<String>,
    pub problem: ProblemType,
    /// The files that these settings came from, for the fingerprint.
    pub(super) paths: Vec<Option<PathBuf>>,
}

/// What a classifier's numbers are.
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum ProblemType {
    /// One label is right, and the probabilities add up to 1.
    SingleLabel,
    /// Each label has a probability of its own.
    MultiLabel,
    /// The numbers are scores, not probabilities.
    Regression,
}

/// What a request wants made of the head's output.
#[derive(Clone, Copy, Debug)]
pub(crate) enum Wanted {
    Vector { dimensions: Option<usize> },
    Score,
    Probabilities,
}

impl PoolingConfig {
    pub(super) fn read(
        source: &ModelSource,
        config: &Config,
        architecture: &Architecture,
        task: &Task,
    ) -> Result<Self> {
        let mut this = Self {
            kind: task.kind,
            input: InputFormat::new(architecture, task),
            prompts: BTreeMap::new(),
            default_prompt: None,
            pools_prompt: true,
            pooler: Pooler(vec![PoolingMode::Mean]),
            layers: Vec::new(),
            normalises: false,
            dimensions: architecture.limits.width,
            has_sigmoid: true,
            labels: task.labels.clone(),
            problem: ProblemType::SingleLabel,
            paths: Vec::new(),
        };
        this.read_activation(config, "sbert_ce_default_activation_function")?;
        this.read_activation(&config.part(&["sentence_transformers"])?, "activation_fn")?;
        if !task.labels.is_empty() {
            this.add_classifier(config, architecture)?;
        }
        if let Some((path, entries)) = &task.modules {
            let has_own_head = !task.labels.is_empty();
            let head =
                modules::read(source, (path, entries), architecture, task.kind, &mut this.paths)?;
            if !has_own_head {
                (this.pooler, this.layers, this.dimensions) =
                    (head.pooler, head.layers, head.width);
                (this.pools_prompt, this.normalises) = (head.pools_prompt, head.normalises);
            }
            this.input.read_transformer_config(source, config, architecture, &mut this.paths)?;
            this.read_model_settings(source)?;
        } else if let ModelSource::Folder(folder) = source
            && folder.join("1_Pooling").is_dir()
        {
            let problem = "there is 1_Pooling but no modules.json, which says how to make a vector: \
                           copy the whole folder";
            return Err(file_error(folder, problem));
        } else if this.kind == ModelKind::Reranker && task.labels.is_empty() {
            // The loader adds the logits of `yes` and `no`, once there is a Tokenizer.
            (this.pooler, this.dimensions) = (Pooler(vec![PoolingMode::Last]), 1);
        }
        if task.is_qwen3_reranker {
            // An extra entry, so that the fingerprint differs from that of the same files under another name.
            this.paths.push(None);
        }
        Ok(this)
    }

    /// The family's classification head, with the activation that transformers' pipeline gives it.
    fn add_classifier(&mut self, config: &Config, architecture: &Architecture) -> Result<()> {
        let (layout, width, count) =
            (architecture.classifier, architecture.limits.width, self.labels.len());
        let dense = |name, outputs, biased, activation| {
            let projection = Projection { biased, ..Projection::plain(name, width, outputs) };
            HeadLayer::Dense { file: None, projection, activation }
        };
        if let Some(HiddenLayer { name, is_biased, activation, norm }) = layout.hidden {
            self.layers.push(dense(name, width, is_biased, activation));
            self.layers.extend(norm.map(HeadLayer::Norm));
        }
        self.layers.push(dense(layout.out, count, layout.is_biased, HeadActivation::Identity));
        let text = config.part(&["text_config"])?;
        let padding = if config.mentions("text_config") { &text } else { config }
            .get::<i64>("pad_token_id")?;
        let mode = match (layout.pooling, padding.and_then(|id| id.try_into().ok())) {
            (PoolingMode::Last, Some(id)) => PoolingMode::LastBefore(id),
            (mode, _) => mode,
        };
        let known = ["single_label_classification", "multi_label_classification", "regression"];
        self.problem = match config.choice("problem_type", &known)?.as_str() {
            "regression" => ProblemType::Regression,
            name if name == known[1] || count == 1 => ProblemType::MultiLabel,
            _ => ProblemType::SingleLabel,
        };
        (self.pooler, self.dimensions) = (Pooler(vec![mode]), count);
        Ok(())
    }

    fn read_activation(&mut self, config: &Config, key: &str) -> Result<()> {
        if let Some(name) = config.get::<String>(key)?.filter(|_| self.kind == ModelKind::Reranker)
        {
            self.has_sigmoid = class(&name) == "Sigmoid";
            config.require_one_of(key, Some(class(&name).into()), &["Sigmoid", "Identity"])?;
        }
        Ok(())
    }

    fn read_model_settings(&mut self, source: &ModelSource) -> Result<()> {
        let Some(whole) = modules::noted_config(source, MODEL_SETTINGS, &mut self.paths)? else {
            return Ok(());
        };
        whole.choice("model_type", &["SentenceTransformer", "CrossEncoder"])?;
        self.read_activation(&whole, "activation_fn")?;
        self.dimensions = self.dimensions.min(whole.size(&["truncate_dim"], usize::MAX)?);
        let prompts: BTreeMap<String, Option<String>> = whole.get("prompts")?.unwrap_or_default();
        // These two prompts always exist, and are empty by default.
        self.prompts = ["query", "document"].map(|name| (name.into(), String::new())).into();
        self.prompts
            .extend(prompts.into_iter().map(|(name, text)| (name, text.unwrap_or_default())));
        self.default_prompt = whole.get("default_prompt_name")?;
        match &self.default_prompt {
            Some(name) if !self.prompts.contains_key(name) => Err(whole
                .error(format!("default_prompt_name is {name}, which is not among the prompts"))),
            _ => Ok(()),
        }
    }

    /// Whether the Model can do the work of this `kind`. A reranker with a classification head classifies too.
    pub fn serves(&self, kind: ModelKind) -> bool {
        kind == self.kind || kind == ModelKind::Classifier && !self.labels.is_empty()
    }

    /// The first position of `input` whose hidden state is pooled.
    pub fn first_pooled(&self, input: &EncoderInput) -> usize {
        self.pooler.wanted(input).start
    }

    /// Post-processes the head's `output`. A request's `dimensions` truncate before normalising, as OpenAI's do.
    pub fn finish(&self, mut output: Vec<f32>, wanted: Wanted) -> Vec<f32> {
        let sigmoid = |output: &mut [f32]| {
            output.iter_mut().for_each(|x| *x = HeadActivation::Sigmoid.apply(*x))
        };
        match (wanted, self.problem) {
            (Wanted::Vector { dimensions }, _) => {
                output.truncate(dimensions.unwrap_or(usize::MAX));
                if self.normalises {
                    normalise(&mut output);
                }
                output.truncate(self.dimensions);
            }
            (Wanted::Score, _) if self.has_sigmoid => sigmoid(&mut output),
            (Wanted::Score, _) | (_, ProblemType::Regression) => {}
            (_, ProblemType::MultiLabel) => sigmoid(&mut output),
            (_, ProblemType::SingleLabel) => {
                let largest = output.iter().copied().fold(f32::MIN, f32::max);
                output.iter_mut().for_each(|x| *x = libm::expf(*x - largest));
                let total: f64 = output.iter().map(|&x| f64::from(x)).sum();
                output.iter_mut().for_each(|x| *x /= total as f32);
            }
        }
        output
    }
}
