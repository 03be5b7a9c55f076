//! What `--precision int8` costs, on the model-written stories or the text that `QUALITY_TEXT` names.

use vllm_inferencer::{Engine, EngineOptions, Event, ModelLoader, Precision, Request};

use crate::common::fixture;

const WINDOW: usize = 256;
const WINDOWS: usize = 80;

/// For each Token of `window` but the first, the likeliest Token in its place, and its own logprob.
fn score(engine: &Engine, window: &[u32]) -> Vec<(u32, f64)> {
    let request = Request::new(window.to_vec()).echo(true).scores(1).up_to(0);
    let scored = |event| match event {
        Event::Logprob(score) => Some((score.alternatives.first()?.0, score.logprob?.into())),
        _ => None,
    };
    let generation = engine.prepare(request, 1).unwrap().start().unwrap();
    generation.filter_map(|next| scored(next.unwrap().1)).collect()
}

#[test]
fn int8_quality() {
    let path = std::env::var_os("QUALITY_TEXT").map_or(fixture("stories.txt"), Into::into);
    let text = std::fs::read_to_string(path).unwrap();
    let [exact, int8] = [Precision::F32, Precision::Int8].map(|precision| {
        let model = ModelLoader::new("gpt2").precision(precision).load().unwrap();
        let engine = Engine::start(model, EngineOptions::default()).unwrap();
        let ids = engine.tokenizer().encode(&text, true).unwrap();
        let windows = ids.chunks_exact(WINDOW).take(WINDOWS);
        windows.flat_map(|window| score(&engine, window)).collect::<Vec<_>>()
    });

    let positions = exact.len() as f64;
    let agreed = exact.iter().zip(&int8).filter(|(a, b)| a.0 == b.0).count();
    let agreement = 100.0 * agreed as f64 / positions;
    let [before, after] = [exact, int8]
        .map(|scores| (-scores.iter().map(|score| score.1).sum::<f64>() / positions).exp());
    let change = 100.0 * (after / before - 1.0);
    println!("{positions} positions: top-1 agreement {agreement:.2}%");
    println!("perplexity {before:.3} in FP32 and {after:.3} in int8: {change:+.2}%");
    assert!(positions > 2000.0 && agreement >= 97.0 && change != 0.0 && change < 0.5);
}
