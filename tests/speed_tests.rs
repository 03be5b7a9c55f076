//! What makes it fast must not change the output, except `--precision int8`, which may a little.

mod common;

use common::{assert_mentions, binary, cases, engine, run, tiny};
use vllm_inferencer::{Drafts, Engine, EngineOptions, Kernels, ModelLoader, Precision, Request};

#[test]
fn tokens_and_logprobs_are_identical_with_speculation_on_and_off() {
    let [on, off] = [Drafts::All, Drafts::None]
        .map(|drafts| engine("gpt2", Kernels::Tuned, |options| options.drafts = drafts));
    for prompt in include_str!("../benches/prompts.txt").lines().take(6) {
        let request = Request::new(prompt).max_tokens(48);
        let plain = off.generate(request.clone().logprobs(true)).unwrap();
        let scored = on.generate(request.clone().logprobs(true)).unwrap();
        assert_eq!((&scored.token_ids, &scored.logprobs), (&plain.token_ids, &plain.logprobs));
        // Without logprobs the head is screened too.
        assert_eq!(on.generate(request).unwrap().token_ids, plain.token_ids);
    }
}

#[test]
fn int8_is_close_to_fp32_and_the_same_under_any_load() {
    let start = |drafts, max_batch| {
        let mut options = EngineOptions::default();
        (options.drafts, options.max_batch) = (drafts, max_batch);
        Engine::start(ModelLoader::default().precision(Precision::Int8).load().unwrap(), options)
            .unwrap()
    };
    let (plain, busy) = (start(Drafts::None, 1), start(Drafts::All, 3));
    let cases = &cases("gpt2_greedy.jsonl")[..10];
    let together: Vec<_> =
        cases.iter().map(|case| busy.submit(case.request().logprobs(true)).unwrap()).collect();
    let mut errors = Vec::new();
    for (case, together) in cases.iter().zip(together) {
        let alone = plain.generate(case.request().logprobs(true)).unwrap();
        let together = futures::executor::block_on(together.response()).unwrap();
        assert_eq!((&together.token_ids, &together.logprobs), (&alone.token_ids, &alone.logprobs));
        let agreed =
            alone.token_ids.iter().zip(&case.token_ids).take_while(|(a, b)| a == b).count();
        errors.extend(
            alone
                .logprobs
                .unwrap()
                .iter()
                .zip(&case.logprobs)
                .take(agreed)
                .map(|(a, b)| (a - b).abs()),
        );
    }
    let mean = errors.iter().sum::<f32>() / errors.len() as f32;
    assert!(
        errors.len() > 300 && mean > 0.0 && mean < 0.02,
        "{} Tokens, off by {mean}",
        errors.len()
    );
}

#[test]
fn speed_flags_keep_the_text_and_bad_ones_are_refused() {
    let generate =
        |flags: &[&str]| run(binary(&["--model", &tiny("plain"), "--prompt", "Once"]).args(flags));
    let expected = generate(&[]).ok();
    for flags in [
        &["--no-speculation"][..],
        &["--drafts", "ngram"],
        &["--drafts", "model"],
        &["--precision", "f32"],
    ] {
        assert_eq!(generate(flags).ok(), expected);
    }
    assert_mentions(&generate(&["--precision", "int8"]).stderr, &["int8): 50 Tokens"]);
    generate(&["--precision", "int4"]).fails(2, &["f32 or int8"]);
    generate(&["--precision", "int8", "--kernels", "reference"]).fails(2, &["tuned CPU kernels"]);
    generate(&["--precision", "int8", "--device", "cuda"]).fails(2, &["tuned CPU kernels"]);
}

#[test]
fn nan_is_an_error_in_int8_too() {
    let folder = common::tiny_with_nan();
    run(binary(&["--prompt", "a", "--precision", "int8", "--model"]).arg(folder.path()))
        .fails(1, &["NaN"]);
}
