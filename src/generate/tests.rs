//! The core, stepped by hand on the tiny checkpoint.

use std::sync::Mutex;
use std::time::Duration;

use futures::FutureExt;
use futures::executor::block_on;
use proptest::prelude::*;

use super::*;

mod fairness;

use crate::model::testing::{self, Spy, TableCall, tokens};
use crate::ops::testing::fastest;

struct Rig {
    core: EngineCore,
    pool: BlockPool,
    validator: Validator,
    load: Arc<Load>,
    jobs: mpsc::Sender<Job>,
    progress: Arc<Mutex<Vec<Progress>>>,
    /// Whose the next requests are.
    tenant: Tenant,
}

impl Rig {
    fn new(blocks: usize, set: impl FnOnce(&mut EngineOptions)) -> Self {
        Self::of(testing::tiny(fastest()), blocks, set)
    }

    fn of(mut model: Model, blocks: usize, set: impl FnOnce(&mut EngineOptions)) -> Self {
        model.end_tokens.clear();
        let mut options = EngineOptions { drafts: Drafts::None, ..Default::default() };
        set(&mut options);
        let pool = BlockPool::new(blocks);
        let validator = Validator::new(&model, &options, blocks * BLOCK_SIZE);
        let load = Load::new(&options, blocks);
        let (jobs, inbox) = mpsc::channel();
        let core = EngineCore::new(model, pool.clone(), 0, inbox, &options, load.clone()).unwrap();
        Self {
            core,
            load,
            pool,
            validator,
            jobs,
            progress: Arc::default(),
            tenant: Tenant::default(),
        }
    }

    fn submit(&mut self, prompt_ids: Vec<u32>, max_tokens: usize, logprobs: bool) -> Generation {
        self.send(Request::new(prompt_ids).max_tokens(max_tokens).logprobs(logprobs))
    }

    fn job(&self, request: Request) -> (Job, Generation) {
        let mut checked = self
            .validator
            .check(vec![request.prompt], request.params, &self.tenant)
            .unwrap()
            .remove(0);
        let seen = Arc::clone(&self.progress);
        checked.observer = Some(Arc::new(move |progress| seen.lock().unwrap().push(progress)));
        Job::new(
            checked,
            (self.load.places.take(&self.tenant).unwrap().into(), self.load.reserve(0)),
        )
        .unwrap()
    }

    fn send(&mut self, request: Request) -> Generation {
        let (job, generation) = self.job(request);
        self.core.scheduler.enqueue(job);
        generation
    }

    fn count(&self, kind: impl Fn(&Progress) -> bool) -> usize {
        self.progress.lock().unwrap().iter().filter(|progress| kind(progress)).count()
    }

    fn run(&mut self) {
        for _ in 0..10_000 {
            self.core.step();
        }
        assert!(self.core.scheduler.is_idle(), "the scheduler is stuck");
    }

    fn answer(&mut self, prompt_ids: Vec<u32>, max_tokens: usize, logprobs: bool) -> Response {
        let generation = self.submit(prompt_ids, max_tokens, logprobs);
        self.run();
        outcome(generation).unwrap()
    }

    /// Runs a step, and returns the Tokens that each running sequence had in it.
    fn step(&mut self) -> Vec<usize> {
        let scheduled = self.core.scheduler.plan();
        self.core.execute(&scheduled);
        scheduled.iter().map(|one| one.tokens).collect()
    }
}

fn outcome(generation: Generation) -> Result<Response> {
    futures::executor::block_on(generation.response())
}

#[derive(Clone, Debug)]
struct Arrival {
    /// Steps since the previous arrival.
    delay: usize,
    request: Request,
    /// The step, counted from its arrival, at which its caller leaves.
    cancel: Option<usize>,
}

fn form() -> StructuredOutput {
    let fields = serde_json::json!({"is it": {"type": "boolean"}, "the": {"type": "string", "maxLength": 4}});
    StructuredOutput::JsonSchema(
        serde_json::json!({"properties": fields, "required": ["is it", "the"], "additionalProperties": false, "type": "object"}),
    )
}

