//! N-gram drafts (prompt lookup): guess what followed an earlier occurrence of the sequence's suffix.

/// Longer matches predict no better.
const LONGEST_MATCH: usize = 12;

/// After a match this long, greedy text nearly always goes on repeating.
const SURE_MATCH: usize = 5;

#[derive(Debug, Default, PartialEq)]
pub(crate) struct Guess {
    pub tokens: Vec<u32>,
    /// Whether the guess is likely enough to skip the draft pass and go straight to verification.
    pub sure: bool,
}

/// Up to `most` Tokens that followed the longest earlier match of the suffix, the latest on a tie. A
/// short match gives a short guess.
pub(crate) fn guess(tokens: &[u32], most: usize) -> Guess {
    let matched = |end: usize| {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
    };
    let Some((length @ 1.., end)) = (1..tokens.len()).map(|end| (matched(end), end)).max() else {
        return Guess::default();
    };
    let sure = length >= SURE_MATCH;
    let count = if sure { most } else { most.min(2 * length - 1) };
    // If the guess reaches the end of `tokens`, the text is periodic, so the guess cycles.
    Guess { tokens: tokens[end..].iter().copied().cycle().take(count).collect(), sure }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_then_the_latest() {
        assert_eq!(guess(&[1, 2, 3, 9, 2, 4, 1, 2], 9).tokens, [3, 9, 2]);
        assert_eq!(guess(&[1, 5, 1, 6, 7, 8, 1], 9), Guess { tokens: vec![6], sure: false });
        assert_eq!(guess(&[1, 2, 1, 2, 1, 2, 1], 3), Guess { tokens: vec![2, 1, 2], sure: true });
        for (tokens, most) in [(&[1, 2, 1][..], 0), (&[1, 2, 3], 5), (&[1], 5)] {
            assert_eq!(guess(tokens, most), Guess::default());
        }
    }
}
