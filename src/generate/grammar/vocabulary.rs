//! A Model's Tokens as llguidance sees them.

use std::sync::Arc;

use llguidance::ParserFactory;
use llguidance::toktrie::{TokEnv, TokRxInfo, TokTrie, TokenizerEnv};

use crate::error::{InferenceError, Result};
use crate::text::Tokenizer;

/// Enough for the longest length-limited string, at one lexer state per byte.
const MOST_LEXER_STATES: usize = 100_000;

/// Limits on Earley items: at one position of the text, and in total for one Token.
const MOST_ITEMS_IN_A_ROW: usize = 8192;
const MOST_ITEMS_IN_A_STEP: usize = 250_000;

/// The lexer's work limit for one Token: under a tenth of a second.
const LEXER_FUEL: u64 = 1_000_000;

pub(super) struct Vocabulary {
    pub factory: ParserFactory,
    /// Under `forcing`, llguidance splits forced text as the Tokenizer would. `not_forcing` allows any split.
    pub forcing: TokEnv,
    pub not_forcing: TokEnv,
    pub size: usize,
}

impl Vocabulary {
    pub fn new(tokenizer: &Arc<Tokenizer>, size: usize, end_tokens: &[u32]) -> Result<Self> {
        let mut ends =
            Vec::from_iter(end_tokens.iter().copied().filter(|&id| (id as usize) < size));
        let word = |id: u32| {
            let is_special = tokenizer.is_special(id) || ends.contains(&id);
            let marker = is_special.then_some(TokTrie::SPECIAL_TOKEN_MARKER);
            Ok(marker.into_iter().chain(tokenizer.bytes_of(id)?).collect())
        };
        let mut words: Vec<Vec<u8>> = (0..size as u32).map(word).collect::<Result<_>>()?;
        if ends.is_empty() {
            // llguidance needs an end Token, so add one with an id outside every mask.
            ends.push(size as u32);
            words.push(b"\xff<end>".into());
        }
        let info = TokRxInfo::new(words.len() as u32, ends[0]);
        let trie = Arc::new(TokTrie::from(&info, &words).with_eos_tokens(&ends));
        let [forcing, not_forcing] = [true, false].map(|is_forcing| -> TokEnv {
            Arc::new(Tokens {
                trie: Arc::clone(&trie),
                tokenizer: Arc::clone(tokenizer),
                is_forcing,
            })
        });
        let mut factory = ParserFactory::new_simple(&forcing)
            .map_err(|error| InferenceError::TokenizationError(error.to_string()))?;
        let limits = factory.quiet().limits_mut();
        (limits.max_lexer_states, limits.verbose_errors) = (MOST_LEXER_STATES, false);
        (limits.max_items_in_row, limits.step_max_items) =
            (MOST_ITEMS_IN_A_ROW, MOST_ITEMS_IN_A_STEP);
        limits.step_lexer_fuel = LEXER_FUEL;
        Ok(Self { factory, forcing, not_forcing, size })
    }

    /// The Tokens with which a choice's label is written. An empty label is the end of the text.
    pub fn spell_label(&self, label: &str) -> Vec<u32> {
        let end = self.forcing.eos_token();
        match label {
            "" => Vec::from_iter(Some(end).filter(|&end| (end as usize) < self.size)),
            _ => self.forcing.tokenize_bytes(label.as_bytes()),
        }
    }
}

struct Tokens {
    trie: Arc<TokTrie>,
    tokenizer: Arc<Tokenizer>,
    is_forcing: bool,
}

impl TokenizerEnv for Tokens {
    fn tok_trie(&self) -> &TokTrie {
        &self.trie
    }

    fn tokenize_is_canonical(&self) -> bool {
        self.is_forcing
    }

    /// The Tokenizer's encoding, or a greedy one if that spells other bytes, as it may after normalisation.
    fn tokenize_bytes(&self, bytes: &[u8]) -> Vec<u32> {
        self.trie.tokenize_with_greedy_fallback(bytes, |text| {
            let spells_it = |ids: &Vec<u32>| {
                ids.iter().all(|&id| (id as usize) < self.trie.vocab_size())
                    && ids.iter().flat_map(|&id| self.trie.token(id)).eq(text.as_bytes())
            };
            let own = self.tokenizer.encode_continuation(text).ok().filter(spells_it);
            own.unwrap_or_else(|| self.trie.greedy_tokenize(text.as_bytes()))
        })
    }
}
