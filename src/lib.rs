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

mod decision;
mod embed;
mod error;
mod generate;
mod hub;
mod model;
mod ops;
mod runtime;
mod text;

pub use decision::{
    Calibration, Decision, DecisionReader, DecisionRequest, Question, QuestionKind,
};
pub use embed::{Classification, EncodeRequest, EncoderEngine, EncoderOptions, PreparedTexts};
pub use error::{InferenceError, Remedy, Result};
pub use generate::{
    Allowance, Drafts, Engine, EngineOptions, Event, FinishReason, Generation, Prepared, Progress,
    Prompt, Reply, Request, Response, StructuredOutput, TokenLogprob,
};
pub use hub::{DEFAULT_MODEL, DownloadProgress};
pub use model::{Adapter, Encoder, Model, ModelKind, ModelLoader, ModelSummary, ProblemType};
pub use ops::{Device, Kernels, Precision};
pub use runtime::{
    EngineHandle, MemoryBudget, MemoryHold, Occupancy, Resources, Tenant, Turn, Turns,
};
pub use text::{Chat, ReplyParser, ReplyPart, Tokenizer, ToolChoice};

/// Compiles and runs the examples of the library's page in the manual.
#[cfg(doctest)]
#[doc = include_str!("../docs/library.md")]
struct LibraryPage;
