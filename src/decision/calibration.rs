//! A correction of one question's probabilities.

/// A correction of one question's probabilities: each option's logit becomes `logit / temperature + bias`.
#[derive(Clone, Debug, PartialEq)]
pub struct Calibration {
    /// From 0.000001 to 1,000,000.
    pub temperature: f64,
    /// In the order of the question's options.
    pub biases: Vec<f64>,
    /// The [`system_fingerprint`](crate::Model::system_fingerprint) of the Model that the correction was fitted to.
    pub fingerprint: Option<String>,
}

impl Calibration {
    /// Corrects logits, or the logarithms of probabilities.
    pub fn apply(&self, scores: &mut [f64]) {
        scores
            .iter_mut()
            .zip(&self.biases)
            .for_each(|(score, bias)| *score = *score / self.temperature + bias);
    }
}
