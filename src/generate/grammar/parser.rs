//! llguidance's parser, with bounds on its work and its memory that do not depend on a clock.

use std::panic::AssertUnwindSafe;

use llguidance::api::{StopReason, TopLevelGrammar};
use llguidance::derivre::NextByte;
use llguidance::earley::{self, ParserRecognizer};
use llguidance::toktrie::{Recognizer, TokTrie};
use llguidance::{CancellationHandle, TokenParser, panic_utils};

use super::vocabulary::Vocabulary;
use crate::ops::TokenMask;

/// The memory limit of one parser, including its lexer.
const LARGEST_PARSER_MIB: usize = 64;

/// llguidance parses all forced text at once, and a small grammar can force gigabytes. Forced text of
/// more bytes than this is generated one Token at a time instead.
const LONGEST_FORCED: usize = 4096;

const REPLAYED_AT_ONCE: usize = 64;

/// Bytes per Earley item and its parameter, allowing for vectors that double as they grow.
const BYTES_OF_AN_ITEM: usize = 32;

/// Why a parser cannot go on.
#[derive(Clone, Debug, PartialEq)]
pub(super) enum Stuck {
    /// No Token may follow, and the text may not end.
    DeadEnd,
    /// A limit was reached. The message is llguidance's or ours.
    TooCostly(String),
}

/// What the grammar allows next.
#[derive(Clone)]
pub(super) struct Next {
    /// The allowed Tokens, excluding end Tokens. `None` if no more text can follow.
    pub mask: Option<TokenMask>,
    pub may_end: bool,
}

/// Clones share a lexer, which grows with use.
#[derive(Clone)]
pub(super) struct Parser {
    inner: TokenParser,
    /// How many Earley items the text so far has created.
    items: usize,
}

/// Runs llguidance, which panics at some of its limits.
fn guarded<T>(call: impl FnOnce() -> Result<T, Stuck>) -> Result<T, Stuck> {
    panic_utils::catch_unwind(AssertUnwindSafe(|| Ok(call())))
        .unwrap_or_else(|panic| Err(costly(panic)))
}

fn costly(error: impl ToString) -> Stuck {
    let message = error.to_string();
    let cause = message.lines().next().unwrap_or_default();
    // Drop llguidance's advice after the "; ", which is meant for authors of Lark.
    Stuck::TooCostly(format!("{:.300}", cause.split("; ").next().unwrap_or_default()))
}

impl Parser {
    /// Fails with llguidance's message. Warnings fail too: they mean that part of the grammar is ignored.
    pub fn new(vocabulary: &Vocabulary, grammar: TopLevelGrammar) -> Result<Self, String> {
        let created = panic_utils::catch_unwind(AssertUnwindSafe(|| {
            let mut inner = vocabulary.factory.create_parser(grammar)?;
            inner.start_without_prompt();
            Ok(inner)
        }));
        let mut inner = created.map_err(|error| {
            let cause = error.root_cause().to_string();
            cause.split("\n<backtrace>").next().unwrap_or_default().to_owned()
        })?;
        inner.grammar_warnings().pop().map_or(Ok(Self { inner, items: 0 }), Err)
    }

    /// A clone with a lexer of its own.
    pub fn detached(&self) -> Self {
        Self { inner: self.inner.deep_clone(), ..*self }
    }

    pub fn cancellation(&mut self) -> CancellationHandle {
        self.inner.enable_cancellation()
    }

    /// Estimated memory of the lexer and the Earley chart. The lexer's tables double as they grow.
    pub fn bytes(&self) -> usize {
        2 * self.inner.parser.lexer_stats().num_bytes + BYTES_OF_AN_ITEM * self.items
    }

    /// Consumes `tokens`, which the masks allowed, and computes what may follow them.
    pub fn advance(&mut self, tokens: &[u32], vocabulary: &Vocabulary) -> Result<Next, Stuck> {
        guarded(|| {
            let before = self.inner.parser_stats().all_items;
            for (at, &token) in tokens.iter().enumerate() {
                // Only computing a mask refills the lexer's fuel, which a long replay would exhaust.
                if at % REPLAYED_AT_ONCE == REPLAYED_AT_ONCE - 1 {
                    self.inner.token_env = vocabulary.not_forcing.clone();
                    self.inner.compute_mask().map_err(costly)?;
                }
                self.inner.consume_token(token).map_err(costly)?;
            }
            if !tokens.is_empty() && self.inner.check_stop().map_err(costly)? {
                return Ok(Next { mask: None, may_end: true });
            }
            if forces_little(&mut self.inner.parser) {
                self.inner.token_env = vocabulary.forcing.clone();
                self.inner.force_bytes();
            } else {
                self.inner.token_env = vocabulary.not_forcing.clone();
            }
            self.items += self.inner.parser_stats().all_items - before;
            let next = self.next(vocabulary)?;
            match self.bytes() <= LARGEST_PARSER_MIB << 20 {
                true => Ok(next),
                false => Err(costly(format_args!("it takes over {LARGEST_PARSER_MIB} MiB"))),
            }
        })
    }

    fn next(&mut self, vocabulary: &Vocabulary) -> Result<Next, Stuck> {
        let may_end = self.inner.is_accepting();
        let mask = match self.inner.compute_mask() {
            Ok(mut allowed) => {
                // A Lark rule may stop at an end Token, but sampling one would end the whole Generation.
                let ends = vocabulary.forcing.tok_trie().eos_tokens();
                ends.iter().for_each(|&end| allowed.disallow_token(end));
                TokenMask::new(allowed.as_slice(), vocabulary.size)
            }
            Err(_) if self.inner.stop_reason() == StopReason::NoExtensionBias => None,
            Err(error) => return Err(costly(error)),
        };
        if mask.is_none() && !may_end { Err(Stuck::DeadEnd) } else { Ok(Next { mask, may_end }) }
    }
}

/// Whether the text that the grammar forces next is known to be no longer than [`LONGEST_FORCED`].
fn forces_little(parser: &mut earley::Parser) -> bool {
    let forced = |parser: &mut earley::Parser| match parser.is_accepting() {
        true => None,
        false => parser.with_recognizer(only_byte),
    };
    // Pending forced bytes have already been parsed to their end.
    if !parser.currently_forced_bytes().is_empty() || forced(parser).is_none() {
        return true;
    }
    let mut ahead = parser.clone();
    for _ in 0..LONGEST_FORCED {
        match forced(&mut ahead) {
            None => return true,
            Some(TokTrie::SPECIAL_TOKEN_MARKER) => break,
            Some(byte) if ahead.apply_token(&[byte], u32::MAX).is_err() => break,
            Some(_) => {}
        }
    }
    false
}

/// The byte that must come next, if only one may.
fn only_byte(recognizer: &mut ParserRecognizer) -> Option<u8> {
    let state = recognizer.lexer_state();
    if let NextByte::ForcedByte(byte) = recognizer.lexer_mut().next_byte(state) {
        return Some(byte);
    }
    recognizer.trie_started("only_byte");
    let mut allowed = (0..=u8::MAX).filter(|&byte| {
        let is_allowed = recognizer.try_push_byte(byte);
        recognizer.pop_bytes(is_allowed.into());
        is_allowed
    });
    let only = allowed.next().filter(|_| allowed.next().is_none());
    recognizer.trie_finished();
    only
}
