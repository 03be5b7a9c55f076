//! Fits a calibration to rows with a truth, and measures it on rows that it was not fitted to.

use vllm_inferencer::Calibration;

pub const FOLDS: usize = 10;

/// The precision of the Gaussian prior on each bias, which keeps a rare label's bias moderate.
const BIAS_PRIOR: f64 = 1.0;

/// The same for the scale, which would otherwise grow without end on rows that are all answered right.
const SCALE_PRIOR: f64 = 0.1;

pub struct Example {
    /// The logarithm of each option's probability.
    pub scores: Vec<f64>,
    pub truth: usize,
}

/// The index of the first largest value.
pub fn likeliest(values: &[f64]) -> usize {
    (0..values.len()).min_by(|&a, &b| values[b].total_cmp(&values[a])).unwrap_or(0)
}

/// Counts of held-out rows.
#[derive(Default)]
pub struct Trial {
    pub right_before: usize,
    pub mended: usize,
    pub broken: usize,
}

impl Trial {
    /// Each row is judged by a calibration from the other folds. Folds have like shares of each label.
    pub fn of(examples: &[Example]) -> Self {
        let (mut sorted, mut trial) = (Vec::from_iter(examples), Self::default());
        sorted.sort_by_key(|example| example.truth);
        for fold in 0..FOLDS {
            let others = sorted.iter().enumerate().filter(|(at, _)| at % FOLDS != fold);
            let calibration = fit(&Vec::from_iter(others.map(|(_, &example)| example)));
            for Example { scores, truth } in sorted.iter().skip(fold).step_by(FOLDS) {
                let mut corrected = scores.clone();
                calibration.apply(&mut corrected);
                let [before, after] = [scores, &corrected].map(|own| likeliest(own) == *truth);
                trial.right_before += usize::from(before);
                trial.mended += usize::from(after && !before);
                trial.broken += usize::from(before && !after);
            }
        }
        trial
    }

    pub fn right_after(&self) -> usize {
        self.right_before + self.mended - self.broken
    }

    /// Whether the gain is above one standard error of the sign test, and so more than chance usually gives.
    pub fn helps(&self) -> bool {
        self.mended.saturating_sub(self.broken).pow(2) > self.mended + self.broken
    }
}

/// Maximises the posterior by Newton steps on the Hessian's diagonal. There must be at least one example.
pub fn fit(examples: &[&Example]) -> Calibration {
    let options = examples[0].scores.len();
    let mean = |option: usize| {
        examples.iter().map(|example| example.scores[option]).sum::<f64>() / examples.len() as f64
    };
    // Without its mean, an option's score says little about the bias, so the steps converge quickly.
    let means = Vec::from_iter((0..options).map(mean));
    let mut point = [vec![0.0; options], vec![1.0]].concat();
    let (mut here, mut length) = (Slope::at(&point, examples, &means), 1.0);
    for _ in 0..200 {
        let step = |at: usize| point[at] - length * here.gradient[at] / here.curvature[at];
        let mut next = Vec::from_iter((0..=options).map(step));
        next[options] = next[options].clamp(0.01, 100.0);
        let there = Slope::at(&next, examples, &means);
        if (here.loss - there.loss).abs() < 1e-10 * here.loss {
            break;
        }
        // A full step overshoots, since the diagonal ignores that the probabilities sum to 1.
        match there.loss < here.loss {
            true => (point, here, length) = (next, there, (1.5 * length).min(0.75)),
            false => length /= 2.0,
        }
    }
    let scale = point[options];
    let biases = point.iter().zip(&means).map(|(bias, mean)| bias - scale * mean).collect();
    Calibration { temperature: 1.0 / scale, biases, fingerprint: None }
}

/// The negative log-posterior and its derivatives, by each bias and lastly by the scale.
struct Slope {
    loss: f64,
    gradient: Vec<f64>,
    curvature: Vec<f64>,
}

impl Slope {
    fn at(point: &[f64], examples: &[&Example], means: &[f64]) -> Self {
        let last = means.len();
        let mut curvature = [vec![BIAS_PRIOR; last], vec![SCALE_PRIOR]].concat();
        let offset = |at: usize| point[at] - f64::from(at == last);
        let mut gradient = Vec::from_iter((0..=last).map(|at| curvature[at] * offset(at)));
        let mut loss: f64 = (0..=last).map(|at| gradient[at] * offset(at) / 2.0).sum();
        for Example { scores, truth } in examples {
            let centred = |at: usize| scores[at] - means[at];
            let logits = Vec::from_iter((0..last).map(|at| point[last] * centred(at) + point[at]));
            let top = logits[likeliest(&logits)];
            let weights = Vec::from_iter(logits.iter().map(|logit| libm::exp(logit - top)));
            let total: f64 = weights.iter().sum();
            let expected = (0..last).map(|at| weights[at] * centred(at)).sum::<f64>() / total;
            loss += libm::log(total) + top - logits[*truth];
            gradient[last] += expected - centred(*truth);
            for (at, share) in weights.iter().map(|weight| weight / total).enumerate() {
                gradient[at] += share - f64::from(at == *truth);
                curvature[at] += share * (1.0 - share);
                curvature[last] += share * (centred(at) - expected) * (centred(at) - expected);
            }
        }
        Self { loss, gradient, curvature }
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    /// Rows whose truths follow `softmax(scores / 2 + [0, 1, -1])` closely.
    fn examples() -> Vec<Example> {
        let spread = |row: usize, step: f64| (row as f64 * step).fract();
        let example = |row| {
            let scores = [2_f64, 3.0, 5.0].map(|root| 8.0 * spread(row, root.sqrt()));
            let weights = [0, 1, 2].map(|at| (scores[at] / 2.0 + [0.0, 1.0, -1.0][at]).exp());
            let drawn = spread(row, 7_f64.sqrt()) * weights.iter().sum::<f64>();
            let truth =
                usize::from(drawn > weights[0]) + usize::from(drawn > weights[0] + weights[1]);
            Example { scores: scores.into(), truth }
        };
        (0..3000).map(example).collect()
    }

    #[test]
    fn the_fit_finds_the_temperature_and_biases_that_made_the_truths() {
        let examples = examples();
        let Calibration { temperature, biases, .. } = fit(&Vec::from_iter(&examples));
        assert!((temperature - 2.0).abs() < 0.1, "{temperature}");
        assert!((biases[1] - biases[0] - 1.0).abs() < 0.1, "{biases:?}");
        assert!((biases[2] - biases[0] + 1.0).abs() < 0.1, "{biases:?}");
        assert!(Trial::of(&examples).helps());
    }

    #[test]
    fn a_correction_that_only_fits_its_own_rows_does_not_help() {
        // Each of 20 labels is the truth once, so the fit can raise only the labels of its own rows.
        let example = |truth| {
            let scores = (0..20).map(|at| if at == 0 { -1.0 } else { -3.0 }).collect();
            Example { scores, truth }
        };
        let trial = Trial::of(&Vec::from_iter((0..20).map(example)));
        assert_eq!((trial.right_before, trial.right_after(), trial.helps()), (1, 0, false));
    }
}
