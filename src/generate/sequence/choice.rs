//! A sequence's greedy choice among labels: it scores labels until one is surely the likeliest, and
//! then writes that one.

use super::decode::End;
use super::{Choice, Search, Sequence};
use crate::error::Result;
use crate::generate::event::FinishReason;
use crate::generate::grammar::labels::{LabelSearch, Verdict};
use crate::generate::output::not_finite;
use crate::model::{Model, Output};

impl Sequence {
    /// Whether `output` is for a label's position. The Model may open reasoning or a call there instead.
    pub(super) fn is_choosing(&self, output: &Output, model: &Model) -> Result<bool> {
        match &self.choice {
            Choice::Awaited(labels)
                if self.output.reply().is_before_content() && self.remaining() > 0 =>
            {
                let token = self.pick(output)?;
                let bytes = model.tokenizer().bytes_of(token)?;
                Ok(self.request.ends_at(token) || labels.any_begins_with(&bytes))
            }
            choice => Ok(matches!(choice, Choice::Searching(_))),
        }
    }

    /// Scores labels with the `outputs` of a pass. Then sets the next probe, or writes the winning label.
    pub(super) fn choose(
        &mut self,
        mut outputs: impl Iterator<Item = Output>,
        model: &Model,
    ) -> Result<Option<End>> {
        let mut search = match std::mem::replace(&mut self.choice, Choice::Made) {
            Choice::Searching(mut search) => {
                // A preempted sequence comes back with no probe, and with an output that was already scored.
                let lengths = (search.probe.len() + 1).saturating_sub(search.rows).max(1)
                    ..=search.probe.len();
                for (length, output) in lengths.zip(outputs) {
                    self.score(&mut search.labels, &search.probe[..length], &output)?;
                }
                search
            }
            Choice::Awaited(labels) => {
                let first = outputs.next().unwrap_or(Output::Argmax(None));
                let mut labels = LabelSearch::new(labels, self.request.context - self.tokens.len());
                self.score(&mut labels, &[], &first)?;
                self.guide = None;
                Box::new(Search { labels, first, probe: Vec::new(), rows: 0 })
            }
            Choice::None | Choice::Made => unreachable!("only a sequence that is choosing chooses"),
        };
        match search.labels.verdict() {
            Verdict::Winner(tokens) => self.write_label(tokens, &search.first, model),
            Verdict::Probe { tokens, rows } => {
                (search.probe, search.rows) = (tokens, rows);
                self.choice = Choice::Searching(search);
                Ok(None)
            }
        }
    }

    /// Notes the `output` for the Token after a label's `prefix`.
    fn score(&self, search: &mut LabelSearch, prefix: &[u32], output: &Output) -> Result<()> {
        let (request, tokens) = (&self.request, [&self.tokens, prefix].concat());
        let adjusted = |logits| request.params.sampling.adjusted(logits, request.draw(&tokens));
        match output.logits().is_some_and(|logits| search.note(prefix, &adjusted(logits))) {
            true => Ok(()),
            false => Err(not_finite(tokens.len() - 1)),
        }
    }

    /// Writes all of a label at once, unless each Token needs its own pass for a logprob or must wait
    /// for its allowance. `first` is the Model's output for the label's first position.
    fn write_label(
        &mut self,
        tokens: Vec<u32>,
        first: &Output,
        model: &Model,
    ) -> Result<Option<End>> {
        if tokens.is_empty() {
            return Ok(Some((FinishReason::Stop, None)));
        }
        self.forced = tokens.into();
        loop {
            let end = self.advance(first, model)?;
            if end.is_some() || self.is_scored() || self.pay() != Some(true) {
                return Ok(end);
            }
        }
    }
}
