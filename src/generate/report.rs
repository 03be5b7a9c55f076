//! What one sequence tells its caller: text, scores, and how it ended.

use std::{collections::VecDeque, sync::Arc, time::Instant};

use tokio::sync::OwnedSemaphorePermit;

use super::{
    Event, FinishReason, Generation, Progress, Response, Score, generation::EventSender,
    occupancy::Promise, rules::Checked, stop::StopWatch, text::TextStream,
};
use crate::error::{InferenceError, Result};

/// A place in the batch or the queue. A [`Batch`](super::Batch) hands it from one sequence to the next.
pub(super) type Place = Arc<OwnedSemaphorePermit>;

pub(super) struct Report {
    pub request: Checked,
    events: EventSender,
    /// Held until it ends.
    place: Option<(Place, Promise)>,
    text: TextStream,
    stops: StopWatch,
    completion: String,
    /// Code points sent, counted as [`Score::offset`] is.
    sent: usize,
    /// Those whose Tokens have no text sent yet.
    scores: VecDeque<Score>,
    logprobs: Vec<f32>,
    /// How much of the Prompt the prefix cache supplied.
    cached_tokens: usize,
    last_token: Option<Instant>,
}

impl Report {
    pub fn new(request: Checked, place: Option<(Place, Promise)>) -> (Self, Generation) {
        let (events, generation) = Generation::channel();
        let Checked { prompt, settings, .. } = &request;
        let sent = if settings.echo { prompt.text.chars().count() } else { 0 };
        let first = Score { id: prompt.ids[0], logprob: None, alternatives: Vec::new(), offset: 0 };
        let report = Self {
            events,
            place,
            text: prompt.unfinished.counting_from(sent),
            stops: StopWatch::default(),
            completion: String::new(),
            sent,
            scores: settings.scores_prompt().then_some(first).into_iter().collect(),
            logprobs: Vec::new(),
            cached_tokens: 0,
            last_token: None,
            request,
        };
        (report, generation)
    }

    /// False once it has ended or its caller has gone.
    pub fn is_wanted(&self) -> bool {
        !self.events.is_closed()
    }

    pub fn observe(&self, progress: Progress) {
        if let Some(observer) = &self.request.observer {
            observer(progress);
        }
    }

    /// Notes that it has left the queue.
    pub fn start(&mut self, cached_tokens: usize) {
        self.cached_tokens = cached_tokens;
        let Checked { prompt, arrived, choice, .. } = &self.request;
        let (waited, prompt_tokens) = (arrived.elapsed(), prompt.ids.len());
        self.observe(Progress::Started { waited, choice: *choice, prompt_tokens, cached_tokens });
    }

    /// Scores the Prompt's Token at `position` with the `logits` of the position before.
    pub fn score_prompt(&mut self, position: usize, logits: &[f32]) -> Result<()> {
        let prompt = &self.request.prompt;
        let score = self.score(logits, prompt.ids[position], prompt.offsets[position]);
        self.scores.push_back(score.ok_or_else(|| not_finite(position - 1))?);
        Ok(())
    }

    /// Sends the Prompt, if it is to be echoed.
    pub fn begin(&mut self) {
        if self.request.settings.echo {
            self.send_scores(usize::MAX);
            self.send(Event::Prompt { text: self.request.prompt.text.clone() });
        }
    }

    /// Takes a generated Token, which prints as `bytes`. True if it completes a stop string.
    pub fn push(&mut self, id: u32, bytes: &[u8], logits: Option<&[f32]>) -> bool {
        let now = Instant::now();
        let last = self.last_token.replace(now);
        self.observe(Progress::Token {
            first: last.is_none(),
            after: now - last.unwrap_or(self.request.arrived),
        });
        let (offset, piece) = self.text.push(bytes);
        let settings = &self.request.settings;
        let logits = logits.filter(|_| settings.logprobs || settings.scores.is_some());
        if let Some(score) = logits.and_then(|logits| self.score(logits, id, offset)) {
            self.logprobs.extend(score.logprob);
            self.scores.extend(settings.scores.map(|_| score));
        }
        self.say(&piece, false)
    }

    fn score(&self, logits: &[f32], id: u32, offset: usize) -> Option<Score> {
        Score::new(logits, id, self.request.settings.scores.unwrap_or(0), offset)
    }

    /// Sends what is sure to come before any stop string. True if one has come.
    fn say(&mut self, piece: &str, last: bool) -> bool {
        let (mut text, stopped) = self.stops.push(&self.request.settings.stop, piece);
        if stopped {
            self.text.flush();
        } else if last {
            text += &self.stops.flush();
        }
        if !text.is_empty() {
            self.completion.push_str(&text);
            self.sent += text.chars().count();
            self.send_scores(self.sent);
            self.send(Event::Text { text });
        }
        stopped
    }

    /// Sends the scores of the Tokens that start before `end`.
    fn send_scores(&mut self, end: usize) {
        while let Some(score) = self.scores.pop_front_if(|score| score.offset < end) {
            self.send(Event::Score(Score { offset: score.offset.min(self.sent), ..score }));
        }
    }

    fn send(&self, event: Event) {
        let _ = self.events.unbounded_send(Ok(event));
    }

    pub fn finish(&mut self, generated: &[u32], reason: FinishReason, end_token: Option<u32>) {
        // Bytes that only the Prompt left unfinished are no completion.
        let rest = if generated.is_empty() && !self.request.settings.echo {
            String::new()
        } else {
            self.text.flush()
        };
        let finish_reason = if self.say(&rest, true) { FinishReason::Stop } else { reason };
        self.send_scores(usize::MAX);
        self.logprobs.truncate(generated.len());
        let Checked { prompt, settings, arrived, .. } = &self.request;
        let response = Response {
            text: format!("{}{}", prompt.text, self.completion),
            tokens_generated: generated.len(),
            time_ms: arrived.elapsed().as_millis() as u64,
            completion: std::mem::take(&mut self.completion),
            token_ids: generated.to_vec(),
            prompt_tokens: prompt.ids.len(),
            cached_tokens: self.cached_tokens,
            finish_reason,
            logprobs: settings.logprobs.then(|| std::mem::take(&mut self.logprobs)),
            end_token,
        };
        self.end_with(Ok(Event::Done(response)));
    }

    pub fn fail(&mut self, error: InferenceError) {
        self.end_with(Err(error));
    }

    fn end_with(&mut self, event: Result<Event>) {
        // First, so that a caller who asks again at once finds the place free.
        self.place = None;
        let _ = self.events.unbounded_send(event);
        self.events.close_channel();
    }
}

pub(super) fn not_finite(position: usize) -> InferenceError {
    InferenceError::GenerationError(format!(
        "the logits at position {position} are NaN or infinite, so the weights are damaged: copy \
         them again, or let --download-only check a cached Model"
    ))
}
