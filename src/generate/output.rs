//! What one sequence tells its caller: text, scores, and how it ended.

mod content;
pub(super) mod detokenize;
pub(super) mod stop;

use std::collections::VecDeque;
use std::sync::Arc;
use std::time::Duration;

use self::content::ContentStops;
use self::detokenize::Detokenizer;
use super::event::{Event, EventSender, FinishReason, Reply, Response, TokenLogprob};
use super::grammar::compiled::Grammar;
use super::request::SamplingParams;
use super::sampling::logprobs;
use crate::error::InferenceError;
use crate::error::Remedy::DownloadOnly;
use crate::text::reply::format::ReplyFormat;
use crate::text::{ReplyParser, ReplyPart};

/// A Prompt as both text and Tokens.
#[derive(Default)]
pub(super) struct EncodedPrompt {
    pub text: String,
    pub ids: Vec<u32>,
    /// Where in `text` each Token starts, in code points, if the Prompt is to be scored.
    pub offsets: Vec<usize>,
    /// Whether the completion is a text of its own, as a reply is.
    pub is_chat: bool,
    /// Ids may end inside a character, which then belongs to the completion.
    pub unfinished: Detokenizer,
}

/// Turns a sequence's Tokens into the events of its [`Generation`](super::Generation).
pub(super) struct OutputProcessor {
    prompt: Arc<EncodedPrompt>,
    params: Arc<SamplingParams>,
    events: EventSender,
    /// The sequence's index in its request.
    index: usize,
    text: Detokenizer,
    stops: ContentStops,
    format: Arc<ReplyFormat>,
    /// Has read the text that was sent. The parser in `stops` is ahead by the text that is held back.
    parser: ReplyParser,
    reply: Reply,
    completion: String,
    /// Code points sent, counted as [`TokenLogprob::offset`] is.
    sent: usize,
    /// The logprobs of Tokens whose text has not been sent yet.
    scores: VecDeque<TokenLogprob>,
    logprobs: Vec<f32>,
}

/// How a sequence ended.
pub(super) struct Ending<'a> {
    pub generated: &'a [u32],
    pub reason: FinishReason,
    pub end_token: Option<u32>,
    pub cached_tokens: usize,
    pub took: Duration,
    pub seed: u64,
    /// The grammar whose schemas a complete answer must meet.
    pub grammar: Option<&'a Grammar>,
}

impl OutputProcessor {
    pub fn new(
        prompt: Arc<EncodedPrompt>,
        params: Arc<SamplingParams>,
        format: Arc<ReplyFormat>,
        events: EventSender,
        index: usize,
    ) -> Self {
        let parser = ReplyParser::new(Arc::clone(&format));
        let sent = if params.echo { prompt.text.chars().count() } else { 0 };
        Self {
            events,
            index,
            format,
            reply: Reply::default(),
            text: prompt.unfinished.counting_from(sent),
            stops: ContentStops::new(parser.clone()),
            parser,
            completion: String::new(),
            sent,
            scores: VecDeque::new(),
            logprobs: Vec::new(),
            prompt,
            params,
        }
    }

    /// The parser that has read the completion so far.
    pub fn reply(&self) -> &ReplyParser {
        &self.stops.parser
    }

    /// Sends the Prompt with its `scores`, if the request asks for an echo.
    pub fn begin(&mut self, scores: &[TokenLogprob]) {
        if self.params.echo {
            let placed =
                |(score, &offset): (&TokenLogprob, _)| TokenLogprob { offset, ..score.clone() };
            self.scores.extend(scores.iter().zip(&self.prompt.offsets).map(placed));
            self.send_scores(usize::MAX);
            self.send(Event::Prompt { text: self.prompt.text.clone() });
        }
    }

    /// Takes a generated Token, which prints as `bytes`. True if the Token completes a stop string.
    pub fn push(&mut self, id: u32, bytes: &[u8], logits: Option<&[f32]>) -> bool {
        let (offset, piece) = self.text.push(bytes);
        let params = &self.params;
        let logits = logits.filter(|_| params.logprobs || params.scores.is_some());
        let score = |logits| match &params.scored_tokens[..] {
            [] => logprobs::score(logits, id, params.scores.unwrap_or(0), offset),
            listed => logprobs::score_beside(logits, id, listed, offset),
        };
        if params.token_events {
            self.send(Event::Token { id });
        }
        if let Some(score) = logits.and_then(score) {
            self.logprobs.extend(score.logprob);
            self.scores.extend(params.scores.map(|_| score));
        }
        self.say(&piece, false)
    }

