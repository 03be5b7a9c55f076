//! The dialect of OpenAI's `POST /v1/decisions`.

use serde::{Deserialize, Serialize};
use serde_json::{Value, json};
use utoipa::ToSchema;
use vllm_inferencer::{
    Decision, Engine, Event, InferenceError, Prepared, Question, QuestionKind, Result,
};

use super::{Collector, no_images, routing};
use crate::api::dialect::{Defaults, Dialect, Heading, Routing, Usage, Writer};
use crate::api::error::ApiError;
use crate::api::frames::Frames;
use crate::api::generate::no_answer;
use crate::api::json;
use crate::api::responses::answer::ResponseUsage;

/// Null means absent, and unknown fields are ignored.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"input": "I was charged twice.", "questions": [{"type": "predicate", "instructions": "Is it about money?"}]})))]
pub struct DecisionsBody {
    /// By default the first Model that generates.
    model: Option<String>,
    /// A text, or messages and tools' calls and outputs, with parts of text or JSON.
    #[schema(value_type = Value, required)]
    input: Option<Value>,
    /// A list of up to 400 of the types `predicate`, `choice` and `score`. Or the object that `/v1/systemone` takes.
    #[schema(value_type = Value, required)]
    questions: Option<Value>,
    cache_salt: Option<String>,
}

/// What the answer repeats of a question.
struct Echo {
    name: Value,
    /// Each choice's value, or each level's label.
    options: Vec<Value>,
}

/// The text of a string, or of a list of parts. A lone JSON part stays JSON.
fn content(value: &Value, param: &str) -> Result<Value> {
    let part = |part: &Value| match (part["type"].as_str(), &part["text"]) {
        (Some("input_text" | "output_text"), text @ Value::String(_)) => Ok(text.clone()),
        (Some("refusal"), _) => Ok(part["refusal"].clone()),
        (Some("input_json"), _) => Ok(part["data"].clone()),
        (Some("input_image"), _) => Err(no_images(param)),
        _ => Err(InferenceError::invalid(
            param,
            format!("{param} has a part that is neither input_text nor input_json"),
        )),
    };
    match value {
        Value::String(_) => Ok(value.clone()),
        Value::Array(parts) if parts.len() == 1 => part(&parts[0]),
        Value::Array(parts) => Ok(parts
            .iter()
            .map(|one| Ok(text(&part(one)?)))
            .collect::<Result<Vec<_>>>()?
            .join("\n")
            .into()),
        _ => Err(InferenceError::invalid(
            param,
            format!("{param} needs a text or a list of parts, not {:.60}", value.to_string()),
        )),
    }
}

fn text(value: &Value) -> String {
    value.as_str().map_or_else(|| value.to_string(), str::to_owned)
}

/// One user's message is the state as it is. Several items become a transcript.
fn state(input: &Value) -> Result<Value> {
    let line = |item: &Value| {
        let of = |field| content(&item[field], "input").map(|value| text(&value));
        Ok(match (item["type"].as_str(), item["role"].as_str()) {
            (None | Some("message"), Some(role)) => format!("{role}: {}", of("content")?),
            (Some("function_call"), _) => format!("call of {}: {}", of("name")?, of("arguments")?),
            (Some("custom_tool_call"), _) => format!("call of {}: {}", of("name")?, of("input")?),
            (Some("function_call_output" | "custom_tool_call_output"), _) => {
                format!("tool: {}", of("output")?)
            }
            _ => {
                return Err(InferenceError::invalid(
                    "input",
                    "input has an item that is no message, call or call's output",
                ));
            }
        })
    };
    match input.as_array().map(Vec::as_slice) {
        Some([]) => Err(InferenceError::invalid("input", "input is empty: give a text")),
        Some([only]) if only["role"] == "user" => content(&only["content"], "input"),
        Some(items) => Ok(items.iter().map(line).collect::<Result<Vec<_>>>()?.join("\n\n").into()),
        None => content(input, "input"),
    }
}

