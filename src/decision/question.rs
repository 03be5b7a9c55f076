//! A question, and its form in the System One API.

use std::collections::HashSet;

use serde_json::{Map, Value, json};

use super::calibration::Calibration;
use crate::error::{InferenceError, Result};

const MOST_QUESTIONS: usize = 400;
const MOST_OPTIONS: usize = 255;

/// The type of a [`Question`].
#[derive(Clone, Copy, Debug, PartialEq, Eq)]
pub enum QuestionKind {
    /// Yes or no. The options are `true` and then `false`.
    Noul,
    /// One of several options.
    Choice,
    /// One of several ordered levels. The options are `0`, `1` and so on.
    Score,
}

impl QuestionKind {
    /// `noul`, `choice` or `score`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Noul => "noul",
            Self::Choice => "choice",
            Self::Score => "score",
        }
    }
}

/// One question about a state.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Question {
    /// The key of the question and of its answer.
    pub name: String,
    /// Its type.
    pub kind: QuestionKind,
    /// A text, JSON, or null.
    pub instructions: Value,
    /// Each option's name and description. A description is a text, JSON, or null.
    pub options: Vec<(String, Value)>,
    /// Is applied to the options' logits.
    pub calibration: Option<Calibration>,
}

impl Question {
    /// Reads System One's `questions` object.
    pub fn read_all(questions: &Value) -> Result<Vec<Self>> {
        let example = r#"such as {"spam": {"type": "noul", "instructions": "Is this spam?"}}"#;
        let members = questions
            .as_object()
            .ok_or_else(|| invalid(format!("questions must map names to questions, {example}")))?;
        let all = members
            .iter()
            .map(|(name, question)| Self::read(name, question))
            .collect::<Result<Vec<_>>>()?;
        Self::check_all(&all).map(|()| all)
    }

    /// Reads one member of that object. A choice's `criteria` may also be a list of its options.
    pub fn read(name: &str, question: &Value) -> Result<Self> {
        let refuse = |problem: &str| invalid(format!("question \"{name:.60}\" {problem}"));
        let kinds = [QuestionKind::Noul, QuestionKind::Choice, QuestionKind::Score];
        let kind =
            kinds.into_iter().find(|kind| question["type"] == kind.name()).ok_or_else(|| {
                refuse(&format!(
                    "must have the type noul, choice or score, not {:.60}",
                    question["type"].to_string()
                ))
            })?;
        let known = ["type", "instructions", "criteria", "calibration"];
        let mut fields = question.as_object().into_iter().flat_map(Map::keys);
        if let Some(field) = fields.find(|field| !known.contains(&field.as_str())) {
            return Err(refuse(&format!(
                "has the unknown field {field:.60}: the fields are {}",
                known.join(", ")
            )));
        }
        let options = match (kind, &question["criteria"]) {
            (QuestionKind::Noul, criteria)
                if criteria.is_null()
                    || criteria.as_object().is_some_and(|all| {
                        all.keys().all(|key| key == "true" || key == "false")
                    }) =>
            {
                ["true", "false"].map(|option| (option.into(), criteria[option].clone())).into()
            }
            (QuestionKind::Noul, _) => {
                return Err(refuse("may have criteria only for true and false"));
            }
            (QuestionKind::Choice, Value::Object(options)) => options.clone().into_iter().collect(),
            (QuestionKind::Choice, Value::Array(options))
                if options.iter().all(|one| !one.is_object() && !one.is_null()) =>
            {
                let names = Vec::from_iter(
                    options
                        .iter()
                        .map(|one| one.as_str().map_or_else(|| one.to_string(), str::to_owned)),
                );
                if HashSet::<&String>::from_iter(&names).len() < names.len() {
                    return Err(refuse("has an option twice"));
                }
                names.into_iter().map(|option| (option, Value::Null)).collect()
            }
            (QuestionKind::Choice, _) => {
                return Err(refuse(
                    r#"needs criteria that map each option to a description or null, such as {"calm": null, "angry": "Swears"}"#,
                ));
            }
            (QuestionKind::Score, Value::Array(levels)) => levels
                .iter()
                .enumerate()
                .map(|(at, level)| (at.to_string(), level.clone()))
                .collect(),
            (QuestionKind::Score, _) => {
                return Err(refuse(
                    r#"needs criteria that list the levels, lowest first, such as ["Can wait", "Today"]"#,
                ));
            }
        };
        let mut this = Self {
            name: name.into(),
            kind,
            instructions: question["instructions"].clone(),
            options,
            calibration: None,
        };
        this.read_calibration(&question["calibration"]).map(|()| this)
    }

    /// Sets the calibration from the JSON that [`calibration_json`](Self::calibration_json) gives. Null means none.
    pub fn read_calibration(&mut self, json: &Value) -> Result<()> {
        self.calibration = self.calibration_in(json);
        match self.calibration.is_some() || json.is_null() {
            true => Ok(()),
            false => Err(self.miscalibrated()),
        }
    }

    fn calibration_in(&self, json: &Value) -> Option<Calibration> {
        let biases =
            json["bias"].as_object().filter(|biases| biases.len() == self.options.len())?;
        let biases = self.options.iter().map(|(option, _)| biases.get(option)?.as_f64());
        Some(Calibration {
            temperature: json["temperature"].as_f64()?,
            biases: biases.collect::<Option<_>>()?,
            fingerprint: json["fingerprint"].as_str().map(str::to_owned),
        })
    }

    /// A `calibration` of this question as a questions file has it.
    pub fn calibration_json(&self, calibration: &Calibration) -> Value {
        let biases = self
            .options
            .iter()
            .zip(&calibration.biases)
            .map(|((option, _), &bias)| (option.clone(), bias.into()));
        json!({"temperature": calibration.temperature, "bias": Map::from_iter(biases), "fingerprint": calibration.fingerprint})
    }

    fn miscalibrated(&self) -> InferenceError {
        invalid(format!(
            "the calibration of question \"{:.60}\" must have a temperature from 0.000001 to 1000000, and a bias \
             of at most that size for each option: fit it again, or delete it",
            self.name
        ))
    }

    pub(super) fn check_all(questions: &[Self]) -> Result<()> {
        if !(1..=MOST_QUESTIONS).contains(&questions.len()) {
            return Err(invalid(format!(
                "there must be 1 to {MOST_QUESTIONS} questions, not {}",
                questions.len()
            )));
        }
        for question @ Self { name, options, calibration, .. } in questions {
            if !(1..=MOST_OPTIONS).contains(&options.len()) {
                return Err(invalid(format!(
                    "question \"{name:.60}\" must have 1 to {MOST_OPTIONS} options, not {}",
                    options.len()
                )));
            }
            let is_sound = |own: &Calibration| {
                (1e-6..=1e6).contains(&own.temperature)
                    && own.biases.len() == options.len()
                    && own.biases.iter().all(|bias| bias.abs() <= 1e6)
            };
            if !calibration.as_ref().is_none_or(is_sound) {
                return Err(question.miscalibrated());
            }
        }
        Ok(())
    }
}

fn invalid(message: String) -> InferenceError {
    InferenceError::invalid("questions", message)
}
