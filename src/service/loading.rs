//! From setups to running engines.

use std::ops::Deref;

use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::{
    Encoder, EncoderEngine, EncoderOptions, Engine, EngineHandle, InferenceError, Model, ModelKind,
    Result,
};

use super::setup::Setup;

/// An engine of either kind.
#[derive(Clone)]
pub enum AnyEngine {
    Generator(Engine),
    Encoder(EncoderEngine),
}

impl Deref for AnyEngine {
    type Target = EngineHandle;

    fn deref(&self) -> &EngineHandle {
        match self {
            Self::Generator(engine) => engine,
            Self::Encoder(engine) => engine,
        }
    }
}

impl AnyEngine {
    pub fn kind(&self) -> ModelKind {
        if let Self::Encoder(engine) = self { engine.kind() } else { ModelKind::Generator }
    }

    pub fn serves(&self, kind: ModelKind) -> bool {
        if let Self::Encoder(engine) = self {
            engine.serves(kind)
        } else {
            kind == ModelKind::Generator
        }
    }
}

/// Which fingerprints to compute. Hashing the weights takes as long as loading them.
#[derive(Clone, Copy, PartialEq)]
pub enum Hashing {
    None,
    System,
    SystemAndCache,
}

/// A running Model or adapter.
pub struct Loaded {
    pub engine: AnyEngine,
    pub provenance: Provenance,
    /// What the response cache's keys start from, with [`Hashing::SystemAndCache`].
    pub cache_fingerprint: Option<[u8; 32]>,
    /// For the log and the CLI's closing line.
    pub description: String,
}

/// What gave an answer.
#[derive(Clone, Serialize, ToSchema)]
pub struct Provenance {
    /// The commit on the Hub, or null for a folder.
    pub revision: Option<String>,
    pub precision: String,
    /// With the tuned CPU kernels, equal exactly when the same bits are promised.
    pub system_fingerprint: String,
}

enum AnyModel {
    Generator(Box<Model>),
    Encoder(Box<Encoder>),
}

/// Each Model, followed by its adapters. No engine starts before all the weights are in memory, since
/// the KV pools share the memory that the weights leave.
pub fn load_all(setups: &[Setup], hashing: Hashing) -> Result<Vec<Loaded>> {
    let about = |setup: &Setup, mut error| {
        if let InferenceError::ModelLoadingError(message)
        | InferenceError::InvalidInput { message, .. } = &mut error
            && setups.len() > 1
        {
            *message = format!("{}: {message}", setup.name());
        }
        error
    };
    let models = setups.iter().map(|setup| load(setup).map_err(|error| about(setup, error)));
    let mut all = Vec::new();
    for (model, setup) in models.collect::<Result<Vec<_>>>()?.into_iter().zip(setups) {
        let started = match model {
            AnyModel::Generator(model) => start_generator(*model, setup, hashing),
            AnyModel::Encoder(encoder) => start_encoder(*encoder, setup, hashing),
        };
        all.extend(started.map_err(|error| about(setup, error))?);
        // The engine lives until the process ends. Freeing a Model on a GPU would race with CUDA's
        // own exit handlers.
        std::mem::forget(all.last().map(|loaded| loaded.engine.clone()));
    }
    Ok(all)
}

fn load(Setup { loader, kind, .. }: &Setup) -> Result<AnyModel> {
    match kind.map_or_else(|| loader.kind(), Ok)? {
        ModelKind::Generator => loader.load().map(|model| AnyModel::Generator(model.into())),
        _ => loader.load_encoder().map(|encoder| AnyModel::Encoder(encoder.into())),
    }
}

impl Hashing {
    fn system(self, hash: impl FnOnce() -> Result<String>) -> Result<String> {
        if self == Self::None { Ok(String::new()) } else { hash() }
    }

    fn cache(self, hash: impl FnOnce() -> Result<[u8; 32]>) -> Result<Option<[u8; 32]>> {
        (self == Self::SystemAndCache).then(hash).transpose()
    }
}

fn start_encoder(encoder: Encoder, setup: &Setup, hashing: Hashing) -> Result<Vec<Loaded>> {
    let (mut options, like) = (EncoderOptions::default(), &setup.options);
    (options.max_batch, options.max_queue) = (like.max_batch, like.max_queue);
    options.queue_timeout = like.queue_timeout;
    Ok(vec![Loaded {
        provenance: Provenance {
            revision: encoder.revision().map(str::to_owned),
            precision: encoder.precision().to_string(),
            system_fingerprint: hashing.system(|| encoder.system_fingerprint())?,
        },
        cache_fingerprint: hashing.cache(|| encoder.fingerprint())?,
        description: encoder.to_string(),
        engine: AnyEngine::Encoder(EncoderEngine::start(encoder, options)?),
    }])
}

fn start_generator(model: Model, setup: &Setup, hashing: Hashing) -> Result<Vec<Loaded>> {
    let cache_fingerprint = hashing.cache(|| model.fingerprint())?;
    let provenance = |revision: Option<&str>, system_fingerprint| Provenance {
        revision: revision.map(str::to_owned),
        precision: model.precision().to_string(),
        system_fingerprint,
    };
    let own = provenance(model.revision(), hashing.system(|| model.system_fingerprint())?);
    let mut each = vec![(None, own)];
    for adapter in model.adapters() {
        let fingerprint = hashing.system(|| model.system_fingerprint_with(adapter))?;
        each.push((Some(adapter.name().to_owned()), provenance(adapter.revision(), fingerprint)));
    }
    let (base, engine) = (model.to_string(), Engine::start(model, setup.options.clone())?);
    let (asked, in_force) = (setup.options.drafts, engine.drafts());
    if setup.drafts_chosen && asked != in_force {
        tracing::warn!(
            "--drafts {asked} runs as --drafts {in_force} here. All drafts need the tuned kernels \
             and a KV Cache. With int8, a quantised file, a GPU or little memory, use --drafts ngram"
        );
    }
    let loaded = |(adapter, provenance): (Option<String>, _)| {
        let (engine, description) = match adapter {
            Some(name) => (engine.with_adapter(&name)?, format!("{name}, an adapter of {base}")),
            None => (engine.clone(), base.clone()),
        };
        let engine = AnyEngine::Generator(engine);
        Ok(Loaded { engine, provenance, cache_fingerprint, description })
    };
    each.into_iter().map(loaded).collect()
}
