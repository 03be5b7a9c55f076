//! Turning the bytes of Tokens into text piece by piece, although a character may span several.

/// Gives what `String::from_utf8_lossy` would for all the bytes together.
#[derive(Clone, Default)]
pub(crate) struct Detokenizer {
    /// The first bytes of a character.
    held: Vec<u8>,
    /// Code points handed out.
    length: usize,
}

impl Detokenizer {
    /// Goes on from the same bytes, but counts code points from `length`.
    pub fn counting_from(&self, length: usize) -> Self {
        Self { held: self.held.clone(), length }
    }

    /// The code point in which `bytes` start, and the text that they make certain, which may be empty.
    pub fn push(&mut self, bytes: &[u8]) -> (usize, String) {
        let known = self.held.len();
        self.held.extend(bytes);
        let abandoned = known > 0 && !bytes.is_empty() && is_broken(&self.held[..=known]);
        let offset = self.length + usize::from(abandoned);

        let last = self.held.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let certain = self.held.len() - if is_broken(last) { 0 } else { last.len() };
        let piece = String::from_utf8_lossy(self.held.drain(..certain).as_slice()).into_owned();
        self.length += piece.chars().count();
        (offset, piece)
    }

    /// U+FFFD if a character is unfinished.
    pub fn flush(&mut self) -> String {
        String::from_utf8_lossy(&std::mem::take(&mut self.held)).into_owned()
    }
}

/// Whether no further bytes could make `bytes` valid.
fn is_broken(bytes: &[u8]) -> bool {
    str::from_utf8(bytes).is_err_and(|error| error.error_len().is_some())
}

#[cfg(test)]
mod tests {
    use proptest::prelude::*;

    use super::*;
    use crate::model::testing;
    use crate::text::Tokenizer;

    fn pieces(tokenizer: &Tokenizer, tokens: &[u32]) -> Vec<String> {
        let mut stream = Detokenizer::default();
        let mut pieces: Vec<String> =
            tokens.iter().map(|&id| stream.push(&tokenizer.bytes_of(id).unwrap()).1).collect();
        pieces.push(stream.flush());
        pieces
    }

    #[test]
    fn a_character_is_held_until_whole_and_replaced_if_never_finished() {
        let tokenizer = testing::tokenizer("plain");
        let emoji = tokenizer.encode("😀", false).unwrap();
        assert_eq!(pieces(&tokenizer, &emoji), ["", "", "", "😀", ""]);
        assert_eq!(pieces(&tokenizer, &emoji[..2]), ["", "", "\u{fffd}"]);
    }

    #[test]
    fn sentencepiece_spaces_and_byte_fallback_come_out_as_they_went_in() {
        let tokenizer = testing::tokenizer("llama");
        let emoji = tokenizer.encode("😀", false).unwrap();
        assert_eq!(pieces(&tokenizer, &emoji), [" ", "", "", "", "😀", ""]);
        proptest!(crate::ops::testing::seeded(500), |(text in "( |the|a|é|😀|東|\n|\u{fffd}){1,20}")| {
            // Encoding puts a space first, which a continuation must keep.
            let tokens = tokenizer.encode(&text, false).unwrap();
            prop_assert_eq!(pieces(&tokenizer, &tokens).concat(), format!(" {text}"));
        });
    }

    #[test]
    fn offsets_count_code_points() {
        let mut stream = Detokenizer::default();
        let tokens: [&[u8]; 6] = [b"a\xc3", b"\xa9", b"\xf0\x9f", b"b", b"", b"\xc3\xa9c"];
        assert_eq!(tokens.map(|bytes| stream.push(bytes).0), [0, 1, 2, 3, 4, 4]);
    }

    #[test]
    fn pieces_add_up_to_the_whole_text() {
        let tokenizer = testing::tokenizer("plain");
        // Any byte, any merged Token, and ids that the Tokenizer does not know.
        let tokens = proptest::collection::vec(0_u32..330, 0..40);
        proptest!(crate::ops::testing::seeded(2000), |(tokens in tokens)| {
            prop_assert_eq!(pieces(&tokenizer, &tokens).concat(), tokenizer.decode(&tokens).unwrap());
        });
    }
}