fn read_question((index, given): (usize, &Value)) -> Result<(Question, Echo)> {
    let name = given["name"].as_str().map_or_else(|| index.to_string(), str::to_owned);
    let refuse =
        |problem| InferenceError::invalid("questions", format!("questions[{index}] {problem}"));
    let list = |field: &str, key: &str, fits: fn(&Value) -> bool| {
        let all = given[field].as_array().filter(|all| all.iter().all(|one| fits(&one[key])))?;
        Some(all.iter().map(|one| (one[key].clone(), one["description"].clone())).unzip())
    };
    let (kind, (options, descriptions)): (_, (Vec<Value>, Vec<Value>)) = match given["type"]
        .as_str()
    {
        Some("predicate") => ("noul", Default::default()),
        Some("choice") => {
            let choices = list("choices", "value", |value| value.is_string() || value.is_boolean());
            (
                "choice",
                choices.ok_or_else(|| {
                    refuse("needs choices, each with a value that is a string or a boolean")
                })?,
            )
        }
        Some("score") => (
            "score",
            list("levels", "label", Value::is_string)
                .ok_or_else(|| refuse("needs levels, each with a label"))?,
        ),
        _ => return Err(refuse("must have the type predicate, choice or score")),
    };
    let described = options.iter().zip(&descriptions);
    let criteria = match kind {
        "choice" => {
            // The string "true" and the boolean are two choices, and need two names.
            let clashes = |value: &Value| {
                value
                    .as_str()
                    .and_then(|text| text.parse::<bool>().ok())
                    .is_some_and(|flag| options.contains(&flag.into()))
            };
            let named = described.map(|(value, about)| {
                (if clashes(value) { value.to_string() } else { text(value) }, about.clone())
            });
            let criteria = json::Rest::from_iter(named);
            if criteria.len() < options.len() {
                return Err(refuse("has a choice twice"));
            }
            criteria.into()
        }
        "score" => described
            .map(|(label, about)| {
                if about.is_null() {
                    text(label)
                } else {
                    format!("{}: {}", text(label), text(about))
                }
            })
            .collect(),
        _ => Value::Null,
    };
    let instructions =
        content(&given["instructions"], "questions").map_err(
            |error| match given["instructions"].is_null() {
                true => refuse("needs instructions"),
                false => error,
            },
        )?;
    let question = json!({"type": kind, "instructions": instructions, "criteria": criteria, "calibration": given["calibration"]});
    Ok((Question::read(&name, &question)?, Echo { name: given["name"].as_str().into(), options }))
}

impl Echo {
    fn of(question: &Question) -> Self {
        let option = |(name, about): &(String, Value)| {
            if question.kind == QuestionKind::Score {
                text(about).into()
            } else {
                name.as_str().into()
            }
        };
        Self {
            name: question.name.as_str().into(),
            options: question.options.iter().map(option).collect(),
        }
    }

    fn spell(&self, kind: QuestionKind, decision: &Decision) -> Value {
        let (Self { name, options }, Decision { probabilities, best, confidence, score, .. }) =
            (self, decision);
        let each = options.iter().zip(probabilities);
        match kind {
            QuestionKind::Noul => {
                json!({"type": "predicate", "name": name, "probability": probabilities[0]})
            }
            QuestionKind::Choice => {
                let all = Vec::from_iter(
                    each.map(|(value, share)| json!({"value": value, "probability": share})),
                );
                json!({"type": "choice", "name": name, "choice": options[*best], "confidence": confidence, "probabilities": all})
            }
            QuestionKind::Score => {
                let all = Vec::from_iter(each.enumerate().map(|(at, (label, share))| json!({"value": at, "label": label, "probability": share})));
                json!({"type": "score", "name": name, "score": score, "confidence": confidence, "probabilities": all})
            }
        }
    }
}

impl Dialect for DecisionsBody {
    type Writer = DecisionsWriter;

    fn routing(&self) -> Routing<'_> {
        routing(&self.model)
    }

    fn prepare(
        self,
        engine: &Engine,
        _: &Defaults,
        heading: Heading,
    ) -> Result<(Prepared, DecisionsWriter), ApiError> {
        let state = state(&json::required("input", self.input)?)?;
        let (questions, echoes) = match json::required("questions", self.questions)? {
            Value::Array(list) => {
                list.iter().enumerate().map(read_question).collect::<Result<_>>()?
            }
            by_name => Question::read_all(&by_name)?
                .into_iter()
                .map(|question| (question.clone(), Echo::of(&question)))
                .unzip(),
        };
        let (prepared, collector) = Collector::prepare(
            ("input", state),
            questions,
            self.cache_salt.as_deref(),
            engine,
            heading,
        )?;
        Ok((prepared, DecisionsWriter { collector, echoes }))
    }
}

#[derive(Serialize, ToSchema)]
pub struct DecisionsAnswer {
    model: String,
    system_fingerprint: String,
    /// In the order of the questions.
    #[schema(value_type = Vec<Object>)]
    answers: Vec<Value>,
    /// Each question's whole Prompt counts.
    usage: ResponseUsage,
}

pub struct DecisionsWriter {
    collector: Collector,
    echoes: Vec<Echo>,
}

impl Writer for DecisionsWriter {
    type Whole = DecisionsAnswer;

    fn push(&mut self, index: usize, event: Event) -> bool {
        self.collector.push(index, event);
        false
    }

    fn chunk(&mut self, _: usize) -> Result<Frames> {
        Err(no_answer())
    }

    fn whole(self) -> Result<DecisionsAnswer> {
        let decisions = self.collector.decisions()?;
        let answers = decisions
            .iter()
            .zip(&self.echoes)
            .map(|((question, decision), echo)| echo.spell(question.kind, decision))
            .collect();
        let Collector {
            heading: Heading { model, system_fingerprint, .. },
            input_tokens,
            cached_tokens,
            ..
        } = self.collector;
        let usage = ResponseUsage::new(Usage { input: input_tokens, output: 0 }, cached_tokens, 0);
        Ok(DecisionsAnswer { model, system_fingerprint, answers, usage })
    }

    fn extra_bytes(&self) -> usize {
        self.collector.answer_bytes()
    }
}
