//! The Models and adapters that the server runs, by their names.

use std::sync::{Arc, OnceLock};

use vllm_inferencer::{EncoderEngine, Engine, InferenceError, ModelKind};

use super::error;
use super::metrics::{Metrics, ModelMetrics};
use super::runner::{Loaded, Runner};
use crate::api::clock::now;
use crate::api::error::ApiError;
use crate::setup::{Setup, is_name_of};

/// A Model, or an adapter.
pub struct ServedModel {
    /// The name in answers.
    pub name: String,
    /// The Hub id or folder.
    pub root: String,
    /// The name of an adapter's base.
    pub parent: Option<String>,
    /// When the server started, in seconds since 1970.
    pub since: u64,
    pub metrics: Arc<ModelMetrics>,
    loaded: OnceLock<Loaded>,
}

impl ServedModel {
    pub fn loaded(&self) -> Result<&Loaded, ApiError> {
        self.loaded.get().ok_or_else(|| error::not_ready("loading"))
    }

    pub fn runner(&self) -> Result<&Runner, ApiError> {
        self.loaded().map(|loaded| &loaded.runner)
    }

    pub fn engine(&self) -> Result<&Engine, ApiError> {
        match self.runner()? {
            Runner::Generator(engine) => Ok(engine),
            other => Err(error::wrong_kind(&self.name, other.kind(), ModelKind::Generator)),
        }
    }

    pub fn encoder(&self) -> Result<&EncoderEngine, ApiError> {
        match self.runner()? {
            Runner::Encoder(engine) => Ok(engine),
            other => Err(error::wrong_kind(&self.name, other.kind(), ModelKind::Embedder)),
        }
    }
}

/// Each Model, followed by its adapters. Never empty.
pub struct ModelRegistry(Vec<Arc<ServedModel>>);

impl ModelRegistry {
    pub fn new(setups: &[Setup]) -> vllm_inferencer::Result<(Self, Metrics)> {
        let (mut names, mut rest) = (Vec::new(), Vec::new());
        for setup in setups {
            let adapters =
                setup.adapters.iter().map(|(name, root)| (&**name, &**root, Some(setup.name())));
            for (name, root, parent) in
                [(setup.name(), setup.loader.name(), None)].into_iter().chain(adapters)
            {
                if names.contains(&name) {
                    let message = format!(
                        "two Models or adapters are named {name}: drop one, or name them apart in --models"
                    );
                    return Err(InferenceError::invalid("model", message));
                }
                names.push(name);
                rest.push((root, parent));
            }
        }
        let metrics =
            Metrics::new(&names).map_err(|error| InferenceError::HttpError(error.to_string()))?;
        let served =
            rest.into_iter().zip(&metrics.models).map(|((root, parent), metrics)| ServedModel {
                name: metrics.name.clone(),
                root: root.into(),
                parent: parent.map(str::to_owned),
                since: now(),
                metrics: Arc::clone(metrics),
                loaded: OnceLock::new(),
            });
        Ok((Self(served.map(Arc::new).collect()), metrics))
    }

    /// Takes what [`load_all`](super::runner::load_all) gave.
    pub fn set_ready(&self, loaded: Vec<Loaded>) {
        self.all().zip(loaded).for_each(|(model, loaded)| _ = model.loaded.set(loaded));
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<ServedModel>> {
        self.0.iter()
    }

    /// Each loaded Engine once, with its Model's name.
    pub fn runners(&self) -> impl Iterator<Item = (&str, &Runner)> {
        let models = self.all().filter(|model| model.parent.is_none());
        models.filter_map(|model| Some((&*model.name, model.runner().ok()?)))
    }

    pub fn first(&self) -> &Arc<ServedModel> {
        &self.0[0]
    }

    /// The one of this `name`, or else the first.
    pub fn find(&self, name: Option<&str>) -> Result<&Arc<ServedModel>, ApiError> {
        let Some(name) = name else { return Ok(self.first()) };
        let by_root = || self.all().find(|model| is_name_of(&model.root, name));
        self.all().find(|model| model.name == name).or_else(by_root).ok_or_else(|| {
            error::unknown_model(
                name,
                &Vec::from_iter(self.all().map(|model| &*model.name)).join(", "),
            )
        })
    }

    /// The one of this `name`, which must be of this `kind`, or else the first that is.
    pub fn choose(
        &self,
        name: Option<&str>,
        kind: ModelKind,
    ) -> Result<&Arc<ServedModel>, ApiError> {
        let fits =
            |model: &&Arc<ServedModel>| model.runner().is_ok_and(|runner| runner.kind() == kind);
        let model =
            self.all().find(fits).filter(|_| name.is_none()).map_or_else(|| self.find(name), Ok)?;
        match model.runner()?.kind() {
            own if own == kind => Ok(model),
            own => Err(error::wrong_kind(&model.name, own, kind)),
        }
    }
}
