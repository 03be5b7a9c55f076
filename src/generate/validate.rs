//! Encoding a request and checking it against the Model, before the engine thread sees it.

use std::fmt::Display;
use std::sync::Arc;

use super::grammar::compiler::{Compilation, Compiler};
use super::grammar::source::GrammarSource;
use super::options::EngineOptions;
use super::output::EncodedPrompt;
use super::request::{Length, Prompt, SamplingParams, empty_prompt};
use super::sampling::Draw;
use crate::error::Remedy::KvCacheMb;
use crate::error::{InferenceError, Result};
use crate::model::{Limits, Model, Output, OutputKind, RecommendedSampling};
use crate::ops::TokenMask;
use crate::runtime::Tenant;
use crate::text::Tokenizer;
use crate::text::reply::format::ReplyFormat;

/// How many Tokens a sequence with a ceiling is expected to take, however high the ceiling is.
const USUAL_LENGTH: usize = 512;

/// Seeds are drawn below this, so that every reader of JSON keeps all their digits.
const SEEDS: u64 = 1 << 53;

/// Only sequences that have the same scope share keys and values.
#[derive(Clone, Default, PartialEq, Eq, Hash)]
pub(super) struct Scope {
    tenant: Tenant,
    salt: Option<Arc<str>>,
    adapter: Option<usize>,
}

/// One sequence that the Model can run.
#[derive(Clone)]
pub(super) struct ValidatedRequest {
    pub prompt: Arc<EncodedPrompt>,
    pub params: Arc<SamplingParams>,
    pub reply: Arc<ReplyFormat>,
    pub grammar: Option<Arc<Compilation>>,
    /// See [`SamplingParams::labels`].
    pub labels: Option<Arc<[u32]>>,
    /// For decisions: how many first Tokens the Prompts of all questions share. Otherwise 0.
    pub shared_start: usize,
    /// The end-of-text Tokens. In a chat the Tokenizer's own end Token is among them.
    pub end_tokens: Arc<[u32]>,
    /// The context, which scoring a choice's labels may use beyond Max Tokens.
    pub context: usize,
    pub max_tokens: usize,
    pub seed: u64,
    /// The sequence's number among its Prompt's continuations.
    pub choice: usize,
    pub tenant: Tenant,
}

impl ValidatedRequest {
    pub fn scope(&self) -> Scope {
        let SamplingParams { cache_salt, adapter, .. } = &*self.params;
        Scope { tenant: self.tenant.clone(), salt: cache_salt.clone(), adapter: *adapter }
    }

    pub fn positions(&self) -> usize {
        self.prompt.ids.len() + self.max_tokens
    }

    /// The KV positions that the sequence will probably need.
    pub fn expected_positions(&self) -> usize {
        let has_ceiling = matches!(self.params.length, Length::Ceiling(_));
        self.prompt.ids.len()
            + if has_ceiling { self.max_tokens.min(USUAL_LENGTH) } else { self.max_tokens }
    }

    /// What [`pick`](Self::pick) needs from the Model.
    pub fn picks_from(&self, mask: Option<Arc<TokenMask>>) -> OutputKind {
        match self.params.sampling.is_plain()
            || mask.as_ref().is_some_and(|mask| mask.only.is_some())
        {
            true => OutputKind::Argmax { allowed: mask },
            false => OutputKind::Logits,
        }
    }

    /// What keys the draw of the Token after `tokens`, which start with the Prompt.
    pub fn draw<'a>(&self, tokens: &'a [u32]) -> Draw<'a> {
        Draw { seed: self.seed, choice: self.choice, tokens, prompt_length: self.prompt.ids.len() }
    }

    /// The Token after `tokens`. `None` if the logits are not finite.
    pub fn pick(&self, output: &Output, mask: Option<&TokenMask>, tokens: &[u32]) -> Option<u32> {
        match output {
            Output::Argmax(token) => *token,
            Output::Logits(logits) => self.params.sampling.pick(logits, mask, self.draw(tokens)),
        }
    }

    /// Whether `token` ends the Generation.
    pub fn ends_at(&self, token: u32) -> bool {
        let goes_on = self.params.ignore_end && self.grammar.is_none();
        self.end_tokens.contains(&token) && !goes_on || self.params.stop_tokens.contains(&token)
    }
}

