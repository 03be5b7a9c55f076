//! Encoding a request and checking it against the Model, before the engine thread sees it.

use std::sync::Arc;
use std::time::Instant;

use super::event::Observer;
use super::options::EngineOptions;
use super::output::EncodedPrompt;
use super::request::{Length, Prompt, Settings, empty_prompt};
use super::sampling::Draw;
use crate::error::{InferenceError, Result};
use crate::model::{Limits, Model, Output, OutputKind, Tokenizer};

/// One sequence that the Model can run.
#[derive(Clone)]
pub(super) struct ValidatedRequest {
    pub prompt: Arc<EncodedPrompt>,
    pub settings: Arc<Settings>,
    pub max_tokens: usize,
    pub seed: u64,
    /// Which of its Prompt's continuations it is.
    pub choice: usize,
    pub arrived: Instant,
    /// Whether it goes on with work already begun, which the queue's time limit must not undo.
    pub patient: bool,
    /// Whose part of the prefix cache it uses.
    pub owner: Option<Arc<str>>,
    pub observer: Option<Observer>,
}

impl ValidatedRequest {
    pub fn positions(&self) -> usize {
        self.prompt.ids.len() + self.max_tokens
    }

    /// What [`pick`](Self::pick) needs from the Model.
    pub fn picks_from(&self) -> OutputKind<'static> {
        if self.settings.sampling.is_plain() { OutputKind::ARGMAX } else { OutputKind::Logits }
    }

    /// The Token after `tokens`, which start with the Prompt. `None` if the logits are not finite.
    pub fn pick(&self, output: &Output, tokens: &[u32]) -> Option<u32> {
        let (seed, choice, prompt_length) = (self.seed, self.choice, self.prompt.ids.len());
        match output {
            Output::Argmax(token) => *token,
            Output::Logits(logits) => {
                self.settings.sampling.pick(logits, Draw { seed, choice, tokens, prompt_length })
            }
        }
    }

    pub fn ends_at(&self, token: u32, model: &Model) -> bool {
        model.end_tokens.contains(&token) && !self.settings.ignore_end
    }
}

/// What requests are checked against.
pub(super) struct Validator {
    pub tokenizer: Arc<Tokenizer>,
    pub limits: Limits,
    /// How many positions the whole KV pool holds.
    pub pool: usize,
    pub options: EngineOptions,
}

impl Validator {
    pub fn new(model: &Model, options: &EngineOptions, pool: usize) -> Self {
        let tokenizer = Arc::clone(&model.tokenizer);
        Self { tokenizer, limits: model.limits(), pool, options: options.clone() }
    }

    /// The checks beyond [`Request::check_without_model`](super::Request::check_without_model).
    pub fn check(&self, prompts: Vec<Prompt>, settings: Settings) -> Result<Vec<ValidatedRequest>> {
        let arrived = Instant::now();
        self.require_known("logit_bias", settings.sampling.logit_bias.keys())?;
        let settings = Arc::new(settings);
        let check = |prompt| {
            let prompt = Arc::new(self.encode(prompt, &settings)?);
            Ok(ValidatedRequest {
                max_tokens: self.max_tokens(prompt.ids.len(), settings.length)?,
                prompt,
                settings: Arc::clone(&settings),
                seed: settings.sampling.seed.unwrap_or_else(rand::random),
                choice: 0,
                arrived,
                patient: false,
                owner: None,
                observer: None,
            })
        };
        let count = prompts.len();
        let numbered = |(index, prompt)| match check(prompt) {
            Err(InferenceError::InvalidInput { param, code, message }) if count > 1 => {
                let message = format!("{message} (the Prompt at index {index})");
                Err(InferenceError::InvalidInput { param, code, message })
            }
            outcome => outcome,
        };
        prompts.into_iter().enumerate().map(numbered).collect()
    }

    /// The longest Sequence Length.
    pub fn context(&self) -> usize {
        self.limits.context.min(self.pool)
    }

