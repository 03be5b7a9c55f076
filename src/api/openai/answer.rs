//! The envelope that OpenAI's chat and completions share: many choices as one answer, or as a stream of chunks.

use std::collections::BTreeMap;

use serde::Serialize;
use utoipa::ToSchema;
use vllm_inferencer::{Event, Prepared, ReplyPart, Result, TokenLogprob};

use super::options::Options;
use crate::api::dialect::{CellWriter, Heading, Usage, Writer};
use crate::api::error::ApiError;
use crate::api::frames::Frames;

/// The data of a stream's last event.
const CLOSING: &str = "[DONE]";

/// How a route spells each choice inside the envelope.
pub trait ChoiceFormat: Send + 'static {
    type Choice: Serialize;
    type Chunk: Serialize;

    const ID_PREFIX: &str;
    /// The `object` of a whole answer.
    const OBJECT: &str;
    const CHUNK_OBJECT: &str;

    fn choice(&mut self, whole: ChoiceDelta) -> Result<Self::Choice>;
    fn chunk(&mut self, delta: ChoiceDelta) -> Result<Self::Chunk>;

    /// As [`CellWriter::cell`].
    fn cell(choice: &Self::Choice) -> Result<String>;

    /// As [`Writer::extra_bytes`].
    fn extra_bytes(&self) -> usize {
        0
    }
}

/// A stretch of one choice, or all of it.
#[derive(Default)]
pub struct ChoiceDelta {
    pub index: usize,
    /// Whether an earlier chunk had some of this choice.
    pub continues: bool,
    pub text: String,
    /// For the Tokens that start in `text`.
    pub scores: Vec<TokenLogprob>,
    /// What `text` has made certain of a chat's reply.
    pub parts: Vec<ReplyPart>,
    /// How many calls the reply has begun so far.
    pub calls: usize,
    pub ending: Ending,
}

/// The fields that end a choice of either kind.
#[derive(Default, Serialize, ToSchema)]
pub struct Ending {
    pub finish_reason: Option<Finish>,
    /// For a sampled choice: the seed with which the request gives it again. In a stream, only in its last chunk.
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
    usage: Option<UsageReport>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Usage)]
struct UsageReport {
    /// Each Prompt counts once, whatever `n` is.
    prompt_tokens: usize,
    /// End-of-text Tokens count.
    completion_tokens: usize,
    total_tokens: usize,
    #[schema(inline)]
    prompt_tokens_details: PromptDetails,
}

#[derive(Serialize, ToSchema)]
struct PromptDetails {
    /// How many Prompt Tokens the prefix cache supplied.
    cached_tokens: usize,
}

/// Gathers a request's events into its choices.
pub struct Envelope<F> {
    format: F,
    heading: Heading,
    /// Continuations of each Prompt.
    choices: usize,
    /// The envelope's `prompt_token_ids`, until they are sent.
    pub prompt_ids: Option<Vec<u32>>,
    /// What has not been sent of each choice.
    unsent: BTreeMap<usize, ChoiceDelta>,
    usage: Usage,
    cached_tokens: usize,
    /// Whether a stream ends with a chunk of `usage`.
    streams_usage: bool,
}

impl<F: ChoiceFormat> Envelope<F> {
    pub fn new(format: F, options: &Options, prepared: &Prepared, heading: Heading) -> Self {
        Self {
            format,
            heading,
            choices: prepared.choices(),
            prompt_ids: None,
            unsent: BTreeMap::new(),
            usage: Usage::default(),
            cached_tokens: 0,
            streams_usage: options.streams_usage(),
        }
    }

    fn wrap<C>(&mut self, object: &'static str, choices: Vec<C>, has_usage: bool) -> Answer<C> {
        let Heading { stamp, model, system_fingerprint } = &self.heading;
        Answer {
            id: format!("{}-{}", F::ID_PREFIX, stamp.request_id),
            object,
            created: stamp.created,
            model: model.clone(),
            system_fingerprint: system_fingerprint.clone(),
            prompt_token_ids: self.prompt_ids.take(),
            choices,
            usage: has_usage.then_some(UsageReport {
                prompt_tokens: self.usage.input,
                completion_tokens: self.usage.output,
                total_tokens: self.usage.total(),
                prompt_tokens_details: PromptDetails { cached_tokens: self.cached_tokens },
            }),
        }
    }
}

impl<F: ChoiceFormat> Writer for Envelope<F> {
    type Whole = Answer<F::Choice>;

    fn push(&mut self, index: usize, event: Event) -> bool {
        let delta = self.unsent.entry(index).or_insert(ChoiceDelta { index, ..Default::default() });
        match event {
            Event::Prompt { text, .. } | Event::Text { text, .. } => {
                delta.text += &text;
                return !text.is_empty();
            }
            Event::Done(response) => {
                delta.ending.finish_reason = Some(match response.reply.calls {
                    _ if response.is_cut() => Finish::Length,
                    0 => Finish::Stop,
                    _ => Finish::ToolCalls,
                });
                delta.ending.seed = response.seed;
                let choice = index % self.choices;
                self.usage.add(Usage::of(&response, choice));
                self.cached_tokens += if choice == 0 { response.cached_tokens } else { 0 };
                return true;
            }
            Event::Part(part) => {
                delta.calls += usize::from(matches!(part, ReplyPart::Call(_)));
                match (delta.parts.last_mut(), part) {
                    (Some(ReplyPart::Content(text)), ReplyPart::Content(more)) => *text += &more,
                    (_, part) => delta.parts.push(part),
                }
            }
            Event::Logprob(score) => delta.scores.push(score),
            Event::Token { id, .. } => delta.ending.token_ids.get_or_insert_default().push(id),
            _ => {}
        }
        false
    }

    fn chunk(&mut self, index: usize) -> Result<Frames> {
        let unsent = self.unsent.entry(index).or_default();
        let next =
            ChoiceDelta { index, continues: true, calls: unsent.calls, ..Default::default() };
        let choice = self.format.chunk(std::mem::replace(unsent, next))?;
        Frames::of(&self.wrap(F::CHUNK_OBJECT, vec![choice], false))
    }

    fn trailer(&mut self) -> Result<Frames> {
        let usage = match self.streams_usage {
            true => Frames::of(&self.wrap::<F::Chunk>(F::CHUNK_OBJECT, Vec::new(), true))?,
            false => Frames::default(),
        };
        Ok(usage.then(CLOSING))
    }

    fn failure(&mut self, error: &ApiError) -> Result<Frames> {
        Ok(Frames::of(error)?.then(CLOSING))
    }

    fn whole(mut self) -> Result<Self::Whole> {
        let deltas = std::mem::take(&mut self.unsent).into_values();
        let choices = deltas.map(|delta| self.format.choice(delta)).collect::<Result<_>>()?;
        Ok(self.wrap(F::OBJECT, choices, true))
    }

    fn extra_bytes(&self) -> usize {
        self.format.extra_bytes()
    }
}

impl<F: ChoiceFormat> CellWriter for Envelope<F> {
    fn cell(whole: &Self::Whole) -> Result<String> {
        whole.choices.first().map_or(Ok(String::new()), F::cell)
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
