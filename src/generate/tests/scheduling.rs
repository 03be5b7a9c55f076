//! What each pass holds: order, chunks, preemption, the prefix cache and pauses.

use super::*;

#[test]
fn a_long_prompt_goes_in_chunks_beside_the_streams_and_a_short_one_gets_past() {
    let mut rig = Rig::new(32, |_| {});
    let _stream = rig.submit(tokens(1, 3), 100, false);
    assert_eq!(rig.step(), [3]);
    let _long = rig.submit(tokens(2, 110), 5, false);
    let _short = rig.submit(tokens(3, 5), 5, false);
    assert_eq!([(); 4].map(|()| rig.step()), [[1, 43, 5], [1, 48, 1], [1, 19, 1], [1, 1, 1]]);
}

#[test]
fn requests_start_in_order_even_if_a_later_one_would_fit() {
    let mut rig = Rig::new(5, |_| {});
    let _generations = [(20, 2), (40, 2), (5, 2)]
        .map(|(length, new)| rig.submit(tokens(length, length as usize), new, false));
    assert_eq!([(); 4].map(|()| rig.step()), [&[20][..], &[1], &[40, 5], &[1, 1]]);
}

#[test]
fn the_newest_is_preempted_and_is_neither_billed_twice_nor_timed_out() {
    for prefix_cache in [true, false] {
        let mut rig = Rig::new(8, |options| {
            (options.prefix_cache, options.queue_timeout) = (prefix_cache, Some(Duration::ZERO))
        });
        let all = [1, 2].map(|seed| rig.submit(tokens(seed, 10), 110, false));
        let steps: Vec<_> = (0..112).map(|_| rig.step()).collect();
        // Each has 4 blocks until its 65th Token. The second then comes back in one chunk.
        assert!(steps[1..55].iter().all(|step| step == &[1, 1]));
        assert!(steps[55..110].iter().all(|step| step == &[1]));
        assert_eq!(steps[110..], [[65], [1]]);
        rig.run();
        assert_eq!(all.map(|one| outcome(one).unwrap().tokens_generated), [110; 2]);
        assert_eq!(rig.count(is_preemption), 1);
        assert_eq!(rig.count(|progress| matches!(progress, Progress::Started { .. })), 2);
        assert_eq!(rig.count(|progress| matches!(progress, Progress::Token { .. })), 220);
    }
}

#[test]
fn a_prompt_that_is_preempted_while_it_is_scored_is_scored_once() {
    let scoring = || Request::new(tokens(2, 110)).echo(true).scores(2).up_to(0);
    let mut rig = Rig::new(9, |_| {});
    let _stream = rig.submit(tokens(1, 15), 60, false);
    rig.step();
    let scored = rig.send(scoring());
    assert_eq!(rig.step(), [1, 48]);
    // The stream needs its second block, and there is none.
    let mut taken = scheduler::blocks::KvCache::default();
    assert!(rig.pool.grow(&mut taken, 1));
    assert_eq!((rig.step(), rig.count(is_preemption)), (vec![1], 1));
    drop(taken);
    rig.run();
    let mut cold = Rig::new(9, |_| {});
    let alone = cold.send(scoring());
    cold.run();
    assert_eq!(transcript(scored), transcript(alone));
}

#[test]
fn a_second_ending_reuses_the_scores_of_its_context_even_if_both_come_at_once() {
    let scoring = |ending, alternatives| {
        let prompt = [tokens(1, 100), tokens(ending, 5)].concat();
        Request::new(prompt).echo(true).scores(alternatives).up_to(0)
    };
    let mut rig = Rig::new(32, |_| {});
    let asked = [(2, 2), (3, 1), (4, 3)];
    let together = asked.map(|(ending, alternatives)| rig.send(scoring(ending, alternatives)));
    // The last of the 6 shared blocks is computed again, for the score of the Token after it. More
    // alternatives than are known need it all.
    assert_eq!([(); 2].map(|()| rig.step()), [&[105][..], &[25, 105]]);
    for ((ending, alternatives), generation) in asked.into_iter().zip(together) {
        let mut cold = Rig::new(32, |_| {});
        let alone = cold.send(scoring(ending, alternatives));
        cold.run();
        assert_eq!(transcript(generation), transcript(alone));
    }
}

#[test]
fn old_prefixes_never_make_it_touch_the_pools_reserve_but_a_long_sequence_does() {
    let mut rig = Rig::new(32, |_| {});
    let (options, profile) = (EngineOptions::default(), rig.core.model.profile());
    rig.core.scheduler = Scheduler::new(rig.pool.clone(), 28, &options, profile, rig.load.clone());
    (0..9).for_each(|seed| _ = rig.answer(tokens(seed, 40), 1, false));
    assert_eq!(rig.pool.untouched(), 28);
    rig.answer(tokens(9, 120), 1, false);
    assert_eq!(rig.pool.untouched(), 24);
    assert_eq!(rig.answer(tokens(9, 120), 1, false).cached_tokens, 112);
}

