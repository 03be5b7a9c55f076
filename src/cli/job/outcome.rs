//! What comes of a row.

use futures::future::BoxFuture;
use vllm_inferencer::InferenceError;

use super::row::Row;
use crate::api::error::ApiError;
use crate::api::json::Rest;

#[derive(Default)]
pub struct Outcome {
    /// What a line of JSON has of it. For a batch file, the route's own answer.
    pub fields: Rest,
    /// What a table has of it: the reply without any reasoning.
    pub answer: String,
    /// Whether it ran out of Tokens before its form was complete.
    pub is_cut: bool,
    /// Those that count towards the speed.
    pub tokens: usize,
}

pub type Running = BoxFuture<'static, Result<Outcome, ApiError>>;

/// Starts rows on an Engine.
pub trait Answerer: Send {
    fn start(&self, row: &Row) -> Result<Running, ApiError>;
}

/// The body of a batch file's line, which must be for one of the `routes`, and which that is.
pub fn batch_body(fields: &Rest, routes: &[&str]) -> Result<(Rest, usize), InferenceError> {
    let refuse = |name: &str, expected: &str| {
        InferenceError::invalid(name, format!("{name} must be {expected}"))
    };
    let text = |name| fields.get(name).and_then(|value| value.as_str());
    text("custom_id").ok_or_else(|| refuse("custom_id", "a string"))?;
    if text("method").is_some_and(|method| !method.eq_ignore_ascii_case("POST")) {
        return Err(refuse("method", "POST"));
    }
    let route = routes.iter().position(|&route| Some(route) == text("url"));
    let expected =
        || format!("{} for this Model. /v1/embeddings goes with --embed", routes.join(" or "));
    let route = route.ok_or_else(|| refuse("url", &expected()))?;
    let body = fields
        .get("body")
        .and_then(|body| body.as_object())
        .ok_or_else(|| refuse("body", "an object"))?;
    Ok((body.clone(), route))
}
