//! Decisions: what their two dialects share.

pub mod openai;
pub mod system_one;

use vllm_inferencer::{
    Decision, DecisionReader, DecisionRequest, Engine, Event, InferenceError, Prepared, Question,
    Result,
};

use super::dialect::{Heading, Routing};
use super::error::ApiError;
use super::generate::no_answer;
use super::sampling::Given;

/// The name that TypeSafe's SDK sends unless it is given a Model.
const SDK_DEFAULT: &str = "jev-latest";

fn routing(model: &Option<String>) -> Routing<'_> {
    Routing {
        model: model.as_deref().filter(|&name| name != SDK_DEFAULT),
        is_streamed: false,
        form_field: "questions",
    }
}

pub fn no_images(param: &str) -> InferenceError {
    InferenceError::refused(
        Some(param),
        "unsupported_parameter",
        "images are not supported: send only text or JSON",
    )
}

/// Refuses a calibration that was fitted to another Model than the one with this `fingerprint`.
pub fn check_calibrations(questions: &[Question], fingerprint: &str) -> Result<()> {
    for question in questions {
        if let Some(other) = question
            .calibration
            .as_ref()
            .and_then(|own| own.fingerprint.as_ref())
            .filter(|&own| own != fingerprint)
        {
            let message = format!(
                "the calibration of question \"{:.60}\" was fitted to the Model {other:.40}, and this is {fingerprint}: \
                 fit it again with --calibrate, or delete its fingerprint to use it anyway",
                question.name
            );
            return Err(InferenceError::invalid("questions", message));
        }
    }
    Ok(())
}

/// Collects a request's decisions from its events.
pub struct Collector {
    reader: DecisionReader,
    logits: Vec<Vec<f32>>,
    pub heading: Heading,
    /// Each question's whole Prompt counts.
    pub input_tokens: usize,
    pub cached_tokens: usize,
}

impl Collector {
    /// Prepares the questions about a `state`, which is in the body's field of that name.
    pub fn prepare(
        (field, state): (&str, serde_json::Value),
        questions: Vec<Question>,
        cache_salt: Option<&str>,
        engine: &Engine,
        heading: Heading,
    ) -> Result<(Prepared, Self), ApiError> {
        check_calibrations(&questions, &heading.system_fingerprint)?;
        let logits = vec![Vec::new(); questions.len()];
        let request =
            DecisionRequest::new(state, questions).given(cache_salt, DecisionRequest::cache_salt);
        let (prepared, reader) = engine
            .prepare_decisions(request)
            .map_err(|error| ApiError::from(error).renaming("prompt", field))?;
        Ok((prepared, Self { reader, logits, heading, input_tokens: 0, cached_tokens: 0 }))
    }

    pub fn push(&mut self, index: usize, event: Event) {
        match event {
            Event::Labels { logits, .. } => self.logits[index] = logits,
            Event::Done(response) => {
                self.input_tokens += response.prompt_tokens;
                self.cached_tokens += response.cached_tokens;
            }
            _ => {}
        }
    }

    /// About how many bytes the answer takes: it repeats each option's name, and a level's description.
    pub fn answer_bytes(&self) -> usize {
        let options = self.reader.questions().iter().flat_map(|question| &question.options);
        options.map(|(name, about)| 256 + 3 * (name.len() + about.to_string().len())).sum()
    }

    pub fn decisions(&self) -> Result<Vec<(&Question, Decision)>> {
        let all = self.reader.questions().iter().zip(&self.logits).enumerate();
        all.map(|(index, (question, logits))| {
            Ok((question, self.reader.read(index, logits).map_err(|_| no_answer())?))
        })
        .collect()
    }
}
