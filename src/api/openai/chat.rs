//! The body and the choices of `POST /v1/chat/completions`.

use serde::{Deserialize, Serialize};
use utoipa::ToSchema;
use vllm_inferencer::{Engine, InferenceError, Prepared, ReplyPart, Request, Result, TokenLogprob};

use super::answer::{ChoiceDelta, ChoiceFormat, Ending, Envelope, token_key};
use super::options::{Options, max_tokens};
use crate::api::call_ids::CallIds;
use crate::api::conversation::Conversation;
use crate::api::dialect::{Defaults, Dialect, Heading, Routing};
use crate::api::error::ApiError;
use crate::api::json::Rest;
use crate::api::options::thinking_budget;
use crate::api::sampling::Given;

/// Null means absent, and unknown fields are ignored. Sampling is the checkpoint's by default, or else at temperature 1.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"messages": [{"role": "user", "content": "Name a colour."}]})))]
pub struct ChatBody {
    #[serde(flatten)]
    conversation: Conversation,
    /// A ceiling. By default the reply may go on until the context is full.
    #[schema(minimum = 1)]
    max_completion_tokens: Option<usize>,
    /// The older name of `max_completion_tokens`.
    #[schema(minimum = 1)]
    max_tokens: Option<usize>,
    logprobs: Option<bool>,
    /// How many of the likeliest Tokens to list at each position. It needs `logprobs`.
    #[schema(maximum = 20)]
    top_logprobs: Option<usize>,
    /// With false, the reply has no `reasoning_content`. The Model still reasons.
    include_reasoning: Option<bool>,
    /// The most Tokens of reasoning, after which `</think>` is forced. -1 means no limit.
    #[schema(minimum = -1)]
    thinking_token_budget: Option<i64>,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

impl Dialect for ChatBody {
    type Writer = Envelope<ChatFormat>;

    fn routing(&self) -> Routing<'_> {
        self.options.routing()
    }

    fn prepare(
        self,
        engine: &Engine,
        defaults: &Defaults,
        heading: Heading,
    ) -> Result<(Prepared, Self::Writer), ApiError> {
        let Self { conversation, logprobs, top_logprobs, options, .. } = self;
        let chat = conversation.into_chat()?;
        let (field, max_tokens) = max_tokens(self.max_completion_tokens, self.max_tokens);
        let mut request = options
            .request(&self.rest, engine, defaults)?
            .ceiling(max_tokens.or(defaults.max_tokens))
            .given(thinking_budget(self.thinking_token_budget)?, Request::thinking_token_budget);
        if logprobs == Some(true) {
            request = request.scores(top_logprobs.unwrap_or(0));
        } else if top_logprobs > Some(0) {
            let message = "top_logprobs needs \"logprobs\": true";
            return Err(InferenceError::invalid("top_logprobs", message).into());
        }
        let prepared =
            engine.prepare(request.prompt(chat), options.choices()).map_err(|error| {
                let error = ApiError::from(error).renaming("prompt", "messages");
                error.renaming("logprobs", "top_logprobs").renaming("max_tokens", field)
            })?;
        let prompt_ids = prepared.prompt_ids().next().unwrap_or_default();
        let has_tools = prepared.reply_parser(0).is_some_and(|parser| parser.has_tools());
        let format = ChatFormat {
            engine: engine.clone(),
            scored: logprobs == Some(true),
            shows_reasoning: self.include_reasoning != Some(false),
            call_ids: has_tools.then(|| CallIds::new(heading.stamp.call_seed, prompt_ids)),
        };
        let mut writer = Envelope::new(format, &options, &prepared, heading);
        writer.prompt_ids = options.returns_ids().then(|| prompt_ids.to_vec());
        Ok((prepared, writer))
    }
}

#[derive(Serialize, ToSchema)]
pub struct ChatChoice {
    index: usize,
    message: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Serialize)]
pub struct ChatChunk {
    index: usize,
    delta: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    #[serde(flatten)]
    ending: Ending,
}

#[derive(Default, Serialize, ToSchema)]
#[schema(as = Said)]
struct ChatMessage {
    /// In a stream, only in a choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    /// Null only where there are tools.
    content: Option<String>,
    /// What the Model wrote between `<think>` and `</think>`.
    #[serde(skip_serializing_if = "Option::is_none")]
    reasoning_content: Option<String>,
    #[serde(skip_serializing_if = "Vec::is_empty")]
    #[schema(required = false)]
    tool_calls: Vec<ToolCall>,
}

/// In a stream, only a call's first part has its `id`, `type` and `name`.
#[derive(Default, Serialize, ToSchema)]
struct ToolCall {
    /// Only in a stream.
    #[serde(skip_serializing_if = "Option::is_none")]
    index: Option<usize>,
    #[serde(skip_serializing_if = "Option::is_none")]
    id: Option<String>,
    #[serde(skip_serializing_if = "Option::is_none")]
    r#type: Option<&'static str>,
    #[schema(inline)]
    function: Function,
}

