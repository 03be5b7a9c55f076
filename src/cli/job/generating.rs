//! A Generation for each row.

use std::sync::LazyLock;

use futures::FutureExt;
use serde_json::{Value, json};
use vllm_inferencer::{
    Engine, Event, FinishReason, InferenceError, Prepared, Prompt, ReplyPart, Request, Response,
};

use super::outcome::{Answerer, Outcome, Running, batch_body};
use super::row::{Row, Task, as_text, is_same};
use crate::api::error::ApiError;
use crate::api::generate::GenerateBody;
use crate::api::json::{self, Rest};
use crate::api::openai::answer::{Assembler, Body, Heading};
use crate::api::openai::chat::ChatBody;
use crate::api::openai::completions::CompletionBody;
use crate::api::openai::options::Defaults;
use crate::cli::form::Setting;
use crate::cli::labels;
use crate::setup::Setup;

/// The fields by which a body is one of `/v1/completions`, and not of `/generate`.
static OPENAI_FIELDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let (mut theirs, ours) =
        (json::field_names::<CompletionBody>(), json::field_names::<GenerateBody>());
    theirs.retain(|name| !ours.contains(name));
    theirs.extend(["user".into()]);
    theirs
});

/// The flags' part in every row.
pub struct Generating {
    pub setup: Setup,
    pub base: Engine,
    /// For a row that names no Model.
    pub usual: Engine,
    pub defaults: Request,
    pub max_tokens: Option<usize>,
    pub has_temperature: bool,
    pub is_structured: bool,
    /// With `--chat`.
    pub setting: Option<Setting>,
    /// Those whose probabilities are wanted.
    pub labels: Option<Vec<String>>,
    /// Whether to leave out what differs from run to run.
    pub is_repeatable: bool,
    pub created: u64,
    /// The base's and each adapter's, by the adapter's name. Only a batch file needs them.
    pub fingerprints: Vec<(Option<String>, String)>,
    pub usual_adapter: Option<String>,
}

impl Answerer for Generating {
    fn start(&self, row: &Row) -> Result<Running, ApiError> {
        let mut fields = match row.task.as_ref().map_err(InferenceError::clone)? {
            Task::Line(text) | Task::Made(text) => {
                return self.plain(
                    &self.usual,
                    self.defaults.clone().prompt(self.prompt(text)),
                    true,
                );
            }
            Task::Body => row.fields.clone(),
            Task::Batch => {
                return match batch_body(&row.fields, &["/v1/chat/completions", "/v1/completions"])?
                {
                    (body, 0) => self.openai::<ChatBody>(self.with_setting(body), row.line, true),
                    (body, _) => self.openai::<CompletionBody>(body, row.line, true),
                };
            }
        };
        fields.retain(|name, _| !is_same(name, "id"));
        let is_openai = fields.iter().any(|(name, value)| match name.as_str() {
            "prompt" => value.is_array(),
            "logprobs" => value.is_number(),
            _ => OPENAI_FIELDS.contains(name),
        });
        if let Some(text) = fields
            .get("prompt")
            .filter(|text| is_openai && self.setting.is_some() && text.is_string())
        {
            fields.insert("messages".into(), json!([{"role": "user", "content": text}]));
        }
        if fields.get("messages").is_some_and(|messages| !messages.is_null()) {
            return self.openai::<ChatBody>(self.with_setting(fields), row.line, false);
        }
        if is_openai && self.setting.is_some() {
            return Err(
                InferenceError::invalid("prompt", "with --chat, prompt must be one text").into()
            );
        }
        if is_openai {
            return self.openai::<CompletionBody>(fields, row.line, false);
        }
        let has_own_form = fields.get("structured_outputs").is_some_and(|form| !form.is_null());
        let body: GenerateBody = json::typed(fields)?;
        let (engine, text) =
            (self.engine(body.model.as_deref())?.0, body.prompt.clone().unwrap_or_default());
        let request = body.into_request(self.defaults.clone())?.prompt(self.prompt(&text));
        self.plain(&engine, request, !has_own_form)
    }
}

impl Generating {
    fn prompt(&self, text: &str) -> Prompt {
        match &self.setting {
            Some(setting) if !text.is_empty() => setting.chat().message("user", text).into(),
            _ => text.into(),
        }
    }

    /// With the name of its adapter.
    fn engine(&self, model: Option<&str>) -> vllm_inferencer::Result<(Engine, Option<&str>)> {
        match model.map(|name| self.setup.adapter_named(name)).transpose()? {
            None => Ok((self.usual.clone(), self.usual_adapter.as_deref())),
            Some(None) => Ok((self.base.clone(), None)),
            Some(Some(adapter)) => Ok((self.base.with_adapter(adapter)?, Some(adapter))),
        }
    }

    fn with_setting(&self, mut body: Rest) -> Rest {
        self.setting.iter().for_each(|setting| setting.fill_in(&mut body));
        body
    }

    fn follow_up(&self, engine: &Engine, prepared: &Prepared, has_our_form: bool) -> FollowUp {
        let labels = self.labels.clone().filter(|_| has_our_form);
        let context = || prepared.prompt_ids().next().unwrap_or_default().to_vec();
        FollowUp {
            labels: labels.map(|labels| (engine.clone(), context(), labels)),
            is_structured: self.is_structured || !has_our_form,
            is_repeatable: self.is_repeatable,
        }
    }

