//! From a Model's files to the Model on a backend.
//!
//! Configurations are judged first, so that what cannot run is not downloaded.

use std::path::{Path, PathBuf};
use std::sync::Arc;
use std::thread;

use super::common::Common;
use super::families::Family;
use super::fingerprint::Origin;
use super::generation_config;
use super::generator::{Adapter, Model};
use super::kind::ModelKind;
use super::network::decoder::Decoder;
use super::network::encoder::{Encoder, Stack};
use super::pooling_config::PoolingConfig;
use super::weights::checkpoint::Checkpoint;
use super::weights::draft::QuantizeStep;
use super::weights::lora::{Lora, LoraConfig};
use super::weights::reader::Reader;
use crate::error::Remedy::{AdapterOption, KernelsOption, ReferenceKernels, RunAsEncoder};
use crate::error::{InferenceError, Result};
use crate::hub;
use crate::hub::config::Config;
use crate::hub::files::Files;
use crate::hub::source::{ModelSource, is_hub_id};
use crate::ops::{Backend, Format, Needs, Precision};
use crate::runtime::Resources;
use crate::text::Tokenizer;

const MOST_ADAPTERS: usize = 256;

/// Where a Model's files and its adapters' are.
pub(super) struct ModelSources {
    name: String,
    base: ModelSource,
    /// Each with its name. If the Model was asked for by an adapter, that is the first.
    adapters: Vec<(String, ModelSource)>,
    is_adapter: bool,
}

/// Waits for a Tokenizer that is being read.
type Reading<'a> = Box<dyn FnOnce() -> Result<Tokenizer> + 'a>;

/// What a Model is loaded onto.
pub(super) struct Target<'a> {
    pub backend: Box<dyn Backend>,
    /// Whether other kernels may stand in for these.
    pub may_fall_back: bool,
    pub resources: &'a Resources,
}

impl ModelSources {
    /// `adapters` are names, each with a Hub id or a folder.
    pub fn open(name: &str, adapters: &[(String, String)], options: &hub::Options) -> Result<Self> {
        let at = |revision| hub::Options { revision, ..options.clone() };
        let base = ModelSource::open(name, options)?;
        let mut this = Self { name: name.into(), base, adapters: Vec::new(), is_adapter: false };
        if this.base.is_adapter()? {
            let remedy = format!("name the base as the Model, and add this with {AdapterOption}");
            let lost = |cause| {
                InferenceError::invalid(
                    "model",
                    format!("{name} is an adapter whose base {cause}. Or {remedy}"),
                )
            };
            let base = this.mending(|| LoraConfig::read(&this.base)?.base())?;
            let (id, revision) =
                base.ok_or_else(|| lost("is not named: set base_model_name_or_path".into()))?;
            let base = ModelSource::open(&id, &at(revision))
                .map_err(|error| lost(format!("cannot be found: {error}")))?;
            this.adapters.push((name.into(), std::mem::replace(&mut this.base, base)));
            this.is_adapter = true;
        }
        if adapters.len() > MOST_ADAPTERS {
            let message =
                format!("{name} has {} adapters, and may have {MOST_ADAPTERS}", adapters.len());
            return Err(InferenceError::invalid("adapters", message));
        }
        for (name, id) in adapters {
            if this.adapters.iter().any(|(known, _)| known == name) {
                return Err(InferenceError::invalid(
                    "adapters",
                    format!("two adapters are named {name}"),
                ));
            }
            let pinned = id.split_once('@').filter(|(id, _)| is_hub_id(id));
            let pinned = pinned.filter(|_| !Path::new(id).exists());
            let (id, revision) =
                pinned.map_or((&**id, None), |(id, revision)| (id, Some(revision.into())));
            this.adapters.push((name.clone(), ModelSource::open(id, &at(revision))?));
        }
        Ok(this)
    }

    fn repair(&self) -> Result<bool> {
        let mut all = self.adapters.iter().map(|(_, source)| source).chain([&self.base]);
        all.try_fold(false, |repaired, source| Ok(source.repair()? || repaired))
    }

