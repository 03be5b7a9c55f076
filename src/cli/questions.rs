//! `--questions`: the file, and asking its questions about one state.

use std::path::{Path, PathBuf};

use futures::executor::block_on;
use serde_json::{Value, json};
use vllm_inferencer::{Decision, InferenceError, Question, Result};

use super::input::TextFile;
use crate::api::decisions::Collector;
use crate::api::decisions::system_one::SystemOneWriter;
use crate::api::dialect::{Stamp, Writer};
use crate::api::error::ApiError;
use crate::api::json::{self, Rest};
use crate::service::registry::ServedModel;

const LARGEST_FILE: usize = 1 << 20;

#[derive(Clone)]
pub struct Questions {
    pub path: PathBuf,
    /// System One's `questions` object.
    pub json: Value,
    pub all: Vec<Question>,
}

/// The answers about one state.
pub struct Decided {
    /// `answers` as `/v1/systemone` has them, and `prompt_tokens`.
    pub fields: Rest,
    pub decisions: Vec<Decision>,
    pub tokens: usize,
}

impl Questions {
    pub fn read(path: impl AsRef<Path>) -> Result<Self> {
        let refuse = |problem: String| InferenceError::invalid("questions", problem);
        let text = TextFile::open(path.as_ref())?.into_prompt()?;
        if text.len() > LARGEST_FILE {
            return Err(refuse(format!("the file is over {} MiB", LARGEST_FILE >> 20)));
        }
        // YAML lacks JSON's escapes for emoji. Only YAML's own values refuse a repeated key.
        let mut json: Value = serde_json::from_str(&text)
            .or_else(|_| {
                yaml_serde::from_str::<yaml_serde::Value>(&text)?;
                yaml_serde::from_str(&text)
            })
            .map_err(|error| refuse(format!("the file is neither JSON nor YAML: {error}")))?;
        // The file may be a whole body of `/v1/systemone`.
        if json["questions"].is_object() && !json["questions"]["type"].is_string() {
            json = json["questions"].take();
        }
        Ok(Self { path: path.as_ref().into(), all: Question::read_all(&json)?, json })
    }

    /// Whether the Model's fingerprint is needed, to compare with a calibration's.
    pub fn is_calibrated(&self) -> bool {
        self.all.iter().any(|question| question.calibration.is_some())
    }

    pub fn ask(
        &self,
        model: &ServedModel,
        state: Value,
    ) -> Result<impl Future<Output = Result<Decided, ApiError>> + use<>, ApiError> {
        let heading =
            model.heading(Stamp { request_id: String::new(), created: 0, call_seed: 0 })?;
        let (prepared, mut collector) = Collector::prepare(
            ("prompt", state),
            self.all.clone(),
            None,
            model.generator()?,
            heading,
        )?;
        let mut generation = prepared.start()?;
        Ok(async move {
            while let Some((index, event)) = generation.next_event().await.transpose()? {
                collector.push(index, event);
            }
            let decisions = collector.decisions()?.into_iter().map(|(_, one)| one).collect();
            let tokens = collector.input_tokens;
            let answers = SystemOneWriter(collector).whole()?.answers;
            let fields = json::fields_of(&json!({"answers": answers, "prompt_tokens": tokens}))?;
            Ok(Decided { fields, decisions, tokens })
        })
    }

    /// Asks about one state and waits for the answers.
    pub fn decide(&self, model: &ServedModel, state: String) -> Result<Decided> {
        block_on(async { self.ask(model, state.into())?.await }).map_err(|error: ApiError| {
            match error.status.is_client_error() {
                true => InferenceError::invalid("questions", error.message()),
                false => InferenceError::GenerationError(error.message().into()),
            }
        })
    }
}
