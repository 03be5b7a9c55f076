//! The Tokenizer, as `tokenizer.json` or a GGUF file defines it.

mod gguf;
mod pieces;
mod word_piece;

use std::collections::BTreeMap;
use std::fmt::Display;
use std::panic::{AssertUnwindSafe, catch_unwind};
use std::path::Path;
use std::sync::OnceLock;

use serde_json::Value;
use tokenizers::normalizers::{Lowercase, Sequence};
use tokenizers::{AddedToken, Decoder, Encoding, Token};

use super::chat::Chat;
use super::control::{ControlTokens, REPLY_MARKERS};
use super::marks::MarkedText;
use super::template;
use super::template::{SpecialTokens, Template};
use super::tokenizer_class;
use super::tools::Calling;
use crate::error::{InferenceError, Result};
use crate::hub::config::Config;
use crate::hub::files::{TokenizerFiles, VOCABULARY, file_error, read_text};

/// How many Tokens before a cut in a text can depend on what follows the cut.
const MARGIN: usize = 256;

/// A length in bytes that few texts of `tokens` Tokens exceed.
fn usual_bytes(tokens: usize) -> usize {
    6 * (tokens + MARGIN)
}

/// What maps a Model's text to Tokens and back. See [`Engine::tokenizer`](crate::Engine::tokenizer).
pub struct Tokenizer {
    /// Never cloned: each clone leaks a cache.
    inner: tokenizers::Tokenizer,
    longest_token: OnceLock<usize>,
    /// What [`bytes_of`](Self::bytes_of) gave for each Token.
    bytes: OnceLock<Vec<OnceLock<Box<[u8]>>>>,
    special: SpecialTokens,
    template: Option<Template>,
    /// `chat_control_tokens` from the settings.
    listed_controls: Option<Vec<String>>,
    controls: OnceLock<Result<ControlTokens>>,
}

impl Tokenizer {
    pub(crate) fn open(files: &TokenizerFiles) -> Result<Self> {
        if files.definition.ends_with(VOCABULARY) {
            Self::from_vocabulary(files)
        } else {
            Self::read(&files.definition)
        }
    }

    pub(crate) fn read(path: &Path) -> Result<Self> {
        Self::parse(&read_text(path)?, path)
    }

    fn parse(text: &str, path: &Path) -> Result<Self> {
        let inner = guarded(|| {
            // The generic `from_bytes` would be compiled here, and add a quarter to the build.
            let mut inner: tokenizers::Tokenizer = text.parse()?;
            // A file may ask for truncation and padding, which would change Prompts silently.
            inner.with_truncation(None)?.with_padding(None);
            inner.encode_fast("", true)?;
            Ok(inner)
        });
        inner.map(Self::new).map_err(|error| Self::damaged(path, error))
    }

    fn new(inner: tokenizers::Tokenizer) -> Self {
        Self {
            inner,
            longest_token: OnceLock::new(),
            bytes: OnceLock::new(),
            special: SpecialTokens::new(),
            template: None,
            listed_controls: None,
            controls: OnceLock::new(),
        }
    }

    pub(crate) fn damaged(path: &Path, cause: impl Display) -> InferenceError {
        file_error(path, format!("not a valid Tokenizer ({cause}): copy or download it again"))
    }

    /// Configures a Tokenizer with its chat template, and returns its settings. Where `tokenizer_config.json` names no start or end Token, the
    /// Model's `config` and `ends` supply them.
    pub(crate) fn configure(
        &mut self,
        files: &TokenizerFiles,
        config: &Config,
        ends: &[u32],
    ) -> Result<Config> {
        let settings = self.read_settings(files, config)?;
        self.template = Template::find(files, &settings)?;
        self.add_listed_tokens(&settings)?;
        self.listed_controls = settings.get("chat_control_tokens")?;
        let start: Option<u32> = config.get("bos_token_id").unwrap_or(None);
        // A null `bos_token` says that there is no such Token.
        let start = start.filter(|_| !settings.mentions("bos_token"));
        if let Some(text) = start.and_then(|id| self.inner.id_to_token(id)) {
            self.special.entry("bos_token".into()).or_insert(text);
        }
        if let Some(text) = ends.first().and_then(|&end| self.inner.id_to_token(end)) {
            self.special.entry("eos_token".into()).or_insert(text);
        }
        Ok(settings)
    }

