//! A loaded Model of either kind, as the server sees it.

use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::{
    Device, Encoder, EncoderEngine, Engine, InferenceError, Model, ModelKind, Result, Tokenizer,
};

use super::metrics::Load;
use crate::setup::Setup;

#[derive(Clone)]
pub enum Runner {
    Generator(Engine),
    Encoder(EncoderEngine),
}

/// Evaluates to the same call on either kind of Engine.
macro_rules! either {
    ($runner:expr, $engine:ident => $call:expr) => {
        match $runner {
            Runner::Generator($engine) => $call,
            Runner::Encoder($engine) => $call,
        }
    };
}

impl Runner {
    pub fn kind(&self) -> ModelKind {
        if let Self::Encoder(engine) = self { engine.kind() } else { ModelKind::Generator }
    }

    pub fn device(&self) -> Device {
        either!(self, engine => engine.device())
    }

    pub fn tokenizer(&self) -> &Tokenizer {
        either!(self, engine => engine.tokenizer())
    }

    pub fn max_sequence_length(&self) -> usize {
        either!(self, engine => engine.max_sequence_length())
    }

    pub fn vocabulary_size(&self) -> usize {
        either!(self, engine => engine.vocabulary_size())
    }

    pub async fn failure(&self) -> InferenceError {
        either!(self, engine => engine.failure().await)
    }

    pub fn load(&self) -> Load {
        match self {
            Self::Generator(engine) => Load::Generator(engine.occupancy()),
            Self::Encoder(engine) => {
                let (waiting, running) = engine.occupancy();
                Load::Encoder { waiting, running }
            }
        }
    }
}

pub struct Loaded {
    pub runner: Runner,
    pub provenance: Provenance,
    /// If there is a response cache.
    pub cache_fingerprint: Option<[u8; 32]>,
    /// For the log.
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

/// Each Model, followed by its adapters. No Engine starts before all the weights are in memory, since
/// the KV pools share what those leave.
pub fn load_all(setups: &[Setup], has_cache: bool) -> Result<Vec<Loaded>> {
    let about = |setup: &Setup, mut error| {
        if let InferenceError::ModelLoadingError(message)
        | InferenceError::InvalidInput { message, .. } = &mut error
            && setups.len() > 1
        {
            *message = format!("{}: {message}", setup.name());
        }
        error
    };
    let load = |Setup { loader, .. }: &Setup| match loader.kind()? {
        ModelKind::Generator => loader.load().map(|model| AnyModel::Generator(model.into())),
        _ => loader.load_encoder().map(|encoder| AnyModel::Encoder(encoder.into())),
    };
    let mut all = Vec::new();
    let load = |setup| load(setup).map_err(|error| about(setup, error));
    for (model, setup) in
        setups.iter().map(load).collect::<Result<Vec<_>>>()?.into_iter().zip(setups)
    {
        match model {
            AnyModel::Generator(model) => all.extend(
                start_generator(*model, setup, has_cache).map_err(|error| about(setup, error))?,
            ),
            AnyModel::Encoder(encoder) => all.push(Loaded {
                provenance: Provenance {
                    revision: encoder.revision().map(str::to_owned),
                    precision: encoder.precision().to_string(),
                    system_fingerprint: encoder.system_fingerprint()?,
                },
                cache_fingerprint: has_cache.then(|| encoder.fingerprint()).transpose()?,
                description: encoder.to_string(),
                runner: Runner::Encoder(setup.start_encoder(*encoder)?),
            }),
        }
    }
    Ok(all)
}

fn start_generator(model: Model, setup: &Setup, has_cache: bool) -> Result<Vec<Loaded>> {
    let cache_fingerprint = has_cache.then(|| model.fingerprint()).transpose()?;
    let provenance = |revision: Option<&str>, system_fingerprint| Provenance {
        revision: revision.map(str::to_owned),
        precision: model.precision().to_string(),
        system_fingerprint,
    };
    let mut each = vec![(None, provenance(model.revision(), model.system_fingerprint()?))];
    for adapter in model.adapters() {
        let own = provenance(adapter.revision(), model.system_fingerprint_with(adapter)?);
        each.push((Some(adapter.name().to_owned()), own));
    }
    let (base, engine) = (model.to_string(), setup.start_engine(model)?);
    let loaded = |(adapter, provenance): (Option<String>, _)| {
        let (engine, description) = match adapter {
            Some(name) => (engine.with_adapter(&name)?, format!("{name}, an adapter of {base}")),
            None => (engine.clone(), base.clone()),
        };
        Ok(Loaded { runner: Runner::Generator(engine), provenance, cache_fingerprint, description })
    };
    each.into_iter().map(loaded).collect()
}
