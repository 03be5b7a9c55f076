//! A Token's logprob, and its likeliest alternatives.

use crate::generate::event::TokenLogprob;
use crate::ops;

/// `None` if the logits are not finite.
pub(crate) fn score(
    logits: &[f32],
    id: u32,
    alternatives: usize,
    offset: usize,
) -> Option<TokenLogprob> {
    score_beside(logits, id, &likeliest(logits, alternatives), offset)
}

/// [`score`], with these `others` as the alternatives.
pub(crate) fn score_beside(
    logits: &[f32],
    id: u32,
    others: &[u32],
    offset: usize,
) -> Option<TokenLogprob> {
    let total = ops::log_sum_exp(logits);
    let logprob = |id: u32| {
        let logprob = (f64::from(logits[id as usize]) - total) as f32;
        logprob.is_finite().then_some(logprob)
    };
    let alternatives = others.iter().map(|&id| Some((id, logprob(id)?))).collect::<Option<_>>()?;
    Some(TokenLogprob { id, logprob: Some(logprob(id)?), alternatives, offset })
}

/// The `count` Tokens with the largest logits, best first, and the lowest id first on a tie.
pub(crate) fn likeliest(logits: &[f32], count: usize) -> Vec<u32> {
    const RUN: usize = 64;
    let count = count.min(logits.len());
    if count == 0 {
        return Vec::new();
    }
    // Adding zero makes -0 and 0 a tie.
    let logit = |id: &u32| logits[*id as usize] + 0.0;
    let order = |a: &u32, b: &u32| logit(b).total_cmp(&logit(a)).then(a.cmp(b));
    let (mut kept, mut floor) = (Vec::new(), f32::NEG_INFINITY);
    for (first, run) in (0..).step_by(RUN).zip(logits.chunks(RUN)) {
        // Branch-free, so that it vectorises. Nearly every run is skipped.
        if run.iter().fold(false, |any, &logit| any | (logit > floor)) {
            kept.extend((first..).zip(run).filter(|&(_, &logit)| logit > floor).map(|(id, _)| id));
        }
        if kept.len() >= 2 * count {
            floor = logit(kept.select_nth_unstable_by(count - 1, order).1);
            kept.truncate(count);
        }
    }
    kept.sort_unstable_by(order);
    kept.truncate(count);
    kept
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn the_likeliest_are_those_of_a_stable_sort() {
        let logits = proptest::collection::vec(-20..20_i8, 1..600);
        proptest!(crate::ops::testing::seeded(500), |(logits in logits, count in 0..700_usize)| {
            let mut sorted: Vec<u32> = (0..logits.len() as u32).collect();
            sorted.sort_by_key(|&id| -logits[id as usize]);
            let logits: Vec<f32> = logits.into_iter().map(f32::from).collect();
            for count in [count, count % 21] {
                prop_assert_eq!(likeliest(&logits, count), &sorted[..count.min(sorted.len())]);
            }
        });
    }

    #[test]
    fn a_score_is_finite_or_absent() {
        let tiny = score(&[0.0, -500.0, 0.0], 1, 1, 0).unwrap();
        assert_eq!(tiny.logprob, Some(-500.0 - 2_f32.ln()));
        assert_eq!(tiny.alternatives, [(0, -(2_f32.ln()))]);
        for bad in [f32::NAN, f32::INFINITY] {
            assert_eq!(score(&[0.0, bad], 0, 0, 0), None);
        }
    }
}
