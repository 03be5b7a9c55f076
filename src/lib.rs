//! A fast, exact Inference Engine for small language models.
//!
//! [`ModelLoader`] loads a [`Model`], an [`Engine`] runs it on a thread of its own, and any thread
//! may hand the Engine a [`Request`]. For embedding and reranking, an [`EncoderEngine`] runs an [`Encoder`].
//!
//! ```
//! use vllm_inferencer::{Engine, EngineOptions, ModelLoader, Request};
//!
//! let model = ModelLoader::new("gpt2").load()?;
//! let engine = Engine::start(model, EngineOptions::default())?;
//! let response = engine.generate(Request::new("Once upon a time").max_tokens(3))?;
//! assert_eq!(response.text, "Once upon a time, the world");
//! # Ok::<(), vllm_inferencer::InferenceError>(())
//! ```

#![warn(missing_docs)]

mod embed;
mod error;
mod fair;
mod generate;
mod model;
mod ops;

pub use embed::{EncodeRequest, EncoderEngine, EncoderOptions, PreparedTexts};
pub use error::{InferenceError, Result};
pub use fair::{FairShares, MemoryBudget, MemoryHold, Tenant};
pub use generate::{
    Allowance, Batch, Drafts, Engine, EngineOptions, Event, FinishReason, Generation, Occupancy,
    Prepared, Progress, Prompt, ReplyParser, ReplyPart, Request, Response, Score, StructuredOutput,
};
pub use model::{
    Adapter, Chat, DEFAULT_MODEL, DownloadProgress, Encoder, Model, ModelKind, ModelLoader,
    Resources, Tokenizer, ToolChoice,
};
pub use ops::{Device, Kernels, Precision};
