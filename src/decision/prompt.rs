//! The Prompt and the labels of each question, as transformers' decision pipeline has them.

use std::collections::HashSet;
use std::sync::{Arc, OnceLock};

use serde_json::{Map, Value, json};

use super::question::{Question, QuestionKind};
use super::request::{DecisionReader, DecisionRequest};
use crate::error::Remedy::AdapterOption;
use crate::error::{InferenceError, Result};
use crate::model::DecisionConfig;
use crate::text::{Chat, DecisionTemplate, Tokenizer, tojson};

/// Each question's Prompt holds the state, and is tokenized by itself.
const MOST_PROMPT_BYTES: usize = 16 << 20;

/// A question's Prompt, before the engine checks it.
pub(crate) enum Asked {
    Chat(Box<Chat>),
    Tokens(Vec<u32>),
}

/// A question's Prompt, and the Tokens of its labels.
type Labelled = (Asked, Arc<[u32]>);

/// Writes the Prompts of one Model or adapter.
pub(crate) struct Prompter {
    tokenizer: Arc<Tokenizer>,
    pub config: DecisionConfig,
    template: Option<DecisionTemplate>,
    /// A to Z, and then each pair of letters that is one Token.
    many_labels: OnceLock<Vec<String>>,
}

/// A question with its options in the order of the Prompt.
struct Posed<'a> {
    question: &'a Question,
    options: Vec<&'a (String, Value)>,
    labels: Vec<String>,
}

fn as_text(value: &Value) -> String {
    match value {
        Value::Null => String::new(),
        Value::String(text) => text.clone(),
        other => tojson::dumps(other),
    }
}

fn letters() -> impl Iterator<Item = String> {
    ('A'..='Z').map(String::from)
}

impl Prompter {
    pub fn new(tokenizer: Arc<Tokenizer>, config: DecisionConfig) -> Result<Self> {
        if config.template.is_none()
            && let Err(InferenceError::InvalidInput { code: code @ "no_chat_template", .. }) =
                tokenizer.render(&Chat::new().message("user", "-"))
        {
            let message = "decisions need a chat Model, and this one has no working chat template: \
                           use one such as HuggingFaceTB/SmolLM2-360M-Instruct";
            return Err(InferenceError::refused(Some("model"), code, message));
        }
        let compile = |source| DecisionTemplate::new(source, config.escapes_itself, &tokenizer);
        Ok(Self {
            template: config.template.clone().map(compile).transpose()?,
            tokenizer,
            config,
            many_labels: OnceLock::new(),
        })
    }

    /// `check_size` refuses a text that cannot fit the context, before the text is tokenized.
    pub fn prompts(
        &self,
        request: DecisionRequest,
        has_adapter: bool,
        check_size: impl Fn(&str) -> Result<()>,
    ) -> Result<(Vec<Labelled>, DecisionReader)> {
        let DecisionRequest { state, questions, .. } = request;
        Question::check_all(&questions)?;
        if let Some(folder) = self.config.adapter.as_ref().filter(|_| !has_adapter) {
            let message = format!(
                "this Model decides with the LoRA adapter in its subfolder {folder:.100}: add that folder with \
                 {AdapterOption}, and ask the adapter"
            );
            return Err(InferenceError::invalid("model", message));
        }
        let state_text = as_text(&state);
        if state_text.len() * questions.len() > MOST_PROMPT_BYTES {
            let message = format!(
                "the state, once for each of {} questions, is over {} MiB: split the request",
                questions.len(),
                MOST_PROMPT_BYTES >> 20
            );
            return Err(InferenceError::invalid("questions", message));
        }
        let posed =
            questions.iter().map(|question| self.pose(question)).collect::<Result<Vec<_>>>()?;
        let asked = match &self.template {
            Some(template) => self.by_own_template(template, &state, &posed, check_size)?,
            None => {
                let chat = |one: &Posed| {
                    Chat::new()
                        .message("user", one.usual_prompt(&state_text))
                        .variable("enable_thinking", false)
                };
                posed.iter().map(|one| Asked::Chat(chat(one).into())).collect()
            }
        };
        let ids = posed.iter().map(|one| self.label_ids(one)).collect::<Result<Vec<_>>>()?;
        let reading = |question: &Question| {
            (
                self.config.temperature.get(question.kind.name()).copied().unwrap_or(1.0),
                self.is_reversed(question),
            )
        };
        let readings = questions.iter().map(reading).collect();
        Ok((asked.into_iter().zip(ids).collect(), DecisionReader { questions, readings }))
    }

    fn is_reversed(&self, question: &Question) -> bool {
        question.kind == QuestionKind::Noul && self.config.is_false_first
    }