    /// Adds the Tokens that only the `settings` list, in the order of their ids, as transformers does.
    fn add_listed_tokens(&mut self, settings: &Config) -> Result<()> {
        let listed: BTreeMap<String, Value> =
            settings.get("added_tokens_decoder")?.unwrap_or_default();
        let known = self.inner.get_added_vocabulary().get_vocab();
        let missing = |(id, token): (&String, &Value)| {
            let content =
                token["content"].as_str().filter(|&content| !known.contains_key(content))?;
            let is_special =
                token["special"] == true || self.special.values().any(|name| name == content);
            let added = AddedToken::from(content, is_special)
                .single_word(token["single_word"] == true)
                .lstrip(token["lstrip"] == true)
                .rstrip(token["rstrip"] == true)
                .normalized(token["normalized"].as_bool().unwrap_or(!is_special));
            Some((id.parse::<u32>().ok()?, added))
        };
        let missing = BTreeMap::from_iter(listed.iter().filter_map(missing));
        if !missing.is_empty() {
            guarded(|| self.inner.add_tokens(missing.into_values()))?;
        }
        Ok(())
    }

    /// Reads `tokenizer_config.json`, follows its class and notes its special Tokens. Returns its content,
    /// which is empty if there is no such file.
    pub(crate) fn read_settings(
        &mut self,
        files: &TokenizerFiles,
        config: &Config,
    ) -> Result<Config> {
        let settings = settings(files)?;
        tokenizer_class::follow(&mut self.inner, config, &settings)?;
        if files.definition.ends_with(VOCABULARY) && self.inner.get_pre_tokenizer().is_none() {
            let problem = "this Model's Tokenizer is not BERT's, and needs a tokenizer.json: save one with save_pretrained()";
            return Err(file_error(&files.definition, problem));
        }
        let extra = settings.get::<Value>("extra_special_tokens")?.unwrap_or_default();
        let named = settings.entries().filter(|(name, _)| name.ends_with("_token"));
        for (name, token) in named.chain(extra.as_object().into_iter().flatten()) {
            // Either the Token's text, or an object with the text under "content".
            let text = token.as_str().or(token["content"].as_str());
            self.special.extend(text.map(|text| (name.clone(), text.to_owned())));
        }
        Ok(settings)
    }

    pub(crate) fn lower_case(&mut self) -> Result<()> {
        let steps = [Lowercase.into()].into_iter().chain(self.inner.get_normalizer().cloned());
        self.inner.with_normalizer(Some(Sequence::new(steps.collect())))?;
        Ok(())
    }

    /// Adds the special Tokens around a text or a pair. Returns the ids, and each Token's segment.
    pub(crate) fn frame(
        &self,
        first: &[u32],
        second: Option<&[u32]>,
    ) -> Result<(Vec<u32>, Vec<u8>)> {
        let encoding = |ids: &[u32], segment| {
            let tokens = ids.iter().map(|&id| Token::new(id, String::new(), (0, 0)));
            Encoding::from_tokens(tokens.collect(), segment)
        };
        let (first, second) = (encoding(first, 0), second.map(|ids| encoding(ids, 1)));
        let framed = guarded(|| self.inner.post_process(first, second, true))?;
        Ok((
            framed.get_ids().into(),
            framed.get_type_ids().iter().map(|&segment| segment as u8).collect(),
        ))
    }

    /// The text of the Token that marks the start of a text, if the Model names one.
    pub fn bos_token(&self) -> Option<&str> {
        self.special.get("bos_token").map(String::as_str)
    }

    /// The text of the end-of-text Token.
    pub fn eos_token(&self) -> Option<&str> {
        self.special.get("eos_token").map(String::as_str)
    }

    pub(crate) fn id_of(&self, token: &str) -> Option<u32> {
        self.inner.token_to_id(token)
    }

    pub(crate) fn eos_id(&self) -> Option<u32> {
        self.id_of(self.eos_token()?)
    }

    /// The Jinja source of the Model's chat template, if it has one.
    pub fn chat_template(&self) -> Option<&str> {
        self.template.as_ref().map(|template| template.source.as_str())
    }

