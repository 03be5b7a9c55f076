//! Many choices as one answer, or as a stream of chunks.

use std::collections::BTreeMap;
use std::sync::Arc;

use axum::Json;
use axum::response::{IntoResponse, Response};
use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::{Event, FinishReason, Result, Score};

use super::options::Delivery;
use crate::server::blocking::off_thread;
use crate::server::clock::now;
use crate::server::http::sse;
use crate::server::pipeline::events::{EventStream, billed};

/// A chunk with more scores than this is written off the HTTP threads.
const FEW_SCORES: usize = 16;

/// How one kind of completion words its choices.
pub trait Dialect: Send + Sync + 'static {
    type Choice: Serialize;
    type Chunk: Serialize + Send;

    const ID_PREFIX: &str;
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
    pub finish_reason: Option<FinishReason>,
}

#[derive(Serialize, ToSchema)]
pub struct Answer<C> {
    id: String,
    object: &'static str,
    /// Seconds since 1970.
    created: u64,
    model: String,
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
    /// What has not been sent of each choice.
    unsent: BTreeMap<usize, ChoiceDelta>,
    usage: Usage,
}

impl<D: Dialect> Answering<D> {
    pub fn new(dialect: D, events: EventStream, model: &str) -> Self {
        Self {
            dialect: Arc::new(dialect),
            events,
            id: format!("{}-{:032x}", D::ID_PREFIX, rand::random::<u128>()),
            created: now(),
            model: model.to_owned(),
            unsent: BTreeMap::new(),
            usage: Usage::default(),
        }
    }

    pub async fn respond(self, delivery: Delivery) -> Result<Response> {
        let Delivery::Stream { usage } = delivery else { return self.whole().await };
        let chunks = futures::stream::try_unfold((self, usage), async |(mut this, usage_due)| {
            Ok(match this.next_chunk().await? {
                Some(chunk) => Some((this.answer(true, vec![chunk], None), (this, usage_due))),
                None => usage_due
                    .then(|| (this.answer(true, Vec::new(), Some(this.usage)), (this, false))),
            })
        });
        sse::respond(chunks, Some("[DONE]")).await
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
            let delta = self
                .unsent
                .entry(index)
                .or_insert_with(|| ChoiceDelta { index, ..ChoiceDelta::default() });
            match event {
                Event::Prompt { text, .. } | Event::Text { text, .. } if !text.is_empty() => {
                    delta.text += &text
                }
                Event::Done(response) => {
                    delta.finish_reason = Some(response.finish_reason);
                    self.usage.add(&response, index.is_multiple_of(self.events.choices));
                }
                Event::Score(score) => {
                    delta.scores.push(score);
                    continue;
                }
                _ => continue,
            }
            return Ok(self.unsent.get_mut(&index));
        }
        Ok(None)
    }

    fn answer<C>(&self, is_chunk: bool, choices: Vec<C>, usage: Option<Usage>) -> Answer<C> {
        let (id, model) = (self.id.clone(), self.model.clone());
        let object = D::OBJECTS[usize::from(is_chunk)];
        Answer { id, object, created: self.created, model, choices, usage }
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
