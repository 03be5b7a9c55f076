//! Guessing that a sequence goes on as it did the last time that it ended this way.

/// Longer matches are no more telling.
const LONGEST_MATCH: usize = 8;

/// Up to `most` Tokens that followed the longest, and then latest, earlier match of the sequence's
/// end. A short match gives a short guess.
pub(super) fn guess(tokens: &[u32], most: usize) -> Vec<u32> {
    let matched = |end: usize| {
        let pairs = tokens[..end].iter().rev().zip(tokens.iter().rev());
        pairs.take(LONGEST_MATCH).take_while(|(a, b)| a == b).count()
    };
    match (1..tokens.len()).map(|end| (matched(end), end)).max() {
        // A guess that reaches the end is in a loop, and goes round it again.
        Some((length @ 1.., end)) => {
            tokens[end..].iter().copied().cycle().take(most.min(2 * length)).collect()
        }
        _ => Vec::new(),
    }
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn the_longest_match_wins_then_the_latest() {
        assert_eq!(guess(&[1, 2, 3, 9, 2, 4, 1, 2], 3), [3, 9, 2]);
        assert_eq!(guess(&[1, 5, 1, 6, 7, 8, 1], 9), [6, 7]);
        assert_eq!(guess(&[1, 2, 1, 2, 1], 5), [2, 1, 2, 1, 2]);
        assert_eq!(guess(&[1, 2, 1], 0), [0; 0]);
        assert_eq!(guess(&[1, 2, 3], 5), [0; 0]);
        assert_eq!(guess(&[1], 5), [0; 0]);
    }
}