/// What requests are checked against.
pub(super) struct Validator {
    pub tokenizer: Arc<Tokenizer>,
    pub limits: Limits,
    /// How many positions the whole KV pool holds.
    pub pool: usize,
    pub options: EngineOptions,
    pub compiler: Arc<Compiler>,
    pub recommended: RecommendedSampling,
    /// The Tokens that end a plain Prompt's completion, and a chat's.
    pub end_tokens: Arc<[u32]>,
    chat_end_tokens: Arc<[u32]>,
}

impl Validator {
    pub fn new(model: &Model, options: &EngineOptions, pool: usize) -> Self {
        let tokenizer = Arc::clone(model.tokenizer());
        let known = |ids: &mut dyn Iterator<Item = u32>| {
            ids.filter(|&id| (id as usize) < model.limits().vocabulary).collect()
        };
        let ends = || model.end_tokens.iter().copied();
        Self {
            end_tokens: known(&mut ends()),
            chat_end_tokens: known(&mut ends().chain(tokenizer.eos_id())),
            recommended: model.recommended_sampling.clone(),
            tokenizer,
            limits: model.limits(),
            pool,
            options: options.clone(),
            compiler: Compiler::new(model),
        }
    }

    /// The checks beyond [`Request::check_without_model`](super::Request::check_without_model).
    pub fn check(
        &self,
        prompts: Vec<Prompt>,
        params: SamplingParams,
        tenant: &Tenant,
    ) -> Result<Vec<ValidatedRequest>> {
        self.require_known("logit_bias", params.sampling.logit_bias.keys())?;
        params
            .token_lists()
            .into_iter()
            .try_for_each(|(name, ids)| self.require_known(name, ids))?;
        self.require_known("model", params.labels.iter().flat_map(|ids| ids.iter()))?;
        let params = Arc::new(params);
        let mut last: Option<(Arc<ReplyFormat>, _)> = None;
        let mut check = |prompt, labels: Option<Arc<[u32]>>| {
            let is_chat = matches!(prompt, Prompt::Chat(_));
            let end_tokens =
                Arc::clone(if is_chat { &self.chat_end_tokens } else { &self.end_tokens });
            let (mut prompt, reply) = self.encode(prompt, &params)?;
            if labels.is_some() {
                // A response would repeat the state for each question.
                prompt.text = String::new();
            }
            let max_tokens = self.max_tokens(prompt.ids.len(), params.length)?;
            // The Prompts of a request nearly always have one grammar, which may be large.
            let (reply, grammar) = match last.take().filter(|(known, _)| **known == reply) {
                Some(known) => known,
                None => {
                    let source = GrammarSource::of(&reply, params.structured.as_ref());
                    let salt = params.cache_salt.as_deref();
                    let grammar = source.map(|source| self.compiler.compile(source, tenant, salt));
                    (Arc::new(reply), grammar.transpose()?)
                }
            };
            last = Some((Arc::clone(&reply), grammar.clone()));
            Ok(ValidatedRequest {
                max_tokens,
                prompt: Arc::new(prompt),
                reply,
                grammar,
                labels,
                shared_start: 0,
                end_tokens,
                context: self.context(),
                params: Arc::clone(&params),
                seed: params.sampling.seed.unwrap_or_else(|| rand::random_range(..SEEDS)),
                choice: 0,
                tenant: tenant.clone(),
            })
        };
        let count = prompts.len();
        let numbered =
            |(index, prompt): (usize, _)| match check(prompt, params.labels.get(index).cloned()) {
                Err(InferenceError::InvalidInput { param, code, message }) if count > 1 => {
                    let noun = if params.labels.is_empty() { "Prompt" } else { "question" };
                    let message = format!("{message} (the {noun} at index {index})");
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

    /// The limit, in words, with the option that raises it, if there is one.
    fn describe_context(&self) -> String {
        match self.pool < self.limits.context {
            true => {
                format!("the whole KV Cache of {} Tokens ({KvCacheMb})", self.pool)
            }
            false => format!("the context of {} Tokens", self.limits.context),
        }
    }

    /// The error for a Prompt whose `length` in Tokens fills the context.
    fn no_room(&self, length: impl Display) -> InferenceError {
        let limit = self.describe_context();
        let problem =
            format!("prompt has {length} Tokens, which leaves no room in {limit}: shorten it");
        InferenceError::too_long("prompt", problem, self.context())
    }

    fn max_tokens(&self, length: usize, wanted: Length) -> Result<usize> {
        let context = self.context();
        let room = context.saturating_sub(length);
        match wanted {
            Length::UpTo(0) if length <= context => Ok(0),
            _ if room == 0 => Err(self.no_room(length)),
            Length::Asked(asked) if asked > room => {
                let problem = format!(
                    "max_tokens is {asked}, but a Prompt of {length} Tokens leaves room for {room} \
                     in {}: lower it or shorten the Prompt",
                    self.describe_context()
                );
                Err(InferenceError::too_long("max_tokens", problem, context))
            }
            Length::Asked(asked) => Ok(asked),
            Length::UpTo(most) => Ok(most.min(self.options.max_tokens_limit).min(room)),
            Length::Ceiling(most) => {
                Ok([most, self.options.ceiling_limit].into_iter().flatten().fold(room, usize::min))
            }
        }
    }

    fn encode(
        &self,
        prompt: Prompt,
        params: &SamplingParams,
    ) -> Result<(EncodedPrompt, ReplyFormat)> {
        let mut reply =
            ReplyFormat { is_structured: params.structured.is_some(), ..ReplyFormat::default() };
        let (add_special, with_offsets) = (params.add_special, params.scores_prompt());
        let encoded = match prompt {
            Prompt::Text(text) => {
                self.encode_text(text, add_special.unwrap_or(true), with_offsets)?
            }
            Prompt::Chat(chat) => {
                let chat = chat
                    .expects_json(params.structured.as_ref().is_some_and(|form| form.is_json()));
                let rendered = self.tokenizer.render_marked(&chat)?;
                let (text, add_special) = (rendered.text(), add_special.unwrap_or(false));
                reply = ReplyFormat::of(&chat, &text, &self.tokenizer, reply.is_structured)?;
                let encoded = if rendered.has_marks() {
                    self.require_fitting(&text)?;
                    let ids = self.tokenizer.encode_marked(&rendered, add_special)?;
                    match with_offsets {
                        true => self.decode_ids(ids, true)?,
                        false => EncodedPrompt { text, ids, ..EncodedPrompt::default() },
                    }
                } else {
                    self.encode_text(text, add_special, with_offsets)?
                };
                // A grammar has seen every byte, so none may be dropped.
                EncodedPrompt { is_chat: !chat.continues && !reply.is_strict(), ..encoded }
            }
            Prompt::Tokens(ids) => {
                self.max_tokens(ids.len(), Length::UpTo(0))?;
                let encoded = self.decode_ids(ids, with_offsets)?;
                if reply.is_structured && !encoded.unfinished.clone().flush().is_empty() {
                    let message =
                        "prompt ends inside a character, so no structured output can follow it";
                    return Err(InferenceError::invalid("prompt", message));
                }
                encoded
            }
        };
        if encoded.ids.is_empty() {
            return Err(empty_prompt());
        }
        self.require_known("prompt", &encoded.ids)?;
        Ok((encoded, reply))
    }

    /// The Prompt whose Tokens are `ids`.
    fn decode_ids(&self, ids: Vec<u32>, with_offsets: bool) -> Result<EncodedPrompt> {
        let mut encoded = EncodedPrompt::default();
        for (at, &id) in ids.iter().enumerate() {
            let spell = if at == 0 { Tokenizer::opening_bytes_of } else { Tokenizer::bytes_of };
            let (offset, piece) = encoded.unfinished.push(&spell(&self.tokenizer, id)?);
            encoded.offsets.extend(with_offsets.then_some(offset));
            encoded.text.push_str(&piece);
        }
        Ok(EncodedPrompt { ids, ..encoded })
    }

    /// Encoding megabytes takes seconds, so a `text` that cannot fit is refused by its size or its start.
    pub fn require_fitting(&self, text: &str) -> Result<()> {
        let (bytes, context) = (text.len(), self.context());
        if bytes > context && bytes > context * self.tokenizer.longest_token() {
            let limit = self.describe_context();
            let problem = format!("prompt has {bytes} bytes, too many for {limit}: shorten it");
            return Err(InferenceError::too_long("prompt", problem, context));
        }
        if self.tokenizer.is_far_over(text, context)? {
            return Err(self.no_room(format!("over {context}")));
        }
        Ok(())
    }

    fn encode_text(
        &self,
        text: String,
        add_special: bool,
        with_offsets: bool,
    ) -> Result<EncodedPrompt> {
        self.require_fitting(&text)?;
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
