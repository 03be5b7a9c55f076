//! From a text's hidden states to its one vector, as sentence-transformers pools them.

use crate::error::Result;
use crate::hub::config::Config;

#[derive(Clone, Copy, PartialEq)]
pub(in crate::model) enum Pooling {
    First,
    Max,
    Mean,
    /// The sum over the root of the count.
    RootMean,
    /// Each position counts as much as its number.
    WeightedMean,
    Last,
}

/// Each with its name, and the flag that older files have for it.
const MODES: [(Pooling, &str, &str); 6] = [
    (Pooling::First, "cls", "pooling_mode_cls_token"),
    (Pooling::Max, "max", "pooling_mode_max_tokens"),
    (Pooling::Mean, "mean", "pooling_mode_mean_tokens"),
    (Pooling::RootMean, "mean_sqrt_len_tokens", "pooling_mode_mean_sqrt_len_tokens"),
    (Pooling::WeightedMean, "weightedmean", "pooling_mode_weightedmean_tokens"),
    (Pooling::Last, "lasttoken", "pooling_mode_lasttoken"),
];

impl Pooling {
    /// The modes whose vectors are joined. There is at least one.
    pub fn read(config: &Config) -> Result<Vec<Self>> {
        let named = config.get::<String>("pooling_mode").map(Vec::from_iter);
        let mut modes = Vec::new();
        for name in named.or_else(|_| config.get("pooling_mode").map(Option::unwrap_or_default))? {
            modes.extend(MODES.iter().filter(|mode| mode.1 == name).map(|mode| mode.0));
            config.require_one_of("pooling_mode", Some(name), &MODES.map(|mode| mode.1))?;
        }
        if modes.is_empty() {
            for (mode, _, flag) in MODES {
                modes.extend((config.get(flag)? == Some(true)).then_some(mode));
            }
        }
        Ok(if modes.is_empty() { vec![Self::Mean] } else { modes })
    }

    /// Pools at least one of the `rows`, the first of which is at this position.
    pub fn apply(self, rows: &[&[f32]], position: usize) -> Vec<f32> {
        let weight =
            |at: usize| if self == Self::WeightedMean { (position + at + 1) as f32 } else { 1.0 };
        let mut pooled = match self {
            Self::First => return rows[0].to_vec(),
            Self::Last => return rows[rows.len() - 1].to_vec(),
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

/// Scales a `vector` to length 1, unless it has none.
pub(in crate::model) fn normalise(vector: &mut [f32]) {
    let length = vector.iter().map(|&x| f64::from(x) * f64::from(x)).sum::<f64>().sqrt();
    vector.iter_mut().for_each(|x| *x /= (length as f32).max(1e-12));
}
