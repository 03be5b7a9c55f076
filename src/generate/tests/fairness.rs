//! Tenants beside each other.

use super::*;

impl Rig {
    fn of_tenant(&mut self, name: &str, weight: u16) -> &mut Self {
        self.tenant = Tenant::new(name, weight);
        self
    }

    fn flood(&mut self, count: u64, length: usize, max_tokens: usize) -> Vec<Generation> {
        (0..count).map(|seed| self.submit(tokens(seed, length), max_tokens, false)).collect()
    }

    /// How many passes a short request takes.
    fn passes_for_a_short_one(&mut self) -> usize {
        let mut short = std::pin::pin!(self.submit(tokens(999, 20), 3, false).response());
        let mut is_done = || {
            self.step();
            short.as_mut().now_or_never().map(Result::unwrap).is_some()
        };
        (1..10_000).find(|_| is_done()).unwrap()
    }
}

#[test]
fn a_newcomer_starts_at_once_whatever_another_tenant_has_filled() {
    // The batch, the pool, the prefill budget, and the pool with one sequence.
    for (blocks, max_batch, count, length) in
        [(64, 4, 30, 5), (16, 64, 30, 50), (999, 64, 30, 70), (8, 64, 1, 100)]
    {
        let mut rig = Rig::new(blocks, |options| options.max_batch = max_batch);
        let flood = rig.of_tenant("a", 1).flood(count, length, 25);
        (0..3).for_each(|_| _ = rig.step());
        assert_eq!(rig.of_tenant("b", 1).passes_for_a_short_one(), 3, "{blocks} blocks");
        rig.run();
        assert!(flood.into_iter().all(|one| outcome(one).unwrap().tokens_generated == 25));
    }
}

#[test]
fn of_two_that_are_owed_alike_the_one_that_holds_nothing_goes_first() {
    let mut rig = Rig::new(12, |_| {});
    let _first = rig.of_tenant("a", 1000).submit(tokens(1, 70), 50, false);
    rig.step();
    let _others = rig.of_tenant("c", 1).flood(9, 60, 60);
    (0..4).for_each(|_| _ = rig.step());
    // The third is far ahead, so the first is owed all that a newcomer is.
    rig.core.scheduler.charge(&rig.tenant, 999);
    let _too_long = rig.of_tenant("a", 1).submit(tokens(2, 120), 1, false);
    assert_eq!(rig.of_tenant("b", 1).passes_for_a_short_one(), 3);
}

#[test]
fn without_tenants_a_short_prompt_passes_those_that_wait_for_a_long_one_unless_the_batch_is_one() {
    for (max_batch, passes) in [(64, 3..4), (1, 100..999)] {
        let mut rig = Rig::new(999, |options| options.max_batch = max_batch);
        let _stream = rig.submit(tokens(99, 3), 100, false);
        rig.step();
        let _long = rig.flood(9, 120, 1);
        let taken = rig.passes_for_a_short_one();
        assert!(passes.contains(&taken), "{taken}");
    }
}

#[test]
fn tenants_that_both_want_more_are_served_by_their_weights() {
    for (max_batch, length, max_tokens) in [(1, 10, 10), (10, 5, 40), (64, 100, 1)] {
        let mut rig = Rig::new(999, |options| {
            (options.max_batch, options.max_queue, options.prefix_cache) = (max_batch, 999, false)
        });
        let [low, high] = [("low", 1), ("high", 4)]
            .map(|(name, weight)| rig.of_tenant(name, weight).flood(120, length, max_tokens));
        while rig.load.permits.taken() > 140 {
            rig.step();
        }
        let done = |all: Vec<Generation>| {
            all.into_iter().filter_map(|one| one.response().now_or_never()).count()
        };
        let (low, high) = (done(low), done(high));
        assert!((17..=24).contains(&low), "{low} and {high} in a batch of {max_batch}");
    }
}

#[test]
fn many_streams_take_turns_beside_a_tenant_that_has_had_less() {
    let mut rig = Rig::new(999, |_| {});
    let _flood = rig.of_tenant("a", 1).flood(60, 2, 100);
    assert_eq!([rig.step().len(), rig.step().len()], [60; 2]);
    let _other = rig.of_tenant("b", 1).submit(tokens(1, 2), 100, false);
    assert_eq!([rig.step().len(), rig.step().len()], [32 + 1; 2]);
    assert!(rig.core.scheduler.running[..60].iter().all(|one| one.tokens.len() > 4));
}

#[test]
fn a_sequence_that_keeps_making_way_still_ends_even_without_a_prefix_cache() {
    let mut rig = Rig::new(8, |options| options.prefix_cache = false);
    let large = rig.of_tenant("a", 1).submit(tokens(1, 100), 28, false);
    rig.step();
    rig.of_tenant("b", 100);
    (0..2000).take_while(|_| rig.passes_for_a_short_one() == 3).count();
    assert_eq!(rig.count(is_preemption), 1);
    assert_eq!(outcome(large).unwrap().tokens_generated, 28);
}

#[test]
fn when_the_pool_runs_out_the_tenant_that_holds_the_most_gives_way() {
    let mut rig = Rig::new(10, |options| options.prefix_cache = false);
    let _flood = rig.of_tenant("a", 1).flood(3, 10, 100);
    rig.step();
    let _newest = rig.of_tenant("b", 1).submit(tokens(9, 10), 100, false);
    while rig.count(is_preemption) == 0 {
        rig.step();
    }
    let tenants = rig.core.scheduler.running.iter().map(|one| one.tenant().name());
    assert_eq!(Vec::from_iter(tenants), ["a", "a", "b"]);
}

#[test]
fn a_full_queue_fails_the_flooders_newest_and_the_newcomer_goes_next() {
    let mut rig = Rig::new(99, |options| (options.max_batch, options.max_queue) = (1, 3));
    let mut flood = rig.of_tenant("a", 1).flood(4, 5, 2);
    rig.step();
    assert_eq!(rig.of_tenant("b", 1).passes_for_a_short_one(), 1 + 3);
    assert!(matches!(outcome(flood.pop().unwrap()), Err(InferenceError::Overloaded(_))));
    rig.run();
    assert!(flood.into_iter().all(|one| outcome(one).is_ok()));
}

#[test]
fn tenants_share_no_prefixes() {
    let mut rig = Rig::new(32, |_| {});
    let cached = ["a", "b", "a"]
        .map(|name| rig.of_tenant(name, 1).answer(tokens(1, 40), 1, false).cached_tokens);
    assert_eq!(cached, [0, 0, 32]);
}
