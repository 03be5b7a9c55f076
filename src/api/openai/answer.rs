//! Many choices as one answer, or as a stream of chunks.

use std::collections::BTreeMap;
use std::sync::Arc;

use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;
use vllm_inferencer::{
    Engine, Event, FinishReason, Prepared, ReplyParser, ReplyPart, Response, Result, TokenLogprob,
};

use super::options::{Defaults, Delivery, Options};
use crate::api::error::ApiError;

/// What asks for one kind of completion.
pub trait Body: DeserializeOwned + ToSchema + Send + 'static {
    type Dialect: Dialect;

    fn options(&self) -> &Options;
    fn dialect(&self, engine: &Engine) -> Self::Dialect;
    fn prepare(self, engine: &Engine, defaults: Defaults) -> Result<Prepared, ApiError>;
}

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
    pub scores: Vec<TokenLogprob>,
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

/// What every chunk of an answer repeats.
pub struct Heading {
    pub request_id: String,
    pub created: u64,
    pub model: String,
    pub system_fingerprint: String,
}

/// Gathers a request's events into its choices.
pub struct Assembler<D> {
    pub dialect: Arc<D>,
    heading: Heading,
    /// Continuations of each Prompt.
    choices: usize,
    /// Each Prompt's, if they were asked for. A chat's are taken out when they are sent.
    prompt_ids: Vec<Vec<u32>>,
    /// For a chat, a parser that has read nothing, and one for each choice that has begun.
    parser: Option<ReplyParser>,
    replies: BTreeMap<usize, ReplyParser>,
    /// What has not been sent of each choice.
    unsent: BTreeMap<usize, ChoiceDelta>,
    usage: Usage,
}

impl<D: Dialect> Assembler<D> {
    pub fn new(dialect: D, delivery: Delivery, prepared: &Prepared, heading: Heading) -> Self {
        Self {
            dialect: Arc::new(dialect),
            heading,
            choices: prepared.choices(),
            prompt_ids: prepared.prompt_ids().filter(|_| delivery.has_ids).map(Vec::from).collect(),
            parser: prepared.reply_parser(0).filter(|_| D::IS_CHAT),
            replies: BTreeMap::new(),
            unsent: BTreeMap::new(),
            usage: Usage::default(),
        }
    }

    /// Takes an event of the choice with this `index`. True if that now has more text, or has ended.
    pub fn push(&mut self, index: usize, event: Event) -> bool {
        let prompt_ids = self.prompt_ids.get(index / self.choices).filter(|_| !D::IS_CHAT);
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
                self.usage.add(&response, index.is_multiple_of(self.choices));
            }
            Event::Logprob(score) => {
                delta.scores.push(score);
                return false;
            }
            Event::Token { id, .. } => {
                delta.ending.token_ids.get_or_insert_default().push(id);
                return false;
            }
            _ => return false,
        }
        delta.calls = reply.filter(|reply| reply.has_tools()).map(|reply| reply.calls());
        true
    }

    /// What has not been sent of a choice.
    pub fn take_delta(&mut self, index: usize) -> ChoiceDelta {
        self.unsent
            .insert(index, ChoiceDelta { index, continues: true, ..ChoiceDelta::default() })
            .unwrap_or_default()
    }

    /// Without a choice, it is the chunk that has the usage.
    pub fn chunk(&mut self, choice: Option<D::Chunk>) -> Answer<D::Chunk> {
        let usage = choice.is_none().then_some(self.usage);
        self.answer(true, Vec::from_iter(choice), usage)
    }

    pub fn whole(mut self) -> Result<Answer<D::Choice>> {
        let deltas = std::mem::take(&mut self.unsent).into_values();
        let choices = deltas.map(|delta| self.dialect.choice(delta)).collect::<Result<_>>()?;
        Ok(self.answer(false, choices, Some(self.usage)))
    }

    fn answer<C>(&mut self, is_chunk: bool, choices: Vec<C>, usage: Option<Usage>) -> Answer<C> {
        let Heading { request_id, created, model, system_fingerprint } = &self.heading;
        Answer {
            id: format!("{}-{request_id}", D::ID_PREFIX),
            object: D::OBJECTS[usize::from(is_chunk)],
            created: *created,
            model: model.clone(),
            system_fingerprint: system_fingerprint.clone(),
            prompt_token_ids: self.prompt_ids.pop_if(|_| D::IS_CHAT),
            choices,
            usage,
        }
    }
}

/// A sequence's Tokens in and out. Only the first continuation of a Prompt counts that.
pub fn billed(response: &Response, is_first: bool) -> [usize; 2] {
    let prompt = if is_first { response.prompt_tokens } else { 0 };
    [prompt, response.tokens_generated + usize::from(response.end_token.is_some())]
}

impl Usage {
    fn add(&mut self, response: &Response, with_prompt: bool) {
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
