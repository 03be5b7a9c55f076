//! Turning Tokens into text piece by piece, although a character may span several of them.

use std::sync::Arc;

use crate::{error::Result, model::Tokenizer};

/// Prompt Tokens kept as context: enough to hold any whole character.
const CONTEXT: usize = 4;

/// Decodes a short window of Tokens again at each step and hands out what is new. The window starts
/// with Tokens already handed out, because some decoders treat the first Token differently.
pub(super) struct TextStream {
    tokenizer: Arc<Tokenizer>,
    window: Vec<u32>,
    /// How many Tokens at the window's start are only context.
    context: usize,
    /// How many bytes of the window's text are handed out. `None` stands for all of the context's.
    sent: Option<usize>,
}

impl TextStream {
    pub fn after(tokenizer: &Arc<Tokenizer>, prompt: &[u32]) -> Self {
        let window = prompt[prompt.len().saturating_sub(CONTEXT)..].to_vec();
        Self { tokenizer: Arc::clone(tokenizer), context: window.len(), window, sent: None }
    }

    /// The text that `token` makes certain. It may be empty.
    pub fn push(&mut self, token: u32) -> Result<String> {
        self.window.push(token);
        let mut piece = self.unsent()?;
        // A trailing U+FFFD may be the first bytes of a character that the next Token completes.
        let certain = piece.trim_end_matches(char::REPLACEMENT_CHARACTER).len();
        if certain == piece.len() && certain > 0 {
            self.window.drain(..self.context);
            (self.context, self.sent) = (self.window.len(), None);
        } else {
            piece.truncate(certain);
            self.sent = self.sent.map(|sent| sent + certain);
        }
        Ok(piece)
    }

    /// What was held back, with U+FFFD for an unfinished character.
    pub fn flush(&mut self) -> Result<String> {
        self.unsent()
    }

    fn unsent(&mut self) -> Result<String> {
        let sent = match self.sent {
            Some(sent) => sent,
            None => *self.sent.insert(self.tokenizer.decode(&self.window[..self.context])?.len()),
        };
        let mut text = self.tokenizer.decode(&self.window)?;
        Ok(text.split_off(text.floor_char_boundary(sent)))
    }
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing;

    fn stream(tokenizer: &Arc<Tokenizer>, prompt: &str, tokens: &[u32]) -> Vec<String> {
        let mut stream = TextStream::after(tokenizer, &tokenizer.encode(prompt).unwrap());
        let mut pieces: Vec<String> = tokens.iter().map(|&id| stream.push(id).unwrap()).collect();
        pieces.push(stream.flush().unwrap());
        pieces
    }

    #[test]
    fn a_character_is_held_until_whole_and_replaced_if_never_finished() {
        let tokenizer = testing::tokenizer();
        let emoji = tokenizer.encode("😀").unwrap();
        assert_eq!(stream(&tokenizer, "é", &emoji), ["", "", "", "😀", ""]);
        assert_eq!(stream(&tokenizer, "\u{fffd}", &emoji[..2]), ["", "", "\u{fffd}"]);
    }

    #[test]
    fn pieces_add_up_to_the_whole_text() {
        let tokenizer = testing::tokenizer();
        // Any byte, any merged Token, and ids that the Tokenizer does not know.
        let tokens = proptest::collection::vec(0_u32..330, 0..40);
        proptest!(crate::ops::testing::seeded(2000), |(prompt in "\\PC{1,6}", tokens in tokens)| {
            prop_assert_eq!(stream(&tokenizer, &prompt, &tokens).concat(), tokenizer.decode(&tokens).unwrap());
        });
    }
}
