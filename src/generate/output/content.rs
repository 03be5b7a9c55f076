//! Following a reply as it grows, so that stop strings end only its content.

use super::stop::{StopMatcher, StopStrings};
use crate::text::{ReplyParser, ReplyPart};

pub(crate) struct ContentStops {
    pub parser: ReplyParser,
    matcher: StopMatcher,
    /// The end of the completion, which is held back.
    unsent: String,
    /// The bytes of the completion before `unsent`.
    sent: usize,
    /// The bytes of content that are sure to come before any stop string.
    cleared: usize,
    /// The stop string that has come.
    pub matched: Option<String>,
}

impl ContentStops {
    pub fn new(parser: ReplyParser) -> Self {
        let (matcher, unsent) = Default::default();
        Self { parser, matcher, unsent, sent: 0, cleared: 0, matched: None }
    }

    /// Takes a `piece` of the completion. Gives the text that is now sure to come before any of the
    /// `stops`, and whether a stop string has come.
    pub fn push(&mut self, stops: &StopStrings, piece: &str, is_last: bool) -> (String, bool) {
        if self.matched.is_some() {
            return (String::new(), true);
        }
        let mut parts = self.parser.push(piece);
        if stops.bytes == 0 {
            return (piece.into(), false);
        }
        if is_last && !self.parser.is_calling() {
            parts.extend(self.parser.finish());
        }
        self.unsent += piece;
        for part in parts {
            if let (ReplyPart::Content(text), None) = (part, &self.matched) {
                let (cleared, matched) = self.matcher.push(stops, &text);
                self.cleared += cleared.len();
                self.matched = matched.map(str::to_owned);
            }
        }
        let end = match self.parser.content_start() {
            _ if self.matched.is_none() && (is_last || self.parser.is_calling()) => {
                self.sent + self.unsent.len()
            }
            Some(start) => start + self.cleared,
            None => self.parser.decided(),
        };
        let text = self.unsent.drain(..end - self.sent).collect();
        self.sent = end;
        (text, self.matched.is_some())
    }
}
