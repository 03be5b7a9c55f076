//! The dialect of `POST /v1/systemone`, as transformers serves it.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;
use vllm_inferencer::{Decision, Engine, Event, Prepared, Question, QuestionKind, Result};

use super::{Collector, no_images, routing};
use crate::api::dialect::{Defaults, Dialect, Heading, Routing, Writer};
use crate::api::error::ApiError;
use crate::api::frames::Frames;
use crate::api::generate::no_answer;
use crate::api::json::{self, Rest};

/// Null means absent, and an unknown field is an error.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"state": "I was charged twice.", "questions": {"refund": {"type": "noul", "instructions": "Is it about money?"}}})))]
pub struct SystemOneBody {
    /// By default, and for `jev-latest`, the first Model that generates.
    model: Option<String>,
    /// A text, or JSON.
    #[schema(value_type = Value, required)]
    state: Option<Value>,
    /// Up to 400 by name, each with a `type` (`noul`, `choice` or `score`), `instructions`, `criteria` and perhaps a `calibration`.
    #[schema(value_type = Object, required)]
    questions: Option<Value>,
    /// Images, which are refused.
    #[schema(value_type = Option<Object>)]
    assets: Option<Rest>,
    cache_salt: Option<String>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl Dialect for SystemOneBody {
    type Writer = SystemOneWriter;

    fn routing(&self) -> Routing<'_> {
        routing(&self.model)
    }

    fn prepare(
        self,
        engine: &Engine,
        _: &Defaults,
        heading: Heading,
    ) -> Result<(Prepared, SystemOneWriter), ApiError> {
        json::refuse_unknown::<Self>(&self.rest)?;
        if self.assets.is_some_and(|assets| !assets.is_empty()) {
            return Err(no_images("assets").into());
        }
        let state = json::required("state", self.state)?;
        let questions = Question::read_all(&json::required("questions", self.questions)?)?;
        let (prepared, collector) = Collector::prepare(
            ("state", state),
            questions,
            self.cache_salt.as_deref(),
            engine,
            heading,
        )?;
        Ok((prepared, SystemOneWriter(collector)))
    }
}

#[derive(Serialize, ToSchema)]
pub struct SystemOneAnswer {
    model: String,
    system_fingerprint: String,
    /// By the questions' names. Each has its `type`, and `noul`, or else `choice` or `score` with `confidence` and `probabilities`.
    #[schema(value_type = Object)]
    pub answers: Rest,
    pub usage: SystemOneUsage,
}

#[derive(Serialize, ToSchema)]
pub struct SystemOneUsage {
    /// Each question's whole Prompt counts.
    pub input_tokens: usize,
    output_tokens: usize,
}

pub struct SystemOneWriter(pub Collector);

fn spell(question: &Question, decision: &Decision) -> Value {
    let Decision { probabilities, best, confidence, score, .. } = decision;
    let names = question.options.iter().map(|(name, _)| name.clone());
    let by_option = Rest::from_iter(names.zip(probabilities.iter().map(|&share| share.into())));
    match question.kind {
        QuestionKind::Noul => json!({"type": "noul", "noul": probabilities[0]}),
        QuestionKind::Choice => {
            json!({"type": "choice", "choice": question.options[*best].0, "confidence": confidence, "probabilities": by_option})
        }
        QuestionKind::Score => {
            let legend = Rest::from_iter(question.options.iter().cloned());
            json!({"type": "score", "score": score, "legend": legend, "confidence": confidence, "probabilities": by_option})
        }
    }
}

impl Writer for SystemOneWriter {
    type Whole = SystemOneAnswer;

    fn push(&mut self, index: usize, event: Event) -> bool {
        self.0.push(index, event);
        false
    }

    fn chunk(&mut self, _: usize) -> Result<Frames> {
        Err(no_answer())
    }

    fn whole(self) -> Result<SystemOneAnswer> {
        let named = |(question, decision): (&Question, Decision)| {
            (question.name.clone(), spell(question, &decision))
        };
        let answers = self.0.decisions()?.into_iter().map(named).collect();
        let Heading { model, system_fingerprint, .. } = self.0.heading;
        Ok(SystemOneAnswer {
            model,
            system_fingerprint,
            answers,
            usage: SystemOneUsage { input_tokens: self.0.input_tokens, output_tokens: 0 },
        })
    }

    fn extra_bytes(&self) -> usize {
        self.0.answer_bytes()
    }
}
