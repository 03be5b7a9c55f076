//! A Generation for each row.

use std::sync::LazyLock;

use futures::FutureExt;
use serde_json::{Value, json};
use sha2::{Digest, Sha256};
use vllm_inferencer::{
    Engine, Event, FinishReason, InferenceError, Prepared, Prompt, ReplyPart, Request, Response,
};

use super::cells::is_same;
use super::outcome::{Answerer, Outcome, Running, batch_body};
use super::row::{Row, Task, as_text, sets, sets_form, sets_limit};
use crate::api::error::ApiError;
use crate::api::generate::GenerateBody;
use crate::api::json::{self, Rest};
use crate::api::openai::answer::{Assembler, Body, Dialect, Heading};
use crate::api::openai::chat::ChatBody;
use crate::api::openai::completions::CompletionBody;
use crate::api::openai::options::Defaults;
use crate::api::sampling::Sampling;
use crate::cli::form::Setting;
use crate::cli::labels;
use crate::setup::Setup;

/// Max Tokens for a chat that sets none. A reply that loops would otherwise run until the context is full.
pub const CHAT_MAX_TOKENS: usize = 2048;

/// The fields by which a body is one of `/v1/completions`, and not of `/generate`.
static OPENAI_FIELDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let (mut theirs, ours) =
        (json::field_names::<CompletionBody>(), json::field_names::<GenerateBody>());
    theirs.retain(|name| !ours.contains(name));
    theirs.extend(["user".into()]);
    theirs
});

/// Runs rows, with the CLI's flags as defaults.
pub struct Generating {
    pub setup: Setup,
    pub base: Engine,
    /// For a row that names no Model.
    pub usual: Engine,
    pub defaults: Request,
    pub max_tokens: Option<usize>,
    /// Whether the job was begun with `--max-tokens`, so that replies of that length are wanted.
    pub has_chosen_limit: bool,
    /// The sampling flags, which override the checkpoint's recommendations in a batch file.
    pub sampling: Sampling,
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
                let request = self.defaults.clone().prompt(self.prompt(text));
                return self.plain(&self.usual, request, true, self.has_chosen_limit);
            }
            Task::Body(body) => body.clone(),
            Task::Batch(line) => {
                return match batch_body(line, &["/v1/chat/completions", "/v1/completions"])? {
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
        if sets(&fields, "messages") {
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
        let has_own_form = sets_form(&fields);
        let has_chosen_limit = self.has_chosen_limit || sets_limit(&fields);
        let body: GenerateBody = json::typed(fields)?;
        let (engine, text) =
            (self.engine(body.model.as_deref())?.0, body.prompt.clone().unwrap_or_default());
        let request = body.into_request(self.defaults.clone())?.prompt(self.prompt(&text));
        self.plain(&engine, request, !has_own_form, has_chosen_limit)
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
        has_chosen_limit: bool,
    ) -> Result<Running, ApiError> {
        let must_end = self.setting.is_some() && !has_chosen_limit;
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
                let (mut answer, mut has_reasoning) = (String::new(), false);
                for part in parts {
                    match part {
                        ReplyPart::Content(text) => answer += &text,
                        ReplyPart::Reasoning(_) => has_reasoning = true,
                        _ => {}
                    }
                }
                let is_cut = response.finish_reason == FinishReason::Length
                    && (must_end || has_reasoning && answer.is_empty());
                let outcome = follow_up.outcome(&response, answer).await?;
                return Ok(Outcome { is_cut: is_cut || outcome.is_cut, ..outcome });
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
        let has_own_form = sets_form(&fields);
        let has_chosen_limit = self.has_chosen_limit || sets_limit(&fields);
        let must_end =
            self.is_structured || has_own_form || B::Dialect::IS_CHAT && !has_chosen_limit;
        let max_tokens = self.max_tokens.or(B::Dialect::IS_CHAT.then_some(CHAT_MAX_TOKENS));
        let body: B = json::typed(fields)?;
        let (engine, adapter) = self.engine(body.options().model.as_deref())?;
        let (dialect, delivery) = (body.dialect(&engine), body.options().delivery());
        let mut request = self.defaults.clone();
        if is_batch {
            request = self.sampling.apply(Defaults::sampling(&engine, request))?;
        }
        let rename = |error: ApiError| error.renaming("structured_outputs", delivery.form_field);
        let prepared = body.prepare(&engine, Defaults { request, max_tokens }).map_err(rename)?;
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
        let row_hash = row_hash(line, &prepared);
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
            let choices = whole["choices"].as_array_mut().map_or(&mut [][..], Vec::as_mut_slice);
            name_calls(choices, &row_hash);
            let is_cut = choices.iter().any(|choice| is_cut(choice, must_end));
            let choice = &whole["choices"][0];
            let said =
                [&choice["text"], &choice["message"]["tool_calls"], &choice["message"]["content"]];
            let answer =
                said.into_iter().find(|said| !said.is_null()).map(as_text).unwrap_or_default();
            let mut outcome = Outcome {
                tokens,
                is_cut,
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

/// Whether a choice ran out of Tokens inside a call, before any content, or although it `must_end` by itself.
fn is_cut(choice: &Value, must_end: bool) -> bool {
    let message = &choice["message"];
    let has_only_reasoning =
        message["reasoning_content"].is_string() && as_text(&message["content"]).is_empty();
    choice["finish_reason"] == "length"
        && (must_end || has_only_reasoning || message["tool_calls"].is_array())
}

/// Includes the Prompt, so that the next turn of a conversation gets other call ids on the same line.
fn row_hash(line: usize, prepared: &Prepared) -> Sha256 {
    let mut hash = Sha256::new_with_prefix((line as u64).to_le_bytes());
    prepared.prompt_ids().flatten().for_each(|id| hash.update(id.to_le_bytes()));
    hash
}

/// Replaces the random ids of tool calls, so that a resumed job has the bytes of an unbroken one.
fn name_calls(choices: &mut [Value], row_hash: &Sha256) {
    let lists = choices.iter_mut().filter_map(|choice| choice.pointer_mut("/message/tool_calls"));
    for (number, call) in (0_u64..).zip(lists.filter_map(Value::as_array_mut).flatten()) {
        let hash = row_hash.clone().chain_update(number.to_le_bytes()).finalize();
        call["id"] = format!("call_{}", hex::encode(&hash[..8])).into();
    }
}

fn no_answer() -> ApiError {
    InferenceError::GenerationError("the Generation ended without an answer".into()).into()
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
