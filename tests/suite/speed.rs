//! What makes it fast must not change the output, except `--precision int8`, which may a little.

use std::sync::Arc;
use std::sync::atomic::AtomicUsize;
use std::sync::atomic::Ordering::Relaxed;

use serde_json::json;
use vllm_inferencer::{
    Drafts, Engine, EngineOptions, Event, Kernels, ModelLoader, Precision, Progress, Request,
    Response,
};

use crate::common::server::Server;
use crate::common::{assert_mentions, binary, cases, engine, run, tiny};

/// The answer, and how many of its Tokens were drafts.
fn generate(engine: &Engine, request: Request) -> (Response, usize) {
    let drafts = Arc::new(AtomicUsize::new(0));
    let count = Arc::clone(&drafts);
    let observed = engine.prepare(request, 1).unwrap().on_progress(move |progress| {
        if let Progress::Drafts { accepted, .. } = progress {
            count.fetch_add(accepted, Relaxed);
        }
    });
    let mut batch = observed.start().unwrap();
    loop {
        if let (_, Event::Done(response)) =
            futures::executor::block_on(batch.next_event()).unwrap().unwrap()
        {
            return (response, drafts.load(Relaxed));
        }
    }
}

#[test]
fn tokens_and_logprobs_are_identical_with_speculation_on_and_off() {
    let [on, off] = [Drafts::All, Drafts::None]
        .map(|drafts| engine("gpt2", Kernels::Tuned, |options| options.drafts = drafts));
    for prompt in include_str!("../../benches/prompts.txt").lines().take(4) {
        let request = Request::new(prompt).max_tokens(48);
        let (plain, drafts) = generate(&off, request.clone().logprobs(true));
        assert_eq!(drafts, 0);
        let (scored, drafts) = generate(&on, request.clone().logprobs(true));
        assert_eq!((&scored.token_ids, &scored.logprobs), (&plain.token_ids, &plain.logprobs));
        assert!(drafts > 24, "only {drafts} drafts");
        // Without logprobs the head is screened too.
        let (screened, drafts) = generate(&on, request);
        assert_eq!(screened.token_ids, plain.token_ids);
        assert!(drafts > 24, "only {drafts} drafts");
    }
}

#[test]
fn each_flag_for_drafts_has_its_effect_and_keeps_the_text() {
    let answer = |flags: &[&str]| {
        let server = Server::gpt2(flags);
        let text = server.generate(&json!({"prompt": "Once upon a time"})).ok()["text"].clone();
        (text, server.metric("draft_tokens_accepted_total") as usize)
    };
    let (expected, 0) = answer(&["--no-speculation"]) else { panic!("it speculated") };
    for (source, range) in [("none", 0..1), ("ngram", 5..35), ("model", 38..50)] {
        let (text, drafts) = answer(&["--drafts", source]);
        assert!(text == expected && range.contains(&drafts), "{drafts} from {source}: {text}");
    }
}

#[test]
fn drafts_that_cannot_be_had_are_not_dropped_in_silence() {
    let stderr = |flags: &str| {
        let flags: Vec<_> = flags.split(' ').collect();
        run(binary(&["--model", &tiny("plain"), "--prompt", "Once"]).args(flags)).stderr
    };
    for (flags, warning) in [
        ("--drafts all --kernels reference", "--drafts all runs as --drafts none"),
        ("--drafts ngram --no-kv-cache", "--drafts ngram runs as --drafts none"),
        ("--drafts all --precision int8", "--drafts all runs as --drafts ngram"),
    ] {
        assert_mentions(&stderr(flags), &[warning]);
    }
    for flags in ["--drafts model --device cpu", "--kernels reference", "--drafts none"] {
        assert!(!stderr(flags).contains("WARN"), "{flags}");
    }
}

#[test]
fn int8_is_close_to_fp32_and_the_same_under_any_load() {
    let start = |drafts, max_batch| {
        let mut options = EngineOptions::default();
        (options.drafts, options.max_batch) = (drafts, max_batch);
        Engine::start(ModelLoader::new("gpt2").precision(Precision::Int8).load().unwrap(), options)
            .unwrap()
    };
    let (plain, busy) = (start(Drafts::None, 1), start(Drafts::All, 3));
    let cases = &cases("gpt2_greedy.jsonl")[..10];
    let together: Vec<_> = cases
        .iter()
        .map(|case| busy.prepare(case.request().logprobs(true), 1).unwrap().start().unwrap())
        .collect();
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
fn the_precision_is_named_and_a_bad_one_is_refused() {
    let generate =
        |flags: &[&str]| run(binary(&["--model", &tiny("plain"), "--prompt", "Once"]).args(flags));
    assert_eq!(generate(&["--precision", "f32"]).ok(), generate(&[]).ok());
    assert_mentions(&generate(&["--precision", "int8"]).stderr, &["int8): 50 Tokens"]);
    generate(&["--precision", "int4"]).fails(2, &["f32 or int8"]);
    generate(&["--precision", "int8", "--kernels", "reference"]).fails(2, &["tuned CPU kernels"]);
    generate(&["--precision", "int8", "--device", "cuda"]).fails(2, &["tuned CPU kernels"]);
}

#[test]
fn nan_is_an_error_in_int8_too() {
    let folder = crate::common::tiny_with_nan();
    run(binary(&["--prompt", "a", "--precision", "int8", "--model"]).arg(folder.path()))
        .fails(1, &["NaN"]);
}

#[test]
fn every_source_of_drafts_parses_from_its_name() {
    for drafts in [Drafts::All, Drafts::Model, Drafts::Ngram, Drafts::None] {
        assert_eq!(drafts.to_string().parse(), Ok(drafts));
    }
}

/// An intrinsic that is not inlined into its kernel gives the same bits, 30 times as slowly.
#[test]
#[cfg(target_arch = "x86_64")]
fn no_kernel_calls_its_multiply_add_as_a_function() {
    use std::arch::x86_64::*;

    let read = |path: &std::path::Path| {
        String::from_utf8_lossy(&std::fs::read(path).unwrap()).into_owned()
    };
    // A mangled name follows its length. The v0 scheme adds an underscore before a leading one.
    let has_symbol = |file: &str, name: &str| {
        ["", "_"].iter().any(|gap| file.contains(&format!("{}{gap}{name}", name.len())))
    };
    let program = read(crate::common::BINARY.as_ref());
    assert!(has_symbol(&program, "vllm_inferencer"), "the binary has no symbols");
    let control = read(&std::env::current_exe().unwrap());
    for (name, address) in [
        ("_mm256_fmadd_ps", _mm256_fmadd_ps as *const ()),
        ("_mm512_fmadd_ps", _mm512_fmadd_ps as *const ()),
        ("_mm256_madd_epi16", _mm256_madd_epi16 as *const ()),
        ("_mm512_madd_epi16", _mm512_madd_epi16 as *const ()),
    ] {
        // Taking the address gives this test's own executable the function, which the search must find.
        std::hint::black_box(address);
        assert!(has_symbol(&control, name), "the search misses {name}");
        assert!(!has_symbol(&program, name), "{name} is not inlined");
    }
}
