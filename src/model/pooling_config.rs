//! An encoder's sentence-transformers settings: length, prompts, pooling and normalisation.

use std::collections::BTreeMap;
use std::path::PathBuf;

use serde::Deserialize;

use super::architecture::Architecture;
use super::kind::ModelKind;
use super::network::pooling::{Pooler, PoolingMode, normalise};
use crate::error::{InferenceError, Result};
use crate::hub::config::Config;
use crate::hub::files::{TokenizerFiles, file_error, read_text, stays_inside};
use crate::hub::source::ModelSource;
use crate::text::Tokenizer;
use crate::text::tokenizer_class;

pub(crate) struct PoolingConfig {
    pub kind: ModelKind,
    /// The most Tokens in an input, special ones included.
    pub longest: usize,
    /// Whether `max_seq_length` is set, which overrides the Tokenizer's `model_max_length`.
    has_own_length: bool,
    lowers_case: bool,
    /// Whether the Model gets `token_type_ids`, which tell the two texts of a pair apart.
    pub has_segments: bool,
    /// Texts that go before an input, by name.
    pub prompts: BTreeMap<String, String>,
    pub default_prompt: Option<String>,
    /// Whether a prompt's positions are pooled too.
    pub pools_prompt: bool,
    pub(super) pooler: Pooler,
    normalises: bool,
    /// The length that the pooled vector is truncated to.
    pub dimensions: usize,
    /// Whether a reranker's score goes through a sigmoid.
    has_sigmoid: bool,
    /// The files that these settings came from, for the fingerprint.
    pub(super) paths: Vec<Option<PathBuf>>,
}

/// An entry of `modules.json`.
#[derive(Deserialize)]
struct Module {
    path: String,
    r#type: String,
}

impl PoolingConfig {
    pub(super) fn read(
        source: &ModelSource,
        config: &Config,
        architecture: &Architecture,
    ) -> Result<Self> {
        let (kind, limits) = (architecture.kind(), architecture.limits);
        let mode = if kind == ModelKind::Reranker { PoolingMode::First } else { PoolingMode::Mean };
        let mut this = Self {
            kind,
            longest: limits.context,
            has_own_length: false,
            lowers_case: false,
            has_segments: false,
            prompts: BTreeMap::new(),
            default_prompt: None,
            pools_prompt: true,
            pooler: Pooler(vec![mode]),
            normalises: false,
            dimensions: usize::MAX,
            has_sigmoid: true,
            paths: Vec::new(),
        };
        this.read_activation(config, "sbert_ce_default_activation_function")?;
        this.read_activation(&config.part(&["sentence_transformers"])?, "activation_fn")?;
        if let Some(path) = source.file("modules.json")? {
            this.read_modules(source, path)?;
            this.read_transformer_config(source)?;
            this.read_prompts(source)?;
        } else if let ModelSource::Folder(folder) = source
            && folder.join("1_Pooling").is_dir()
        {
            let problem = "there is 1_Pooling but no modules.json, which says how to make a vector: \
                           copy the whole folder";
            return Err(file_error(folder, problem));
        }
        let pooled =
            if kind == ModelKind::Reranker { 1 } else { this.pooler.0.len() * limits.width };
        this.dimensions = this.dimensions.min(pooled);
        Ok(this)
    }

    fn file(&mut self, source: &ModelSource, name: &str) -> Result<Option<Config>> {
        let path = source.file(name)?;
        self.paths.push(path.clone());
        path.map(|path| Config::read(&path)).transpose()
    }

    fn read_activation(&mut self, config: &Config, key: &str) -> Result<()> {
        if let Some(name) = config.get::<String>(key)?.filter(|_| self.kind == ModelKind::Reranker)
        {
            self.has_sigmoid = class(&name) == "Sigmoid";
            config.require_one_of(key, Some(class(&name).into()), &["Sigmoid", "Identity"])?;
        }
        Ok(())
    }