    /// If `read` fails, checks the cached weights, fetches damaged ones and tries once more.
    pub fn mending<T>(&self, mut read: impl FnMut() -> Result<T>) -> Result<T> {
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

    fn describe(&self) -> Result<(PathBuf, Config, Family)> {
        let path = self.base.config()?;
        let config = Config::read(&path)?;
        if self.is_adapter && config.require_unset("quantization_config").is_err() {
            let message = format!(
                "{} is an adapter of {}, which is quantised: name that base's full weights as the \
                 Model, and add the adapter with {AdapterOption}",
                self.name,
                self.base.name()
            );
            return Err(InferenceError::invalid("model", message));
        }
        let family = Family::of(&config)?;
        if family.kind() != ModelKind::Generator && !self.adapters.is_empty() {
            let message = format!(
                "{} is an encoder, which takes no adapters: merge them with PEFT's merge_and_unload()",
                self.name
            );
            return Err(InferenceError::invalid("adapters", message));
        }
        Ok((path, config, family))
    }

    pub fn kind(&self) -> Result<ModelKind> {
        self.describe().map(|(.., family)| family.kind())
    }

    /// A generator's adapters and files. The adapters come first, so that a wrong base is not downloaded.
    fn generator_files(&self) -> Result<(Vec<Lora>, Files)> {
        let (mut loras, mut tokenizer) = (Vec::new(), None);
        for (at, (_, source)) in self.adapters.iter().enumerate() {
            let config = LoraConfig::read(source)?;
            if at == 0 && self.is_adapter {
                tokenizer = source.tokenizer_files(true)?;
            } else {
                config.check_base_name(&self.base)?;
            }
            loras.push(Lora::open(source, config)?);
        }
        let files = self.base.files(true)?;
        Ok((loras, Files { tokenizer: tokenizer.unwrap_or(files.tokenizer), ..files }))
    }

    /// Fetches and verifies all, and returns the folder of what was asked for.
    pub fn download(&self) -> Result<PathBuf> {
        let fetch = || {
            let (path, config, family) = self.describe()?;
            let files = match family {
                Family::Decoder(_) => self.generator_files()?.1,
                Family::Encoder(architecture) => {
                    PoolingConfig::read(&self.base, &config, &architecture)?;
                    self.base.files(false)?
                }
            };
            self.repair()?;
            Checkpoint::open(&files.weights)?;
            Tokenizer::read(&files.tokenizer.definition)?;
            if self.is_adapter { self.adapters[0].1.adapter_config() } else { Ok(path) }
        };
        Ok(self.mending(fetch)?.with_file_name(""))
    }

    pub fn generator(&self, mut target: Target) -> Result<Model> {
        let (path, config, family) = self.describe()?;
        let Family::Decoder(architecture) = family else {
            return Err(
                self.wrong_kind(family.kind(), &format!("which generates no text: {RunAsEncoder}"))
            );
        };
        target.meet(architecture.needs(!self.adapters.is_empty()))?;
        let least = architecture.parameters() * target.backend.weight_bytes(Format::Bf16) as f64;
        target.resources.ledger.require_room(&*target.backend, least)?;
        let (loras, files) = self.generator_files()?;
        let (end_tokens, recommended_sampling) = generation_config::read(&config, &files)?;
        let origin = Origin::note(files.all(&path), &self.base);
        let more_bytes = loras.iter().map(Lora::loaded_bytes).sum();
        let load = |weights: &_, backend: &dyn Backend, tokenizer: Reading| {
            let decoder = Decoder::load(*architecture, weights, backend);
            let mut tokenizer = tokenizer()?;
            tokenizer.configure(&files.tokenizer, &config, &end_tokens)?;
            Ok((decoder?, tokenizer))
        };
        let (common, mut decoder) = self.read(target, &files, origin, (more_bytes, true), load)?;

        let mut adapters = Vec::new();
        for (at, (lora, (name, _))) in loras.into_iter().zip(&self.adapters).enumerate() {
            let updates = lora.updates(&decoder.architecture)?;
            if at > 0 || !self.is_adapter {
                lora.config.check_base_weights(&self.base, &files.weights)?;
            }
            let mut layers = decoder.linears_mut().into_iter().zip(updates);
            layers.try_for_each(|(linear, update)| linear.add_adapter(update))?;
            adapters.push(Adapter { name: name.clone(), origin: lora.origin });
        }
        let (profile, is_adapter) = (common.backend.profile(), self.is_adapter);
        let mut model = Model {
            common,
            profile,
            decoder,
            end_tokens,
            recommended_sampling,
            adapters,
            is_adapter,
        };
        if model.precision() == Precision::Int8 {
            // The layers made their own copies as they loaded. The head needs the whole Model first.
            model.quantize(QuantizeStep::Screen)?;
        }
        Ok(model)
    }

    pub fn encoder(&self, mut target: Target) -> Result<Encoder> {
        let (path, config, family) = self.describe()?;
        let Family::Encoder(architecture) = family else {
            let remedy = "not an encoder: name one, such as sentence-transformers/all-MiniLM-L6-v2";
            return Err(self.wrong_kind(family.kind(), remedy));
        };
        target.meet(Needs { head_size: architecture.shape.head_size, is_basic: false })?;
        let mut pooling_config = PoolingConfig::read(&self.base, &config, &architecture)?;
        let files = self.base.files(false)?;
        let paths = files.all(&path).chain(pooling_config.paths.iter().map(Option::as_ref));
        let origin = Origin::note(paths, &self.base);
        let load = |weights: &_, backend: &dyn Backend, tokenizer: Reading| {
            for root in ["", architecture.root] {
                let (reader, count) = (
                    Reader { checkpoint: weights, backend, prefix: root.into() },
                    architecture.shape.layers,
                );
                reader.require_no_more_layers("encoder.layer", count, "output.LayerNorm")?;
            }
            let stack = Stack::load(architecture, weights, backend);
            let mut tokenizer = tokenizer()?;
            pooling_config.fit(&mut tokenizer, &files.tokenizer, &config)?;
            Ok((stack?, tokenizer))
        };
        let (common, stack) = self.read(target, &files, origin, (0.0, false), load)?;
        Ok(Encoder { common, stack, config: Arc::new(pooling_config) })
    }

    /// Reads the Tokenizer while `load` builds the layers.
    fn read<L>(
        &self,
        Target { backend, resources, .. }: Target,
        files: &Files,
        origin: Origin,
        (more_bytes, is_generator): (f64, bool),
        load: impl FnOnce(&Checkpoint, &dyn Backend, Reading) -> Result<(L, Tokenizer)>,
    ) -> Result<(Common, L)> {
        let checkpoint = Checkpoint::open(&files.weights)?;
        let bytes = checkpoint.loaded_bytes(&*backend) + more_bytes;
        resources.ledger.require_room(&*backend, bytes)?;
        let share = resources.ledger.enter(&*backend, bytes as u64, is_generator);
        let (layers, tokenizer) = thread::scope(|scope| {
            let reader = scope.spawn(|| Tokenizer::read(&files.tokenizer.definition));
            let crashed = |_| Err(Tokenizer::damaged(&files.tokenizer.definition, ""));
            load(&checkpoint, &*backend, Box::new(move || reader.join().unwrap_or_else(crashed)))
        })?;
        let common = Common {
            name: self.name.clone(),
            backend,
            tokenizer: Arc::new(tokenizer),
            origin,
            format: checkpoint.format(),
            share,
            turns: Arc::clone(&resources.turns),
        };
        Ok((common, layers))
    }

    fn wrong_kind(&self, kind: ModelKind, remedy: &str) -> InferenceError {
        let message = format!("{} is {}, {remedy}", self.name, kind.with_article());
        InferenceError::refused(Some("model"), "wrong_model_kind", message)
    }
}

impl Target<'_> {
    fn meet(&mut self, needs: Needs) -> Result<()> {
        match self.backend.fallback(needs) {
            Some(other) if self.may_fall_back => self.backend = other,
            Some(_) => {
                let message = format!(
                    "these CUDA kernels cannot run this Model: drop {KernelsOption}, or use {ReferenceKernels}"
                );
                return Err(InferenceError::invalid("kernels", message));
            }
            None => {}
        }
        Ok(())
    }
}
