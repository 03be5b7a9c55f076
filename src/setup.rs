//! From the flags to a running Engine, for either front end.

use vllm_inferencer::{Engine, EngineOptions, Model, ModelLoader, Result};

pub struct Setup {
    pub loader: ModelLoader,
    pub options: EngineOptions,
    /// Whether the user chose [`EngineOptions::drafts`].
    pub drafts_chosen: bool,
}

impl Setup {
    /// An Engine that lives until the process ends. Freeing a Model on a GPU would race with CUDA's
    /// own exit handlers.
    pub fn start_engine(&self, model: Model) -> Result<Engine> {
        let engine = Engine::start(model, self.options.clone())?;
        let (asked, in_force) = (self.options.drafts, engine.drafts());
        if self.drafts_chosen && asked != in_force {
            tracing::warn!(
                "--drafts {asked} runs as --drafts {in_force} here. All drafts need the tuned kernels \
                 and a KV Cache. With int8, a GPU or little memory, use --drafts ngram"
            );
        }
        std::mem::forget(engine.clone());
        Ok(engine)
    }
}
