//! Holding text back for as long as it could be the start of a stop string.

use std::ops::Range;

/// Stop strings in sorted order, so that a search costs little more for thousands than for one.
#[derive(Clone, Debug, Default)]
pub(crate) struct StopStrings {
    /// No string is empty, and no string starts with another.
    sorted: Vec<String>,
    /// The total length of the strings as they were given.
    pub bytes: usize,
}

impl StopStrings {
    pub fn new(mut sorted: Vec<String>) -> Self {
        let bytes = sorted.iter().map(String::len).sum();
        sorted.retain(|string| !string.is_empty());
        sorted.sort_unstable();
        sorted.dedup_by(|longer, shorter| longer.starts_with(shorter.as_str()));
        Self { sorted, bytes }
    }
}

/// An offset in the held text where a stop string may have begun, and the range of strings that still fit.
struct Opening(usize, Range<usize>);

#[derive(Default)]
pub(crate) struct StopMatcher {
    held: String,
    open: Vec<Opening>,
}

impl StopMatcher {
    /// The text that `piece` shows to be no part of any of the `stops`, and the stop string if one has come.
    pub fn push<'a>(&mut self, stops: &'a StopStrings, piece: &str) -> (String, Option<&'a str>) {
        let (known, all) = (self.held.len(), 0..stops.sorted.len());
        self.open.extend(piece.char_indices().map(|(at, _)| Opening(known + at, all.clone())));
        self.held.push_str(piece);
        for Opening(at, fitting) in std::mem::take(&mut self.open) {
            // Only the new bytes are compared, so that a long string costs no more than a short one.
            let (matched, new) = (known.saturating_sub(at), &self.held[known.max(at)..]);
            let strings = &stops.sorted[fitting.clone()];
            let (before, after) =
                strings.split_at(strings.partition_point(|s| s[matched..] <= *new));
            if let Some(stop) = before.last().filter(|stop| new.starts_with(&stop[matched..])) {
                self.held.truncate(at);
                return (self.flush(), Some(stop));
            }
            let first = fitting.start + before.len();
            let count = after.partition_point(|stop| stop[matched..].starts_with(new));
            self.open.extend((count > 0).then_some(Opening(at, first..first + count)));
        }
        let safe = self.open.first().map_or(self.held.len(), |Opening(at, _)| *at);
        self.open.iter_mut().for_each(|Opening(at, _)| *at -= safe);
        (self.held.drain(..safe).collect(), None)
    }

    fn flush(&mut self) -> String {
        self.open.clear();
        std::mem::take(&mut self.held)
    }
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;

    use super::*;

    #[test]
    fn text_is_held_no_longer_than_it_must_be() {
        let (stops, mut watch) = (StopStrings::new(vec!["éab".into()]), StopMatcher::default());
        let said = ["xé", "a", "é", "abc"].map(|piece| watch.push(&stops, piece));
        let said = said.each_ref().map(|(text, stopped)| (text.as_str(), *stopped));
        assert_eq!(said, [("x", None), ("", None), ("éa", None), ("", Some("éab"))]);
    }

    #[test]
    fn what_is_said_is_the_text_before_the_first_stop() {
        let inputs = (vec("[abé]{1,5}", 0..8), vec("[abé]{0,3}", 0..12));
        proptest!(crate::ops::testing::seeded(5000), |((stops, pieces) in inputs)| {
            let (mut watch, mut whole, mut said) = (StopMatcher::default(), String::new(), String::new());
            for piece in pieces {
                whole.push_str(&piece);
                let sorted = StopStrings::new(stops.clone());
                let (text, stopped) = watch.push(&sorted, &piece);
                said.push_str(&text);
                let first = stops.iter().filter_map(|stop| whole.find(stop)).min();
                prop_assert_eq!(stopped.and_then(|stop| whole.find(stop)), first);
                if let Some(first) = first {
                    whole.truncate(first);
                    break;
                }
            }
            prop_assert_eq!(said + &watch.flush(), whole);
        });
    }
}