#[derive(Default, Serialize, ToSchema)]
struct Function {
    #[serde(skip_serializing_if = "Option::is_none")]
    name: Option<String>,
    /// A JSON object.
    arguments: String,
}

impl ChatMessage {
    /// `calls` is how many calls the reply has begun by the end of these `parts`.
    fn of(parts: Vec<ReplyPart>, calls: usize, ids: &mut Option<CallIds>) -> Self {
        let mut message = Self::default();
        for part in parts {
            let ChatMessage { content, reasoning_content, tool_calls, .. } = &mut message;
            match part {
                ReplyPart::Content(text) => *content.get_or_insert_default() += &text,
                ReplyPart::Reasoning(text) => *reasoning_content.get_or_insert_default() += &text,
                ReplyPart::Call(name) => tool_calls.push(ToolCall {
                    id: ids.as_mut().map(CallIds::issue),
                    r#type: Some("function"),
                    function: Function { name: Some(name), ..Function::default() },
                    index: None,
                }),
                ReplyPart::Arguments(text) => match tool_calls.last_mut() {
                    Some(call) => call.function.arguments += &text,
                    None => tool_calls.push(ToolCall {
                        function: Function { name: None, arguments: text },
                        ..ToolCall::default()
                    }),
                },
                _ => {}
            }
        }
        for (call, index) in message.tool_calls.iter_mut().rev().zip((0..calls).rev()) {
            call.index = Some(index);
        }
        message
    }
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    /// One for each Token that starts in the reply, its reasoning and calls included.
    content: Vec<ChosenToken>,
}

#[derive(Serialize, ToSchema)]
struct ChosenToken {
    #[serde(flatten)]
    own: Candidate,
    top_logprobs: Vec<Candidate>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = TokenLogprob)]
struct Candidate {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

pub struct ChatFormat {
    engine: Engine,
    scored: bool,
    shows_reasoning: bool,
    /// `None` if the request has no tools.
    call_ids: Option<CallIds>,
}

impl ChatFormat {
    fn logprobs(&self, scores: Vec<TokenLogprob>) -> Result<Option<ChatLogprobs>> {
        let entry = |(id, logprob)| {
            let bytes = self.engine.tokenizer().bytes_of(id)?;
            Ok(Candidate { token: token_key(id, &bytes), logprob, bytes })
        };
        let chosen = |score: TokenLogprob| {
            let top_logprobs = score.alternatives.into_iter().map(entry).collect::<Result<_>>()?;
            let own = entry((score.id, score.logprob.unwrap_or_default()))?;
            Ok(ChosenToken { own, top_logprobs })
        };
        let content = scores.into_iter().map(chosen).collect::<Result<_>>()?;
        Ok(self.scored.then_some(ChatLogprobs { content }))
    }
}

impl ChoiceFormat for ChatFormat {
    type Choice = ChatChoice;
    type Chunk = ChatChunk;

    const ID_PREFIX: &str = "chatcmpl";
    const OBJECT: &str = "chat.completion";
    const CHUNK_OBJECT: &str = "chat.completion.chunk";

    fn choice(&mut self, mut whole: ChoiceDelta) -> Result<ChatChoice> {
        let length = whole.text.chars().count();
        whole.scores.retain(|score| score.offset < length);
        let ChatChunk { index, delta: mut message, logprobs, ending } = self.chunk(whole)?;
        message.tool_calls.iter_mut().for_each(|call| call.index = None);
        Ok(ChatChoice { index, message, logprobs, ending })
    }

    fn chunk(&mut self, delta: ChoiceDelta) -> Result<ChatChunk> {
        let ChoiceDelta { index, continues, text, scores, parts, calls, ending } = delta;
        let logprobs = self.logprobs(if text.is_empty() { Vec::new() } else { scores })?;
        let mut delta = ChatMessage::of(parts, calls, &mut self.call_ids);
        delta.reasoning_content.take_if(|_| !self.shows_reasoning);
        delta.role = (!continues).then_some("assistant");
        // A reply that is nothing but calls has no content, however it is joined.
        if self.call_ids.is_none() || calls == 0 && ending.finish_reason.is_some() {
            delta.content.get_or_insert_default();
        }
        Ok(ChatChunk { index, delta, logprobs, ending })
    }

    fn cell(ChatChoice { message, .. }: &ChatChoice) -> Result<String> {
        match message.tool_calls.is_empty() {
            true => Ok(message.content.clone().unwrap_or_default()),
            false => Ok(serde_json::to_string(&message.tool_calls)?),
        }
    }
}
