//! The Tokenizer that a GGUF file describes: byte-level BPE, or SentencePiece's BPE.
//!
//! The file has the vocabulary but only a name for the steps around it. The steps here are those of the
//! `tokenizer.json` files that llama.cpp's converter gives each name.

use std::borrow::Cow;

use serde_json::{Value, json};
use tokenizers::AddedToken;
use tokenizers::models::bpe::{BPE, Merges, Vocab};

use super::{Tokenizer, guarded};
use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::gguf::Header;
use crate::text::template::Template;

const TOKENS: &str = "tokenizer.ggml.tokens";

// The kinds in `tokenizer.ggml.token_type`.
const NORMAL: u8 = 1;
const UNKNOWN: u8 = 2;
const CONTROL: u8 = 3;
const USER_DEFINED: u8 = 4;
const UNUSED: u8 = 5;

/// Limits far above any real vocabulary's, which bound the time and memory that building takes.
const LONGEST_TOKEN: usize = 1024;
const MOST_ADDED_BYTES: usize = 1 << 20;
const MOST_MERGE_BYTES: usize = 64 << 20;

/// Tokens that end a turn although a file's metadata often names only another, as in llama.cpp.
const TURN_ENDS: [&str; 9] = [
    "<turn|>",
    "<|tool_response>",
    "<|im_end|>",
    "<|eot_id|>",
    "<|eom_id|>",
    "<|end|>",
    "<end_of_turn>",
    "<|endoftext|>",
    "<|end_of_text|>",
];

/// The same, but only if the file marks them as special: some vocabularies have them as text.
const TEXT_ENDS: [&str; 3] = ["<eos>", "</s>", "<｜end▁of▁sentence｜>"];

/// How byte-level BPE cuts a text into words first.
#[derive(Clone, Copy, PartialEq)]
enum Words {
    Gpt2,
    /// GPT-2's, after NFC.
    NeoX,
    /// GPT-2's, with each digit apart.
    SingleDigits,
    Qwen,
    /// Qwen's with combining marks as letters, and without NFC, as in llama.cpp.
    Qwen35,
    Cl100k,
    /// The same, and a word that is in the vocabulary skips the merges.
    Llama3,
    Tekken,
}

/// By `tokenizer.ggml.pre`.
const PRE_TOKENIZERS: [(&str, Words); 17] = [
    ("gpt-2", Words::Gpt2),
    ("olmo", Words::NeoX),
    ("mpt", Words::NeoX),
    ("smollm", Words::SingleDigits),
    ("refact", Words::SingleDigits),
    ("starcoder", Words::SingleDigits),
    ("qwen2", Words::Qwen),
    ("deepseek-r1-qwen", Words::Qwen),
    ("qwen35", Words::Qwen35),
    ("lfm2", Words::Llama3),
    ("dbrx", Words::Cl100k),
    ("smaug-bpe", Words::Cl100k),
    ("llama-bpe", Words::Llama3),
    ("llama3", Words::Llama3),
    ("llama-v3", Words::Llama3),
    ("tekken", Words::Tekken),
    ("pixtral", Words::Tekken),
];

impl Words {
    /// `None` for SentencePiece.
    fn of(metadata: &Config) -> Result<Option<Self>> {
        let one_of = |key, known: &[&str]| metadata.require_one_of(key, metadata.get(key)?, known);
        if one_of("tokenizer.ggml.model", &["gpt2", "llama", "gemma4"])? > 0 {
            return Ok(None);
        }
        // Files from before May 2024 name no pre-tokenizer, and only some families have always the same.
        let key = "tokenizer.ggml.pre";
        Ok(Some(match (metadata.mentions(key), &*architecture(metadata)?) {
            (true, _) => PRE_TOKENIZERS[one_of(key, &PRE_TOKENIZERS.map(|(name, _)| name))?].1,
            (false, "gpt2") => Self::Gpt2,
            (false, "gptneox") => Self::NeoX,
            (false, _) => {
                return Err(metadata.error(format!(
                    "{key} is missing, so the file is too old: convert the Model again"
                )));
            }
        }))
    }

