//! A Model's Tokens as llguidance sees them.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::error::{InferenceError, Result};
use crate::model::Tokenizer;

/// At 1 to 2 KB each, these bound the memory of one sequence's lexer.
const MOST_LEXER_STATES: usize = 50_000;

#[derive(Clone)]
pub(super) struct Vocabulary {
    pub tokenizer: Arc<Tokenizer>,
    pub size: usize,
    pub end_tokens: Vec<u32>,
}

impl Vocabulary {
    pub fn factory(&self) -> Result<ParserFactory> {
        let mut ends: Vec<u32> =
            self.end_tokens.iter().copied().filter(|&id| (id as usize) < self.size).collect();
        let word = |id: u32| {
            let is_special = self.tokenizer.is_special(id) || ends.contains(&id);
            let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            Ok(marker.into_iter().chain(self.tokenizer.bytes_of(id)?).collect())
        };
        let mut words: Vec<Vec<u8>> = (0..self.size as u32).map(word).collect::<Result<_>>()?;
        if ends.is_empty() {
            // The library needs one. It lies beyond every mask.
            ends.push(self.size as u32);
            words.push(b"\xff<end>".into());
        }
        let trie = TokTrie::from(&TokRxInfo::new(words.len() as u32, ends[0]), &words)
            .with_eos_tokens(&ends);
        let tokens: TokEnv = Arc::new(Tokens { trie, tokenizer: Arc::clone(&self.tokenizer) });
        let mut factory = ParserFactory::new_simple(&tokens)
            .map_err(|error| InferenceError::TokenizationError(error.to_string()))?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.verbose_errors) = (MOST_LEXER_STATES, false);
        Ok(factory)
    }
}

struct Tokens {
    trie: TokTrie,
    tokenizer: Arc<Tokenizer>,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    /// Text that a grammar forces gets the Tokenizer's own Tokens, unless those spell something else, as
    /// they do after normalising or with a special Token's name in it.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let spells_it = |ids: &Vec<u32>| {
                ids.iter().all(|&id| (id as usize) < self.trie.vocab_size())
                    && ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes())
            };
            let own = self.tokenizer.encode(text, false).ok().filter(spells_it);
            own.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
