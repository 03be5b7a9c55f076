//! Encoding text that stands in the middle of a sequence, where the name of a control Token is only text.

use tokenizers::{Model, Normalizer, OffsetType, PreTokenizedString, PreTokenizer};

use super::{Tokenizer, guarded};
use crate::error::Result;
use crate::text::marks::{MarkedText, Piece};

impl Tokenizer {
    /// The Tokens of a rendered chat, in which only the template's own control Tokens count as such.
    pub(crate) fn encode_marked(
        &self,
        chat: &MarkedText,
        add_special_tokens: bool,
    ) -> Result<Vec<u32>> {
        if !chat.has_marks() {
            return self.encode(&chat.text(), add_special_tokens);
        }
        let mut ids = Vec::new();
        for (at, piece) in chat.pieces().enumerate() {
            ids.extend(match piece {
                Piece::Template(text) if at == 0 => self.encode(text, false)?,
                Piece::Template(text) => after_newline(text, |text| self.encode(text, false))?,
                Piece::Quoted(name) => self.encode_name(name)?,
            });
        }
        Ok(if add_special_tokens { self.frame(&ids, None)?.0 } else { ids })
    }

    /// The Tokens with which the Model writes `text` after other text. None of them is special.
    pub(crate) fn encode_continuation(&self, text: &str) -> Result<Vec<u32>> {
        let spells_it = |ids: &Vec<u32>| {
            let bytes = ids.iter().flat_map(|&id| self.bytes_of(id).unwrap_or_default());
            !ids.iter().any(|&id| self.is_special(id)) && bytes.eq(text.bytes())
        };
        let usual = self.encode(text, false)?;
        if spells_it(&usual) {
            return Ok(usual);
        }
        let inside = after_newline(text, |text| self.encode(text, false))?;
        if spells_it(&inside) {
            Ok(inside)
        } else {
            after_newline(text, |text| self.encode_plain(text))
        }
    }

    /// The name of a control Token as text. If the vocabulary still yields that Token, the name is split.
    fn encode_name(&self, name: &str) -> Result<Vec<u32>> {
        let ids = after_newline(name, |text| self.encode_plain(text))?;
        let is_reached = self.inner.token_to_id(name).is_some_and(|id| ids.contains(&id));
        match name.ceil_char_boundary(1) {
            cut if is_reached && cut < name.len() => {
                Ok([self.encode_name(&name[..cut])?, self.encode_name(&name[cut..])?].concat())
            }
            _ => Ok(ids),
        }
    }

    /// The Tokens of `text` as if the Tokenizer had no added Tokens.
    fn encode_plain(&self, text: &str) -> Result<Vec<u32>> {
        Ok(guarded(|| {
            let mut pieces = PreTokenizedString::from(text);
            if let Some(normalizer) = self.inner.get_normalizer() {
                pieces.normalize(|piece| normalizer.normalize(piece))?;
            }
            if let Some(splitter) = self.inner.get_pre_tokenizer() {
                splitter.pre_tokenize(&mut pieces)?;
            }
            pieces.tokenize(|piece| self.inner.get_model().tokenize(piece.get()))?;
            Ok(pieces.into_encoding(None, 0, OffsetType::None)?.get_ids().to_vec())
        })?)
    }
}

/// SentencePiece puts a space before a text. Encoding after a newline, and dropping the newline, avoids the space.
fn after_newline(text: &str, encode: impl Fn(&str) -> Result<Vec<u32>>) -> Result<Vec<u32>> {
    match encode(&format!("\n{text}"))?.strip_prefix(&encode("\n")?[..]) {
        Some(ids) => Ok(ids.into()),
        None => encode(text),
    }
}
