//! The answer to one question.

use super::question::QuestionKind;

/// The answer to one question.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Decision {
    /// In the order of the question's options.
    pub probabilities: Vec<f64>,
    /// The index of the likeliest option, or of the first of several such.
    pub best: usize,
    /// From 0 if all options are equally likely, to 1 if one is certain. For a score, near levels lower it less than far ones.
    pub confidence: f64,
    /// The mean of the options' indices, weighted by their probabilities. For a score, that is the expected level.
    pub score: f64,
}

impl Decision {
    /// transformers' formulas.
    pub(super) fn new(kind: QuestionKind, probabilities: Vec<f64>) -> Self {
        let (best, count) = (first_largest(&probabilities), probabilities.len() as f64);
        let mean_of = |of: &dyn Fn(f64) -> f64| {
            probabilities.iter().enumerate().map(|(at, p)| p * of(at as f64)).sum::<f64>()
        };
        let confidence = match kind {
            _ if count == 1.0 => 1.0,
            QuestionKind::Score => {
                let from_middle =
                    (0..probabilities.len()).map(|at| (at as f64 - (count - 1.0) / 2.0).abs());
                1.0 - mean_of(&|level| (level - best as f64).abs())
                    / (from_middle.sum::<f64>() / count)
            }
            _ => (probabilities[best] - 1.0 / count) / (1.0 - 1.0 / count),
        };
        Self {
            best,
            confidence: confidence.max(0.0),
            score: mean_of(&|level| level),
            probabilities,
        }
    }
}

fn first_largest(values: &[f64]) -> usize {
    (0..values.len()).min_by(|&a, &b| values[b].total_cmp(&values[a])).unwrap_or(0)
}

/// Through `libm`, so that every platform gets the same bits.
pub(super) fn softmax(scores: &[f64]) -> Vec<f64> {
    let largest = scores[first_largest(scores)];
    let weights = Vec::from_iter(scores.iter().map(|score| libm::exp(score - largest)));
    let total: f64 = weights.iter().sum();
    weights.into_iter().map(|weight| weight / total).collect()
}
