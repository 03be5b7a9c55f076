//! The Models that the server runs, by their names.

use std::sync::{Arc, OnceLock};

use vllm_inferencer::{DEFAULT_MODEL, Engine};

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
    /// Set before the Engine, if there is a response cache.
    pub fingerprint: OnceLock<[u8; 32]>,
    engine: OnceLock<Engine>,
}

impl ServedModel {
    pub fn set_ready(&self, engine: Engine) {
        self.engine.get_or_init(|| engine);
    }

    pub fn engine(&self) -> Result<&Engine, ApiError> {
        self.engine.get().ok_or_else(|| error::not_ready("loading"))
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
        let (fingerprint, engine) = Default::default();
        Self(vec![Arc::new(ServedModel { name, root, since: now(), fingerprint, engine })])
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
