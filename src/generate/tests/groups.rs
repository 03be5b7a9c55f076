//! Requests for many sequences.

use super::*;
use crate::generate::scheduler::group::MOST_MEMBERS;

impl Rig {
    /// A request for `choices` continuations of a Prompt of this `length`.
    fn group(&mut self, length: usize, max_tokens: usize, choices: usize) -> Generation {
        self.start(self.prepare(Request::new(tokens(1, length)).max_tokens(max_tokens), choices))
    }
}

#[test]
fn a_group_widens_only_as_far_as_leaves_room_for_others() {
    let members = |blocks, max_batch, length| {
        let mut rig = Rig::new(blocks, |options| options.max_batch = max_batch);
        let _generation = rig.group(length, 15, 100);
        rig.load.permits.taken()
    };
    assert_eq!(members(999, 64, 1), MOST_MEMBERS);
    assert_eq!(members(999, 10, 1), 5, "half of the batch");
    assert_eq!(members(6, 64, 1), 3, "half of the pool");
    assert_eq!(members(999, 64, 100), 4, "Prompt Tokens ahead of a newcomer");
    assert_eq!(members(8, 1, 100), 1, "a group always gets one member");
}

#[test]
fn a_group_widens_again_once_its_prompts_are_prefilled() {
    let mut rig = Rig::new(999, |_| {});
    let _generation = rig.group(100, 28, 100);
    (0..20).for_each(|_| _ = rig.step());
    assert_eq!(rig.load.permits.taken(), MOST_MEMBERS);
}

#[test]
fn every_sequence_ends_once_under_its_index_with_one_permit_and_no_timeout() {
    let mut rig = Rig::new(32, |options| {
        (options.max_batch, options.max_queue, options.queue_timeout) = (1, 0, Some(Duration::ZERO))
    });
    let request = Request::new("").prompts(vec![tokens(1, 3).into(), tokens(2, 5).into()]);
    let generation = rig.start(rig.prepare(request.max_tokens(2), 3));
    rig.run();
    let ended = generation.filter_map(|next| match next.unwrap() {
        (index, Event::Done(response)) => Some((index, response.prompt_tokens)),
        _ => None,
    });
    assert_eq!(Vec::from_iter(ended), [(0, 3), (1, 3), (2, 3), (3, 5), (4, 5), (5, 5)]);
    assert_eq!(rig.count(|progress| matches!(progress, Progress::Started { choice: 2, .. })), 2);
    assert_eq!(rig.load.permits.taken(), 0);
}

#[test]
fn a_failure_or_a_caller_that_leaves_cancels_the_rest_of_a_group() {
    let mut rig = Rig::new(32, |options| {
        (options.max_batch, options.queue_timeout) = (1, Some(Duration::ZERO))
    });
    let (leaving, late) = (rig.group(3, 5, 100), rig.group(3, 5, 100));
    rig.step();
    drop(leaving);
    rig.run();
    assert!(matches!(outcome(late), Err(InferenceError::Overloaded(_))));
    assert_eq!(rig.count(|progress| matches!(progress, Progress::Started { .. })), 1);
    assert_eq!(rig.load.permits.taken(), 0);
}
