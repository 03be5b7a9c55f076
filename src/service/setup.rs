//! One Model's settings, from the flags or the models file.

use vllm_inferencer::{EngineOptions, ModelKind, ModelLoader};

/// One Model, and how it is to run.
pub struct Setup {
    /// The Model's name in requests, if that is not its id.
    pub name: Option<String>,
    pub loader: ModelLoader,
    /// The kind that the command needs. A server takes any.
    pub kind: Option<ModelKind>,
    /// The `loader`'s adapters: each name, with an id or a folder.
    pub adapters: Vec<(String, String)>,
    pub options: EngineOptions,
    /// Whether the user chose [`EngineOptions::drafts`].
    pub drafts_chosen: bool,
}

impl Setup {
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(self.loader.name())
    }
}