    /// The Prompt that the chat template makes of `chat`, with all its special Tokens.
    pub fn render(&self, chat: &Chat) -> Result<String> {
        Ok(self.render_marked(chat)?.text())
    }

    /// The Tokens of the Prompt that the chat template makes of `chat`. A special Token's name inside a
    /// message is encoded as text.
    pub fn encode_chat(&self, chat: &Chat, add_special_tokens: bool) -> Result<Vec<u32>> {
        self.encode_marked(&self.render_marked(chat)?, add_special_tokens)
    }

    /// The names of the Tokens that only the `template` may write.
    pub(super) fn control_names(&self, template: &Template) -> Vec<&str> {
        let is_control = |token: &&AddedToken| match &self.listed_controls {
            _ if token.special => true,
            Some(listed) => listed.contains(&token.content),
            None => !token.content.trim().is_empty() && template.mentions(&token.content),
        };
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().values();
        added.filter(is_control).map(|token| token.content.as_str()).collect()
    }

    pub(super) fn special_tokens(&self) -> &SpecialTokens {
        &self.special
    }

    pub(crate) fn unknown_id(&self) -> Option<u32> {
        self.id_of(self.special.get("unk_token")?)
    }

    pub(crate) fn render_marked(&self, chat: &Chat) -> Result<MarkedText> {
        let template = self.template()?;
        let controls = self
            .controls
            .get_or_init(|| ControlTokens::new(self.control_names(template).into_iter()));
        let marked = controls.as_ref().map_err(Clone::clone)?.mark(chat);
        template.render(&marked, &self.special).map(MarkedText)
    }

    pub(crate) fn set_template(&mut self, source: String) {
        (self.template, self.controls) = (Template::of(Some(source), None), OnceLock::new());
    }

    #[cfg(test)]
    pub(crate) fn with_template(mut self, source: String) -> Self {
        self.set_template(source);
        self.special
            .extend(["bos_token", "eos_token"].map(|name| (name.into(), "<|endoftext|>".into())));
        self
    }

    pub(crate) fn calling(&self, chat: &Chat) -> Result<Option<Calling>> {
        self.template()?.calling(chat, &self.special)
    }

    fn template(&self) -> Result<&Template> {
        self.template.as_ref().ok_or_else(|| template::no_chat("no chat template"))
    }

    /// Whether a Token is special, and so never part of a text. Reply markers count as text.
    pub(crate) fn is_special(&self, id: u32) -> bool {
        let added = self.inner.get_added_vocabulary().get_added_tokens_decoder().get(&id);
        added.is_some_and(|token| token.special && !REPLY_MARKERS.contains(&token.content.as_str()))
    }

    /// The Tokens of `text`, with or without those that the Tokenizer puts around a Prompt.
    pub fn encode(&self, text: &str, add_special_tokens: bool) -> Result<Vec<u32>> {
        Ok(guarded(|| self.inner.encode_fast(text, add_special_tokens))?.get_ids().to_vec())
    }

    /// Encodes only enough of `text` to get `wanted` Tokens, and at most `most_bytes` of it, since each Token
    /// costs microseconds and hundreds of bytes. Returns the Tokens and the number of bytes encoded.
    pub(crate) fn encode_start(
        &self,
        text: &str,
        wanted: usize,
        most_bytes: usize,
    ) -> Result<(Vec<u32>, usize)> {
        let mut bytes = usual_bytes(wanted);
        loop {
            let start = &text[..text.floor_char_boundary(bytes.min(most_bytes))];
            let mut ids = self.encode(start, false)?;
            if start.len() == text.len() {
                return Ok((ids, text.len()));
            }
            ids.truncate(ids.len().saturating_sub(MARGIN));
            if ids.len() >= wanted || bytes >= most_bytes {
                return Ok((ids, start.len()));
            }
            bytes *= 2;
        }
    }

    /// Whether the start of a long `text` already has more than `tokens` Tokens.
    pub(crate) fn is_far_over(&self, text: &str, tokens: usize) -> Result<bool> {
        Ok(text.len() > usual_bytes(tokens + 1)
            && self.encode_start(text, tokens + 1, usize::MAX)?.1 < text.len())
    }

