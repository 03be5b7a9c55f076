//! Finding the likeliest whole label of a choice, without scoring every label.
//!
//! A label's probability is the product of its Tokens' probabilities, minus that of the longer labels
//! that start with the same Tokens. Further Tokens only lower a product, so a partly scored label has
//! an upper bound. The search scores the label with the highest bound until one is certain to win.

use std::sync::Arc;

use crate::ops;

/// The most Tokens of a label that one pass scores. Each takes a row of logits.
const MOST_ROWS: usize = 32;

pub(crate) struct Labels(Vec<Label>);

struct Label {
    text: String,
    tokens: Vec<u32>,
    /// Indices of its children in the prefix tree: the shortest labels that start with its Tokens.
    extensions: Vec<usize>,
}

impl Labels {
    /// `spell` gives a label's Tokens.
    pub fn new(texts: &[String], spell: impl Fn(&str) -> Vec<u32>) -> Self {
        let mut seen = std::collections::HashSet::new();
        let label = |text: &String| Label {
            text: text.clone(),
            tokens: spell(text),
            extensions: Vec::new(),
        };
        let mut labels = Vec::from_iter(texts.iter().filter(|&text| seen.insert(text)).map(label));
        let (mut sorted, mut prefixes) = (Vec::from_iter(0..labels.len()), Vec::<usize>::new());
        sorted.sort_by(|&a, &b| labels[a].tokens.cmp(&labels[b].tokens));
        for at in sorted {
            while prefixes
                .pop_if(|prefix| !labels[at].tokens.starts_with(&labels[*prefix].tokens))
                .is_some()
            {}
            prefixes.last().inspect(|&&prefix| labels[prefix].extensions.push(at));
            prefixes.push(at);
        }
        Self(labels)
    }

    /// Whether the text of some label begins with `bytes`.
    pub fn any_begins_with(&self, bytes: &[u8]) -> bool {
        self.0.iter().any(|label| label.text.as_bytes().starts_with(bytes))
    }

    pub fn bytes(&self) -> usize {
        let each =
            |label: &Label| size_of::<Label>() + label.text.len() + size_of_val(&label.tokens[..]);
        self.0.iter().map(each).sum()
    }
}

/// What the search needs next.
#[derive(Debug, PartialEq)]
pub(crate) enum Verdict {
    Winner(Vec<u32>),
    /// Run `tokens`, and report the logits after each of the last `rows` of them.
    Probe {
        tokens: Vec<u32>,
        rows: usize,
    },
}

pub(crate) struct LabelSearch {
    labels: Arc<Labels>,
    /// For each label, how many of its Tokens are scored, and the sum of their logprobs.
    scored: Vec<(usize, f64)>,
    /// The most Tokens of a label that fit in the context.
    room: usize,
}

impl LabelSearch {
    pub fn new(labels: Arc<Labels>, room: usize) -> Self {
        Self { scored: vec![(0, 0.0); labels.0.len()], labels, room }
    }

    /// Records the next-Token `logits` after `prefix`. Returns false if they are not finite.
    pub fn note(&mut self, prefix: &[u32], logits: &[f32]) -> bool {
        let total = ops::log_sum_exp(logits);
        for (label, (count, sum)) in self.labels.0.iter().zip(&mut self.scored) {
            if *count == prefix.len()
                && let Some([token, ..]) = label.tokens.strip_prefix(prefix)
            {
                *count += 1;
                // Rounded to FP32, like a reported logprob.
                *sum += f64::from((f64::from(logits[*token as usize]) - total) as f32);
            }
        }
        total.is_finite()
    }

