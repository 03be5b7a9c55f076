//! Reductions of one row of logits on the host, for every backend.

use super::simd::{Isa, LANES, Simd, vectorize};

/// The index of the largest logit, the lowest on a tie. `None` if any logit is not finite.
pub(crate) fn argmax(logits: &[f32]) -> Option<u32> {
    vectorize!(Isa::detect(), |s| {
        // x - x is 0 for a finite x and NaN otherwise.
        let mut zeros = s.splat(0.0);
        for chunk in logits.chunks(LANES) {
            let x = s.load_or(chunk, 0.0);
            zeros = s.add(zeros, s.sub(x, x));
        }
        if s.sum(zeros).is_nan() {
            return None;
        }
        s.position(logits, s.largest(logits)).map(|index| index as u32)
    })
}

/// ln Σ exp(logit), so that a logit minus this is its logprob.
pub(crate) fn log_sum_exp(logits: &[f32]) -> f64 {
    vectorize!(Isa::detect(), |s| {
        let largest = s.largest(logits);
        // Short FP32 sums go into an FP64 total: one long sum would swallow the small terms.
        let mut total = 0.0;
        for run in logits.chunks(16 * LANES) {
            let mut sums = s.splat(0.0);
            for chunk in run.chunks(LANES) {
                let shifted = s.sub(s.load_or(chunk, f32::NEG_INFINITY), s.splat(largest));
                sums = s.add(sums, s.exp(shifted));
            }
            total += f64::from(s.sum(sums));
        }
        f64::from(largest) + libm::log(total)
    })
}

/// The softmax of finite logits at a `temperature` above 0, scaled so that the largest weight is 1.
pub(crate) fn softmax_weights(logits: &[f32], temperature: f64) -> Vec<f32> {
    let scale = (temperature.recip() as f32).min(f32::MAX);
    vectorize!(Isa::detect(), |s| {
        let (largest, scale) = (s.splat(s.largest(logits)), s.splat(scale));
        let mut weights = logits.to_vec();
        for chunk in weights.chunks_mut(LANES) {
            s.store(s.exp(s.mul(s.sub(s.load_or(chunk, 0.0), largest), scale)), chunk);
        }
        weights
    })
}

/// Replaces each logit by `cap × tanh(logit / cap)`. A logit that is not finite becomes NaN.
pub(crate) fn soft_cap(logits: &mut [f32], cap: f32) {
    vectorize!(Isa::detect(), |s| for chunk in logits.chunks_mut(LANES) {
        let x = s.load_or(chunk, 0.0);
        let below = s.logistic_times(s.splat(2.0 * cap), s.mul(x, s.splat(2.0 / cap)));
        s.store(s.add(s.sub(s.splat(cap), below), s.sub(x, x)), chunk);
    })
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn argmax_takes_the_lowest_index_of_a_tie_and_refuses_what_is_not_finite() {
        let mut logits = vec![-3.0; 50];
        logits[17] = -1.0;
        logits[49] = -1.0;
        assert_eq!(argmax(&logits), Some(17));
        for at in [0, 30, 49] {
            for bad in [f32::NAN, f32::INFINITY, f32::NEG_INFINITY] {
                let mut logits = logits.clone();
                logits[at] = bad;
                assert_eq!(argmax(&logits), None);
            }
        }
    }

    #[test]
    fn log_sum_exp_matches_double_precision() {
        let logits: Vec<f32> = (0..50_257).map(|i| (i % 97) as f32 * 0.3 - 120.0).collect();
        let expected = logits.iter().map(|&x| f64::from(x).exp()).sum::<f64>().ln();
        assert!((log_sum_exp(&logits) - expected).abs() < 1e-6);
    }
}
