//! Plans an encoder's passes. The least served tenant goes first, and its requests take turns, a text each.
//!
//! A text that is longer than a pass takes its turns in steps, so that short texts get past it. Of such texts, one of
//! each size class runs at a time.

use std::collections::HashMap;
use std::sync::Arc;

use super::blocks::BlockPool;
use super::group::{PlacedText, RunningLong, TextGroup};
use crate::ops::BLOCK_SIZE;
use crate::runtime::{FairShares, Load, Tenant};

/// What to compute next. Requests are named by their index in [`Scheduler::running`].
pub(super) enum Work {
    /// Empty if there is nothing to do.
    Pass(Vec<(usize, PlacedText)>),
    /// Steps of a request's long text: at least one, and as many as amount to these `tokens`.
    Steps { group: usize, tokens: usize },
}

pub(super) struct Scheduler {
    pub waiting: Vec<TextGroup>,
    pub running: Vec<TextGroup>,
    pool: BlockPool,
    max_batch: usize,
    shares: FairShares,
    turns: u64,
    /// The rows of the latest pass. A long text's turn is as long, so that neither kind of work starves the other.
    latest_rows: usize,
    load: Arc<Load>,
}

impl Scheduler {
    pub fn new(pool: BlockPool, max_batch: usize, load: Arc<Load>) -> Self {
        let shares = FairShares::of_tokens();
        Self {
            waiting: Vec::new(),
            running: Vec::new(),
            pool,
            max_batch,
            shares,
            turns: 0,
            latest_rows: 0,
            load,
        }
    }

    pub fn is_idle(&self) -> bool {
        self.waiting.is_empty() && self.running.is_empty()
    }

    /// Answers the requests that are over.
    pub fn retire(&mut self) {
        for groups in [&mut self.running, &mut self.waiting] {
            groups.extract_if(.., |group| group.is_over()).for_each(TextGroup::answer);
        }
        self.load.publish(self.running.len(), 0);
    }

    /// Starts the requests that have room, and fails those that have lost their permit or waited too long.
    fn admit(&mut self) {
        let mut counts = HashMap::<Tenant, usize>::new();
        // A request that waits behind a long text must not keep short requests out.
        self.running
            .iter()
            .filter(|one| self.is_ready(one))
            .for_each(|one| *counts.entry(one.tenant().clone()).or_default() += 1);
        let (mut waiting, most) = (std::mem::take(&mut self.waiting), self.max_batch);
        waiting.sort_by_cached_key(|group| self.shares.served(group.tenant()));
        for mut group in waiting {
            let count = counts.entry(group.tenant().clone()).or_default();
            group.failure = group.permit.lost();
            if !group.is_over() && *count < most && (most > 1 || self.running.is_empty()) {
                group.permit.keep();
                (*count, self.turns) = (*count + 1, self.turns + 1);
                group.last_turn = self.turns;
                self.running.push(group);
            } else {
                group.failure = group.failure.or_else(|| group.permit.expired());
                self.waiting.push(group);
            }
        }
        self.load.publish(self.running.len(), 0);
    }

    /// The rows that a `group`'s next text takes.
    fn next_rows(group: &TextGroup) -> Option<usize> {
        let cached = group.prefix.as_ref().map_or(0, |prefix| prefix.length);
        Some(group.inputs.front()?.1.ids.len() - cached)
    }

    fn is_ready(&self, group: &TextGroup) -> bool {
        let is_taken = |class| {
            self.running.iter().flat_map(|other| &other.long).any(|long| long.size_class == class)
        };
        let has_room = |rows| rows <= self.pool.pass_rows || !is_taken(self.pool.size_class(rows));
        group.long.is_some()
            || group.prefix.as_ref().is_none_or(|prefix| prefix.is_computed)
                && Self::next_rows(group).is_some_and(has_room)
    }