fn arrival() -> impl Strategy<Value = Arrival> {
    // A stem that others share, then a tail that few do.
    let prompt = (0..3_u64, 0..70_usize, 10..14_u64, 1..20_usize).prop_map(
        |(stem, stem_length, tail, tail_length)| {
            [tokens(stem, stem_length), tokens(tail, tail_length)].concat()
        },
    );
    let cancel = proptest::option::weighted(0.25, 0..12_usize);
    let scores = proptest::option::weighted(0.3, 0..4_usize);
    let params = (1..39_usize, 0..10, any::<u64>(), any::<[bool; 2]>(), scores);
    (0..6_usize, prompt, params, cancel).prop_map(
        |(delay, prompt, (max_tokens, sampling, seed, [logprobs, echo], scores), cancel)| {
            // A form cannot follow part of a character.
            let prompt = [prompt, vec![70; usize::from((3..7).contains(&sampling))]].concat();
            let request = Request::new(prompt)
                .max_tokens(max_tokens)
                .logprobs(logprobs)
                .seed(seed)
                .echo(echo);
            let mut request = match sampling {
                0 => request.temperature(1.0).stop(["e ", "th"]),
                1 => request.temperature(0.7).top_k(40).top_p(0.9).presence_penalty(0.5),
                2 => request.repetition_penalty(1.3),
                3 => request.structured(form()),
                4 => request.structured(form()).temperature(1.5).min_p(0.01),
                5 => {
                    request.structured(StructuredOutput::Regex("(the cat, ){2}[a-z ]{3,9}".into()))
                }
                6 => request.structured(StructuredOutput::Choice(
                    ["the cat", "the cat sat on it", "the hat", "is not", "is"]
                        .map(String::from)
                        .into(),
                )),
                _ => request,
            };
            request.params.scores = scores;
            Arrival { delay, request, cancel }
        },
    )
}

/// All that an ended Generation said, without what depends on the load. Equal floats print the same.
fn transcript(generation: Generation) -> Vec<String> {
    let steady = |event: Result<Event>| match event.unwrap() {
        Event::Done(response) => Event::Done(Response { time_ms: 0, cached_tokens: 0, ..response }),
        event => event,
    };
    generation.map(|event| format!("{:?}", steady(event))).collect()
}

#[test]
fn under_any_load_each_request_gets_its_solo_bits_and_every_block_comes_back() {
    let arrivals = proptest::collection::vec(arrival(), 1..14);
    let setups =
        (8..16_usize, 1..8_usize, proptest::bool::weighted(0.8), proptest::bool::weighted(0.9));
    let sources = proptest::sample::select(
        &[Drafts::All, Drafts::All, Drafts::Model, Drafts::Ngram, Drafts::None][..],
    );
    let preemptions = std::cell::Cell::new(0);
    proptest!(crate::ops::testing::seeded(150), |(arrivals in arrivals, (blocks, max_batch, prefix_cache, kv_cache) in setups, drafts in sources, tenants in 1..4_usize, early in 0..14, variant in proptest::sample::select(&["plain", "qwen3"][..]))| {
        let (model, spy) = Spy::on(testing::variant(variant, fastest()));
        let mut rig = Rig::of(model, blocks, |options| {
            (options.max_batch, options.prefix_cache, options.kv_cache) = (max_batch, prefix_cache, kv_cache);
            options.drafts = drafts;
        });
        (0..early).for_each(|_| rig.core.work());
        let (mut step, mut live) = (0, Vec::<(&Arrival, usize, Generation)>::new());
        let mut coming = arrivals.iter().peekable();
        let mut last = 0;
        while coming.peek().is_some() || !rig.core.scheduler.is_idle() {
            while let Some(arrival) = coming.next_if(|next| step >= last + next.delay) {
                rig.tenant = [("a", 1), ("b", 1), ("c", 4)].map(|(name, weight)| Tenant::new(name, weight))[arrival.delay % tenants].clone();
                let generation = rig.send(arrival.request.clone());
                live.push((arrival, step, generation));
                last = step;
            }
            rig.core.work();
            step += 1;
            live.retain(|(arrival, since, _)| arrival.cancel.is_none_or(|after| step < since + after));
            prop_assert!(step < 10_000 && rig.core.scheduler.running.len() <= max_batch);
        }

        let seen = spy.hidden_states();
        for (arrival, _, generation) in live {
            let (model, solo_spy) = Spy::on(testing::variant(variant, fastest()));
            let mut alone = Rig::of(model, 8, |_| {});
            let solo = alone.send(arrival.request.clone());
            alone.run();
            prop_assert_eq!(transcript(generation), transcript(solo));
            prop_assert!(solo_spy.hidden_states().is_subset(&seen), "some hidden states differ from the solo run's");
        }

        rig.core.scheduler.evict_all();
        prop_assert_eq!(rig.pool.free(), blocks);
        preemptions.set(preemptions.get() + rig.count(is_preemption));
    });
    assert!(preemptions.get() > 20, "{preemptions:?}");
}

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