    fn takes_whole_words(self) -> bool {
        matches!(self, Self::Llama3 | Self::Tekken)
    }

    fn pattern(self) -> Option<String> {
        let [lead, spaces] = [r"[^\r\n\p{L}\p{N}]?", r"\s*[\r\n]+|\s+(?!\S)|\s+"];
        let [upper, lower] = [r"[\p{Lu}\p{Lt}\p{Lm}\p{Lo}\p{M}]", r"[\p{Ll}\p{Lm}\p{Lo}\p{M}]"];
        let letters = if self == Self::Qwen35 { r"\p{L}\p{M}" } else { r"\p{L}" };
        let plain = format!(r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|{lead}[{letters}]+");
        let (words, digits, after_marks) = match self {
            Self::Gpt2 | Self::NeoX | Self::SingleDigits => return None,
            Self::Qwen | Self::Qwen35 => (plain, "", ""),
            Self::Cl100k | Self::Llama3 => (plain, "{1,3}", ""),
            Self::Tekken => (format!("{lead}{upper}*{lower}+|{lead}{upper}+{lower}*"), "", "/"),
        };
        Some(format!(
            r"{words}|\p{{N}}{digits}| ?[^\s{letters}\p{{N}}]+[\r\n{after_marks}]*|{spaces}"
        ))
    }

    /// The steps, in the form of `tokenizer.json`.
    fn steps(self) -> Value {
        let pattern = self.pattern();
        let bytes = json!({"type": "ByteLevel", "add_prefix_space": false, "trim_offsets": false, "use_regex": pattern.is_none()});
        let split = |pattern| json!({"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": false});
        let digits = (self == Self::SingleDigits)
            .then(|| json!({"type": "Digits", "individual_digits": true}));
        let splitters =
            Vec::from_iter(pattern.map(split).into_iter().chain(digits).chain([bytes.clone()]));
        json!({
            "normalizer": matches!(self, Self::NeoX | Self::Qwen).then(|| json!({"type": "NFC"})),
            "pre_tokenizer": {"type": "Sequence", "pretokenizers": splitters},
            "decoder": bytes,
        })
    }
}

fn architecture(metadata: &Config) -> Result<String> {
    Ok(metadata.get("general.architecture")?.unwrap_or_default())
}

/// As in llama.cpp, the prefix goes before a text and after each special Token.
fn sentencepiece_steps(has_prefix: bool) -> Value {
    let replace = |old, new| json!({"type": "Replace", "pattern": {"String": old}, "content": new});
    let mut normalizers = vec![replace(" ", "▁")];
    let mut decoders =
        vec![replace("▁", " "), json!({"type": "ByteFallback"}), json!({"type": "Fuse"})];
    if has_prefix {
        normalizers.push(json!({"type": "Prepend", "prepend": "▁"}));
        decoders.push(json!({"type": "Strip", "content": " ", "start": 1, "stop": 0}));
    }
    json!({
        "normalizer": {"type": "Sequence", "normalizers": normalizers},
        "decoder": {"type": "Sequence", "decoders": decoders},
    })
}

/// Each Token's text and kind, by id.
struct Vocabulary<'a> {
    header: &'a Header,
    texts: Vec<Cow<'a, str>>,
    kinds: Vec<u8>,
}

impl<'a> Vocabulary<'a> {
    fn read(header: &'a Header) -> Result<Self> {
        let texts = header.texts(TOKENS);
        let mut kinds = Vec::from_iter(
            header.numbers("tokenizer.ggml.token_type").iter().map(|&kind| kind as u8),
        );
        kinds.resize(texts.len(), NORMAL);
        for (text, kind) in texts.iter().zip(&mut kinds) {
            if TURN_ENDS.contains(&&**text) {
                *kind = CONTROL;
            }
        }
        let this = Self { header, texts, kinds };
        let added_bytes: usize = this.added().map(|token| token.content.len()).sum();
        if added_bytes > MOST_ADDED_BYTES
            || this.texts.iter().any(|text| text.len() > LONGEST_TOKEN)
        {
            return Err(header.metadata.error(format!(
                "a Token may have {LONGEST_TOKEN} bytes, and the added Tokens {MOST_ADDED_BYTES} together"
            )));
        }
        Ok(this)
    }

