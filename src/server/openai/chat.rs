//! `POST /v1/chat/completions`.

use axum::response::Response;
use serde::{Deserialize, Serialize};
use serde_json::Value;
use utoipa::ToSchema;
use vllm_inferencer::{Chat, Engine, FinishReason, InferenceError, Result, Score};

use super::{
    answer::{self, Answer, Dialect, Part, token_key},
    options::Options,
};
use crate::server::{
    call::Call,
    error::ApiError,
    json::{self, Rest},
};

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
        match self.content.ok_or("has no content")? {
            Content::Text(text) => Ok((role, text)),
            Content::Parts(parts) => Ok((
                role,
                parts.into_iter().map(text_of).collect::<Result<Vec<_>, _>>()?.join("\n"),
            )),
        }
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

/// Write the assistant's next message, as OpenAI's API does.
#[utoipa::path(post, path = "/v1/chat/completions", request_body = ChatBody, responses(
    (status = OK, description = "The choices. A stream has chunks with a `delta` for a `message`, then `[DONE]`", content(
        (Answer<ChatChoice> = "application/json"), ("text/event-stream"))),
    ApiError,
))]
pub async fn chat(call: Call) -> Result<Response, ApiError> {
    answer::respond(call, |body: ChatBody, engine, state| {
        let ChatBody { messages, logprobs, top_logprobs, options, .. } = body;
        state.names.require(options.model.as_deref())?;
        let chat = conversation(
            json::required("messages", messages)?,
            body.chat_template_kwargs.unwrap_or_default(),
        )?;
        let request = options.request(&body.rest)?;
        let mut request = match body.max_completion_tokens.or(body.max_tokens) {
            Some(asked) => request.max_tokens(asked),
            None => request.up_to(usize::MAX),
        };
        let scored = logprobs == Some(true);
        if scored {
            request = request.scores(top_logprobs.unwrap_or(0));
        } else if top_logprobs > Some(0) {
            return Err(InferenceError::invalid(
                "top_logprobs",
                "top_logprobs needs \"logprobs\": true",
            )
            .into());
        }
        let request = engine.prepare(request.prompt(chat), options.choices()).map_err(|error| {
            let error = ApiError::from(error)
                .renaming("prompt", "messages")
                .renaming("logprobs", "top_logprobs");
            match body.max_completion_tokens {
                Some(_) => error.renaming("max_tokens", "max_completion_tokens"),
                None => error,
            }
        })?;
        let dialect = Chatting { engine: engine.clone(), scored };
        Ok((request, dialect, options.delivery()))
    })
    .await
}

#[derive(Serialize, ToSchema)]
struct ChatChoice {
    index: usize,
    message: Said,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Serialize)]
struct ChatChunk {
    index: usize,
    delta: Said,
    logprobs: Option<ChatLogprobs>,
    finish_reason: Option<FinishReason>,
}

#[derive(Serialize, ToSchema)]
struct Said {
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
            Ok(ChosenToken {
                own: entry((score.id, score.logprob.unwrap_or_default()))?,
                top_logprobs,
            })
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

    fn choice(&self, mut whole: Part) -> Result<ChatChoice> {
        let length = whole.text.chars().count();
        whole.scores.retain(|score| score.offset < length);
        let ChatChunk { index, delta, logprobs, finish_reason } = self.chunk(whole)?;
        Ok(ChatChoice { index, message: delta, logprobs, finish_reason })
    }

    fn chunk(
        &self,
        Part { index, continues, text, scores, finish_reason }: Part,
    ) -> Result<ChatChunk> {
        let logprobs = self.logprobs(if text.is_empty() { Vec::new() } else { scores })?;
        let delta = Said { role: (!continues).then_some("assistant"), content: text };
        Ok(ChatChunk { index, delta, logprobs, finish_reason })
    }
}