    /// Gives the next text of the request `at` its blocks. The first of several texts also fills their common prefix.
    fn place(&mut self, at: usize) -> Option<PlacedText> {
        let shared: usize =
            self.running.iter().flat_map(|group| &group.prefix).map(|prefix| prefix.length).sum();
        let group = &mut self.running[at];
        let (index, input) = group.inputs.pop_front()?;
        let length = group.common.min(self.pool.most_shared() - shared) / BLOCK_SIZE * BLOCK_SIZE;
        if group.prefix.is_none() && length > 0 && !group.inputs.is_empty() {
            group.prefix = Some(self.pool.prefix(length));
        }
        let (slots, blocks) = self.pool.place(input.ids.len(), group.prefix.as_ref());
        Some(PlacedText { index, input, slots, _blocks: blocks })
    }

    /// The next pass, or the next steps of a long text. A text never loses its turn to a shorter one.
    pub fn plan(&mut self) -> Work {
        self.admit();
        let (mut pass, mut used, budget) = (Vec::new(), 0, self.pool.pass_rows);
        while pass.len() < self.pool.most_texts() {
            let ready = self.running.iter().enumerate().filter(|(_, group)| self.is_ready(group));
            let Some((at, group)) = ready
                .min_by_key(|(_, group)| (self.shares.served(group.tenant()), group.last_turn))
            else {
                break;
            };
            let rows = Self::next_rows(group).filter(|_| group.long.is_none());
            let fitting = rows.filter(|rows| used + rows <= budget);
            if fitting.is_none() && !pass.is_empty() {
                break;
            }
            self.turns += 1;
            self.running[at].last_turn = self.turns;
            let Some(rows) = fitting else {
                if let Some(size_class) = rows.map(|rows| self.pool.size_class(rows)) {
                    self.running[at].long =
                        self.place(at).map(|text| RunningLong { text, size_class, steps: None });
                }
                return Work::Steps { group: at, tokens: std::mem::take(&mut self.latest_rows) };
            };
            self.charge(at, rows);
            used += rows;
            pass.extend(self.place(at).map(|text| (at, text)));
        }
        self.latest_rows = used;
        Work::Pass(pass)
    }

    /// Counts computed `rows` against the share of a request's tenant.
    pub fn charge(&mut self, group: usize, rows: usize) {
        self.shares.charge(self.running[group].tenant(), rows);
    }
}

#[cfg(test)]
mod tests {
    use std::time::Duration;

    use super::*;
    use crate::embed::blocks::SHARED_POSITIONS;
    use crate::embed::group::Answer;
    use crate::error::InferenceError;
    use crate::model::{EncoderInput, KvNeeds, Wanted};
    use crate::runtime::Permits;

    fn scheduler(max_batch: usize, queue_timeout: Option<Duration>) -> Scheduler {
        let needs = KvNeeds { lanes: vec![0, 1, 0], state_blocks: 0, shares_prefixes: true };
        Scheduler::new(
            BlockPool::new(needs, 100, 4000),
            max_batch,
            Load::new(Permits::new(999, queue_timeout), 0),
        )
    }

    fn submit(scheduler: &mut Scheduler, lengths: &[usize]) -> Answer {
        submit_for(Tenant::default(), scheduler, lengths)
    }

    fn submit_for(tenant: Tenant, scheduler: &mut Scheduler, lengths: &[usize]) -> Answer {
        submit_sharing(0, tenant, scheduler, lengths)
    }

    /// Texts whose first `common` Tokens can be shared.
    fn submit_sharing(
        common: usize,
        tenant: Tenant,
        scheduler: &mut Scheduler,
        lengths: &[usize],
    ) -> Answer {
        let input =
            |&length: &usize| EncoderInput { ids: vec![0; length], segments: vec![], skipped: 0 };
        let mut permit = scheduler.load.permits.take(&tenant).unwrap();
        permit.arrived -= Duration::from_secs(1);
        let (group, answer) =
            TextGroup::new(lengths.iter().map(input).collect(), |_| common, Wanted::Score, permit);
        scheduler.waiting.push(group);
        answer
    }

    /// The rows of each text in the next pass. A long text gives its length, and never ends.
    fn next_pass(scheduler: &mut Scheduler) -> Vec<usize> {
        let lengths = match scheduler.plan() {
            Work::Pass(texts) => {
                let finish = |(group, text): (usize, PlacedText)| {
                    scheduler.running[group].complete(text.index, vec![0.0]);
                    text.slots.positions.len()
                };
                texts.into_iter().map(finish).collect()
            }
            Work::Steps { group, .. } => {
                vec![scheduler.running[group].long.as_ref().unwrap().text.input.ids.len()]
            }
        };
        scheduler.retire();
        lengths
    }

