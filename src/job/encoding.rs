//! A vector or a classification for each row.

use futures::FutureExt;
use vllm_inferencer::{EncodeRequest, InferenceError};

use super::outcome::{Answerer, Outcome, Running, batch_body};
use super::row::{Row, Task};
use crate::api::classify::{Classifications, Classified, ClassifyBody};
use crate::api::embed::{Embedded, EmbeddingBody};
use crate::api::error::ApiError;
use crate::api::json::{self, Rest};
use crate::api::openai::embeddings::Embeddings;
use crate::cli::args::Args;
use crate::cli::encode;
use crate::service::registry::ModelRegistry;

/// Embeds or classifies rows, with the CLI's flags as defaults.
pub struct Encoding {
    pub models: ModelRegistry,
    pub args: &'static Args,
}

impl Answerer for Encoding {
    fn start(&self, row: &Row) -> Result<Running, ApiError> {
        let Args { vectors: defaults, truncate, classify, .. } = self.args;
        let routes: &[_] = if *classify { &["/v1/classify"] } else { &["/v1/embeddings"] };
        let fields = match row.task.as_ref().map_err(InferenceError::clone)? {
            Task::Line(text) | Task::Made(text) => {
                return self.run(&encode::request(self.args, vec![text.clone()]), row, false);
            }
            Task::Batch(line) => batch_body(line, routes)?.0,
            Task::Body(body) => self.with_one_text(body.clone())?,
        };
        if *classify {
            return self.run(
                &json::typed::<ClassifyBody>(fields)?.into_request(*truncate)?,
                row,
                false,
            );
        }
        let body: EmbeddingBody = json::typed(fields)?;
        let is_base64 = is_batch(row) && body.is_base64()?;
        self.run(&body.into_request(Some(defaults), *truncate)?, row, is_base64)
    }
}

/// A batch file's lines get the route's own answer.
fn is_batch(row: &Row) -> bool {
    matches!(row.task, Ok(Task::Batch(_)))
}

impl Encoding {
    fn with_one_text(&self, mut body: Rest) -> vllm_inferencer::Result<Rest> {
        self.models.find(body.get("model").and_then(|name| name.as_str()))?;
        // Files of Prompts and corpora have their own names for a line's text.
        let other = ["prompt", "text"]
            .iter()
            .find_map(|name| body.get(*name).filter(|text| text.is_string()));
        let input = body
            .get("input")
            .filter(|input| !input.is_null())
            .or(other)
            .cloned()
            .unwrap_or_default();
        if input[0].is_string() || input[0].is_array() {
            return Err(InferenceError::invalid(
                "input",
                "input must be one text: give each its own line",
            ));
        }
        body.insert("input".into(), input);
        Ok(body)
    }

    fn run(
        &self,
        request: &EncodeRequest,
        row: &Row,
        is_base64: bool,
    ) -> Result<Running, ApiError> {
        let (model, is_batch, classifies) =
            (self.models.first(), is_batch(row), self.args.classify);
        let (engine, heading) = (model.encoder()?.clone(), model.heading(row.stamp(0))?);
        let prepared = engine.prepare(request)?;
        let (tokens, started) = (prepared.lengths().sum(), prepared.start());
        let running = async move {
            let (each, labels) = (started.await?, engine.labels());
            let first = each[0].clone();
            let (answer, own) = if classifies {
                let classified = Classified::new(labels, first, tokens);
                (classified.label.clone(), json::fields_of(&classified))
            } else {
                let answer = serde_json::to_string(&first).map_err(InferenceError::from)?;
                (answer, json::fields_of(&Embedded { embedding: first, prompt_tokens: tokens }))
            };
            let fields = match (is_batch, classifies) {
                (true, true) => {
                    json::fields_of(&Classifications::new(each, labels, tokens, heading))
                }
                (true, false) => {
                    json::fields_of(&Embeddings::new(each, tokens, is_base64, heading))
                }
                (false, _) => own,
            };
            Ok(Outcome { fields: fields?, answer, tokens, ..Outcome::default() })
        };
        Ok(running.boxed())
    }
}
