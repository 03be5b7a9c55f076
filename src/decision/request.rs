//! What a caller asks, and what reads the Model's answer.

use serde_json::Value;

use super::answer::{self, Decision};
use super::question::Question;
use crate::error::{InferenceError, Result};

/// Questions about one state, for [`Engine::decide`](crate::Engine::decide).
#[derive(Clone, Debug)]
#[must_use]
pub struct DecisionRequest {
    pub(super) state: Value,
    pub(super) questions: Vec<Question>,
    pub(crate) cache_salt: Option<String>,
}

impl DecisionRequest {
    /// The `state` is a text, or JSON that is written as text. There may be 400 `questions`.
    pub fn new(state: impl Into<Value>, questions: impl Into<Vec<Question>>) -> Self {
        Self { state: state.into(), questions: questions.into(), cache_salt: None }
    }

    /// As [`Request::cache_salt`](crate::Request::cache_salt).
    pub fn cache_salt(mut self, salt: &str) -> Self {
        self.cache_salt = Some(salt.into());
        self
    }
}

/// Turns the logits of a request's labels into its decisions.
#[derive(Clone, Debug)]
pub struct DecisionReader {
    pub(super) questions: Vec<Question>,
    /// Each question's temperature from the checkpoint, and whether its labels came in reverse order.
    pub(super) readings: Vec<(f64, bool)>,
}

impl DecisionReader {
    /// In the order of the request's sequences.
    pub fn questions(&self) -> &[Question] {
        &self.questions
    }

    /// The decision from the [`Event::Labels`](crate::Event::Labels) of the sequence at `index`.
    pub fn read(&self, index: usize, logits: &[f32]) -> Result<Decision> {
        let known =
            self.questions.get(index).filter(|question| question.options.len() == logits.len());
        let question = known.ok_or_else(|| {
            InferenceError::invalid("index", "these logits are of another request")
        })?;
        let (temperature, is_reversed) = self.readings[index];
        let mut scores = Vec::from_iter(logits.iter().map(|&logit| f64::from(logit) / temperature));
        if is_reversed {
            scores.reverse();
        }
        question.calibration.iter().for_each(|calibration| calibration.apply(&mut scores));
        Ok(Decision::new(question.kind, answer::softmax(&scores)))
    }
}
