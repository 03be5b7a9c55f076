//! What `--precision int8` costs, measured on a text of the caller's choice.

use super::{
    DEFAULT_MODEL, Model,
    testing::{load, logits},
};
use crate::ops::{Precision, argmax, log_sum_exp, testing::tuned_at};

const WINDOW: usize = 256;
const WINDOWS: usize = 80;

/// The best Token at each position of `window` but the last, and the summed loss on the next ones.
fn score(model: &Model, window: &[u32]) -> (Vec<Option<u32>>, f64) {
    let logits = logits(model, &[window], 128).remove(0);
    let rows = || logits.chunks(model.limits().vocabulary).zip(&window[1..]);
    let loss = rows().map(|(row, &next)| log_sum_exp(row) - f64::from(row[next as usize]));
    (rows().map(|(row, _)| argmax(row)).collect(), loss.sum())
}

#[test]
#[ignore = "SKIPPED: a measurement, for which QUALITY_TEXT must name a text file"]
fn int8_quality() {
    let text = std::fs::read_to_string(std::env::var("QUALITY_TEXT").unwrap()).unwrap();
    // The fastest instruction set, on two threads.
    let backend = |precision| tuned_at(precision).into_iter().nth_back(1).unwrap();
    let [exact, int8] =
        [Precision::F32, Precision::Int8].map(|at| load(DEFAULT_MODEL, backend(at)));

    let (mut positions, mut agreed, mut losses) = (0, 0, (0.0, 0.0));
    for window in exact.tokenizer.encode(&text, true).unwrap().chunks_exact(WINDOW).take(WINDOWS) {
        let [(a, exact_loss), (b, int8_loss)] = [&exact, &int8].map(|model| score(model, window));
        positions += a.len();
        agreed += a.iter().zip(&b).filter(|(a, b)| a == b).count();
        losses = (losses.0 + exact_loss, losses.1 + int8_loss);
    }
    let agreement = 100.0 * agreed as f64 / positions as f64;
    let [before, after] = [losses.0, losses.1].map(|loss| (loss / positions as f64).exp());
    let change = 100.0 * (after / before - 1.0);
    println!("{positions} positions: top-1 agreement {agreement:.2}%");
    println!("perplexity {before:.3} in FP32 and {after:.3} in int8: {change:+.2}%");
    assert!(agreement >= 98.0 && change < 1.0);
}
