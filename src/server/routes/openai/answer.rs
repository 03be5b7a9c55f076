//! Many choices as one answer, or as a stream of chunks.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::{Event, FinishReason, ReplyParser, ReplyPart, Result, Score};

use super::options::Delivery;
use crate::api::error::ApiError;
use crate::server::blocking::off_thread;
use crate::server::clock::now;
use crate::server::http::sse;
use crate::server::pipeline::admission::{AdmittedRequest, Validated};
use crate::server::pipeline::events::{EventStream, billed};
use crate::server::registry::ServedModel;

/// A chunk with more scores than this is written off the HTTP threads.
const FEW_SCORES: usize = 16;

/// How one kind of completion words its choices.
pub trait Dialect: Send + Sync + 'static {
    type Choice: Serialize;
    type Chunk: Serialize + Send;

    const ID_PREFIX: &str;
    /// A chat has one Prompt, and replies with parts.
    const IS_CHAT: bool;
    /// The `object` of a whole answer, and of a chunk.
    const OBJECTS: [&str; 2];

    fn choice(&self, whole: ChoiceDelta) -> Result<Self::Choice>;
    fn chunk(&self, delta: ChoiceDelta) -> Result<Self::Chunk>;
}

/// A stretch of one choice, or all of it.
#[derive(Default)]
pub struct ChoiceDelta {
    pub index: usize,
    /// Whether some of the choice came before it.
    pub continues: bool,
    pub text: String,
    /// For the Tokens that start in `text`.
    pub scores: Vec<Score>,
    /// What `text` has made certain of a chat's reply.
    pub parts: Vec<ReplyPart>,
    /// How many calls that reply has begun so far, if it has tools.
    pub calls: Option<usize>,
    /// If they were asked for and have not been sent.
    pub prompt_ids: Option<Vec<u32>>,
    pub ending: Ending,
}

/// The fields that end a choice of either kind.
#[derive(Default, Serialize, ToSchema)]
pub struct Ending {
    pub finish_reason: Option<Finish>,
    /// If it was sampled: with this seed, the request gives it again. In a stream, only in its last chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    seed: Option<u64>,
    /// With `return_token_ids`. An end-of-text Token is among them.
    #[serde(skip_serializing_if = "Option::is_none")]
    token_ids: Option<Vec<u32>>,
}

#[derive(Clone, Copy, Serialize, ToSchema)]
#[serde(rename_all = "snake_case")]
pub enum Finish {
    Length,
    Stop,
    ToolCalls,
}

impl Finish {
    fn of(reason: FinishReason, reply: Option<&ReplyParser>) -> Self {
        match reply {
            _ if reason != FinishReason::Stop => Self::Length,
            Some(reply) if reply.is_cut() => Self::Length,
            Some(reply) if reply.calls() > 0 => Self::ToolCalls,
            _ => Self::Stop,
        }
    }
}

#[derive(Serialize, ToSchema)]
pub struct Answer<C> {
    /// A prefix, then the request's id in the log.
    id: String,
    object: &'static str,
    /// Seconds since 1970.
    created: u64,
    model: String,
    system_fingerprint: String,
    /// Of a chat, with `return_token_ids`. In a stream, only in the first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    prompt_token_ids: Option<Vec<u32>>,
    choices: Vec<C>,
    /// In a stream, null except in the chunk that `include_usage` adds.
    #[schema(inline)]
    usage: Option<Usage>,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct Usage {
    /// Each Prompt counts once, whatever `n` is.
    prompt_tokens: usize,
    /// End-of-text Tokens count.
    completion_tokens: usize,
    total_tokens: usize,
    #[schema(inline)]
    prompt_tokens_details: PromptDetails,
}

#[derive(Clone, Copy, Default, Serialize, ToSchema)]
struct PromptDetails {
    /// How many the prefix cache supplied.
    cached_tokens: usize,
}

pub struct Answering<D> {
    dialect: Arc<D>,
    events: EventStream,
    id: String,
    created: u64,
    model: String,
    system_fingerprint: String,
    delivery: Delivery,
    /// Each Prompt's, if they were asked for. A chat's are taken out when they are sent.
    prompt_ids: Vec<Vec<u32>>,
    /// For a chat, a parser that has read nothing, and one for each choice that has begun.
    parser: Option<ReplyParser>,
    replies: BTreeMap<usize, ReplyParser>,
    /// What has not been sent of each choice.
    unsent: BTreeMap<usize, ChoiceDelta>,
    usage: Usage,
}

impl<D: Dialect> Answering<D> {
    pub async fn start(
        dialect: D,
        delivery: Delivery,
        model: &ServedModel,
        request: AdmittedRequest,
        validated: Result<Validated, ApiError>,
    ) -> Result<Self, ApiError> {
        let validated =
            validated.map_err(|error| error.renaming("structured_outputs", delivery.form_field))?;
        let prompt_ids =
            validated.prepared.prompt_ids().filter(|_| delivery.has_ids).map(Vec::from).collect();
        let parser = validated.prepared.reply_parser(0).filter(|_| D::IS_CHAT);
        let events = EventStream::start(request, validated).await?;
        Ok(Self {
            dialect: Arc::new(dialect),
            id: format!("{}-{}", D::ID_PREFIX, events.id()),
            events,
            created: now(),
            model: model.name.clone(),
            system_fingerprint: model.loaded()?.provenance.system_fingerprint.clone(),
            delivery,
            prompt_ids,
            parser,
            replies: BTreeMap::new(),
            unsent: BTreeMap::new(),
            usage: Usage::default(),
        })
    }

