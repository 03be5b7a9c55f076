//! BERT's Tokenizer from a `vocab.txt`, which is all that many older encoders have.

use serde_json::{Map, Value, json};

use super::Tokenizer;
use crate::error::Result;
use crate::hub::config::Config;
use crate::hub::files::{TokenizerFiles, file_error, read_text};

/// Each special Token's key in `tokenizer_config.json`, and its default.
const SPECIAL: [(&str, &str); 5] = [
    ("cls_token", "[CLS]"),
    ("sep_token", "[SEP]"),
    ("unk_token", "[UNK]"),
    ("pad_token", "[PAD]"),
    ("mask_token", "[MASK]"),
];

impl Tokenizer {
    /// The steps before the vocabulary come later, from the Tokenizer's class.
    pub(super) fn from_vocabulary(files: &TokenizerFiles) -> Result<Self> {
        let (path, settings) = (&files.definition, super::settings(files)?);
        let classes = [
            "BertTokenizer",
            "BertTokenizerFast",
            "DistilBertTokenizer",
            "DistilBertTokenizerFast",
        ];
        if let Some(class) =
            settings.get::<String>("tokenizer_class")?.filter(|class| !classes.contains(&&**class))
        {
            let problem =
                format!("a {class:.100} needs a tokenizer.json: save one with save_pretrained()");
            return Err(file_error(path, problem));
        }
        let text = read_text(path)?;
        let vocabulary =
            Map::from_iter(text.lines().enumerate().map(|(id, token)| (token.into(), id.into())));
        let special = SPECIAL.map(|(key, default)| special_token(&settings, key, default));
        let id = |token: &String| {
            vocabulary
                .get(token)
                .ok_or_else(|| Self::damaged(path, format!("it has no {token:.100}")))
        };
        let added = |token: &String| {
            Some(json!({
                "id": vocabulary.get(token)?, "content": token, "special": true,
                "single_word": false, "lstrip": false, "rstrip": false, "normalized": false,
            }))
        };
        let [first, last, unknown, ..] = &special;
        id(unknown)?;
        let definition = json!({
            "added_tokens": Vec::from_iter(special.iter().filter_map(added)),
            "post_processor": {"type": "BertProcessing", "cls": [first, id(first)?], "sep": [last, id(last)?]},
            "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": true},
            "model": {
                "type": "WordPiece", "vocab": vocabulary, "unk_token": unknown,
                "continuing_subword_prefix": "##", "max_input_chars_per_word": 100,
            },
        });
        let mut tokenizer = Self::parse(&definition.to_string(), path)?;
        tokenizer.add_listed_tokens(&settings).map(|()| tokenizer)
    }
}

fn special_token(settings: &Config, key: &str, default: &str) -> String {
    let named = settings.get::<Value>(key).ok().flatten().unwrap_or_default();
    named.as_str().or(named["content"].as_str()).unwrap_or(default).into()
}