fn is_preemption(progress: &Progress) -> bool {
    matches!(progress, Progress::Preempted {})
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
    let mut taken = super::scheduler::blocks::KvCache::default();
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
fn a_request_that_arrives_during_a_burst_of_drafts_joins_the_next_pass() {
    let (sender, passes) = mpsc::channel();
    let arrival = Arc::new(Mutex::new(None::<(mpsc::Sender<Job>, Job)>));
    let late = Arc::clone(&arrival);
    let model = testing::with_gate(testing::tiny(fastest()), move |call| {
        if let TableCall::Embed(ids) = call {
            sender.send(ids.len()).unwrap();
            late.lock().unwrap().take().into_iter().for_each(|(jobs, job)| jobs.send(job).unwrap());
        }
        Ok(())
    });
    let mut rig = speculating(model, Drafts::Model);
    let _stream = rig.submit(tokens(1, 3), 100, false);
    rig.core.step();
    let (job, newcomer) = rig.job(Request::new(tokens(2, 7)).max_tokens(1));
    *arrival.lock().unwrap() = Some((rig.jobs.clone(), job));
    passes.try_iter().count();
    rig.core.step();
    assert_eq!(passes.try_iter().collect::<Vec<_>>(), [1, 2 + 7]);
    assert_eq!(outcome(newcomer).unwrap().tokens_generated, 1);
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

/// A rig with its copies built.
fn speculating(model: Model, drafts: Drafts) -> Rig {
    let mut rig = Rig::of(model, 64, |options| options.drafts = drafts);
    while !rig.core.copies.is_empty() {
        rig.core.work();
    }
    rig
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
fn others_go_on_while_a_grammar_thinks_and_no_clock_fails_it() {
    let mut rig = Rig::new(32, |_| {});
    let (job, slow) =
        rig.job(Request::new("a").structured(StructuredOutput::Regex("[ab]{3}".into())));
    let gate = job.block_grammar_threads();
    rig.core.scheduler.enqueue(job);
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
    let mut checked =
        rig.validator.check(vec![request.prompt], request.params, &rig.tenant).unwrap().remove(0);
    checked.allowance = Some(allowance.clone());
    let (job, generation) =
        Job::new(checked, (rig.load.places.take(&rig.tenant).unwrap().into(), rig.load.reserve(0)))
            .unwrap();
    rig.core.scheduler.enqueue(job);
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
fn copies_are_built_after_the_first_token_and_only_for_work_that_repays_them() {
    // (requests, Max Tokens, batch): whether the drafts' copies get built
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
        assert_eq!(rig.core.copies.is_empty(), built, "{requests} of {max_tokens} Tokens");
    }
}

/// An Engine whose first pass waits for the returned sender, and panics if that is dropped.
fn held_engine(options: EngineOptions) -> (Engine, mpsc::Sender<()>) {
    let (release, held) = mpsc::channel();
    let held = Mutex::new(Some(held));
    let gate = move |_| {
        held.lock().unwrap().take().into_iter().for_each(|held| held.recv().unwrap());
        Ok(())
    };
    (Engine::start(testing::with_gate(testing::tiny(fastest()), gate), options).unwrap(), release)
}

#[test]
fn beyond_the_batch_and_the_queue_a_request_is_refused_at_once() {
    let (engine, release) =
        held_engine(EngineOptions { max_batch: 2, max_queue: 1, ..Default::default() });
    let accepted = [(); 3].map(|()| engine.submit(Request::new("a")).unwrap());
    assert!(matches!(engine.submit(Request::new("a")), Err(InferenceError::Overloaded(_))));
    release.send(()).unwrap();
    accepted.into_iter().for_each(|generation| _ = block_on(generation.response()).unwrap());
    // A place is free by the time that its answer arrives.
    for _ in 0..100 {
        let round = [(); 3].map(|()| engine.submit(Request::new("a").max_tokens(1)).unwrap());
        round.into_iter().for_each(|generation| _ = block_on(generation.response()).unwrap());
    }
}

#[test]
fn if_the_engine_thread_dies_every_caller_hears_of_it() {
    let (engine, release) = held_engine(EngineOptions { max_batch: 1, ..Default::default() });
    let accepted = [(); 3].map(|()| engine.submit(Request::new("a")).unwrap());
    assert!(engine.failure().now_or_never().is_none());
    drop(release);
    assert_eq!(block_on(engine.failure()), stopped());
    accepted
        .into_iter()
        .for_each(|generation| assert_eq!(block_on(generation.response()), Err(stopped())));
    assert_eq!(engine.generate(Request::new("a")), Err(stopped()));
}
