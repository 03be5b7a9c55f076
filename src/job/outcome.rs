//! A row's result, and the trait that starts a row.

use futures::future::BoxFuture;
use vllm_inferencer::InferenceError;

use super::row::Row;
use crate::api::dialect::Stamp;
use crate::api::error::ApiError;
use crate::api::json::Rest;

#[derive(Default)]
pub struct Outcome {
    /// The row's fields in JSON Lines. For a batch file, the route's own answer.
    pub fields: Rest,
    /// The row's answer in a table: the reply without any reasoning.
    pub answer: String,
    /// With `--questions`, the cells that a table has in place of the answer.
    pub decided: Vec<String>,
    /// Whether the answer ran out of Tokens before it was usable, which fails the row.
    pub is_cut: bool,
    /// The Tokens that count towards the reported speed.
    pub tokens: usize,
}

pub type Running = BoxFuture<'static, Result<Outcome, ApiError>>;

impl Row {
    /// Depends only on the row's line and the time that the job was `created`, so every run gives the same stamp.
    pub fn stamp(&self, created: u64) -> Stamp {
        Stamp { request_id: self.line.to_string(), created, call_seed: self.line as u64 }
    }
}

/// A row that has run. A cut answer has both an outcome and an error.
pub struct Answered {
    pub row: Row,
    pub outcome: Option<Outcome>,
    pub error: Option<ApiError>,
}

impl Answered {
    pub fn new(row: Row, result: Result<Outcome, ApiError>) -> Self {
        let cut = || {
            let message = "the answer was cut by Max Tokens or a stop string: raise --max-tokens, or the row's own max_tokens";
            InferenceError::refused(Some("max_tokens"), "answer_cut", message).into()
        };
        match result {
            Ok(outcome) => Self { row, error: outcome.is_cut.then(cut), outcome: Some(outcome) },
            Err(error) => Self { row, outcome: None, error: Some(error) },
        }
    }
}

/// An answer as an output's record holds it.
pub enum Recorded {
    Text(String),
    /// Those of each question's options.
    Probabilities(Vec<Vec<f64>>),
}

/// Starts rows on an Engine.
pub trait Answerer: Send + Sync {
    fn start(&self, row: &Row) -> Result<Running, ApiError>;
}

/// Whether a batch line's `url` names the `route`. Azure's and other providers' have another prefix than
/// `/v1` or none, and may have a query.
fn names_route(url: &str, route: &str) -> bool {
    let path = url.split('?').next().unwrap_or_default().trim_end_matches('/');
    format!("/{path}").ends_with(route.trim_start_matches("/v1"))
}

/// The body of a batch file's line, which must be for one of the `routes`, and the index of its route.
pub fn batch_body(fields: &Rest, routes: &[&str]) -> Result<(Rest, usize), InferenceError> {
    let refuse = |name: &str, expected: &str| {
        InferenceError::invalid(name, format!("{name} must be {expected}"))
    };
    let text = |name| fields.get(name).and_then(|value| value.as_str());
    text("custom_id").ok_or_else(|| refuse("custom_id", "a string"))?;
    if text("method").is_some_and(|method| !method.eq_ignore_ascii_case("POST")) {
        return Err(refuse("method", "POST"));
    }
    let route =
        routes.iter().position(|route| text("url").is_some_and(|url| names_route(url, route)));
    let expected = || {
        format!(
            "{} for this Model. /v1/embeddings goes with --embed, and /v1/classify with --classify",
            routes.join(" or ")
        )
    };
    let route = route.ok_or_else(|| refuse("url", &expected()))?;
    let body = fields.get("body").and_then(|body| body.as_object());
    Ok((body.ok_or_else(|| refuse("body", "an object"))?.clone(), route))
}
