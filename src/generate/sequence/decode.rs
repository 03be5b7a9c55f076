//! What a sequence asks of a pass, and how it takes its Tokens from the outputs.

use std::sync::Arc;
use std::time::Instant;

use super::{Choice, Sequence, Status};
use crate::error::Result;
use crate::generate::event::{FinishReason, Progress};
use crate::generate::output::not_finite;
use crate::generate::sampling::logprobs;
use crate::model::{Model, Output, OutputKind, SequenceInput};
use crate::ops::TokenMask;

/// Why a Generation ends, and the end Token if one came.
pub(super) type End = (FinishReason, Option<u32>);

impl Sequence {
    /// Drafting has found these masks, so there is no wait.
    pub(super) fn mask_after(&self, drafts: &[u32]) -> Option<Arc<TokenMask>> {
        self.guide.as_ref()?.borrow_mut().mask_after(drafts, &Default::default())
    }

    /// Whether each generated Token needs its logprob.
    pub(super) fn is_scored(&self) -> bool {
        self.request.params.logprobs || self.request.params.scores.is_some()
    }

    /// The next `count` Tokens that are not cached, then the drafts, with the outputs that the sequence needs.
    pub fn input(&self, count: usize) -> SequenceInput {
        let (start, drafts, probe) = (self.cache.len(), &self.draft.tokens, self.probe());
        let outputs = match &self.choice {
            Choice::Searching(search) if !probe.is_empty() => search.rows,
            _ => (start + count).saturating_sub(self.shareable().len()) + drafts.len(),
        };
        let needs_logits =
            self.is_scored() || matches!(self.choice, Choice::Awaited(_) | Choice::Searching(_));
        let kind = |drafted| match &self.request.labels {
            Some(ids) => OutputKind::Labels(Arc::clone(ids)),
            None if needs_logits => OutputKind::Logits,
            None => self.request.picks_from(self.mask_after(&drafts[..drafted])),
        };
        SequenceInput {
            tokens: [&self.tokens[start..][..count - probe.len()], probe, drafts].concat(),
            slots: self.cache.slots(start..start + count + drafts.len(), self.settles_at(count)),
            outputs: (0..outputs).map(kind).collect(),
            adapter: self.request.params.adapter,
        }
    }

    /// Takes the outputs of a pass for as long as the draft matches the Tokens that are really chosen.
    /// Returns how many drafted Tokens were accepted.
    pub fn accept(&mut self, outputs: Vec<Output>, model: &Model) -> Result<usize> {
        let (known, draft) = (self.tokens.len(), &std::mem::take(&mut self.draft));
        let mut outputs = outputs.into_iter();
        if let Some(alternatives) = self.wants_scores() {
            for (position, output) in (self.scores.len()..known).zip(&mut outputs) {
                let logits = output.logits().unwrap_or_default();
                let score = logprobs::score(logits, self.tokens[position], alternatives, 0);
                self.scores.push(score.ok_or_else(|| not_finite(position - 1))?);
            }
        }
        let (mut accepted, mut end) = (0, None);
        while let Some(output) = outputs.next() {
            self.status = Status::Decoding;
            if self.request.labels.is_some() {
                self.output.send_labels(output.logits(), known - 1)?;
                end = Some((FinishReason::Stop, None));
                break;
            }
            if self.is_choosing(&output, model)? {
                end = self.choose([output].into_iter().chain(outputs), model)?;
                break;
            }
            end = self.advance(&output, model)?;
            match draft.tokens.get(accepted) {
                Some(&guess)
                    if end.is_none()
                        && self.tokens[known + accepted] == guess
                        && self.pay() == Some(true) =>
                {
                    accepted += 1
                }
                _ => break,
            }
        }
        self.stats.note(draft, accepted);
        if !draft.tokens.is_empty() {
            self.observe(Progress::Drafts { proposed: draft.tokens.len(), accepted });
        }
        if let Some((reason, end_token)) = end {
            self.finish(reason, end_token);
        }
        Ok(accepted)
    }

    /// The Token that the Model's `output` gives for the next position.
    pub(super) fn pick(&self, output: &Output) -> Result<u32> {
        let token = self.request.pick(output, self.mask_after(&[]).as_deref(), &self.tokens);
        token.ok_or_else(|| not_finite(self.tokens.len() - 1))
    }

    /// Forces the end of reasoning that has used up its budget, as soon as any grammar allows that.
    fn enforce_reasoning_budget(&mut self, model: &Model) -> Result<()> {
        if !self.output.reply().is_reasoning() {
            return Ok(());
        }
        let is_spent =
            self.request.params.reasoning_budget.is_some_and(|most| self.reasoned >= most);
        if is_spent && self.forced.is_empty() {
            let closing = model.tokenizer().encode_continuation(self.request.reply.tags.close)?;
            let is_known = closing.iter().all(|&id| (id as usize) < model.limits().vocabulary);
            if is_known && self.mask_after(&[]).is_none_or(|mask| mask.allows(closing[0])) {
                self.forced = closing.into();
            }
        }
        self.reasoned += 1;
        Ok(())
    }

    /// Takes the Model's output for the last known position, and says whether that ends the Generation.
    pub(super) fn advance(&mut self, output: &Output, model: &Model) -> Result<Option<End>> {
        self.enforce_reasoning_budget(model)?;
        let token = self.forced.pop_front().map_or_else(|| self.pick(output), Ok)?;
        if !self.has_begun() {
            self.output.begin(&self.scores);
        }
        if self.remaining() == 0 {
            return Ok(Some((FinishReason::Length, None)));
        }
        let (request, tokenizer) = (&self.request, model.tokenizer());
        let (is_ending, is_end_of_text) =
            (request.ends_at(token), request.end_tokens.contains(&token));
        let is_skipped = request.params.skip_special && tokenizer.is_special(token);
        let bytes = match is_ending || is_skipped || is_end_of_text {
            true => Vec::new(),
            false if request.prompt.is_chat && !self.has_begun() => {
                tokenizer.opening_bytes_of(token)?
            }
            false => tokenizer.bytes_of(token)?,
        };
        let now = Instant::now();
        let last = self.last_token.replace(now);
        let after = now - last.unwrap_or(self.membership.arrived);
        self.observe(Progress::Token { first: last.is_none(), after });
        let is_stopped = self.output.push(token, &bytes, output.logits());
        let cut = self.request.params.stop_reason();
        if is_ending {
            let is_whole =
                is_end_of_text || self.guide.as_ref().is_some_and(|guide| guide.borrow().may_end());
            return Ok(Some((if is_whole { FinishReason::Stop } else { cut }, Some(token))));
        }
        self.tokens.push(token);
        self.has_paid = false;
        let reason = match &mut self.guide {
            _ if is_stopped => Some(cut),
            // Even Max Tokens' last Token may complete the form, so the guide has the last word.
            Some(guide) => {
                guide.get_mut().commit(token);
                None
            }
            None if matches!(self.choice, Choice::Made) && self.forced.is_empty() => {
                Some(FinishReason::Stop)
            }
            None => (self.remaining() == 0).then_some(FinishReason::Length),
        };
        Ok(reason.map(|reason| (reason, None)))
    }
}
