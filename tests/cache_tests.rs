//! The KV Cache changes the speed and nothing else.

mod common;

use common::{cases, engine};
use vllm_inferencer::Kernels;

/// `basic_tests` holds the cached path to the same fixtures.
fn uncached_matches_transformers(wanted: impl Fn(usize) -> bool) {
    for kernels in [Kernels::Tuned, Kernels::Reference] {
        let engine = engine("gpt2", kernels, |options| options.kv_cache = false);
        let cases = ["gpt2_greedy.jsonl", "gpt2_edges.jsonl"].into_iter().flat_map(cases);
        cases
            .enumerate()
            .filter(|(at, _)| wanted(*at))
            .for_each(|(_, case)| case.check(&engine, true));
    }
}

#[test]
fn without_the_cache_both_kernels_match_transformers() {
    uncached_matches_transformers(|at| at < 2);
}

#[test]
#[ignore = "SKIPPED: it takes 10 minutes. Run it with --ignored"]
fn without_the_cache_both_kernels_match_transformers_on_every_fixture() {
    uncached_matches_transformers(|_| true);
}

#[test]
fn with_and_without_the_cache_ten_prompts_give_the_same_bits() {
    let [cached, uncached] =
        [true, false].map(|on| engine("gpt2", Kernels::Tuned, |options| options.kv_cache = on));
    for case in &cases("gpt2_greedy.jsonl")[..10] {
        let request = case.request().max_tokens(16).logprobs(true);
        let [a, b] = [&cached, &uncached].map(|engine| engine.generate(request.clone()).unwrap());
        assert_eq!((a.text, a.logprobs), (b.text, b.logprobs));
    }
}

#[test]
fn a_request_sees_nothing_of_the_one_before() {
    let engine = engine(&common::tiny("plain"), Kernels::Tuned, |_| {});
    let cases = cases("tiny/plain.jsonl");
    for case in cases.iter().chain(cases.iter().rev()) {
        drop(engine.prepare(case.request(), 1).unwrap().start().unwrap());
        case.check(&engine, true);
    }
}