    fn read_modules(&mut self, source: &ModelSource, path: PathBuf) -> Result<()> {
        let modules: Vec<Module> = serde_json::from_str(&read_text(&path)?).map_err(|error| {
            file_error(&path, format!("not a list of modules ({error}): copy it again"))
        })?;
        let classes: Vec<&str> = modules.iter().map(|module| class(&module.r#type)).collect();
        let is_here = modules.first().is_some_and(|first| first.path.is_empty());
        match (self.kind, &classes[..]) {
            (ModelKind::Reranker, ["Transformer"]) if is_here => {}
            (ModelKind::Embedder, ["Transformer", "Pooling", rest @ ..])
                if is_here
                    && matches!(rest, [] | ["Normalize"])
                    && stays_inside(&modules[1].path) =>
            {
                let name = format!("{}/config.json", modules[1].path);
                let missing =
                    || file_error(&path, format!("there is no {name}: copy the whole folder"));
                let pooling = self.file(source, &name)?.ok_or_else(missing)?;
                self.pooler = Pooler::read(&pooling)?;
                self.pools_prompt = pooling.get("include_prompt")?.unwrap_or(true);
                self.normalises = !rest.is_empty();
            }
            _ => {
                return Err(file_error(
                    &path,
                    format!(
                        "the modules {} are not supported: use a Model with a Transformer in its top folder \
                     and, if it embeds, then Pooling and perhaps Normalize",
                        classes.join(", ")
                    ),
                ));
            }
        }
        self.paths.push(Some(path));
        Ok(())
    }

    fn read_transformer_config(&mut self, source: &ModelSource) -> Result<()> {
        let names = ["bert", "roberta", "xlm-roberta"]
            .map(|family| format!("sentence_{family}_config.json"));
        let found = names.iter().find_map(|name| self.file(source, name).transpose());
        let Some(input) = found.transpose()? else { return Ok(()) };
        let passed_on = "tokenizer_args processor_kwargs processing_kwargs config_args config_kwargs model_args model_kwargs";
        for key in
            passed_on.split(' ').chain(["query_length", "document_length", "query_expansion"])
        {
            input.require_unset(key)?;
        }
        input.choice("transformer_task", &["feature-extraction", "sequence-classification"])?;
        self.has_own_length = input.get::<usize>("max_seq_length")?.is_some();
        self.longest = self.longest.min(input.size(&["max_seq_length"], self.longest)?);
        self.lowers_case = input.get("do_lower_case")? == Some(true);
        Ok(())
    }

    fn read_prompts(&mut self, source: &ModelSource) -> Result<()> {
        let Some(whole) = self.file(source, "config_sentence_transformers.json")? else {
            return Ok(());
        };
        whole.choice("model_type", &["SentenceTransformer", "CrossEncoder"])?;
        self.read_activation(&whole, "activation_fn")?;
        self.dimensions = whole.size(&["truncate_dim"], usize::MAX)?;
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

    /// Configures the `tokenizer`, and takes its length limit and segment setting.
    pub(super) fn configure_tokenizer(
        &mut self,
        tokenizer: &mut Tokenizer,
        files: &TokenizerFiles,
        config: &Config,
    ) -> Result<()> {
        let settings = tokenizer.read_settings(files, config)?;
        self.has_segments = tokenizer_class::gives_segments(config, &settings)?;
        if self.lowers_case {
            tokenizer.lower_case()?;
        }
        settings.choice("truncation_side", &["right"])?;
        // Where there is no limit, this is 1e30.
        let limit = settings.get::<f64>("model_max_length")?.filter(|_| !self.has_own_length);
        self.longest = self.longest.min(limit.map_or(usize::MAX, |limit| limit as usize));
        let second = (self.kind == ModelKind::Reranker).then_some(&[][..]);
        match tokenizer.frame(&[], second)?.0.len() < self.longest {
            true => Ok(()),
            false => Err(InferenceError::ModelLoadingError(format!(
                "the Model's limit of {} Tokens leaves no room for a text: raise max_seq_length or model_max_length",
                self.longest
            ))),
        }
    }

    /// Post-processes a pooled `vector` or a logit. A request's `dimensions` truncate before
    /// normalising, as OpenAI's do.
    pub fn finish(&self, mut vector: Vec<f32>, dimensions: Option<usize>) -> Vec<f32> {
        if self.kind == ModelKind::Reranker && self.has_sigmoid {
            vector[0] = 1.0 / (1.0 + libm::expf(-vector[0]));
        }
        vector.truncate(dimensions.unwrap_or(usize::MAX));
        if self.normalises {
            normalise(&mut vector);
        }
        vector.truncate(self.dimensions);
        vector
    }
}

/// Python's modules move between releases, so only a class's own name counts.
fn class(path: &str) -> &str {
    path.rsplit('.').next().unwrap_or(path)
}