    pub async fn respond(self) -> Result<Response, ApiError> {
        let Delivery { is_streamed: true, has_usage: usage, .. } = self.delivery else {
            return Ok(self.whole().await?);
        };
        let chunks = futures::stream::try_unfold((self, usage), async |(mut this, usage_due)| {
            Ok(match this.next_chunk().await? {
                Some(chunk) => Some((this.answer(true, vec![chunk], None), (this, usage_due))),
                None => usage_due
                    .then(|| (this.answer(true, Vec::new(), Some(this.usage)), (this, false))),
            })
        });
        Ok(sse::respond(chunks, Some("[DONE]")).await?)
    }

    async fn whole(mut self) -> Result<Response> {
        while self.advance().await?.is_some() {}
        let write = move || {
            let deltas = std::mem::take(&mut self.unsent).into_values();
            let choices = deltas.map(|delta| self.dialect.choice(delta)).collect::<Result<_>>()?;
            Ok(Json(self.answer(false, choices, Some(self.usage))).into_response())
        };
        off_thread(write).await?
    }

    async fn next_chunk(&mut self) -> Result<Option<D::Chunk>> {
        let Some(delta) = self.advance().await? else { return Ok(None) };
        let next = ChoiceDelta { index: delta.index, continues: true, ..ChoiceDelta::default() };
        let (delta, dialect) = (std::mem::replace(delta, next), Arc::clone(&self.dialect));
        match delta.scores.len() {
            ..=FEW_SCORES => dialect.chunk(delta).map(Some),
            _ => off_thread(move || dialect.chunk(delta)).await?.map(Some),
        }
    }

    /// Waits until a choice has more text or has ended. `None` once all have.
    async fn advance(&mut self) -> Result<Option<&mut ChoiceDelta>> {
        while let Some((index, event)) = self.events.next_event().await.transpose()? {
            let prompt_ids =
                self.prompt_ids.get(index / self.events.choices).filter(|_| !D::IS_CHAT);
            let begin =
                || ChoiceDelta { index, prompt_ids: prompt_ids.cloned(), ..ChoiceDelta::default() };
            let delta = self.unsent.entry(index).or_insert_with(begin);
            let mut reply = self
                .parser
                .as_ref()
                .map(|new| self.replies.entry(index).or_insert_with(|| new.clone()));
            match event {
                Event::Prompt { text, .. } | Event::Text { text, .. } if !text.is_empty() => {
                    delta.text += &text;
                    delta.parts.extend(reply.iter_mut().flat_map(|reply| reply.push(&text)));
                }
                Event::Done(response) => {
                    delta.parts.extend(reply.as_mut().and_then(|reply| reply.finish()));
                    delta.ending.finish_reason =
                        Some(Finish::of(response.finish_reason, reply.as_deref()));
                    delta.ending.seed = response.seed;
                    self.usage.add(&response, index.is_multiple_of(self.events.choices));
                }
                Event::Score(score) => {
                    delta.scores.push(score);
                    continue;
                }
                Event::Token { id, .. } => {
                    delta.ending.token_ids.get_or_insert_default().push(id);
                    continue;
                }
                _ => continue,
            }
            delta.calls = reply.filter(|reply| reply.has_tools()).map(|reply| reply.calls());
            return Ok(self.unsent.get_mut(&index));
        }
        Ok(None)
    }

    fn answer<C>(&mut self, is_chunk: bool, choices: Vec<C>, usage: Option<Usage>) -> Answer<C> {
        let (id, model) = (self.id.clone(), self.model.clone());
        let object = D::OBJECTS[usize::from(is_chunk)];
        let (created, system_fingerprint) = (self.created, self.system_fingerprint.clone());
        let prompt_token_ids = self.prompt_ids.pop_if(|_| D::IS_CHAT);
        Answer { id, object, created, model, system_fingerprint, prompt_token_ids, choices, usage }
    }
}

impl Usage {
    fn add(&mut self, response: &vllm_inferencer::Response, with_prompt: bool) {
        let [prompt, completion] = billed(response, with_prompt);
        self.prompt_tokens += prompt;
        self.completion_tokens += completion;
        if with_prompt {
            self.prompt_tokens_details.cached_tokens += response.cached_tokens;
        }
        self.total_tokens = self.prompt_tokens + self.completion_tokens;
    }
}

/// A Token's text. Bytes that are not whole characters are spelled out, so that keys stay distinct.
pub fn token_key(id: u32, bytes: &[u8]) -> String {
    match str::from_utf8(bytes) {
        Ok("") => id_key(id),
        Ok(text) => text.to_owned(),
        Err(_) => {
            bytes.iter().fold("bytes:".into(), |key: String, byte| format!("{key}\\x{byte:02x}"))
        }
    }
}

/// The key of a Token that has no text of its own.
pub fn id_key(id: u32) -> String {
    format!("token_id:{id}")
}
