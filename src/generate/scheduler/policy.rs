//! The scheduler's choices: which sequence starts, which are in a pass, and which is preempted.
//!
//! Between tenants, the one that has been served the least goes first. Within a tenant the oldest
//! sequence goes first, except that a much shorter Prompt overtakes a Prompt that is being prefilled.

use std::collections::{HashMap, VecDeque};

use crate::generate::sequence::Sequence;
use crate::ops::Profile;
use crate::runtime::{FairShares, Tenant};

/// A Prompt overtakes another that has this many times its Tokens left.
const MUCH_LONGER: usize = 4;

/// Attention over this many positions costs about as much as the rest of a small Model.
const DEPTH_OF_A_ROW: usize = 3072;

/// The most that a row counts against the budget. Smaller chunks would only wait for keys and values to be read.
const DEAREST_ROW: usize = 3;

/// One running sequence's part of the next pass.
pub(in crate::generate) struct ScheduledSequence {
    /// The sequence's index among the running sequences.
    pub index: usize,
    /// How many of its uncached Tokens to compute.
    pub tokens: usize,
}

/// What a sequence needs before it can start.
#[derive(Clone, Copy)]
pub(super) enum Room {
    Place,
    Positions(usize),
}

pub(super) struct Policy<'a> {
    pub running: &'a [Sequence],
    pub shares: &'a FairShares,
    pub profile: Profile,
}

impl Policy<'_> {
    fn prefill_budget(&self) -> usize {
        match self.running.iter().any(Sequence::is_decoding) {
            true => self.profile.prefill_beside_decoding,
            false => self.profile.prefill_alone,
        }
    }

    /// The index of the `waiting` sequence to start. A sequence waits while its tenant's earlier Prompts fill a pass.
    pub fn next_in_line(
        &self,
        waiting: &VecDeque<Sequence>,
        passed_over: &[Tenant],
    ) -> Option<usize> {
        waiting.front()?;
        let prefilling =
            Vec::from_iter(self.running.iter().filter(|one| !one.is_decoding() && !one.is_paused));
        let budget = self.prefill_budget();
        let is_due = |next: &Sequence| {
            let ahead = prefilling
                .iter()
                .filter(|one| one.tenant() == next.tenant() && !gets_past(next, one));
            !passed_over.contains(next.tenant())
                && ahead.map(|one| one.uncached()).sum::<usize>() < budget
        };
        let held = self.holdings(Room::Positions(0));
        let rank = |tenant: &Tenant| {
            (self.shares.served(tenant), held.get(tenant).map_or(0, |&held| tenant.weighted(held)))
        };
        (0..waiting.len())
            .filter(|&at| is_due(&waiting[at]))
            .min_by_key(|&at| rank(waiting[at].tenant()))
    }

    /// All decoding sequences of the least served tenant get their next Token. Other tenants' sequences take turns
    /// if they are many, so that passes stay short. Prompts share a budget.
    pub fn share_pass(&self) -> Vec<ScheduledSequence> {
        let (running, mut tokens) = (self.running, vec![0; self.running.len()]);
        let mut order = Vec::from_iter((0..running.len()).filter(|&at| !running[at].is_paused));
        order.sort_by_cached_key(|&at| {
            (self.shares.served(running[at].tenant()), running[at].tenant().name())
        });
        let (mut budget, mut rows) = (self.prefill_budget(), self.profile.decoding_beside_others);
        // In a shared pass a deep row delays other sequences, so the row counts as what its attention costs.
        let cost = |at: usize| {
            if order.len() > 1 {
                DEAREST_ROW.min(1 + running[at].cache.len() / DEPTH_OF_A_ROW)
            } else {
                1
            }
        };
        for (rank, own) in
            order.chunk_by(|&a, &b| running[a].tenant() == running[b].tenant()).enumerate()
        {
            let (mut decoding, prefilling): (Vec<usize>, Vec<usize>) =
                own.iter().partition(|&&at| running[at].is_decoding());
            if rank > 0 {
                decoding.sort_by_key(|&at| running[at].last_token);
                decoding.truncate(rows);
                rows -= decoding.len();
            }
            decoding.into_iter().for_each(|at| tokens[at] = running[at].uncached());

            // Short Prompts get up to half, so that the oldest always goes on.
            let mut short = prefilling.clone();
            short.retain(|&at| gets_past(&running[at], &running[prefilling[0]]));
            short.sort_by_key(|&at| running[at].uncached());
            for (takers, kept) in [(short, budget.div_ceil(2)), (prefilling, 0)] {
                for at in takers {
                    let more =
                        (running[at].next_chunk() - tokens[at]).min((budget - kept) / cost(at));
                    tokens[at] += more;
                    budget -= more * cost(at);
                }
            }
        }
        let scheduled = tokens
            .into_iter()
            .enumerate()
            .map(|(index, tokens)| ScheduledSequence { index, tokens });
        scheduled.filter(|one| one.tokens > 0).collect()
    }

    /// How much of this kind of `room` each tenant's running sequences have.
    fn holdings(&self, room: Room) -> HashMap<&Tenant, usize> {
        let mut held = HashMap::new();
        for one in self.running {
            *held.entry(one.tenant()).or_default() +=
                if let Room::Place = room { 1 } else { one.tokens.len() };
        }
        held
    }

    /// The sequence to preempt when the pool runs out: the newest of the tenant that holds the most positions, but
    /// never the oldest of all.
    pub fn victim_of_growth(&self) -> usize {
        let held = self.holdings(Room::Positions(0));
        let share = |tenant: &Tenant| tenant.weighted(held[tenant]);
        (1..self.running.len()).max_by_key(|&at| share(self.running[at].tenant())).unwrap_or(0)
    }

    /// The sequence to preempt for a `newcomer`. Its tenant has been served no less, and holds more room than the
    /// newcomer will hold with the `lacking` room. So the victim cannot preempt the newcomer in return.
    pub fn victim_for(&self, newcomer: &Tenant, lacking: Room) -> Option<usize> {
        let mut held = self.holdings(lacking);
        let more = if let Room::Positions(positions) = lacking { positions } else { 1 };
        let wanted = newcomer.weighted(held.remove(newcomer).unwrap_or(0) + more);
        held.retain(|tenant, _| self.shares.served(tenant) >= self.shares.served(newcomer));
        let able = self.running.iter().enumerate().filter(|(_, one)| one.can_make_way());
        let weighed = able
            .filter_map(|(at, one)| Some((one.tenant().weighted(*held.get(one.tenant())?), at)));
        weighed.max().filter(|&(share, _)| share > wanted).map(|(_, at)| at)
    }
}

fn gets_past(short: &Sequence, long: &Sequence) -> bool {
    MUCH_LONGER * short.uncached() <= long.uncached()
}
