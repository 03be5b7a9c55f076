//! The Models that the server runs, by their names.

use std::sync::{Arc, OnceLock};

use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::{DEFAULT_MODEL, Engine, Model};

use super::clock::now;
use super::error;
use crate::api::error::ApiError;

pub struct ServedModel {
    /// The name in answers.
    pub name: String,
    /// The Hub id or folder.
    pub root: String,
    /// When the server started, in seconds since 1970.
    pub since: u64,
    loaded: OnceLock<Loaded>,
}

pub struct Loaded {
    pub engine: Engine,
    pub provenance: Provenance,
    /// If there is a response cache.
    pub cache_fingerprint: Option<[u8; 32]>,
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

impl Provenance {
    pub fn of(model: &Model) -> vllm_inferencer::Result<Self> {
        let (revision, precision) =
            (model.revision().map(str::to_owned), model.precision().to_string());
        Ok(Self { revision, precision, system_fingerprint: model.system_fingerprint()? })
    }
}

impl ServedModel {
    pub fn set_ready(&self, loaded: Loaded) {
        self.loaded.get_or_init(|| loaded);
    }

    pub fn loaded(&self) -> Result<&Loaded, ApiError> {
        self.loaded.get().ok_or_else(|| error::not_ready("loading"))
    }

    pub fn engine(&self) -> Result<&Engine, ApiError> {
        self.loaded().map(|loaded| &loaded.engine)
    }

    fn goes_by(&self, name: &str) -> bool {
        name == self.name || name == self.root || name == "gpt2" && self.root == DEFAULT_MODEL
    }
}

/// Never empty.
pub struct ModelRegistry(Vec<Arc<ServedModel>>);

impl ModelRegistry {
    pub fn new(root: &str, name: Option<&str>) -> Self {
        let (name, root) = (name.unwrap_or(root).to_owned(), root.to_owned());
        Self(vec![Arc::new(ServedModel { name, root, since: now(), loaded: OnceLock::new() })])
    }

    pub fn all(&self) -> impl Iterator<Item = &Arc<ServedModel>> {
        self.0.iter()
    }

    /// The one for a request that names none.
    pub fn first(&self) -> &Arc<ServedModel> {
        &self.0[0]
    }

    pub fn choose(&self, name: Option<&str>) -> Result<&Arc<ServedModel>, ApiError> {
        let Some(name) = name else { return Ok(self.first()) };
        let found = self.all().find(|model| model.goes_by(name));
        found.ok_or_else(|| error::unknown_model(name, &self.first().name))
    }
}
