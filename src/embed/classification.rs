//! What a classifier says of a text.

/// What a classifier says of a text.
#[derive(Clone, Debug, PartialEq)]
#[non_exhaustive]
pub struct Classification {
    /// The label with the highest number, or the first of several such.
    pub label: String,
    /// In the order of [`EncoderEngine::labels`](crate::EncoderEngine::labels). For a regression, the scores.
    pub probabilities: Vec<f32>,
}

impl Classification {
    /// From the `labels`, and one text's output for [`EncodeRequest::classify`](crate::EncodeRequest::classify).
    pub fn new(labels: &[String], probabilities: Vec<f32>) -> Self {
        let best = labels.iter().zip(&probabilities).min_by(|a, b| b.1.total_cmp(a.1));
        Self { label: best.map(|(label, _)| label.clone()).unwrap_or_default(), probabilities }
    }
}