    fn pose<'a>(&self, question: &'a Question) -> Result<Posed<'a>> {
        let (count, mut options) = (question.options.len(), Vec::from_iter(&question.options));
        if self.is_reversed(question) {
            options.reverse();
        }
        let mut labels = match self.config.labels.get(question.kind.name()) {
            Some(own) if !own.is_empty() => own.clone(),
            _ if question.kind == QuestionKind::Noul => vec!["Yes".into(), "No".into()],
            _ if count <= letters().count() => letters().collect(),
            _ => self.many_labels.get_or_init(|| self.find_many_labels()).clone(),
        };
        if labels.len() < count {
            let message = format!(
                "question \"{:.60}\" has {count} options, but this Model has labels for {}: split the question",
                question.name,
                labels.len()
            );
            return Err(InferenceError::invalid("questions", message));
        }
        labels.truncate(count);
        Ok(Posed { question, options, labels })
    }

    fn find_many_labels(&self) -> Vec<String> {
        let pairs =
            || letters().flat_map(|first| letters().map(move |second| format!("{first}{second}")));
        let mut seen = HashSet::new();
        let all = letters().chain(pairs()).chain(pairs().map(|pair| pair.to_lowercase()));
        all.filter(|label| self.label_id(label).is_some_and(|id| seen.insert(id))).collect()
    }

    fn label_id(&self, label: &str) -> Option<u32> {
        match self.tokenizer.encode(label, false).ok()?[..] {
            [id] if Some(id) != self.tokenizer.unknown_id() => Some(id),
            _ => None,
        }
    }

    fn label_ids(&self, Posed { labels, .. }: &Posed) -> Result<Arc<[u32]>> {
        let ids = Vec::from_iter(labels.iter().filter_map(|label| self.label_id(label)));
        if HashSet::<&u32>::from_iter(&ids).len() < labels.len() {
            let message = format!(
                "the labels {:.200} are not distinct single Tokens of this Model: name others under labels in its decision.json",
                labels.join(", ")
            );
            return Err(InferenceError::invalid("model", message));
        }
        Ok(ids.into())
    }

    /// A question's Prompt ends at its mark, since later Tokens cannot change the logits there.
    fn by_own_template(
        &self,
        template: &DecisionTemplate,
        state: &Value,
        posed: &[Posed],
        check_size: impl Fn(&str) -> Result<()>,
    ) -> Result<Vec<Asked>> {
        let mut asked = Vec::new();
        for group in posed.chunks(if template.takes_all_questions() { posed.len() } else { 1 }) {
            let all = Vec::from_iter(group.iter().map(Posed::as_variable));
            let variables =
                [("state", state.clone()), ("question", all[0].clone()), ("questions", all.into())];
            let sections = template.render(
                Map::from_iter(variables.map(|(name, value)| (name.into(), value))),
                &self.tokenizer,
            )?;
            check_size(&sections.text())?;
            let (ids, marks) = sections.encode(&self.tokenizer)?;
            if marks.len() != group.len() {
                let message = format!(
                    "this Model's decision template has {} marks for {} questions, so it is for a head that reads hidden \
                     states, which is not supported: use a Model that answers with its labels' logits",
                    marks.len(),
                    group.len()
                );
                return Err(InferenceError::refused(Some("model"), "wrong_model_kind", message));
            }
            asked.extend(marks.into_iter().map(|end| Asked::Tokens(ids[..end].into())));
        }
        Ok(asked)
    }
}

impl Posed<'_> {
    fn as_variable(&self) -> Value {
        let Question { name, kind, instructions, .. } = self.question;
        let (options, descriptions): (Vec<_>, Vec<_>) =
            self.options.iter().map(|(option, about)| (option, about)).unzip();
        json!({"name": name, "type": kind.name(), "instructions": instructions, "options": options, "labels": self.labels, "descriptions": descriptions})
    }

    /// The user's message for a Model that has no template of its own.
    fn usual_prompt(&self, state: &str) -> String {
        let (kind, labels) = (self.question.kind, &self.labels);
        let line =
            |((option, about), label): (&(String, Value), &String)| match (kind, as_text(about)) {
                (QuestionKind::Noul, about) if !about.is_empty() => format!("{label}: {about}"),
                (QuestionKind::Noul, _) if *labels == ["Yes", "No"] => String::new(),
                (QuestionKind::Noul, _) => format!("{label}: {option}"),
                (QuestionKind::Choice, about) if about.is_empty() => format!("{label}. {option}"),
                (QuestionKind::Choice, about) => format!("{label}. {option}: {about}"),
                (QuestionKind::Score, about) => format!("{label}. {about}"),
            };
        let mut lines = vec![as_text(&self.question.instructions)];
        lines.extend(self.options.iter().copied().zip(labels).map(line));
        lines.retain(|line| !line.is_empty());
        let (first, last) = (&labels[0], &labels[labels.len() - 1]);
        let closing = if kind == QuestionKind::Noul {
            format!("Answer {first} or {last} only.")
        } else {
            let noun = if letters().take(labels.len()).eq(labels.iter().cloned()) {
                "letter"
            } else {
                "label"
            };
            let thing = if kind == QuestionKind::Choice { "option" } else { "level" };
            format!(
                "Answer with the {noun} of the {thing} that fits best ({first} to {last}) only."
            )
        };
        format!("{state}\n\n{}\n{closing}", lines.join("\n"))
    }
}
