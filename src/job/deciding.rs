//! Decisions for each row, and their columns in a table.

use std::sync::Arc;

use futures::FutureExt;
use serde_json::Value;
use vllm_inferencer::{Decision, InferenceError, Question, QuestionKind};

use super::outcome::{Answerer, Outcome, Running};
use super::row::{Row, Task, sets};
use super::typed::Holds;
use crate::api::error::ApiError;
use crate::cli::questions::{Decided, Questions};
use crate::service::registry::ServedModel;

/// The fields of a JSON row that may hold its state, in order of precedence.
const STATE_FIELDS: [&str; 4] = ["state", "prompt", "text", "input"];

pub struct Deciding {
    pub model: Arc<ServedModel>,
    pub questions: &'static Questions,
}

impl Answerer for Deciding {
    fn start(&self, row: &Row) -> Result<Running, ApiError> {
        let refuse = |message: &str| InferenceError::invalid("state", message);
        let state = match row.task.as_ref().map_err(InferenceError::clone)? {
            Task::Line(text) | Task::Made(text) => text.as_str().into(),
            Task::Body(body) if sets(body, "questions") => Err(refuse(
                "a row cannot have its own questions: drop them, or name the state with --prompt-column",
            ))?,
            Task::Body(body) | Task::Batch(body) => {
                let field = STATE_FIELDS.iter().find(|field| sets(body, field)).ok_or_else(|| {
                    refuse("this row has no state, prompt, text or input: name a field with --prompt-column")
                })?;
                body[*field].clone()
            }
        };
        let (asked, questions) = (self.questions.ask(&self.model, state)?, &self.questions.all);
        let running = async move {
            let Decided { fields, decisions, tokens } = asked.await?;
            let decided = questions.iter().zip(&decisions).flat_map(cells).collect();
            Ok(Outcome { fields, decided, tokens, ..Outcome::default() })
        };
        Ok(running.boxed())
    }
}

/// How many of a question's columns come before its probabilities.
pub const LEADING_COLUMNS: usize = 2;

pub fn columns(Question { name, kind, options, .. }: &Question) -> Vec<(String, Holds)> {
    let shares = options.iter().map(|(option, _)| format!("p({option})"));
    let score = (*kind == QuestionKind::Score).then(|| "score".into());
    let numbers = ["confidence".into()].into_iter().chain(shares).chain(score);
    let numbers = numbers.map(|part| (format!("{name}.{part}"), Holds::Number));
    [(name.clone(), Holds::Text)].into_iter().chain(numbers).collect()
}

/// The cells under a question's [`columns`].
fn cells((question, decision): (&Question, &Decision)) -> Vec<String> {
    let score = (question.kind == QuestionKind::Score).then_some(&decision.score);
    let numbers = [&decision.confidence].into_iter().chain(&decision.probabilities).chain(score);
    let answer = question.options[decision.best].0.clone();
    [answer].into_iter().chain(numbers.map(|&number| Value::from(number).to_string())).collect()
}

/// The options' probabilities in an answer of `/v1/systemone`.
pub fn probabilities(answer: &Value) -> Option<Vec<f64>> {
    match answer["noul"].as_f64() {
        Some(yes) => Some(vec![yes, 1.0 - yes]),
        None => answer["probabilities"].as_object()?.values().map(Value::as_f64).collect(),
    }
}
