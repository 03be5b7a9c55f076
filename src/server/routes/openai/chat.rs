//! `POST /v1/chat/completions`.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use vllm_inferencer::{
    Chat, Engine, FinishReason, InferenceError, Prepared, Request, Result, Score,
};

use super::answer::{Answer, Answering, ChoiceDelta, Dialect, token_key};
use super::options::{Options, max_tokens};
use crate::api::error::ApiError;
use crate::api::json::{self, Rest};
use crate::api::sampling::Given;
use crate::server::pipeline::admission::AdmittedRequest;
use crate::server::pipeline::events::EventStream;
use crate::server::state::Shared;

/// Null means absent, and unknown fields are ignored. The temperature is 1 by default, and at most 2.
#[derive(Deserialize, ToSchema)]
#[schema(examples(json!({"messages": [{"role": "user", "content": "Name a colour."}]})))]
struct ChatBody {
    #[schema(value_type = Vec<Message>, required, min_items = 1)]
    messages: Option<Vec<Message>>,
    /// By default `--max-tokens-limit`, or the room that the context leaves.
    #[schema(minimum = 1)]
    max_completion_tokens: Option<usize>,
    /// The older name of `max_completion_tokens`.
    #[schema(minimum = 1)]
    max_tokens: Option<usize>,
    logprobs: Option<bool>,
    /// How many of the likeliest Tokens to list at each position. It needs `logprobs`.
    #[schema(maximum = 20)]
    top_logprobs: Option<usize>,
    /// Variables for the chat template, such as Qwen3's `enable_thinking`.
    #[schema(value_type = Option<Object>)]
    chat_template_kwargs: Option<Rest>,
    #[serde(flatten)]
    options: Options,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

#[derive(Deserialize, ToSchema)]
struct Message {
    /// `system`, `developer`, `user` or `assistant`.
    #[schema(examples("user"))]
    role: String,
    #[schema(value_type = Content, required)]
    content: Option<Content>,
    #[serde(flatten)]
    #[schema(ignore)]
    rest: Rest,
}

#[derive(Deserialize, ToSchema)]
#[serde(untagged)]
enum Content {
    Text(String),
    /// Joined with newlines.
    Parts(Vec<ContentPart>),
}

#[derive(Deserialize, ToSchema)]
struct ContentPart {
    /// Only `text` is supported.
    #[schema(examples("text"))]
    r#type: String,
    text: Option<String>,
}

impl Message {
    /// The role and the text, or what is wrong with them.
    fn read(self) -> Result<(String, String), String> {
        let is_used = |name: &&str| {
            self.rest
                .get(*name)
                .is_some_and(|value| !value.is_null() && *value != Value::Array(Vec::new()))
        };
        if let Some(name) = ["tool_calls", "function_call", "audio"].into_iter().find(is_used) {
            return Err(format!("has {name}, which is not supported: leave it out"));
        }
        let role = match self.role.as_str() {
            "system" | "user" | "assistant" => self.role,
            "developer" => "system".into(),
            role => {
                return Err(format!(
                    "has the role \"{role:.60}\", which is not supported: use system, user or assistant"
                ));
            }
        };
        let text_of = |part: ContentPart| match part.r#type.as_str() {
            "text" => part.text.ok_or_else(|| "has a text part with no text".to_owned()),
            kind => Err(format!(
                "has a part of type \"{kind:.60}\", which is not supported: send only text"
            )),
        };
        let texts: Vec<_> = match self.content.ok_or("has no content")? {
            Content::Text(text) => vec![text],
            Content::Parts(parts) => parts.into_iter().map(text_of).collect::<Result<_, _>>()?,
        };
        Ok((role, texts.join("\n")))
    }
}

fn conversation(messages: Vec<Message>, variables: Rest) -> Result<Chat> {
    let chat =
        variables.into_iter().fold(Chat::new(), |chat, (name, value)| chat.variable(name, value));
    messages.into_iter().enumerate().try_fold(chat, |chat, (index, message)| match message.read() {
        Ok((role, text)) => Ok(chat.message(&role, text)),
        Err(problem) => {
            Err(InferenceError::invalid("messages", format!("messages[{index}] {problem}")))
        }
    })
}

