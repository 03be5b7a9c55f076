//! The modules of a sentence-transformers folder that follow its Transformer.

use std::path::{Path, PathBuf};

use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::files::{file_error, stays_inside};
use crate::hub::source::ModelSource;
use crate::model::architecture::Architecture;
use crate::model::head::{HeadActivation, Module, class};
use crate::model::kind::ModelKind;
use crate::model::network::pooled_head::HeadLayer;
use crate::model::network::pooling::{Pooler, PoolingMode};
use crate::model::weights::reader::Projection;

/// The modules that may follow `Pooling`.
const AFTER_POOLING: [&str; 4] = ["Dense", "LayerNorm", "Dropout", "Normalize"];

/// By PyTorch's class. The first is `Dense`'s default.
const ACTIVATIONS: [(&str, HeadActivation); 6] = [
    ("Tanh", HeadActivation::Tanh),
    ("Identity", HeadActivation::Identity),
    ("ReLU", HeadActivation::Relu),
    ("GELU", HeadActivation::ErfGelu),
    ("Sigmoid", HeadActivation::Sigmoid),
    ("SiLU", HeadActivation::Silu),
];

pub(super) struct DeclaredHead {
    pub pooler: Pooler,
    pub pools_prompt: bool,
    pub layers: Vec<HeadLayer>,
    /// Whether the last module normalises. That is left out of `layers`, since a request may truncate first.
    pub normalises: bool,
    /// The size of the head's output.
    pub width: usize,
}

/// Reads a file of settings, and adds it to the `paths` even if it is absent.
pub(super) fn noted_config(
    source: &ModelSource,
    name: &str,
    paths: &mut Vec<Option<PathBuf>>,
) -> Result<Option<Config>> {
    let path = source.file(name)?;
    paths.push(path.clone());
    path.map(|path| Config::read(&path)).transpose()
}

/// The head that the `modules` in the file `list` make. Their files are added to the `paths`.
pub(super) fn read(
    source: &ModelSource,
    (list, modules): (&Path, &[Module]),
    architecture: &Architecture,
    kind: ModelKind,
    paths: &mut Vec<Option<PathBuf>>,
) -> Result<DeclaredHead> {
    let classes = Vec::from_iter(modules.iter().map(Module::class));
    let is_known = match &classes[..] {
        ["Transformer"] => kind != ModelKind::Embedder,
        ["Transformer", "LogitScore"] => true,
        ["Transformer", "Pooling", rest @ ..] => {
            rest.iter().all(|class| AFTER_POOLING.contains(class))
        }
        _ => false,
    };
    if !is_known || !modules[0].path.is_empty() {
        return Err(file_error(
            list,
            format!(
                "the modules {} are not supported: use a Model with a Transformer in its top folder, and then \
             LogitScore, or Pooling and any of {}",
                classes.join(", "),
                AFTER_POOLING.join(", ")
            ),
        ));
    }

    let (pooler, width) = (Pooler(vec![PoolingMode::Last]), architecture.limits.width);
    let mut head =
        DeclaredHead { pooler, pools_prompt: true, layers: Vec::new(), normalises: false, width };
    for module in &modules[1..] {
        let mut file = |name: &str| {
            let name = format!("{}/{name}", module.path);
            let found = if stays_inside(&name) { source.file(&name)? } else { None };
            paths.push(found.clone());
            let remedy = "copy the whole folder, or save it again with sentence-transformers";
            found.ok_or_else(|| file_error(list, format!("there is no {name}: {remedy}")))
        };
        match module.class() {
            "Dropout" => {}
            "Normalize" => head.layers.push(HeadLayer::Normalise),
            "LayerNorm" => {
                head.layers.push(HeadLayer::LayerNorm(file("model.safetensors")?, head.width))
            }
            class => {
                let config = Config::read(&file("config.json")?)?;
                match class {
                    "Pooling" => head.add_pooling(&config)?,
                    "Dense" => head.add_dense(&config, file("model.safetensors")?)?,
                    _ => head.add_logit_score(&config, architecture.limits.vocabulary)?,
                }
            }
        }
    }
    if kind == ModelKind::Embedder {
        head.normalises = head.layers.pop_if(|last| matches!(last, HeadLayer::Normalise)).is_some();
    } else if modules.len() > 1 && head.width != 1 {
        let problem =
            format!("the modules give {} numbers for a pair, but a reranker gives one", head.width);
        return Err(file_error(list, problem));
    }
    paths.push(Some(list.into()));
    Ok(head)
}

impl DeclaredHead {
    fn add_pooling(&mut self, config: &Config) -> Result<()> {
        self.pooler = Pooler::read(config)?;
        self.pools_prompt = config.get("include_prompt")?.unwrap_or(true);
        self.width *= self.pooler.0.len();
        Ok(())
    }

    fn add_dense(&mut self, config: &Config, weights: PathBuf) -> Result<()> {
        config.require_unset("use_residual")?;
        config.choice("module_input_name", &["sentence_embedding"])?;
        config.choice("module_output_name", &["sentence_embedding", "scores"])?;
        let (key, names) = ("activation_function", ACTIVATIONS.map(|(name, _)| name));
        let named = config.get::<String>(key)?.map_or(names[0].into(), |path| class(&path).into());
        let activation = ACTIVATIONS[config.require_one_of(key, Some(named), &names)?].1;
        let (outputs, biased) =
            (config.size(&["out_features"], self.width)?, config.get("bias")?.unwrap_or(true));
        let projection = Projection { biased, ..Projection::plain("linear", self.width, outputs) };
        self.layers.push(HeadLayer::Dense { file: Some(weights), projection, activation });
        self.width = outputs;
        Ok(())
    }

    fn add_logit_score(&mut self, config: &Config, vocabulary: usize) -> Result<()> {
        config.choice("module_input_name", &["causal_logits"])?;
        let id = |key| config.within(key, 0..=vocabulary as u32 - 1);
        let yes = id("true_token_id")?.ok_or_else(|| config.error("true_token_id is missing"))?;
        self.layers
            .push(HeadLayer::TokenLogits([yes].into_iter().chain(id("false_token_id")?).collect()));
        self.width = 1;
        Ok(())
    }
}
