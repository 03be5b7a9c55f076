//! Real weights against transformers' output, through the library.

mod common;

use common::{Case, SMOLLM2, assert_mentions, cases, engine, skip};
use vllm_inferencer::{Device, Engine, EngineOptions, FinishReason, Kernels, ModelLoader, Request};

fn matches_transformers(model: &str, files: &[&str], kernels: Kernels, logprobs: bool) {
    let engine = engine(model, kernels, |_| {});
    files.iter().flat_map(|file| cases(file)).for_each(|case| case.check(&engine, logprobs));
}

const GPT2: [&str; 2] = ["gpt2_greedy.jsonl", "gpt2_edges.jsonl"];

#[test]
fn gpt2_matches_transformers_on_tuned_kernels() {
    matches_transformers("gpt2", &GPT2, Kernels::Tuned, false);
}

#[test]
fn gpt2_logprobs_match_transformers_on_tuned_kernels() {
    matches_transformers("gpt2", &GPT2, Kernels::Tuned, true);
}

#[test]
fn gpt2_matches_transformers_on_reference_kernels() {
    let cases: Vec<_> = GPT2.into_iter().flat_map(cases).collect();
    Case::check_together(&cases, &engine("gpt2", Kernels::Reference, |_| {}), true);
}

#[test]
fn distilgpt2_matches_transformers() {
    matches_transformers("distilbert/distilgpt2", &["distilgpt2.jsonl"], Kernels::Tuned, true);
}

#[test]
fn smollm2_matches_transformers_on_prompts_and_chats() {
    let cases = cases("smollm2.jsonl");
    assert!(cases.iter().any(|case| case.prompt_ids.len() > 2000));
    assert!(cases.iter().any(|case| case.messages.len() > 2 && case.finish_reason == "stop"));
    let tuned = engine(SMOLLM2, Kernels::Tuned, |_| {});
    cases.iter().for_each(|case| case.check(&tuned, false));
    Case::check_together(&cases, &tuned, true);
    cases[0].check(&engine(SMOLLM2, Kernels::Reference, |_| {}), true);
}

#[test]
fn generations_end_at_a_full_context_inside_a_character_and_at_the_end_token() {
    let (engine, edges) = (engine("gpt2", Kernels::Tuned, |_| {}), cases("gpt2_edges.jsonl"));
    let [full, split, ended] = [0, 1, 2].map(|at| engine.generate(edges[at].request()).unwrap());
    assert_eq!((full.prompt_tokens, full.tokens_generated), (1016, 8));
    let refusal = engine.generate(edges[0].request().max_tokens(9)).unwrap_err();
    assert_mentions(&refusal.to_string(), &["room for 8"]);
    assert_eq!(split.completion, "😀\u{fffd}");
    assert_eq!((ended.finish_reason, &*ended.completion), (FinishReason::Stop, " Facebook."));
}

#[test]
fn ten_generations_in_a_row_give_one_answer() {
    let engine = engine("gpt2", Kernels::Tuned, |_| {});
    for _ in 0..10 {
        let response = engine.generate(Request::new("Once upon a time").max_tokens(3)).unwrap();
        assert_eq!(response.token_ids, [11, 262, 995]);
    }
}

#[test]
fn the_library_works_inside_an_async_runtime() {
    let runtime = tokio::runtime::Builder::new_current_thread().build().unwrap();
    runtime.block_on(async {
        let engine = engine(&common::tiny("plain"), Kernels::Tuned, |_| {});
        let case = &cases("tiny/plain.jsonl")[0];
        let awaited =
            engine.prepare(case.request(), 1).unwrap().start().unwrap().response().await.unwrap();
        assert_eq!(awaited.token_ids, case.token_ids);
        case.check(&engine, false);
    });
}

#[test]
fn gpu_matches_transformers() {
    let model = match ModelLoader::new("gpt2").device(Device::Cuda(0)).load() {
        Ok(model) => model,
        Err(error) if candle_core::Device::new_cuda(0).is_err() => {
            return skip(&format!("gpu_matches_transformers needs a GPU: {error}"));
        }
        Err(error) => panic!("{error}"),
    };
    assert_eq!(model.device(), Device::Cuda(0));
    let engine = Engine::start(model, EngineOptions::default()).unwrap();
    GPT2.iter().flat_map(|file| cases(file)).for_each(|case| case.check(&engine, true));
}
