//! The one error type.

mod remedy;

use std::fmt::{Debug, Display};
use std::ops::RangeInclusive;

use self::Remedy::{KvCacheMb, MaxBatch};
pub use self::remedy::Remedy;
use error_tools::typed::Error;

/// A `Result` whose error is an [`InferenceError`].
pub type Result<T, E = InferenceError> = std::result::Result<T, E>;

/// Why Inference failed. Every message names the cause and, where there is one, a [`Remedy`].
#[derive(Clone, Debug, Error, PartialEq)]
#[non_exhaustive]
pub enum InferenceError {
    /// The Model could not be fetched, read or placed on its device.
    #[error("cannot load the Model: {0}")]
    ModelLoadingError(String),

    /// The Tokenizer failed.
    #[error("the Tokenizer failed: {0}")]
    TokenizationError(String),

    /// A Generation failed after it was accepted.
    #[error("the Generation failed: {0}")]
    GenerationError(String),

    /// The HTTP Server could not start or carry on.
    #[error("the HTTP Server failed: {0}")]
    HttpError(String),

    /// A request or an option is wrong, and would be wrong again.
    #[error("{message}")]
    #[non_exhaustive]
    InvalidInput {
        /// The field or option at fault, if it is a single one.
        param: Option<String>,
        /// A stable name for the kind of mistake, such as `context_length_exceeded`.
        code: &'static str,
        /// What is wrong, with the numbers.
        message: String,
    },

    /// The Inference Engine has no room now. The same request may succeed later.
    #[error("{0}")]
    Overloaded(String),

    /// Reading or writing failed.
    #[error("{0}")]
    IoError(String),
}

impl InferenceError {
    /// An [`InvalidInput`](Self::InvalidInput) about the value of `param`.
    pub fn invalid(param: &str, message: impl Display) -> Self {
        Self::refused(Some(param), "invalid_value", message)
    }

    /// An [`InvalidInput`](Self::InvalidInput) of any kind.
    pub fn refused(param: Option<&str>, code: &'static str, message: impl Display) -> Self {
        Self::InvalidInput { param: param.map(str::to_owned), code, message: message.to_string() }
    }

    /// An input that does not fit the `context`. Clients such as LiteLLM know this error by OpenAI's words.
    pub(crate) fn too_long(param: &str, problem: String, context: usize) -> Self {
        let message = format!("{problem}. This model's maximum context length is {context} tokens");
        Self::refused(Some(param), "context_length_exceeded", message)
    }
}

/// Refuses a `value` of `param` that is outside the `range`.
pub(crate) fn require_within<T>(param: &str, value: T, range: RangeInclusive<T>) -> Result<()>
where
    T: Debug + Display + PartialOrd,
{
    if range.contains(&value) {
        return Ok(());
    }
    let ((least, most), value) = (range.into_inner(), format!("{value:?}"));
    let value = value.trim_end_matches(".0");
    let message = format!("{param} must be from {least} to {most}, not {value}");
    Err(InferenceError::invalid(param, message))
}

/// Candle's message without the backtrace that it embeds when `RUST_BACKTRACE` is set.
pub(crate) fn candle_message(error: &candle_core::Error) -> String {
    match error {
        candle_core::Error::WithBacktrace { inner, .. } => candle_message(inner),
        _ => error.to_string(),
    }
}

/// A failure of Candle, CUDA or cuBLAS, with the remedy if the GPU's memory ran out.
pub(crate) fn device_failure(cause: String) -> InferenceError {
    let is_full = ["OUT_OF_MEMORY", "ALLOC_FAILED"].iter().any(|sign| cause.contains(sign));
    InferenceError::GenerationError(match is_full {
        true => format!(
            "the GPU is out of memory: lower {KvCacheMb} or \
             {MaxBatch}, stop what else uses it, or use a smaller Model ({cause})"
        ),
        false => cause,
    })
}

/// The error followed by those of its causes that it does not already quote.
pub(crate) fn with_causes(error: &dyn std::error::Error) -> String {
    let causes = std::iter::successors(error.source(), |cause| cause.source());
    causes.map(ToString::to_string).fold(error.to_string(), |message, cause| {
        if message.contains(&cause) { message } else { format!("{message}: {cause}") }
    })
}

impl From<candle_core::Error> for InferenceError {
    fn from(error: candle_core::Error) -> Self {
        device_failure(candle_message(&error))
    }
}

impl From<tokenizers::Error> for InferenceError {
    fn from(error: tokenizers::Error) -> Self {
        Self::TokenizationError(error.to_string())
    }
}

impl From<hf_hub::HFError> for InferenceError {
    fn from(error: hf_hub::HFError) -> Self {
        Self::ModelLoadingError(with_causes(&error))
    }
}

impl From<std::io::Error> for InferenceError {
    fn from(error: std::io::Error) -> Self {
        Self::IoError(error.to_string())
    }
}

impl From<serde_json::Error> for InferenceError {
    fn from(error: serde_json::Error) -> Self {
        // A record of `--input` has a line number of its own, which "line 1" would contradict.
        let cause = error.to_string().replace(" at line 1 column", " at column");
        Self::refused(None, "invalid_json", format!("not valid JSON: {cause}"))
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn a_full_gpu_is_named_with_its_remedy() {
        let error =
            candle_core::Error::msg(r#"DriverError(CUDA_ERROR_OUT_OF_MEMORY, "out of memory")"#);
        assert!(InferenceError::from(error).to_string().contains("out of memory: lower "));
    }
}
