//! The pooling head: from a text's hidden states to one vector, as in sentence-transformers.

use std::ops::Range;

use super::encoder_input::EncoderInput;
use crate::error::Result;
use crate::hub::config::Config;

/// One or more modes, whose vectors are concatenated.
pub(in crate::model) struct Pooler(pub Vec<PoolingMode>);

#[derive(Clone, Copy, PartialEq)]
pub(in crate::model) enum PoolingMode {
    First,
    Max,
    Mean,
    /// The sum divided by the square root of the count.
    RootMean,
    /// Each Token is weighted by its position, counted from 1.
    WeightedMean,
    Last,
    /// The last Token that is not this padding id, as a decoder's classification head has it.
    LastBefore(u32),
}

/// Each mode with its name, and with the flag that older files set instead.
const MODES: [(PoolingMode, &str, &str); 6] = [
    (PoolingMode::First, "cls", "pooling_mode_cls_token"),
    (PoolingMode::Max, "max", "pooling_mode_max_tokens"),
    (PoolingMode::Mean, "mean", "pooling_mode_mean_tokens"),
    (PoolingMode::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (PoolingMode::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (PoolingMode::Last, "lasttoken", "pooling_mode_lasttoken"),
];

impl Pooler {
    pub fn read(config: &Config) -> Result<Self> {
        let named = config.get::<String>("pooling_mode").map(Vec::from_iter);
        let mut modes = Vec::new();
        for name in named.or_else(|_| config.get("pooling_mode").map(Option::unwrap_or_default))? {
            let names = MODES.map(|(_, name, _)| name);
            modes.push(MODES[config.require_one_of("pooling_mode", Some(name), &names)?].0);
        }
        if modes.is_empty() {
            for (mode, _, flag) in MODES {
                modes.extend((config.get(flag)? == Some(true)).then_some(mode));
            }
        }
        Ok(Self(if modes.is_empty() { vec![PoolingMode::Mean] } else { modes }))
    }

    /// The positions of `input` whose hidden states [`run`](Self::run) takes.
    pub fn wanted(&self, input: &EncoderInput) -> Range<usize> {
        let only = match self.0[..] {
            [PoolingMode::First] => input.skipped,
            [PoolingMode::Last] => input.ids.len() - 1,
            [PoolingMode::LastBefore(padding)] => {
                input.ids.iter().rposition(|&id| id != padding).unwrap_or(0)
            }
            _ => return 0..input.ids.len(),
        };
        only..only + 1
    }

    /// A vector for each input, from the inputs' wanted `rows` in order.
    pub fn run<'a>(
        &self,
        inputs: &[&EncoderInput],
        mut rows: impl Iterator<Item = &'a [f32]>,
    ) -> Vec<Vec<f32>> {
        let pool = |input: &&EncoderInput| {
            let (wanted, skipped) = (self.wanted(input), input.skipped);
            let own: Vec<_> = rows
                .by_ref()
                .take(wanted.len())
                .skip(skipped.saturating_sub(wanted.start))
                .collect();
            self.0.iter().flat_map(|mode| mode.apply(&own, skipped)).collect()
        };
        inputs.iter().map(pool).collect()
    }
}

impl PoolingMode {
    /// Pools one or more `rows`, the first of which is at `position`.
    fn apply(self, rows: &[&[f32]], position: usize) -> Vec<f32> {
        let weight =
            |at: usize| if self == Self::WeightedMean { (position + at + 1) as f32 } else { 1.0 };
        let mut pooled = match self {
            Self::First => return rows[0].to_vec(),
            Self::Last | Self::LastBefore(_) => return rows[rows.len() - 1].to_vec(),
            Self::Max => {
                let largest =
                    |column: usize| rows.iter().map(|row| row[column]).max_by(f32::total_cmp);
                return (0..rows[0].len()).filter_map(largest).collect();
            }
            _ => vec![0.0; rows[0].len()],
        };
        for (at, row) in rows.iter().enumerate() {
            pooled.iter_mut().zip(*row).for_each(|(sum, value)| *sum += value * weight(at));
        }
        let total: f32 = (0..rows.len()).map(weight).sum();
        let divisor = if self == Self::RootMean { total.sqrt() } else { total };
        pooled.iter_mut().for_each(|sum| *sum /= divisor);
        pooled
    }
}

/// Scales `vector` to length 1. A zero vector stays zero.
pub(in crate::model) fn normalise(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>().sqrt();
    vector.iter_mut().for_each(|x| *x /= (length as f32).max(1e-12));
}