    /// Call [`note`](Self::note) with the empty prefix first.
    pub fn verdict(&self) -> Verdict {
        let labels = &self.labels.0;
        let length = |at: usize| labels[at].tokens.len().min(self.room);
        let is_scored = |at: usize| self.scored[at].0 >= length(at);
        let logprob = |at: usize| self.scored[at].1;
        // A label's logprob after subtracting the probability of the extensions that `count` selects.
        let less = |at: usize, count: &dyn Fn(usize) -> bool| {
            let longer = labels[at].extensions.iter().filter(|&&longer| count(longer));
            let share: f64 = longer.map(|&longer| libm::exp(logprob(longer) - logprob(at))).sum();
            logprob(at) + libm::log((1.0 - share).max(0.0))
        };
        let most = Vec::from_iter((0..labels.len()).map(|at| less(at, &is_scored)));
        let best = |among: &mut dyn Iterator<Item = usize>| {
            among.reduce(|best, at| if most[at] > most[best] { at } else { best })
        };
        let leader = best(&mut (0..labels.len())).unwrap_or_default();
        let rival = best(&mut (0..labels.len()).filter(|&at| at != leader));
        let least = if is_scored(leader) { less(leader, &|_| true) } else { f64::NEG_INFINITY };
        let extensions = labels[leader].extensions.iter().copied();
        let unscored =
            best(&mut [leader].into_iter().chain(extensions).filter(|&at| !is_scored(at)));
        match unscored.filter(|_| rival.is_some_and(|rival| least <= most[rival])) {
            None => Verdict::Winner(labels[leader].tokens.clone()),
            Some(at) => {
                let rows = (length(at) - self.scored[at].0).min(MOST_ROWS);
                Verdict::Probe {
                    tokens: labels[at].tokens[..self.scored[at].0 + rows - 1].into(),
                    rows,
                }
            }
        }
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::ops::testing::{noise, seeded};

    fn digits(text: &str) -> Vec<u32> {
        text.bytes().map(|digit| u32::from(digit - b'0')).collect()
    }

    /// The winner among labels whose Tokens are their digits, and how many passes that took.
    fn search(texts: &[String], logits: impl Fn(&[u32]) -> Vec<f32>) -> (Vec<u32>, usize) {
        let mut search = LabelSearch::new(Arc::new(Labels::new(texts, digits)), usize::MAX);
        search.note(&[], &logits(&[]));
        for passes in 0.. {
            match search.verdict() {
                Verdict::Winner(tokens) => return (tokens, passes),
                Verdict::Probe { tokens, rows } => (tokens.len() + 1 - rows..=tokens.len())
                    .for_each(|length| {
                        _ = search.note(&tokens[..length], &logits(&tokens[..length]))
                    }),
            }
        }
        unreachable!()
    }

    fn random_logits(seed: u64, prefix: &[u32], sharpness: f32) -> Vec<f32> {
        let seed = prefix.iter().fold(seed, |seed, &token| 11 * seed + u64::from(token) + 1);
        noise(seed, 10).iter().map(|logit| sharpness * logit).collect()
    }

    #[test]
    fn the_winner_is_the_one_that_scoring_every_label_finds() {
        let texts = proptest::collection::btree_set("[0-2]{1,4}", 1..12);
        proptest!(seeded(500), |(texts in texts, seed in 0..1000_u64)| {
            let logits = |prefix: &[u32]| random_logits(seed, prefix, 6.0);
            let begins_with = |text: &str| -> f64 {
                let tokens = digits(text);
                let each = |at| (f64::from(logits(&tokens[..at])[tokens[at] as usize]) - ops::log_sum_exp(&logits(&tokens[..at]))).exp();
                (0..tokens.len()).map(each).product()
            };
            let mut own: Vec<(&String, f64)> = Vec::new();
            for text in texts.iter().rev() {
                let longer: f64 = own.iter().filter(|(other, _)| other.starts_with(text)).map(|(_, p)| p).sum();
                own.push((text, begins_with(text) - longer));
            }
            let (expected, _) = own.iter().max_by(|a, b| a.1.total_cmp(&b.1)).unwrap();
            prop_assert_eq!(search(&Vec::from_iter(texts.clone()), logits).0, digits(expected));
        });
    }

    #[test]
    fn a_label_that_begins_another_wins_only_if_the_model_would_end_there() {
        for (zero, expected) in [(5.0, "10"), (-5.0, "1")] {
            let logits = |prefix: &[u32]| {
                if prefix.is_empty() { vec![0.0, 9.0, 0.0] } else { vec![zero, 0.0, 0.0] }
            };
            assert_eq!(search(&["1", "2", "10"].map(String::from), logits).0, digits(expected));
        }
    }

    #[test]
    fn a_long_list_takes_few_passes() {
        let texts = Vec::from_iter((0..10_000).map(|number| format!("{number:04}")));
        let (_, passes) = search(&texts, |prefix| random_logits(1, prefix, 6.0));
        assert!(passes < 30, "{passes}");
    }
}
