//! From a Model's files to the Model on a backend.
//!
//! Configurations are checked first, so that a Model that cannot run is not downloaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use super::architecture::Architecture;
use super::common::Common;
use super::contents::Contents;
use super::decision_config::DecisionConfig;
use super::encoder::Encoder;
use super::families;
use super::fingerprint::Origin;
use super::generator::{Adapter, Model};
use super::gguf;
use super::head::{LmHeadNames, Task};
use super::kind::{ModelKind, ModelSummary};
use super::network::backbone::Backbone;
use super::network::lm_head::LmHead;
use super::network::pooled_head::{HeadLayer, PooledHead};
use super::pooling_config::PoolingConfig;
use super::weights::checkpoint::Checkpoint;
use super::weights::draft::QuantizeStep;
use super::weights::lora::{BaseModel, Lora, LoraConfig};
use super::weights::reader::Reader;
use crate::error::Remedy::{AdapterOption, KernelsOption, ReferenceKernels, RunAsEncoder};
use crate::error::{InferenceError, Result};
use crate::hub;
use crate::hub::config::Config;
use crate::hub::files::Files;
use crate::hub::gguf::{Gguf, Header};
use crate::hub::source::{ModelSource, is_hub_id};
use crate::ops::{Backend, Format, Needs, Precision};
use crate::runtime::Resources;
use crate::text::Tokenizer;

const MOST_ADAPTERS: usize = 256;

/// An adapter's name, and where it is: first a Hub id or folder, then the source that was opened.
#[derive(Clone)]
pub(super) struct NamedAdapter<L = String> {
    pub name: String,
    pub location: L,
}

/// The sources of a Model and of its adapters.
pub(super) struct ModelSources {
    name: String,
    base: ModelSource,
    /// The files of `base` that hold the Model, if those are GGUF.
    gguf: Option<Gguf>,
    adapters: Vec<NamedAdapter<ModelSource>>,
    /// Whether `name` is itself an adapter, which then comes first in `adapters`.
    is_adapter: bool,
}

/// A Model's `config.json`, the network that it describes, and what the Model is for.
struct Description {
    config: Config,
    architecture: Architecture,
    task: Task,
    /// `None` if only the weights will tell.
    is_quantized: Option<bool>,
}

/// A Model of any kind, before its head is loaded and its Tokenizer configured.
struct Loaded {
    common: Common,
    backbone: Backbone,
    tokenizer: Tokenizer,
    checkpoint: Checkpoint,
    config: Config,
    task: Task,
    contents: Contents,
    loras: Vec<Lora>,
}

/// What a Model is loaded onto.
pub(super) struct Target<'a> {
    pub backend: Box<dyn Backend>,
    /// Whether other kernels may stand in if these cannot run the Model.
    pub may_fall_back: bool,
    pub resources: &'a Resources,
}

impl ModelSources {
    pub fn open(name: &str, adapters: &[NamedAdapter], options: &hub::Options) -> Result<Self> {
        let at = |revision| hub::Options { revision, ..options.clone() };
        let (base, gguf) = match Gguf::named(name, options)? {
            Some((base, gguf)) => (base, Some(gguf)),
            None => (ModelSource::open(name, options)?, None),
        };
        let mut this =
            Self { name: name.into(), base, gguf, adapters: Vec::new(), is_adapter: false };
        if this.gguf.is_none() && this.base.is_adapter()? {
            let remedy = format!("name the base as the Model, and add this with {AdapterOption}");
            let lost = |cause| {
                let message = format!("{name} is an adapter whose base {cause}. Or {remedy}");
                InferenceError::invalid("model", message)
            };
            let base = this.with_repair(|| LoraConfig::read(&this.base)?.base())?;
            let BaseModel { id, revision } =
                base.ok_or_else(|| lost("is not named: set base_model_name_or_path".into()))?;
            let base = ModelSource::open(&id, &at(revision))
                .map_err(|error| lost(format!("cannot be found: {error}")))?;
            let location = std::mem::replace(&mut this.base, base);
            this.adapters.push(NamedAdapter { name: name.into(), location });
            this.is_adapter = true;
        } else if this.gguf.is_none() {
            this.gguf = Gguf::inside(&this.base)?;
        }
        if adapters.len() > MOST_ADAPTERS {
            let message =
                format!("{name} has {} adapters, and may have {MOST_ADAPTERS}", adapters.len());
            return Err(InferenceError::invalid("adapters", message));
        }
        for NamedAdapter { name, location } in adapters {
            if this.adapters.iter().any(|known| known.name == *name) {
                let message = format!("two adapters are named {name}");
                return Err(InferenceError::invalid("adapters", message));
            }
            let location = match location.split_once('@') {
                Some((id, revision)) if is_hub_id(id) && !Path::new(location).exists() => {
                    ModelSource::open(id, &at(Some(revision.into())))?
                }
                _ => ModelSource::open(location, &at(None))?,
            };
            this.adapters.push(NamedAdapter { name: name.clone(), location });
        }
        Ok(this)
    }

