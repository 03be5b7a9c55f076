//! From the flags to a running Engine, for either front end.

use vllm_inferencer::{
    DEFAULT_MODEL, Encoder, EncoderEngine, EncoderOptions, Engine, EngineOptions, InferenceError,
    Model, ModelLoader, Result,
};

/// One Model, and how it is to run.
pub struct Setup {
    /// If it is not to go by its id.
    pub name: Option<String>,
    pub loader: ModelLoader,
    /// Those that the `loader` has: each one's name, and its id or folder.
    pub adapters: Vec<(String, String)>,
    pub options: EngineOptions,
    /// Whether the user chose [`EngineOptions::drafts`].
    pub drafts_chosen: bool,
}

/// Whether a request may call the Model with this Hub id or folder by that `name`.
pub fn is_name_of(root: &str, name: &str) -> bool {
    name == root || name == "gpt2" && root == DEFAULT_MODEL
}

impl Setup {
    pub fn name(&self) -> &str {
        self.name.as_deref().unwrap_or(self.loader.name())
    }

    /// The adapter that a request means by this `name`, or `None` if it means the Model itself.
    pub fn adapter_named(&self, name: &str) -> Result<Option<&str>> {
        let adapters = || self.adapters.iter().map(|(name, _)| name.as_str());
        match adapters().find(|&known| known == name) {
            None if name != self.name() && !is_name_of(self.loader.name(), name) => {
                let known = Vec::from_iter([self.name()].into_iter().chain(adapters())).join(", ");
                let message =
                    format!("there is no model \"{name:.200}\" here: this run has {known}");
                Err(InferenceError::refused(Some("model"), "model_not_found", message))
            }
            adapter => Ok(adapter),
        }
    }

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

    /// As [`start_engine`](Self::start_engine).
    pub fn start_encoder(&self, encoder: Encoder) -> Result<EncoderEngine> {
        let (mut options, like) = (EncoderOptions::default(), &self.options);
        (options.max_batch, options.max_queue) = (like.max_batch, like.max_queue);
        options.queue_timeout = like.queue_timeout;
        EncoderEngine::start(encoder, options).inspect(|engine| std::mem::forget(engine.clone()))
    }
}