    /// [`encode`](Self::encode), and the code point at which each Token starts.
    pub(crate) fn encode_with_offsets(
        &self,
        text: &str,
        add_special_tokens: bool,
    ) -> Result<(Vec<u32>, Vec<usize>)> {
        let encoding = guarded(|| self.inner.encode_char_offsets(text, add_special_tokens))?;
        let mut covered = 0;
        // A range may leave out its Token's leading space, and is (0, 0) for a Token that was added.
        let start = |&(start, end): &(usize, usize)| {
            let start = if end == 0 { covered } else { start.min(covered) };
            covered = covered.max(end);
            start
        };
        Ok((encoding.get_ids().to_vec(), encoding.get_offsets().iter().map(start).collect()))
    }

    /// The text of `ids`. Special Tokens are printed, and ids that the Tokenizer lacks have no text.
    pub fn decode(&self, ids: &[u32]) -> Result<String> {
        Ok(guarded(|| self.inner.decode(ids, false))?)
    }

    /// What a Token stands for in the middle of a text, which may be part of a character. Empty for
    /// an id that the Tokenizer lacks.
    pub fn bytes_of(&self, id: u32) -> Result<Vec<u8>> {
        let slots =
            self.bytes.get_or_init(|| vec![OnceLock::new(); self.inner.get_vocab_size(false)]);
        let Some(slot) = slots.get(id as usize) else { return self.spell(id) };
        if let Some(bytes) = slot.get() {
            return Ok(bytes.to_vec());
        }
        self.spell(id).inspect(|bytes| _ = slot.set(bytes[..].into()))
    }

    /// What a Token stands for at the start of a text, where SentencePiece drops its space.
    pub(crate) fn opening_bytes_of(&self, id: u32) -> Result<Vec<u8>> {
        let mut bytes = self.bytes_of(id)?;
        if bytes.starts_with(b" ") && !self.decode(&[id])?.starts_with(' ') {
            bytes.remove(0);
        }
        Ok(bytes)
    }

    fn spell(&self, id: u32) -> Result<Vec<u8>> {
        let Some(token) = self.inner.id_to_token(id) else { return Ok(Vec::new()) };
        let decode = |tokens: &[&str]| match self.inner.get_decoder() {
            Some(decoder) => guarded(|| decoder.decode(tokens.iter().map(|&t| t.into()).collect())),
            None => Ok(tokens.join(" ")),
        };
        // Decoders treat the first and the last Token differently, so this one is decoded between two others.
        let (between, pair) = (decode(&["a", &token, "a"])?, decode(&["a", "a"])?);
        let inside = |(before, after)| between.strip_prefix(before)?.strip_suffix(after);
        let text = pair.split_at_checked(1).and_then(inside).unwrap_or(&token);
        let raw = text.contains(char::REPLACEMENT_CHARACTER).then(|| spelled_bytes(&token));
        Ok(raw.flatten().unwrap_or_else(|| text.into()))
    }

    /// No Token stands for more bytes of text than this.
    pub(crate) fn longest_token(&self) -> usize {
        let measure = || self.inner.get_vocab(true).keys().map(String::len).max().unwrap_or(1);
        *self.longest_token.get_or_init(measure)
    }
}

/// `tokenizer_config.json`, which is empty if there is no such file.
fn settings(files: &TokenizerFiles) -> Result<Config> {
    files.config.as_deref().map_or_else(|| Ok(Config::default()), Config::read)
}

/// The bytes of a Token that is `<0xE2>` or the like, or is in GPT-2's alphabet of bytes.
fn spelled_bytes(token: &str) -> Option<Vec<u8>> {
    if let Some(digits) = token.strip_prefix("<0x").and_then(|rest| rest.strip_suffix('>')) {
        return hex::decode(digits).ok();
    }
    // Visible Latin-1 characters stand for themselves. The other bytes follow in order from U+0100.
    let hidden = || (0..=b' ').chain(0x7f..=0xa0).chain([0xad]);
    token.chars().map(|c| u8::try_from(c).ok().or_else(|| hidden().nth(c as usize - 256))).collect()
}

/// The tokenizers crate panics on some inconsistent files. That must fail one request, not a thread.
fn guarded<T>(call: impl FnOnce() -> tokenizers::Result<T>) -> tokenizers::Result<T> {
    catch_unwind(AssertUnwindSafe(call))
        .unwrap_or_else(|_| Err("the Tokenizer is inconsistent".into()))
}
