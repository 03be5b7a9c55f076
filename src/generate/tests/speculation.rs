//! Drafts, and when the draft weights are built.

use super::*;

#[test]
fn a_request_that_arrives_during_a_burst_of_drafts_joins_the_next_pass() {
    let (sender, passes) = mpsc::channel();
    let arrival = Arc::new(Mutex::new(None::<(Inbox, SequenceGroup)>));
    let late = Arc::clone(&arrival);
    let model = testing::with_gate(testing::tiny(fastest()), move |call| {
        if let TableCall::Embed(ids) = call {
            sender.send(ids.len()).unwrap();
            late.lock()
                .unwrap()
                .take()
                .into_iter()
                .for_each(|(inbox, group)| inbox.groups.send(group).unwrap());
        }
        Ok(())
    });
    let mut rig = speculating(model, Drafts::Model);
    let _stream = rig.submit(tokens(1, 3), 100, false);
    rig.core.step();
    let (group, newcomer) =
        rig.prepare(Request::new(tokens(2, 7)).max_tokens(1), 1).into_group().unwrap();
    *arrival.lock().unwrap() = Some((rig.inbox.clone(), group));
    passes.try_iter().count();
    rig.core.step();
    assert_eq!(passes.try_iter().collect::<Vec<_>>(), [1, 2 + 7]);
    assert_eq!(outcome(newcomer).unwrap().tokens_generated, 1);
}

/// Answers a request alone, and counts the exact passes that took.
fn steps_to_answer(rig: &mut Rig, prompt: Vec<u32>, max_tokens: usize) -> (usize, Response) {
    let generation = rig.submit(prompt, max_tokens, false);
    let mut steps = 0;
    while steps == 0 || rig.core.scheduler.running.iter().any(|one| !one.is_finished()) {
        rig.core.step();
        steps += 1;
    }
    (steps, outcome(generation).unwrap())
}

#[test]
fn each_source_of_drafts_saves_passes_and_changes_no_token() {
    let answer = |drafts| {
        let mut rig = speculating(testing::load(crate::DEFAULT_MODEL, fastest()), drafts);
        let (steps, response) = steps_to_answer(&mut rig, vec![7454, 2402, 257, 640], 64);
        (steps, response.token_ids)
    };
    let (steps, expected) = answer(Drafts::None);
    assert_eq!(steps, 64);
    for (drafts, most_steps) in [(Drafts::Ngram, 40), (Drafts::Model, 10), (Drafts::All, 14)] {
        let (steps, tokens) = answer(drafts);
        assert!(steps <= most_steps, "{steps} steps with {drafts:?}");
        assert_eq!(tokens, expected);
    }
}

#[test]
fn four_bit_drafts_save_passes_and_change_no_token() {
    let [(plain_steps, plain), (steps, drafted)] = [Drafts::None, Drafts::Model].map(|drafts| {
        steps_to_answer(&mut speculating(testing::four_bit(fastest()), drafts), tokens(1, 5), 60)
    });
    assert_eq!(drafted.token_ids, plain.token_ids);
    assert!(steps < plain_steps * 3 / 4, "{steps} steps, and {plain_steps} without drafts");
}

#[test]
fn forced_tokens_are_drafts_that_need_no_model() {
    let text = "the cat sat on a mat, and it is in a hat";
    let mut rig = speculating(testing::tiny(fastest()), Drafts::Ngram);
    let generation = rig.send(Request::new("a").structured(StructuredOutput::Regex(text.into())));
    rig.run();
    let response = outcome(generation).unwrap();
    assert_eq!((response.completion.as_str(), response.finish_reason), (text, FinishReason::Stop));
    assert!(rig.count(|progress| matches!(progress, Progress::Drafts { accepted: 5.., .. })) > 0);
    assert_eq!(rig.count(|progress| matches!(progress, Progress::Drafts { proposed, accepted } if proposed != accepted)), 0);
}

#[test]
fn drafts_stop_at_the_contexts_end_and_at_an_end_token() {
    let [mut plain, mut fast] =
        [Drafts::None, Drafts::All].map(|drafts| speculating(testing::tiny(fastest()), drafts));
    for length in 110..128 {
        let [a, b] =
            [&mut plain, &mut fast].map(|rig| rig.answer(tokens(1, length), 128 - length, false));
        assert_eq!(a.token_ids, b.token_ids);
    }
    let whole = plain.answer(tokens(2, 9), 60, false).token_ids;
    for (at, &end) in whole.iter().enumerate().filter(|&(at, end)| !whole[..at].contains(end)) {
        fast.validator.end_tokens = [end].into();
        let cut = fast.answer(tokens(2, 9), 60, false);
        assert_eq!((&cut.token_ids[..], cut.finish_reason), (&whole[..at], FinishReason::Stop));
    }
}

#[test]
fn draft_weights_are_built_after_the_first_token_and_only_for_work_that_repays_them() {
    // (requests, Max Tokens, batch): whether the draft weights get built
    let table =
        [((1, 50, 64), true), ((1, 8, 64), false), ((16, 50, 64), false), ((16, 4, 1), true)];
    for ((requests, max_tokens, max_batch), built) in table {
        let mut rig =
            Rig::new(64, |options| (options.drafts, options.max_batch) = (Drafts::All, max_batch));
        let _generations: Vec<_> =
            (0..requests).map(|seed| rig.submit(tokens(seed, 5), max_tokens, false)).collect();
        rig.core.work();
        assert!(rig.core.scheduler.running[0].is_decoding());
        for _ in 0..12 {
            if !rig.core.scheduler.is_idle() {
                rig.core.work()
            }
        }
        assert_eq!(rig.core.quantizing.is_empty(), built, "{requests} of {max_tokens} Tokens");
    }
}
