//! A vector for each row.

use futures::FutureExt;
use vllm_inferencer::{EncodeRequest, InferenceError};

use super::outcome::{Answerer, Outcome, Running, batch_body};
use super::row::{Row, Task};
use crate::api::embed::{Embedded, EmbeddingBody, Prompts};
use crate::api::error::ApiError;
use crate::api::json;
use crate::api::openai::embeddings::Embeddings;
use crate::cli::args::Args;
use crate::service::registry::ModelRegistry;

/// Embeds rows, with the CLI's flags as defaults.
pub struct Embedding {
    pub models: ModelRegistry,
    pub args: &'static Args,
}

impl Answerer for Embedding {
    fn start(&self, row: &Row) -> Result<Running, ApiError> {
        let Args { vectors: defaults, truncate, .. } = self.args;
        let body: EmbeddingBody = match row.task.as_ref().map_err(InferenceError::clone)? {
            Task::Line(text) | Task::Made(text) => {
                let request = defaults.apply(EncodeRequest::embed([text])).truncate(*truncate);
                return self.run(&request, row, None);
            }
            Task::Batch(line) => json::typed(batch_body(line, &["/v1/embeddings"])?.0)?,
            Task::Body(body) => self.with_one_text(json::typed(body.clone())?)?,
        };
        let is_base64 =
            matches!(row.task, Ok(Task::Batch(_))).then(|| body.is_base64()).transpose()?;
        self.run(&body.into_request(Some(defaults), *truncate)?, row, is_base64)
    }
}

impl Embedding {
    fn with_one_text(&self, mut body: EmbeddingBody) -> vllm_inferencer::Result<EmbeddingBody> {
        self.models.find(body.model.as_deref())?;
        // Files of Prompts and corpora have their own names for a line's text.
        let other = ["prompt", "text"].iter().find_map(|name| body.rest.get(*name)?.as_str());
        body.input = body.input.or(other.map(|text| Prompts::Text(text.into())));
        match body.input {
            Some(Prompts::Texts(_) | Prompts::IdLists(_)) => Err(InferenceError::invalid(
                "input",
                "input must be one text: give each its own line",
            )),
            _ => Ok(body),
        }
    }

    /// `is_base64` is set only for a batch file, whose lines get the route's own answer.
    fn run(
        &self,
        request: &EncodeRequest,
        row: &Row,
        is_base64: Option<bool>,
    ) -> Result<Running, ApiError> {
        let model = self.models.first();
        let (prepared, heading) =
            (model.encoder()?.prepare(request)?, model.heading(row.stamp(0))?);
        let tokens = prepared.lengths().sum();
        let vectors = prepared.start();
        let running = async move {
            let vectors = vectors.await?;
            let answer = serde_json::to_string(&vectors[0]).map_err(InferenceError::from)?;
            let fields = match is_base64 {
                Some(is_base64) => {
                    json::fields_of(&Embeddings::new(vectors, tokens, is_base64, heading))
                }
                None => json::fields_of(&Embedded {
                    embedding: vectors.concat(),
                    prompt_tokens: tokens,
                }),
            };
            Ok(Outcome { fields: fields?, answer, is_cut: false, tokens })
        };
        Ok(running.boxed())
    }
}
