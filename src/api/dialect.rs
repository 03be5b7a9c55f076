//! What an API for generating text must supply: how its body becomes a request, and how events become its answer.

use serde::Serialize;
use serde::de::DeserializeOwned;
use utoipa::ToSchema;
use vllm_inferencer::{Chat, Engine, Event, Prepared, Request, Response, Result};

use super::error::ApiError;
use super::frames::Frames;
use super::sampling::Sampling;
use super::stored::Entry;

/// The body of a request to generate.
pub trait Dialect: DeserializeOwned + ToSchema + Send + 'static {
    type Writer: Writer;

    fn routing(&self) -> Routing<'_>;

    fn prepare(
        self,
        engine: &Engine,
        defaults: &Defaults,
        heading: Heading,
    ) -> Result<(Prepared, Self::Writer), ApiError>;
}

/// What a front end must know of a body before preparing it.
pub struct Routing<'a> {
    pub model: Option<&'a str>,
    pub is_streamed: bool,
    /// The field that asks for structured output, which a grammar's error names.
    pub form_field: &'static str,
}

/// Spells a request's events as one whole answer, or as a stream of chunks.
pub trait Writer: Send + 'static {
    type Whole: Serialize;

    /// Takes an event of the sequence at `index`. True if a stream should now send that sequence's chunk.
    fn push(&mut self, index: usize, event: Event) -> bool;

    /// What has not been sent of the sequence at `index`.
    fn chunk(&mut self, index: usize) -> Result<Frames>;

    /// What a stream sends after every sequence has ended.
    fn trailer(&mut self) -> Result<Frames> {
        Ok(Frames::default())
    }

    /// What ends a stream that fails after its first chunk.
    fn failure(&mut self, error: &ApiError) -> Result<Frames> {
        Frames::of(error)
    }

    fn whole(self) -> Result<Self::Whole>;

    /// Once every sequence has ended: what the response store is to keep.
    fn stored(&mut self) -> Result<Vec<(Entry, Vec<u8>)>> {
        Ok(Vec::new())
    }

    /// About how many bytes the answer takes that no event accounts for.
    fn extra_bytes(&self) -> usize {
        0
    }
}

/// A writer whose answers a job can put in a table.
pub trait CellWriter: Writer {
    /// The first sequence's answer as a table's cell has it.
    fn cell(whole: &Self::Whole) -> Result<String>;
}

/// Settings for the fields that a body leaves out.
#[derive(Clone)]
pub struct Defaults {
    pub request: Request,
    /// For the OpenAI routes.
    pub max_tokens: Option<usize>,
    /// If set, the `prompt` of a `/generate` body is a user's message in this conversation.
    pub chat: Option<Chat>,
    /// If set, an OpenAI body samples as that API does, and these settings then override the checkpoint's.
    pub openai_sampling: Option<Sampling>,
}

/// The server's defaults.
impl Default for Defaults {
    fn default() -> Self {
        let openai_sampling = Some(Sampling::default());
        Self { request: Request::new(""), max_tokens: None, chat: None, openai_sampling }
    }
}

/// The values that differ between two answers to the same body.
pub struct Stamp {
    pub request_id: String,
    /// Seconds since 1970.
    pub created: u64,
    /// Tool calls' ids follow from this number and the Prompt.
    pub call_seed: u64,
}

/// What every chunk of an answer repeats.
pub struct Heading {
    pub stamp: Stamp,
    pub model: String,
    pub system_fingerprint: String,
}

/// Tokens that a request is billed for.
#[derive(Clone, Copy, Default)]
pub struct Usage {
    pub input: usize,
    /// End-of-text Tokens count.
    pub output: usize,
}

impl Usage {
    /// Prompt Tokens are billed once, on `choice` 0.
    pub fn of(response: &Response, choice: usize) -> Self {
        Self {
            input: if choice == 0 { response.prompt_tokens } else { 0 },
            output: response.tokens_generated + usize::from(response.reply.end_token.is_some()),
        }
    }

    pub fn total(self) -> usize {
        self.input + self.output
    }

    pub fn add(&mut self, other: Self) {
        self.input += other.input;
        self.output += other.output;
    }
}