    fn plain(
        &self,
        engine: &Engine,
        request: Request,
        has_our_form: bool,
    ) -> Result<Running, ApiError> {
        let prepared = engine.prepare(request, 1)?;
        let (parser, follow_up) =
            (prepared.reply_parser(0), self.follow_up(engine, &prepared, has_our_form));
        let mut batch = prepared.start()?;
        let running = async move {
            while let Some((_, event)) = batch.next_event().await.transpose()? {
                let Event::Done(response) = event else { continue };
                let parts = parser.into_iter().flat_map(|mut parser| {
                    parser.push(&response.completion).into_iter().chain(parser.finish())
                });
                let answer = parts.filter_map(|part| {
                    if let ReplyPart::Content(text) = part { Some(text) } else { None }
                });
                return follow_up.outcome(&response, answer.collect()).await;
            }
            Err(no_answer())
        };
        Ok(running.boxed())
    }

    fn openai<B: Body>(
        &self,
        mut fields: Rest,
        line: usize,
        is_batch: bool,
    ) -> Result<Running, ApiError> {
        // A batch file names the Model that it was written for, and a user who names another means that.
        if is_batch && self.setup.adapters.is_empty() {
            fields.shift_remove("model");
        }
        let has_own_form = fields.iter().any(|(name, form)| match name.as_str() {
            "response_format" => form["type"].as_str().is_some_and(|kind| kind != "text"),
            _ => name == "structured_outputs" && !form.is_null(),
        });
        let body: B = json::typed(fields)?;
        let (engine, adapter) = self.engine(body.options().model.as_deref())?;
        let (dialect, delivery) = (body.dialect(&engine), body.options().delivery());
        let mut request = self.defaults.clone();
        if is_batch && !self.has_temperature {
            request = request.temperature(Defaults::TEMPERATURE);
        }
        let rename = |error: ApiError| error.renaming("structured_outputs", delivery.form_field);
        let prepared = body
            .prepare(&engine, Defaults { request, max_tokens: self.max_tokens })
            .map_err(rename)?;
        let fingerprint = self.fingerprints.iter().find(|(name, _)| name.as_deref() == adapter);
        let heading = Heading {
            request_id: line.to_string(),
            created: self.created,
            model: adapter.unwrap_or(self.setup.name()).into(),
            system_fingerprint: fingerprint
                .map(|(_, fingerprint)| fingerprint.clone())
                .unwrap_or_default(),
        };
        let mut assembler = Assembler::new(dialect, delivery, &prepared, heading);
        let follow_up = self.follow_up(&engine, &prepared, !has_own_form);
        let mut batch = prepared.start().map_err(|error| rename(error.into()))?;
        let running = async move {
            let (mut first, mut tokens) = (None, 0);
            while let Some((index, mut event)) = batch.next_event().await.transpose()? {
                if let Event::Done(response) = &mut event {
                    response.cached_tokens *= usize::from(!follow_up.is_repeatable);
                    tokens += response.tokens_generated;
                    first = first.or((index == 0).then(|| response.clone()));
                }
                assembler.push(index, event);
            }
            let mut whole = json::fields_of(&assembler.whole()?)?;
            let choice = &whole["choices"][0];
            let said =
                [&choice["text"], &choice["message"]["tool_calls"], &choice["message"]["content"]];
            let answer =
                said.into_iter().find(|said| !said.is_null()).map(as_text).unwrap_or_default();
            let mut outcome = Outcome {
                tokens,
                ..follow_up.outcome(&first.ok_or_else(no_answer)?, answer).await?
            };
            if is_batch {
                whole.extend(outcome.fields.remove_entry("probabilities"));
                return Ok(Outcome { fields: whole, ..outcome });
            }
            outcome.fields.extend(whole.remove_entry("choices"));
            Ok(outcome)
        };
        Ok(running.boxed())
    }
}

fn no_answer() -> ApiError {
    InferenceError::GenerationError("it ended without an answer".into()).into()
}

/// What is done with a row's response.
struct FollowUp {
    /// With the Engine that scores them, and the Prompt's Tokens.
    labels: Option<(Engine, Vec<u32>, Vec<String>)>,
    is_structured: bool,
    is_repeatable: bool,
}

impl FollowUp {
    async fn outcome(self, response: &Response, answer: String) -> Result<Outcome, ApiError> {
        let mut fields = json::fields_of(response)?;
        if self.is_repeatable {
            fields.retain(|name, _| name != "time_ms" && name != "cached_tokens");
        }
        let is_cut = self.is_structured && response.finish_reason == FinishReason::Length;
        if let Some((engine, context, labels)) = self.labels.filter(|_| !is_cut) {
            let shares =
                labels::probabilities(&engine, context, (response, &answer), &labels).await?;
            fields.insert("probabilities".into(), Value::Object(shares));
        }
        Ok(Outcome { fields, answer, is_cut, tokens: response.tokens_generated })
    }
}