    /// The Tokens that have a text: each id, text and kind.
    fn used(&self) -> impl Iterator<Item = (u32, &str, u8)> {
        let all =
            (0..).zip(&self.texts).zip(&self.kinds).map(|((id, text), &kind)| (id, &**text, kind));
        all.filter(|&(_, text, kind)| kind != UNUSED && !text.is_empty())
    }

    /// The Tokens that are matched in a text before it is cut into words.
    fn added(&self) -> impl Iterator<Item = AddedToken> {
        let added =
            self.used().filter(|(.., kind)| [UNKNOWN, CONTROL, USER_DEFINED].contains(kind));
        added.map(|(_, text, kind)| AddedToken::from(text, kind != USER_DEFINED).normalized(false))
    }

    /// The id and text of the Token with this `role`, such as `bos`.
    fn named(&self, role: &str) -> Result<Option<(u32, &str)>> {
        let id: Option<u32> =
            self.header.metadata.get(&format!("tokenizer.ggml.{role}_token_id"))?;
        Ok(id.and_then(|id| Some((id, &**self.texts.get(id as usize)?))))
    }

    fn listed_merges(&self) -> Result<Merges> {
        let pair = |line: &Cow<str>| {
            let cut = line.char_indices().skip(1).find(|&(_, letter)| letter == ' ')?.0;
            Some((line[..cut].to_owned(), line[cut + 1..].to_owned()))
        };
        let merges: Option<Merges> =
            self.header.texts("tokenizer.ggml.merges").iter().map(pair).collect();
        let merges = merges.filter(|_| self.header.list_length("tokenizer.ggml.merges").is_some());
        merges.ok_or_else(|| {
            self.header.metadata.error("tokenizer.ggml.merges must list pairs of Tokens")
        })
    }

    /// SentencePiece joins any two neighbours that make a Token, the Token with the highest score first.
    fn merges_by_score(&self, ids: &Vocab) -> Result<Merges> {
        let scores = self.header.numbers("tokenizer.ggml.scores");
        let score = |id: u32| scores.get(id as usize).copied().unwrap_or(0.0);
        let mut made = Vec::from_iter(self.used().filter(|&(.., kind)| kind == NORMAL));
        made.sort_by(|a, b| score(b.0).total_cmp(&score(a.0)));
        let (mut merges, mut bytes) = (Merges::new(), 0);
        for (_, text, _) in made {
            let pairs = text.char_indices().skip(1).map(|(cut, _)| text.split_at(cut));
            let mut pairs =
                Vec::from_iter(pairs.filter_map(|(a, b)| Some((ids.get(a)?, ids.get(b)?, a, b))));
            pairs.sort_unstable();
            bytes += pairs.len() * (text.len() + size_of::<(String, String)>());
            merges.extend(pairs.into_iter().map(|(.., a, b)| (a.to_owned(), b.to_owned())));
            if bytes > MOST_MERGE_BYTES {
                return Err(self
                    .header
                    .metadata
                    .error(format!("the pairs of Tokens take over {MOST_MERGE_BYTES} bytes")));
            }
        }
        Ok(merges)
    }