    #[test]
    fn a_common_prefix_is_computed_once_while_there_is_room_for_it() {
        let scheduler = &mut scheduler(64, None);
        let _answer = submit_sharing(40, Tenant::default(), scheduler, &[50, 45, 60, 41]);
        assert_eq!([next_pass(scheduler), next_pass(scheduler)], [vec![50], vec![13, 28, 9]]);

        let _answers = Vec::from_iter(
            (0..40).map(|_| submit_sharing(80, Tenant::default(), scheduler, &[90; 2])),
        );
        let rows: usize = (0..80).flat_map(|_| next_pass(scheduler)).sum();
        assert_eq!(rows, 80 * 90 - SHARED_POSITIONS);
    }

    #[test]
    fn short_texts_and_long_ones_of_other_sizes_get_past_a_long_text() {
        let scheduler = &mut scheduler(64, None);
        scheduler.max_batch = 8;
        let (first, _second) = (submit(scheduler, &[4000]), submit(scheduler, &[3000]));
        assert_eq!([next_pass(scheduler), next_pass(scheduler)], [[4000], [4000]]);
        let _blocked = [3500; 6].map(|length| submit(scheduler, &[length]));
        assert_eq!(next_pass(scheduler), [4000]);
        let _others = [7, 2000, 1000, 500, 250, 125].map(|length| submit(scheduler, &[length]));
        assert_eq!(
            Vec::from_iter((0..8).flat_map(|_| next_pass(scheduler))),
            [4000, 7, 2000, 1000, 500, 250, 125, 4000]
        );
        drop(first);
        scheduler.retire();
        assert_eq!(next_pass(scheduler), [3000]);
        let _tiny = submit(scheduler, &[1; 100]);
        assert!((0..7).any(|_| next_pass(scheduler) == [1]));
    }

    #[test]
    fn requests_share_passes_and_a_large_one_holds_nobody_up() {
        let scheduler = &mut scheduler(64, None);
        let mut large = submit(scheduler, &[30, 31, 32, 33, 34, 99, 35]);
        assert_eq!(next_pass(scheduler), [30, 31, 32]);
        let (mut query, left) = (submit(scheduler, &[7]), submit(scheduler, &[8, 90]));
        assert_eq!(next_pass(scheduler), [33, 7, 8, 34]);
        assert!(query.try_recv().is_ok() && large.try_recv().is_err());
        drop(left);
        scheduler.retire();
        assert_eq!([next_pass(scheduler), next_pass(scheduler)], [[99], [35]]);
        assert!(large.try_recv().is_ok() && scheduler.is_idle());
    }

    #[test]
    fn a_tenant_gets_its_share_beside_one_with_a_full_batch() {
        let scheduler = &mut scheduler(64, None);
        let _flood = Vec::from_iter((0..100).map(|_| submit(scheduler, &[25; 9])));
        (0..5).for_each(|_| _ = next_pass(scheduler));
        let _other = submit_for(Tenant::new("other", 3), scheduler, &[20; 500]);
        assert_eq!(next_pass(scheduler), [20; 5]);
        (0..10).for_each(|_| _ = next_pass(scheduler));
        let lengths = Vec::from_iter((0..50).flat_map(|_| next_pass(scheduler)));
        let served = |length| lengths.iter().filter(|&&one| one == length).sum::<usize>();
        assert!(served(20).abs_diff(3 * served(25)) < 100, "{lengths:?}");
    }

    #[test]
    fn beyond_the_batch_requests_wait_and_time_out() {
        let scheduler = &mut scheduler(1, Some(Duration::ZERO));
        let (_first, mut second) = (submit(scheduler, &[60, 61]), submit(scheduler, &[5]));
        assert_eq!(next_pass(scheduler), [60]);
        assert!(matches!(second.try_recv(), Ok(Err(InferenceError::Overloaded(_)))));
    }
}
