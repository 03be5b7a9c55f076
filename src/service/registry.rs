//! The Models and adapters that this process runs, by their names.

use std::sync::{Arc, OnceLock};

use vllm_inferencer::{
    DEFAULT_MODEL, EncoderEngine, Engine, InferenceError, ModelKind, Prepared, Result, Tenant,
};

use super::loading::{AnyEngine, Hashing, Loaded, load_all};
use super::setup::Setup;
use crate::api::dialect::{Defaults, Dialect, Heading, Stamp};
use crate::api::error::ApiError;

/// A Model, or an adapter.
pub struct ServedModel {
    /// The name in answers.
    pub name: String,
    /// The Hub id or folder.
    pub root: String,
    /// The name of an adapter's base.
    pub parent: Option<String>,
    loaded: OnceLock<Loaded>,
}

impl ServedModel {
    pub fn loaded(&self) -> Result<&Loaded> {
        self.loaded.get().ok_or_else(|| InferenceError::Overloaded("the Model is loading".into()))
    }

    pub fn generator(&self) -> Result<&Engine> {
        match &self.loaded()?.engine {
            AnyEngine::Generator(engine) => Ok(engine),
            other => Err(self.wrong_kind(other.kind(), ModelKind::Generator)),
        }
    }

    pub fn encoder(&self) -> Result<&EncoderEngine> {
        match &self.loaded()?.engine {
            AnyEngine::Encoder(engine) => Ok(engine),
            other => Err(self.wrong_kind(other.kind(), ModelKind::Embedder)),
        }
    }

    pub fn heading(&self, stamp: Stamp) -> Result<Heading> {
        let system_fingerprint = self.loaded()?.provenance.system_fingerprint.clone();
        Ok(Heading { stamp, model: self.name.clone(), system_fingerprint })
    }

    /// The `tenant`'s request for a `body` of any dialect, and the writer of its answer.
    pub fn prepare<D: Dialect>(
        &self,
        body: D,
        defaults: &Defaults,
        tenant: &Tenant,
        stamp: Stamp,
    ) -> Result<(Prepared, D::Writer), ApiError> {
        body.prepare(&self.generator()?.for_tenant(tenant), defaults, self.heading(stamp)?)
    }

    fn wrong_kind(&self, kind: ModelKind, wanted: ModelKind) -> InferenceError {
        let routes = match kind {
            ModelKind::Embedder => "/v1/embeddings",
            ModelKind::Reranker => "/v1/rerank",
            ModelKind::Classifier => "/classify",
            _ => "/generate, /v1/completions or /v1/chat/completions",
        };
        let (name, kind, wanted) = (&self.name, kind.with_article(), wanted.with_article());
        let message = format!(
            "{name} is {kind}, for POST {routes}. This route needs {wanted}: name one, or add one with --model"
        );
        InferenceError::refused(Some("model"), "wrong_model_kind", message)
    }
}

/// Each Model, followed by its adapters. Never empty.
pub struct ModelRegistry(Vec<Arc<ServedModel>>);

impl ModelRegistry {
    /// A registry of names only, until [`set_ready`](Self::set_ready).
    pub fn new(setups: &[Setup]) -> Result<Self> {
        let mut models: Vec<Arc<ServedModel>> = Vec::new();
        for setup in setups {
            let adapters =
                setup.adapters.iter().map(|(name, root)| (&**name, &**root, Some(setup.name())));
            for (name, root, parent) in
                [(setup.name(), setup.loader.name(), None)].into_iter().chain(adapters)
            {
                if models.iter().any(|model| model.name == name) {
                    let message = format!(
                        "two Models or adapters are named {name}: drop one, or name them apart in --models"
                    );
                    return Err(InferenceError::invalid("model", message));
                }
                let (name, root, parent) = (name.into(), root.into(), parent.map(str::to_owned));
                models.push(Arc::new(ServedModel { name, root, parent, loaded: OnceLock::new() }));
            }
        }
        Ok(Self(models))
    }

    /// A registry of one loaded Model and its adapters.
    pub fn load(setup: Setup, hashing: Hashing) -> Result<Self> {
        let setups = [setup];
        let registry = Self::new(&setups)?;
        registry.set_ready(load_all(&setups, hashing)?);
        Ok(registry)
    }

    /// Takes what [`load_all`] gave.
    pub fn set_ready(&self, loaded: Vec<Loaded>) {
        self.all().zip(loaded).for_each(|(model, loaded)| _ = model.loaded.set(loaded));
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<ServedModel>> {
        self.0.iter()
    }

    /// Each running engine once, with its Model's name.
    pub fn engines(&self) -> impl Iterator<Item = (&str, &AnyEngine)> {
        let models = self.all().filter(|model| model.parent.is_none());
        models.filter_map(|model| Some((&*model.name, &model.loaded.get()?.engine)))
    }

    pub fn first(&self) -> &Arc<ServedModel> {
        &self.0[0]
    }

    /// The Model or adapter with this `name`, Hub id or folder. Without a name, the first Model.
    pub fn find(&self, name: Option<&str>) -> Result<&Arc<ServedModel>> {
        let Some(name) = name else { return Ok(self.first()) };
        let root = if name == "gpt2" { DEFAULT_MODEL } else { name };
        let by_root = || self.all().find(|model| model.root == name || model.root == root);
        self.all().find(|model| model.name == name).or_else(by_root).ok_or_else(|| {
            let known =
                Vec::from_iter(self.all().map(|model| format!("\"{}\"", model.name))).join(", ");
            let message = format!("there is no model \"{name:.200}\" here: the models are {known}");
            InferenceError::refused(Some("model"), "model_not_found", message)
        })
    }

    /// As [`find`](Self::find), for a Model that must be of this `kind`. Without a name, the first such Model.
    pub fn choose(&self, name: Option<&str>, kind: ModelKind) -> Result<&Arc<ServedModel>> {
        let first = |fits: &dyn Fn(&AnyEngine) -> bool| {
            self.all().find(|model| model.loaded.get().is_some_and(|loaded| fits(&loaded.engine)))
        };
        let default =
            first(&|engine| engine.kind() == kind).or_else(|| first(&|engine| engine.serves(kind)));
        let model = default.filter(|_| name.is_none()).map_or_else(|| self.find(name), Ok)?;
        match &model.loaded()?.engine {
            engine if engine.serves(kind) => Ok(model),
            engine => Err(model.wrong_kind(engine.kind(), kind)),
        }
    }
}