#[test]
fn a_batch_of_one_is_strictly_sequential() {
    let mut rig = Rig::new(32, |options| options.max_batch = 1);
    let _generations = [3, 4, 5].map(|length| rig.submit(tokens(1, length), 2, false));
    assert_eq!([(); 6].map(|()| rig.step()), [[3], [1], [4], [1], [5], [1]]);
}

#[test]
fn a_caller_that_leaves_frees_its_place_in_the_next_step() {
    let mut rig = Rig::new(32, |options| (options.max_batch, options.prefix_cache) = (2, false));
    let decoding = rig.submit(tokens(1, 3), 100, false);
    rig.step();
    let [prefilling, queued, _last] =
        [110, 7, 9].map(|length| rig.submit(tokens(2, length), 5, false));
    assert_eq!(rig.step(), [1, 48]);
    drop((decoding, prefilling, queued));
    assert_eq!(rig.step(), [9]);
    assert_eq!(rig.pool.free(), 31);
}

#[test]
fn a_prefix_hit_stops_before_the_last_token_and_covers_generated_blocks() {
    let mut rig = Rig::new(32, |_| {});
    let first = rig.answer(tokens(1, 32), 20, false);
    assert_eq!(first.cached_tokens, 0);
    assert_eq!(rig.answer(tokens(1, 32), 1, false).cached_tokens, 16);
    assert_eq!(rig.answer([tokens(1, 32), first.token_ids].concat(), 1, false).cached_tokens, 48);
}

#[test]
fn only_waiting_requests_time_out() {
    let mut rig = Rig::new(32, |options| {
        (options.max_batch, options.queue_timeout) = (1, Some(Duration::ZERO))
    });
    let [running, waiting] = [1, 2].map(|seed| rig.submit(tokens(seed, 5), 5, false));
    rig.run();
    assert_eq!(outcome(running).unwrap().tokens_generated, 5);
    assert!(matches!(outcome(waiting), Err(InferenceError::Overloaded(_))));
}

#[test]
fn a_pass_that_fails_costs_only_the_request_at_fault() {
    let refuse = |call| match call {
        TableCall::Embed(tokens) if tokens.contains(&319) => Err(stopped()),
        _ => Ok(()),
    };
    let mut rig = Rig::of(testing::with_gate(testing::tiny(fastest()), refuse), 32, |_| {});
    let [before, bad, after] =
        [tokens(1, 9), vec![319], tokens(1, 9)].map(|ids| rig.submit(ids, 1, false));
    rig.run();
    assert!(outcome(bad).is_err());
    assert_eq!(outcome(before).unwrap().token_ids, outcome(after).unwrap().token_ids);
}

#[test]
fn without_kv_caches_long_requests_do_not_keep_new_ones_out() {
    let mut rig = Rig::new(32, |options| options.kv_cache = false);
    let _long = [1, 2].map(|seed| rig.submit(tokens(seed, 70), 50, false));
    assert_eq!(rig.step(), [70, 70]);
    let _new = rig.submit(tokens(3, 4), 1, false);
    assert_eq!(rig.step(), [71, 71, 4]);
}

#[test]
fn others_go_on_while_a_grammar_thinks_and_no_clock_fails_it() {
    let mut rig = Rig::new(32, |_| {});
    let request = Request::new("a").structured(StructuredOutput::Regex("[ab]{3}".into()));
    let (group, slow) = rig.prepare(request, 1).into_group().unwrap();
    let gate = group.block_grammar_threads();
    rig.core.scheduler.enqueue(group);
    let plain = rig.submit(tokens(1, 3), 5, false);
    assert_eq!([(); 5].map(|()| rig.step()), [&[1, 3][..], &[1], &[1], &[1], &[1]]);
    assert_eq!(outcome(plain).unwrap().tokens_generated, 5);
    // However long a step takes, the answer is the same.
    (0..120).for_each(|_| rig.core.step());
    drop(gate);
    rig.run();
    assert_eq!(outcome(slow).unwrap().completion.len(), 3);
}

#[test]
fn an_allowance_pauses_a_sequence_and_ends_it_once_closed() {
    let mut rig = speculating(testing::tiny(fastest()), Drafts::All);
    let expected = rig.answer(tokens(1, 3), 9, false).token_ids;
    let (allowance, request) = (Allowance::default(), Request::new(tokens(1, 3)).ceiling(None));
    let generation = rig.start(rig.prepare(request, 1).drawing_on(&allowance));
    for (granted, length) in [(4, 7), (5, 12)] {
        allowance.grant(granted);
        (0..20).for_each(|_| rig.core.step());
        assert_eq!(rig.core.scheduler.running[0].tokens.len(), length);
        assert!(allowance.exhausted().now_or_never().is_some());
    }
    allowance.close();
    rig.run();
    let response = outcome(generation).unwrap();
    assert_eq!((response.token_ids, response.finish_reason), (expected, FinishReason::Length));
}
