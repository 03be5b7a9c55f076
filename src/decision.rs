//! Decisions: typed questions about a state, answered by the logits of their options' labels.

mod answer;
mod calibration;
mod prompt;
mod question;
mod request;

pub use self::answer::Decision;
pub use self::calibration::Calibration;
pub(crate) use self::prompt::{Asked, Prompter};
pub use self::question::{Question, QuestionKind};
pub use self::request::{DecisionReader, DecisionRequest};