    /// The limit, in words, with the remedy if that is an option.
    fn describe_context(&self) -> String {
        match self.pool < self.limits.context {
            true => {
                format!("the whole KV Cache of {} Tokens (EngineOptions::kv_cache_mb)", self.pool)
            }
            false => format!("the context of {} Tokens", self.limits.context),
        }
    }

    fn max_tokens(&self, length: usize, wanted: Length) -> Result<usize> {
        let (context, limit) = (self.context(), self.describe_context());
        let room = context.saturating_sub(length);
        match wanted {
            Length::UpTo(0) if length <= context => Ok(0),
            _ if room == 0 => Err(too_long(
                "prompt",
                format!("prompt has {length} Tokens, which leaves no room in {limit}: shorten it"),
            )),
            Length::Asked(asked) if asked > room => Err(too_long(
                "max_tokens",
                format!(
                    "max_tokens is {asked}, but a Prompt of {length} Tokens leaves room for {room} \
                     in {limit}: lower it or shorten the Prompt"
                ),
            )),
            Length::Asked(asked) => Ok(asked),
            Length::UpTo(most) => Ok(most.min(self.options.max_tokens_limit).min(room)),
        }
    }

    fn encode(&self, prompt: Prompt, settings: &Settings) -> Result<EncodedPrompt> {
        let (add_special, with_offsets) = (settings.add_special, settings.scores_prompt());
        let encoded = match prompt {
            Prompt::Text(text) => {
                self.encode_text(text, add_special.unwrap_or(true), with_offsets)?
            }
            Prompt::Chat(chat) => {
                let text = self.tokenizer.render(&chat)?;
                EncodedPrompt {
                    is_chat: true,
                    ..self.encode_text(text, add_special.unwrap_or(false), with_offsets)?
                }
            }
            Prompt::Tokens(ids) => {
                self.max_tokens(ids.len(), Length::UpTo(0))?;
                let mut encoded = EncodedPrompt::default();
                for &id in &ids {
                    let (offset, piece) = encoded.unfinished.push(&self.tokenizer.bytes_of(id)?);
                    encoded.offsets.push(offset);
                    encoded.text.push_str(&piece);
                }
                EncodedPrompt { ids, ..encoded }
            }
        };
        if encoded.ids.is_empty() {
            return Err(empty_prompt());
        }
        self.require_known("prompt", &encoded.ids)?;
        Ok(encoded)
    }

    fn encode_text(
        &self,
        text: String,
        add_special: bool,
        with_offsets: bool,
    ) -> Result<EncodedPrompt> {
        // Encoding megabytes takes seconds, so what cannot fit is refused by its size alone.
        let (bytes, context) = (text.len(), self.context());
        if bytes > context && bytes > context * self.tokenizer.longest_token() {
            return Err(too_long(
                "prompt",
                format!(
                    "prompt has {bytes} bytes, too many for {}: shorten it",
                    self.describe_context()
                ),
            ));
        }
        let (ids, offsets) = match with_offsets {
            true => self.tokenizer.encode_with_offsets(&text, add_special)?,
            false => (self.tokenizer.encode(&text, add_special)?, Vec::new()),
        };
        Ok(EncodedPrompt { text, ids, offsets, ..EncodedPrompt::default() })
    }

    fn require_known<'a>(&self, param: &str, ids: impl IntoIterator<Item = &'a u32>) -> Result<()> {
        let vocabulary = self.limits.vocabulary;
        let Some(&id) = ids.into_iter().find(|&&id| id as usize >= vocabulary) else {
            return Ok(());
        };
        let message = match self.tokenizer.decode(&[id])?.as_str() {
            "" => {
                format!("{param} holds Token {id}, but the vocabulary ends at {}", vocabulary - 1)
            }
            text => format!(
                "{param} holds Token {id} ({text}), but the Model has only {vocabulary} \
                 embeddings: leave it out, or resize them to match the Tokenizer"
            ),
        };
        Err(InferenceError::invalid(param, message))
    }
}

fn too_long(param: &str, message: String) -> InferenceError {
    InferenceError::refused(Some(param), "context_length_exceeded", message)
}