impl ChatBody {
    fn prepare(self, engine: &Engine) -> Result<Prepared, ApiError> {
        let Self { messages, logprobs, top_logprobs, chat_template_kwargs, options, .. } = self;
        let messages = json::required("messages", messages)?;
        let chat = conversation(messages, chat_template_kwargs.unwrap_or_default())?;
        let (field, max_tokens) = max_tokens(self.max_completion_tokens, self.max_tokens);
        let mut request =
            options.request(&self.rest)?.up_to(usize::MAX).given(max_tokens, Request::max_tokens);
        if logprobs == Some(true) {
            request = request.scores(top_logprobs.unwrap_or(0));
        } else if top_logprobs > Some(0) {
            let message = "top_logprobs needs \"logprobs\": true";
            return Err(InferenceError::invalid("top_logprobs", message).into());
        }
        engine.prepare(request.prompt(chat), options.choices()).map_err(|error| {
            let error = ApiError::from(error).renaming("prompt", "messages");
            error.renaming("logprobs", "top_logprobs").renaming("max_tokens", field)
        })
    }
}

/// Write the assistant's next message, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/chat/completions", request_body = ChatBody, responses(
    (status = OK, description = "The choices. A stream has chunks with a `delta` for a `message`, then `[DONE]`", content(
        (Answer<ChatChoice> = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn chat(state: Shared, mut request: AdmittedRequest) -> Result<Response, ApiError> {
    let body: ChatBody = request.parse().await?;
    let model = state.models.choose(body.options.model.as_deref())?;
    let dialect = Chatting { engine: model.engine()?.clone(), scored: body.logprobs == Some(true) };
    let delivery = body.options.delivery();
    let validated = request.validate(model, |engine| body.prepare(engine)).await?;
    let events = EventStream::start(request, validated).await?;
    Ok(Answering::new(dialect, events, &model.name).respond(delivery).await?)
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    index: usize,
    message: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Serialize)]
struct ChatChunk {
    index: usize,
    delta: ChatMessage,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Serialize, ToSchema)]
#[schema(as = Said)]
struct ChatMessage {
    /// In a stream, only in a choice's first chunk.
    #[serde(skip_serializing_if = "Option::is_none")]
    role: Option<&'static str>,
    content: String,
}

#[derive(Serialize, ToSchema)]
struct ChatLogprobs {
    /// One for each Token that starts in the content.
    content: Vec<ChosenToken>,
}

#[derive(Serialize, ToSchema)]
struct ChosenToken {
    #[serde(flatten)]
    own: TokenLogprob,
    top_logprobs: Vec<TokenLogprob>,
}

#[derive(Serialize, ToSchema)]
struct TokenLogprob {
    token: String,
    logprob: f32,
    #[schema(value_type = Vec<u32>)]
    bytes: Vec<u8>,
}

struct Chatting {
    engine: Engine,
    scored: bool,
}

impl Chatting {
    fn logprobs(&self, scores: Vec<Score>) -> Result<Option<ChatLogprobs>> {
        let entry = |(id, logprob)| {
            let bytes = self.engine.tokenizer().bytes_of(id)?;
            Ok(TokenLogprob { token: token_key(id, &bytes), logprob, bytes })
        };
        let chosen = |score: Score| {
            let top_logprobs = score.alternatives.into_iter().map(entry).collect::<Result<_>>()?;
            let own = entry((score.id, score.logprob.unwrap_or_default()))?;
            Ok(ChosenToken { own, top_logprobs })
        };
        let content = scores.into_iter().map(chosen).collect::<Result<_>>()?;
        Ok(self.scored.then_some(ChatLogprobs { content }))
    }
}

impl Dialect for Chatting {
    type Choice = ChatChoice;
    type Chunk = ChatChunk;

    const ID_PREFIX: &str = "chatcmpl";
    const OBJECTS: [&str; 2] = ["chat.completion", "chat.completion.chunk"];

    fn choice(&self, mut whole: ChoiceDelta) -> Result<ChatChoice> {
        let length = whole.text.chars().count();
        whole.scores.retain(|score| score.offset < length);
        let ChatChunk { index, delta, logprobs, finish_reason } = self.chunk(whole)?;
        Ok(ChatChoice { index, message: delta, logprobs, finish_reason })
    }

    fn chunk(
        &self,
        ChoiceDelta { index, continues, text, scores, finish_reason }: ChoiceDelta,
    ) -> Result<ChatChunk> {
        let logprobs = self.logprobs(if text.is_empty() { Vec::new() } else { scores })?;
        let delta = ChatMessage { role: (!continues).then_some("assistant"), content: text };
        Ok(ChatChunk { index, delta, logprobs, finish_reason })
    }
}