    /// Sends the logits of a question's labels, which were read at this `position`.
    pub fn send_labels(
        &self,
        logits: Option<&[f32]>,
        position: usize,
    ) -> Result<(), InferenceError> {
        let logits = logits.filter(|all| all.iter().all(|logit| logit.is_finite()));
        self.send(Event::Labels { logits: logits.ok_or_else(|| not_finite(position))?.into() });
        Ok(())
    }

    /// Sends the text that is sure to come before any stop string. True if a stop string has come.
    fn say(&mut self, piece: &str, last: bool) -> bool {
        let (text, stopped) = self.stops.push(&self.params.stop, piece, last);
        if stopped {
            self.text.flush();
        }
        if !text.is_empty() {
            self.completion.push_str(&text);
            self.sent += text.chars().count();
            self.send_scores(self.sent);
            self.parser.push(&text).into_iter().for_each(|part| self.send_part(part));
            self.send(Event::Text { text });
        }
        stopped
    }

    fn send_part(&mut self, part: ReplyPart) {
        match &part {
            ReplyPart::Content(text) => self.reply.content += text,
            ReplyPart::Reasoning(_) => self.reply.has_reasoning = true,
            ReplyPart::Call(_) => self.reply.calls += 1,
            ReplyPart::Arguments(_) => {}
        }
        self.send(Event::Part(part));
    }

    /// Sends the scores of the Tokens that start before `end`.
    fn send_scores(&mut self, end: usize) {
        while let Some(score) = self.scores.pop_front_if(|score| score.offset < end) {
            self.send(Event::Logprob(TokenLogprob {
                offset: score.offset.min(self.sent),
                ..score
            }));
        }
    }

    fn send(&self, event: Event) {
        self.events.send(self.index, Ok(event));
    }

    pub fn finish(&mut self, ending: Ending) {
        let Ending { generated, reason, end_token, cached_tokens, took, seed, grammar } = ending;
        // Bytes that only the Prompt left unfinished are no completion.
        let silent = generated.is_empty() && !self.params.echo;
        let rest = if silent { String::new() } else { self.text.flush() };
        let finish_reason = if self.say(&rest, true) { self.params.stop_reason() } else { reason };
        self.send_scores(usize::MAX);
        self.parser.finish().into_iter().for_each(|part| self.send_part(part));
        self.logprobs.truncate(generated.len());
        let (prompt, params) = (&self.prompt, &self.params);
        let response = Response {
            text: format!("{}{}", prompt.text, self.completion),
            tokens_generated: generated.len(),
            time_ms: took.as_millis() as u64,
            completion: std::mem::take(&mut self.completion),
            token_ids: generated.to_vec(),
            prompt_tokens: prompt.ids.len(),
            cached_tokens,
            finish_reason,
            logprobs: params.logprobs.then(|| std::mem::take(&mut self.logprobs)),
            seed: (!params.sampling.is_greedy()).then_some(seed),
            reply: Reply {
                is_call_cut: self.parser.is_cut(),
                end_token,
                stop_string: self.stops.matched.take(),
                ..std::mem::take(&mut self.reply)
            },
        };
        let Some(grammar) = grammar.filter(|_| finish_reason == FinishReason::Stop) else {
            return self.send(Event::Done(response));
        };
        let (events, index) = (self.events.clone(), self.index);
        let parser = ReplyParser::new(Arc::clone(&self.format));
        grammar.validate(parser, response.completion.clone(), move |outcome| {
            events.send(index, outcome.map(|()| Event::Done(response)));
        });
    }

    pub fn fail(&self, error: InferenceError) {
        self.events.send(self.index, Err(error));
    }
}

pub(super) fn not_finite(position: usize) -> InferenceError {
    InferenceError::GenerationError(format!(
        "the logits at position {position} are NaN or infinite, so the weights are damaged: copy \
         them again, or let {DownloadOnly} check a cached Model"
    ))
}