    /// The step that puts the start and end Tokens around a Prompt, as the file asks.
    fn framing(&self, starts_by_default: bool) -> Result<Value> {
        let (mut pieces, mut tokens) =
            (vec![json!({"Sequence": {"id": "A", "type_id": 0}})], json!({}));
        for (role, default, place) in [("eos", false, 1), ("bos", starts_by_default, 0)] {
            let is_added = self.header.metadata.get(&format!("tokenizer.ggml.add_{role}_token"))?;
            // Early files of Gemma 4 say no, and llama.cpp overrules them too.
            let is_needed = role == "bos"
                && architecture(&self.header.metadata)? == "gemma4"
                && starts_by_default;
            if let Some((id, text)) =
                self.named(role)?.filter(|_| is_needed || is_added.unwrap_or(default))
            {
                pieces.insert(place, json!({"SpecialToken": {"id": role, "type_id": 0}}));
                tokens[role] = json!({"id": role, "ids": [id], "tokens": [text]});
            }
        }
        Ok(
            json!({"type": "TemplateProcessing", "single": pieces, "pair": pieces, "special_tokens": tokens}),
        )
    }
}

impl Tokenizer {
    /// Refuses a kind of Tokenizer that is not supported, and returns the number of Tokens.
    pub(crate) fn check_gguf(header: &Header) -> Result<usize> {
        Words::of(&header.metadata)?;
        header
            .list_length(TOKENS)
            .ok_or_else(|| header.metadata.error(format!("{TOKENS} is missing")))
    }

    /// The Tokenizer with its chat template.
    pub(crate) fn from_gguf(header: &Header) -> Result<Self> {
        let metadata = &header.metadata;
        let (words, vocabulary) = (Words::of(metadata)?, Vocabulary::read(header)?);
        let ids: Vocab = vocabulary.used().map(|(id, text, _)| (text.to_owned(), id)).collect();
        let (mut steps, merges) = match words {
            Some(words) => (words.steps(), vocabulary.listed_merges()?),
            None if metadata.get::<String>("tokenizer.ggml.model")?.as_deref()
                == Some("gemma4") =>
            {
                (sentencepiece_steps(false), vocabulary.listed_merges()?)
            }
            None => {
                let has_prefix = metadata
                    .get("tokenizer.ggml.add_space_prefix")?
                    .unwrap_or(architecture(metadata)? != "gemma3");
                (sentencepiece_steps(has_prefix), vocabulary.merges_by_score(&ids)?)
            }
        };
        steps["post_processor"] = vocabulary.framing(words.is_none_or(Words::takes_whole_words))?;
        steps["model"] = json!({"type": "BPE", "vocab": {}, "merges": []});
        let mut model = BPE::builder()
            .vocab_and_merges(ids, merges)
            .byte_fallback(words.is_none())
            .ignore_merges(words.is_some_and(Words::takes_whole_words));
        if let Some((_, text)) = vocabulary.named("unknown")?.filter(|_| words.is_none()) {
            model = model.unk_token(text.into());
        }
        let inner = guarded(|| {
            let mut inner: tokenizers::Tokenizer = steps.to_string().parse()?;
            inner.with_model(model.build()?).add_tokens(vocabulary.added())?;
            Ok(inner)
        });
        let mut this = Self::new(inner.map_err(|error| Self::damaged(&metadata.path, error))?);
        for (role, name) in [("bos", "bos"), ("eos", "eos"), ("unknown", "unk"), ("padding", "pad")]
        {
            let token = vocabulary.named(role)?;
            this.special.extend(token.map(|(_, text)| (format!("{name}_token"), text.to_owned())));
        }
        let for_tools = metadata.get("tokenizer.chat_template.tool_use")?;
        this.template = Template::of(metadata.get("tokenizer.chat_template")?, for_tools);
        Ok(this)
    }

    /// The Tokens that end a Generation: those that the file names, and the usual ends of a turn.
    pub(crate) fn gguf_end_tokens(&self, metadata: &Config) -> Result<Vec<u32>> {
        let named = ["eos", "eot", "eom"]
            .map(|role| metadata.get(&format!("tokenizer.ggml.{role}_token_id")));
        let special =
            |text: &&str| Ok(self.inner.token_to_id(text).filter(|&id| self.is_special(id)));
        let usual = TURN_ENDS.iter().chain(&TEXT_ENDS).map(special);
        let mut ends = Vec::new();
        for id in named.into_iter().chain(usual) {
            let new = id?.filter(|id| !ends.contains(id));
            ends.extend(new);
        }
        Ok(ends)
    }
}
