//! A Generation for each row.

use std::sync::LazyLock;

use futures::FutureExt;
use serde_json::{Value, json};
use vllm_inferencer::{Event, InferenceError, Response, Tenant};

use super::cells::is_same;
use super::outcome::{Answerer, Outcome, Running, batch_body};
use super::row::{Row, Task, sets, sets_form, sets_limit};
use crate::api::dialect::{CellWriter, Defaults, Dialect, Routing, Writer};
use crate::api::error::ApiError;
use crate::api::generate::{GenerateBody, no_answer};
use crate::api::json::{self, Rest};
use crate::api::openai::chat::ChatBody;
use crate::api::openai::completions::CompletionBody;
use crate::cli::args::Args;
use crate::cli::labels;
use crate::service::registry::ModelRegistry;

/// Max Tokens for a chat that sets none. A reply that loops would otherwise run until the context is full.
pub const CHAT_MAX_TOKENS: usize = 2048;

/// Fields that mark a body as meant for `/v1/completions`, and not for `/generate`.
static OPENAI_FIELDS: LazyLock<Vec<String>> = LazyLock::new(|| {
    let (mut theirs, ours) =
        (json::field_names::<CompletionBody>(), json::field_names::<GenerateBody>());
    theirs.retain(|name| !ours.contains(name));
    theirs.extend(["user".into()]);
    theirs
});

/// Runs rows, with the CLI's flags as defaults.
pub struct Generating {
    pub models: ModelRegistry,
    pub args: &'static Args,
    pub defaults: Defaults,
    /// Whether the job was begun with `--max-tokens`, so that replies of that length are wanted.
    pub has_chosen_limit: bool,
    /// Whether every run must write the same bytes, and so no timings or cache counts.
    pub is_repeatable: bool,
    pub created: u64,
}

impl Answerer for Generating {
    fn start(&self, row: &Row) -> Result<Running, ApiError> {
        let is_chat = self.args.chat;
        let mut fields = match row.task.as_ref().map_err(InferenceError::clone)? {
            Task::Line(text) | Task::Made(text) => {
                Rest::from_iter([("prompt".into(), text.as_str().into())])
            }
            Task::Body(body) => body.clone(),
            Task::Batch(line) => {
                let (mut body, route) =
                    batch_body(line, &["/v1/chat/completions", "/v1/completions"])?;
                // A batch file names the Model that it was written for, and the user may run it with another.
                if self.models.all().count() == 1 {
                    body.shift_remove("model");
                }
                return match route {
                    0 => self.run::<ChatBody>(self.with_setting(body), row, true),
                    _ => self.run::<CompletionBody>(body, row, false),
                };
            }
        };
        fields.retain(|name, _| !is_same(name, "id"));
        let is_openai = fields.iter().any(|(name, value)| match name.as_str() {
            "prompt" => value.is_array(),
            "logprobs" => value.is_number(),
            _ => OPENAI_FIELDS.contains(name),
        });
        if let Some(text) =
            fields.get("prompt").filter(|text| is_openai && is_chat && text.is_string())
        {
            fields.insert("messages".into(), json!([{"role": "user", "content": text}]));
        }
        match (is_openai, is_chat) {
            _ if sets(&fields, "messages") => {
                self.run::<ChatBody>(self.with_setting(fields), row, true)
            }
            (true, true) => {
                Err(InferenceError::invalid("prompt", "with --chat, prompt must be one text"))?
            }
            (true, false) => self.run::<CompletionBody>(fields, row, false),
            (false, _) => self.run::<GenerateBody>(fields, row, is_chat),
        }
    }
}

impl Generating {
    fn with_setting(&self, mut body: Rest) -> Rest {
        self.args.setting.fill_in(&mut body);
        body
    }

    fn run<D: Dialect<Writer: CellWriter>>(
        &self,
        fields: Rest,
        row: &Row,
        is_chat: bool,
    ) -> Result<Running, ApiError> {
        let (is_batch, has_own_form) = (matches!(row.task, Ok(Task::Batch(_))), sets_form(&fields));
        let is_structured = self.args.form.is_given() || has_own_form;
        let must_end = is_structured || is_chat && !self.has_chosen_limit && !sets_limit(&fields);
        let mut defaults = self.defaults.clone();
        defaults.max_tokens = defaults.max_tokens.or(is_chat.then_some(CHAT_MAX_TOKENS));
        defaults.openai_sampling.take_if(|_| !is_batch);

        let body: D = json::typed(fields)?;
        let Routing { model, form_field, .. } = body.routing();
        let model = self.models.find(model.or(self.args.models.default_adapter()))?;
        let rename = |error: ApiError| error.renaming("structured_outputs", form_field);
        let (prepared, mut writer) = model
            .prepare(body, &defaults, &Tenant::default(), row.stamp(self.created))
            .map_err(rename)?;
        let labels = self.args.labels().filter(|_| !has_own_form);
        let prompt_ids = prepared.prompt_ids().next().unwrap_or_default().to_vec();
        let (engine, is_repeatable) = (model.generator()?.clone(), self.is_repeatable);
        let mut generation = prepared.start().map_err(|error| rename(error.into()))?;

        let running = async move {
            let (mut first, mut outcome) = (None, Outcome::default());
            while let Some((index, mut event)) = generation.next_event().await.transpose()? {
                if let Event::Done(response) = &mut event {
                    response.cached_tokens *= usize::from(!is_repeatable);
                    outcome.tokens += response.tokens_generated;
                    outcome.is_cut |= is_unusable(response, must_end);
                    first = first.or((index == 0).then(|| response.clone()));
                }
                writer.push(index, event);
            }
            let first = first.ok_or_else(no_answer)?;
            let mut whole = {
                let whole = writer.whole()?;
                outcome.answer = D::Writer::cell(&whole)?;
                json::fields_of(&whole)?
            };
            // A batch file gets the route's own answer. Other rows get `/generate`'s, and any `choices`.
            let choices = if is_batch { None } else { whole.remove_entry("choices") };
            outcome.fields = if is_batch { whole } else { json::fields_of(&first)? };
            if is_repeatable {
                outcome.fields.retain(|name, _| name != "time_ms" && name != "cached_tokens");
            }
            if let Some(labels) = labels.filter(|_| !first.is_cut()) {
                let shares =
                    labels::probabilities(&engine, prompt_ids, &first, &outcome.answer, labels)
                        .await?;
                outcome.fields.insert("probabilities".into(), Value::Object(shares));
            }
            outcome.fields.extend(choices);
            Ok(outcome)
        };
        Ok(running.boxed())
    }
}

/// Whether a reply was cut inside its calls, before any content, or although it `must_end` by itself.
fn is_unusable(response: &Response, must_end: bool) -> bool {
    let reply = &response.reply;
    response.is_cut()
        && (must_end || reply.calls > 0 || reply.has_reasoning && reply.content.is_empty())
}
