//! Holding text back for as long as it could be the start of a stop string.

#[derive(Default)]
pub(crate) struct StopMatcher {
    held: String,
}

impl StopMatcher {
    /// The text that `piece` shows to be no part of any of the `stops`, and whether one has come.
    pub fn push(&mut self, stops: &[String], piece: &str) -> (String, bool) {
        let known = self.held.len();
        self.held.push_str(piece);
        // A new match ends in `piece`.
        let find = |stop: &String| {
            let from = self.held.floor_char_boundary(known.saturating_sub(stop.len()));
            Some(from + self.held[from..].find(stop)?)
        };
        if let Some(start) = stops.iter().filter_map(find).min() {
            self.held.truncate(start);
            return (self.flush(), true);
        }
        let opens_a_stop =
            |&at: &usize| stops.iter().any(|stop| stop.starts_with(&self.held[at..]));
        let safe = self.held.char_indices().map(|(at, _)| at).find(opens_a_stop);
        (self.held.drain(..safe.unwrap_or(self.held.len())).collect(), false)
    }

    pub fn flush(&mut self) -> String {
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
        let (stops, mut watch) = (["éab".to_owned()], StopMatcher::default());
        let said = ["xé", "a", "é", "abc"].map(|piece| watch.push(&stops, piece));
        let said = said.each_ref().map(|(text, stopped)| (text.as_str(), *stopped));
        assert_eq!(said, [("x", false), ("", false), ("éa", false), ("", true)]);
    }

    #[test]
    fn what_is_said_is_the_text_before_the_first_stop() {
        let inputs = (vec("[abé]{1,5}", 0..4), vec("[abé]{0,3}", 0..12));
        proptest!(crate::ops::testing::seeded(5000), |((stops, pieces) in inputs)| {
            let (mut watch, mut whole, mut said) = (StopMatcher::default(), String::new(), String::new());
            for piece in pieces {
                whole.push_str(&piece);
                let (text, stopped) = watch.push(&stops, &piece);
                said.push_str(&text);
                let first = stops.iter().filter_map(|stop| whole.find(stop)).min();
                prop_assert_eq!(stopped, first.is_some());
                if let Some(first) = first {
                    whole.truncate(first);
                    break;
                }
            }
            prop_assert_eq!(said + &watch.flush(), whole);
        });
    }
}