    fn repair(&self) -> Result<bool> {
        let mut all = self.adapters.iter().map(|adapter| &adapter.location).chain([&self.base]);
        all.try_fold(false, |repaired, source| Ok(source.repair()? || repaired))
    }

    /// If `read` fails, checks the cached weights, fetches damaged ones and tries once more.
    pub fn with_repair<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
        let outcome = match read() {
            Err(error @ InferenceError::InvalidInput { .. }) => Err(error),
            Err(_) if self.repair()? => read(),
            outcome => outcome,
        };
        outcome.map_err(|error| match error {
            InferenceError::GenerationError(cause) => InferenceError::ModelLoadingError(cause),
            error => error,
        })
    }

    fn describe(&self) -> Result<Description> {
        if let Some(files) = &self.gguf {
            let header = files.header(&self.base)?;
            let (config, architecture) = gguf::describe(&header)?;
            return Ok(Description {
                config,
                architecture,
                task: Task::GENERATION,
                is_quantized: header.is_quantized(),
            });
        }
        let config = self.base.config()?;
        if self.is_adapter && config.require_unset("quantization_config").is_err() {
            let message = format!(
                "{} is an adapter of {}, which is quantised: name that base's full weights as the \
                 Model, and add the adapter with {AdapterOption}",
                self.name,
                self.base.name()
            );
            return Err(InferenceError::invalid("model", message));
        }
        let architecture = families::architecture(&config)?;
        let task = Task::read(&self.base, &config, architecture.lm_head.is_some())?;
        if task.kind == ModelKind::Generator {
            families::require_causal(&config, &architecture)?;
        } else if !self.adapters.is_empty() {
            let message = format!(
                "{} is an encoder, which takes no adapters: merge them with PEFT's merge_and_unload()",
                self.name
            );
            return Err(InferenceError::invalid("adapters", message));
        }
        Ok(Description { config, architecture, task, is_quantized: Some(false) })
    }

    pub fn kind(&self) -> Result<ModelKind> {
        // Every GGUF file that loads holds a generator.
        if self.gguf.is_some() { Ok(ModelKind::Generator) } else { Ok(self.describe()?.task.kind) }
    }

    pub fn summary(&self) -> Result<ModelSummary> {
        let kind = self.describe()?.task.kind;
        let own =
            self.adapters.first().filter(|_| self.is_adapter).map(|adapter| &adapter.location);
        let weights = match (own, &self.gguf) {
            (Some(adapter), _) => adapter.adapter_weights().map(|path| vec![path]),
            (None, Some(files)) => files.paths(&self.base),
            (None, None) => self.base.weights(),
        };
        let sizes =
            weights.into_iter().flatten().filter_map(|path| Some(path.metadata().ok()?.len()));
        Ok(ModelSummary {
            kind,
            bytes: sizes.sum(),
            revision: own.unwrap_or(&self.base).revision(),
        })
    }

    /// The name by which an adapter may know the Model.
    fn base_name(&self) -> String {
        match (&self.base, &self.gguf) {
            (ModelSource::Folder(_), Some(files)) => files.name().into(),
            _ => self.base.name(),
        }
    }

    /// The adapters are fetched first, so that a wrong base is not downloaded.
    fn fetch(&self, with_template: bool) -> Result<(Vec<Lora>, Contents)> {
        let (mut loras, mut tokenizer) = (Vec::new(), None);
        for (at, NamedAdapter { location: source, .. }) in self.adapters.iter().enumerate() {
            let config = LoraConfig::read(source)?;
            if at == 0 && self.is_adapter {
                tokenizer = source.tokenizer_files(true)?;
            } else {
                config.check_base_name(&self.base)?;
            }
            loras.push(Lora::open(source, config)?);
        }
        if let Some(files) = &self.gguf {
            let paths = files.paths(&self.base)?;
            let header = Header::read(&paths[0])?;
            return Ok((loras, Contents::Gguf(paths, header)));
        }
        let files = self.base.files(with_template)?;
        let tokenizer = tokenizer.unwrap_or(files.tokenizer);
        Ok((loras, Contents::Transformers(Files { tokenizer, ..files })))
    }

    /// Fetches and verifies every file, and returns the GGUF file, or the folder, of the Model or adapter that was named.
    pub fn download(&self) -> Result<PathBuf> {
        let fetch = || {
            let Description { config, mut architecture, task, .. } = self.describe()?;
            let with_template = task.kind == ModelKind::Generator
                || PoolingConfig::read(&self.base, &config, &architecture, &task)?
                    .input
                    .needs_template();
            let (_, contents) = self.fetch(with_template)?;
            self.repair()?;
            contents.checkpoint(&mut architecture)?;
            contents.tokenizer()?;
            if task.kind == ModelKind::Generator {
                self.decision_configs();
            }
            Ok(match contents {
                Contents::Gguf(paths, _) => paths[0].clone(),
                _ if self.is_adapter => {
                    self.adapters[0].location.adapter_config()?.path.with_file_name("")
                }
                _ => config.path.with_file_name(""),
            })
        };
        self.with_repair(fetch)
    }

    /// The path that every Model takes. An encoder comes with its `pooling`.
    fn load_backbone(
        &self,
        description: Description,
        target: Target,
        pooling: Option<&PoolingConfig>,
    ) -> Result<Loaded> {
        let Description { config, mut architecture, task, is_quantized } = description;
        let (kind, Resources { ledger, turns, .. }) = (task.kind, target.resources);
        let backend = target.backend_for(architecture.needs(!self.adapters.is_empty()))?;
        let backend = if is_quantized == Some(true) { self.for_blocks(backend)? } else { backend };
        // The least that a weight may take, in bytes.
        let least = match backend.for_blocks().filter(|_| is_quantized != Some(false)) {
            Some(_) => 0.5,
            None => backend.weight_bytes(Format::Bf16) as f64,
        };
        ledger.require_room(&*backend, least * architecture.parameters())?;

        let (loras, contents) = self.fetch(pooling.is_none_or(|own| own.input.needs_template()))?;
        let head_files = pooling.iter().flat_map(|own| &own.paths);
        let paths = contents.paths(&config).into_iter().chain(head_files.map(Option::as_ref));
        let origin = Origin::note(paths, &self.base);
        let checkpoint = contents.checkpoint(&mut architecture)?;
        let backend = if checkpoint.is_quantized() { self.for_blocks(backend)? } else { backend };
        let adapter_bytes: f64 = loras.iter().map(Lora::loaded_bytes).sum();
        let bytes = checkpoint.loaded_bytes(&*backend) + adapter_bytes;
        ledger.require_room(&*backend, bytes)?;
        let share = ledger.enter(&*backend, bytes as u64, kind == ModelKind::Generator);

        let (tokenizer, backbone) = thread::scope(|scope| {
            let path = contents.tokenizer_path();
            let tokenizer = scope.spawn(|| contents.tokenizer());
            let backbone = Backbone::load(architecture, &Reader::new(&checkpoint, &*backend));
            (tokenizer.join().unwrap_or_else(|_| Err(Tokenizer::damaged(path, ""))), backbone)
        });
        let (tokenizer, backbone) = (tokenizer?, backbone?);
        let (name, turns) = (self.name.clone(), Arc::clone(turns));
        let common = Common { name, backend, origin, share, turns };
        Ok(Loaded { common, backbone, tokenizer, checkpoint, config, task, contents, loras })
    }

    /// The Model's settings for decisions, and then each adapter's, which by default are the Model's.
    fn decision_configs(&self) -> Vec<Result<DecisionConfig>> {
        // A GGUF file is a whole Model, whatever lies beside it.
        let own = if self.gguf.is_some() { Ok(None) } else { DecisionConfig::read(&self.base) }
            .map(Option::unwrap_or_default);
        let of_adapter = |adapter: &NamedAdapter<ModelSource>| {
            DecisionConfig::read(&adapter.location)?.map_or_else(|| own.clone(), Ok)
        };
        [own.clone()].into_iter().chain(self.adapters.iter().map(of_adapter)).collect()
    }

    /// The `backend` as it runs a quantised file.
    fn for_blocks(&self, backend: Box<dyn Backend>) -> Result<Box<dyn Backend>> {
        if backend.precision() == Precision::Int8 {
            let message = format!(
                "{} is quantised already, so int8 would only lose accuracy: use the default precision",
                self.name
            );
            return Err(InferenceError::invalid("precision", message));
        }
        Ok(backend.for_blocks().unwrap_or(backend))
    }

    pub fn generator(&self, target: Target) -> Result<Model> {
        let description = self.describe()?;
        let kind = description.task.kind;
        if kind != ModelKind::Generator {
            let is_by_name =
                description.task.is_qwen3_reranker && description.task.modules.is_none();
            let other = if is_by_name {
                ". Its name decides that: to generate, load a copy with another name"
            } else {
                ""
            };
            return Err(
                self.wrong_kind(kind, &format!("which generates no text: {RunAsEncoder}{other}"))
            );
        }
        let Loaded {
            common, mut backbone, mut tokenizer, checkpoint, config, contents, loras, ..
        } = self.load_backbone(description, target, None)?;
        let (end_tokens, recommended_sampling) =
            contents.configure_generator(&mut tokenizer, &config)?;
        let Some(LmHeadNames { names, tied }) = backbone.architecture.lm_head else {
            unreachable!("a generator has a language-model head")
        };
        let file = Reader::new(&checkpoint, &*common.backend);
        let mut head = LmHead::load(names, tied, &backbone.architecture, &file)?;

        let mut adapters = Vec::new();
        for (at, (lora, NamedAdapter { name, .. })) in
            loras.into_iter().zip(&self.adapters).enumerate()
        {
            let updates = lora.updates(&backbone.architecture)?;
            if at > 0 || !self.is_adapter {
                lora.config.check_base_weights(&self.base_name(), &checkpoint)?;
            }
            let mut layers = backbone.linears_mut().into_iter().zip(updates);
            layers.try_for_each(|(linear, update)| linear.add_adapter(update))?;
            adapters.push(Adapter { name: name.clone(), origin: lora.origin });
        }
        if common.backend.precision() == Precision::Int8 {
            // The layers were quantised as they loaded. The head needs hidden states from all of them.
            QuantizeStep::Screen.run(&mut backbone, &mut head, &tokenizer, &*common.backend)?;
        }
        Ok(Model {
            profile: common.backend.profile(),
            weight_bits: checkpoint.weight_bits(&*common.backend),
            common,
            tokenizer: Arc::new(tokenizer),
            backbone,
            head,
            end_tokens,
            recommended_sampling,
            decision_configs: self.decision_configs(),
            adapters,
            is_adapter: self.is_adapter,
        })
    }

    pub fn encoder(&self, target: Target) -> Result<Encoder> {
        let description = self.describe()?;
        let Description { config, architecture, task, .. } = &description;
        if task.kind == ModelKind::Generator {
            let remedy = "not an encoder: name one, such as sentence-transformers/all-MiniLM-L6-v2 to embed, or \
                          distilbert/distilbert-base-uncased-finetuned-sst-2-english to classify";
            return Err(self.wrong_kind(ModelKind::Generator, remedy));
        }
        let mut pooling = PoolingConfig::read(&self.base, config, architecture, task)?;
        let Loaded { common, backbone, mut tokenizer, checkpoint, config, task, contents, .. } =
            self.load_backbone(description, target, Some(&pooling))?;
        if let Contents::Transformers(files) = &contents {
            pooling.input.configure_tokenizer(&mut tokenizer, &files.tokenizer, &config, &task)?;
        }
        if task.kind == ModelKind::Reranker && pooling.layers.is_empty() {
            let id = |word| {
                let known = tokenizer
                    .id_of(word)
                    .filter(|&id| (id as usize) < backbone.architecture.limits.vocabulary);
                known.ok_or_else(|| {
                    Tokenizer::damaged(contents.tokenizer_path(), format!("it has no Token {word}"))
                })
            };
            pooling.layers.push(HeadLayer::TokenLogits(vec![id("yes")?, id("no")?]));
        }
        let head = PooledHead::load(
            &pooling.layers,
            &backbone.architecture,
            &Reader::new(&checkpoint, &*common.backend),
        )?;
        let (tokenizer, config) = (Arc::new(tokenizer), Arc::new(pooling));
        Ok(Encoder { common, tokenizer, backbone, head, config })
    }

    fn wrong_kind(&self, kind: ModelKind, remedy: &str) -> InferenceError {
        let message = format!("{} is {}, {remedy}", self.name, kind.with_article());
        InferenceError::refused(Some("model"), "wrong_model_kind", message)
    }
}

impl Target<'_> {
    fn backend_for(self, needs: Needs) -> Result<Box<dyn Backend>> {
        match self.backend.fallback(needs) {
            None => Ok(self.backend),
            Some(other) if self.may_fall_back => Ok(other),
            Some(_) => {
                let message = format!(
                    "these CUDA kernels cannot run this Model: drop {KernelsOption}, or use {ReferenceKernels}"
                );
                Err(InferenceError::invalid("kernels", message))
            }
        }
    }
}
