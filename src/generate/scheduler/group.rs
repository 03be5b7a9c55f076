//! A sequence group: the sequences of one request, which enter the queue a few at a time.

use std::sync::Arc;
use std::time::Instant;

use crate::error::Result;
use crate::generate::grammar::compiled::Grammar;
use crate::generate::sequence::{Caller, Membership, Sequence};
use crate::generate::validate::ValidatedRequest;
use crate::ops::{BLOCK_SIZE, BlockDemand};
use crate::runtime::{Load, Permit};

/// A group's sequences that may wait or run at once. More would gain little speed.
pub(in crate::generate) const MOST_MEMBERS: usize = 16;

/// A group's Prompt Tokens that a newcomer may find ahead of it. Enough to fill every pass.
const PREFILL_AHEAD: usize = 400;

/// `choices` sequences for each Prompt. Choice `c` of Prompt `p` has the index `p × choices + c`.
pub(in crate::generate) struct SequenceGroup {
    prompts: Vec<(ValidatedRequest, Option<Arc<Grammar>>)>,
    choices: usize,
    /// The index of the next sequence to enter the queue.
    next: usize,
    /// Each member has a clone.
    caller: Arc<Caller>,
    /// The request's own permit, which one member at a time uses. The other members take spare permits.
    permit: Arc<Permit>,
}

impl SequenceGroup {
    /// Blocks until the grammars of the `prompts` are compiled.
    pub fn new(
        prompts: Vec<ValidatedRequest>,
        choices: usize,
        caller: Caller,
        permit: Permit,
    ) -> Result<Self> {
        let with_grammar = |request: ValidatedRequest| {
            let grammar = request.grammar.as_ref().map(|grammar| grammar.wait()).transpose()?;
            Ok((request, grammar))
        };
        let prompts = prompts.into_iter().map(with_grammar).collect::<Result<_>>()?;
        Ok(Self { prompts, choices, next: 0, caller: Arc::new(caller), permit: Arc::new(permit) })
    }

    /// Whether no more sequences will come from this group.
    pub fn is_spent(&self) -> bool {
        self.next == self.prompts.len() * self.choices || self.caller.events.is_closed()
    }

    /// The next sequence, if it may join the `others` that are waiting or running.
    ///
    /// A group always gets one member. It gets more only while half of the batch and half of the KV pool stay
    /// free, so that no number of groups shuts a newcomer out.
    pub fn next_sequence<'a>(
        &mut self,
        others: impl Iterator<Item = &'a Sequence> + Clone,
        load: &Load,
        max_batch: usize,
        demand: BlockDemand,
    ) -> Option<Sequence> {
        let (request, grammar) =
            self.prompts.get(self.next / self.choices).filter(|_| !self.is_spent())?;
        let members = Arc::strong_count(&self.caller) - 1;
        let may_widen = || {
            let prefilling =
                others.clone().filter(|one| one.is_for(&self.caller) && !one.is_decoding());
            let expected =
                others.map(Sequence::expected_positions).chain([request.expected_positions()]);
            // States and windowed blocks count as the positions that would fill them.
            let with_rest = |length| {
                length + (demand.blocks_for(length, 0) - length.div_ceil(BLOCK_SIZE)) * BLOCK_SIZE
            };
            members < MOST_MEMBERS
                && load.permits.taken() < max_batch / 2
                && prefilling.map(Sequence::prompt_length).sum::<usize>() < PREFILL_AHEAD
                && expected.map(with_rest).sum::<usize>() <= load.blocks * BLOCK_SIZE / 2
        };
        if members > 0 && !may_widen() {
            return None;
        }
        let permit = match Arc::strong_count(&self.permit) {
            1 => Arc::clone(&self.permit),
            _ => Arc::new(load.permits.take_spare(&request.tenant)?),
        };
        let index = self.next;
        self.next += 1;
        let arrived = if index == 0 { permit.arrived } else { Instant::now() };
        let membership = Membership { caller: Arc::clone(&self.caller), index, arrived };
        let request = ValidatedRequest { choice: index % self.choices, ..request.clone() };
        Some(Sequence::new(request, grammar.clone(), membership, permit))
    }

    #[cfg(test)]
    pub fn block_grammar_threads(&self) -> impl Sized + use<> {
        self.prompts[0].1.as_ref().map(|grammar| grammar.block_threads())
    }
}
