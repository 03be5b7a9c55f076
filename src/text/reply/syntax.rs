//! The ways in which Models spell a call's arguments. The grammar, the parser and the writer all follow this data.

use serde_json::Value;

use crate::text::tojson::dumps;

/// How values are spelled at one depth.
#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) struct Syntax {
    /// The usual way first.
    pub quotes: &'static [Quote],
    /// Whether `True`, `False` and `None` are allowed beside JSON's words.
    pub has_python_words: bool,
    /// Between an array's items, and between an object's members.
    pub separator: &'static str,
    pub braces: [&'static str; 2],
    /// What stands before and after a key.
    pub around_key: [&'static str; 2],
    /// Whether keys have no quotes, unless they need them.
    pub has_bare_keys: bool,
    /// Whether required properties come in their schema's order.
    pub is_ordered: bool,
    /// Follows every value. A string then has no quotes, so only its schema tells it from a number.
    pub terminator: &'static str,
    /// How the values inside an array or object are spelled. `None` means the same way.
    pub inner: Option<&'static Self>,
}

#[derive(Clone, Copy, Debug, PartialEq)]
pub(crate) enum Quote {
    /// Double quotes, with JSON's escapes.
    Json,
    /// Single quotes, with Python's escapes.
    Python,
    /// Text as it is. It ends at the first `close` that is followed by one of `then`, or by anything if that is empty.
    Raw { open: &'static str, close: &'static str, then: &'static [char] },
}

pub(crate) const PYTHON_WORDS: [(&str, &str); 3] =
    [("True", "true"), ("False", "false"), ("None", "null")];

pub(crate) const JSON: Syntax = Syntax {
    quotes: &[Quote::Json],
    has_python_words: false,
    separator: ", ",
    braces: ["{", "}"],
    around_key: ["", ": "],
    has_bare_keys: false,
    is_ordered: true,
    terminator: "",
    inner: None,
};

pub(super) const UNORDERED_JSON: Syntax = Syntax { is_ordered: false, ..JSON };

const END_PARAMETER: &str = "\n</parameter>\n";

/// `<parameter=city>`, the value and `</parameter>`, each on its own line. Arrays and objects are JSON.
pub(super) const PARAMETERS: Syntax = Syntax {
    separator: "",
    braces: ["", "</function>"],
    around_key: ["<parameter=", ">\n"],
    has_bare_keys: true,
    inner: Some(&Syntax {
        quotes: &[Quote::Raw { open: "", close: END_PARAMETER, then: &[] }],
        has_python_words: true,
        terminator: END_PARAMETER,
        inner: Some(&UNORDERED_JSON),
        ..UNORDERED_JSON
    }),
    ..UNORDERED_JSON
};

/// `{city:<|"|>Oslo<|"|>,days:2}`.
pub(super) const GEMMA: Syntax = Syntax {
    quotes: &[Quote::Raw { open: "<|\"|>", close: "<|\"|>", then: &[] }],
    has_python_words: true,
    separator: ",",
    around_key: ["", ":"],
    has_bare_keys: true,
    ..UNORDERED_JSON
};

const PYTHON_VALUE: Syntax =
    Syntax { quotes: &[Quote::Json, Quote::Python], has_python_words: true, ..UNORDERED_JSON };

/// `(city="Oslo", days=2)`.
pub(super) const KEYWORDS: Syntax = Syntax {
    braces: ["(", ")"],
    around_key: ["", "="],
    has_bare_keys: true,
    inner: Some(&PYTHON_VALUE),
    ..UNORDERED_JSON
};

/// The same, where a template puts an argument between single quotes without escaping anything.
pub(super) const RAW_KEYWORDS: Syntax = Syntax {
    inner: Some(&Syntax {
        quotes: &[Quote::Json, Quote::Raw { open: "'", close: "'", then: &[',', ')'] }],
        inner: Some(&PYTHON_VALUE),
        ..PYTHON_VALUE
    }),
    ..KEYWORDS
};

impl Quote {
    pub fn open(self) -> &'static str {
        match self {
            Self::Json => "\"",
            Self::Python => "'",
            Self::Raw { open, .. } => open,
        }
    }

    /// `text` in these quotes. `None` if that would read back as another text, or would need Python's escapes.
    pub fn spell(self, text: &str) -> Option<String> {
        match self {
            Self::Json => Some(Value::from(text).to_string()),
            Self::Python => (!text.contains(|c: char| c.is_control() || c == '\'' || c == '\\'))
                .then(|| format!("'{text}'")),
            Self::Raw { open, close, then } => {
                let whole = format!("{text}{close}{}", String::from_iter(then.first()));
                (raw_end(&whole, close, then) == Ok(text.len()))
                    .then(|| format!("{open}{text}{close}"))
            }
        }
    }
}

/// Where a raw string ends in `text`. The error is how much of `text` is surely inside the string.
pub(super) fn raw_end(text: &str, close: &str, then: &[char]) -> Result<usize, usize> {
    for (at, _) in text.char_indices() {
        match text[at..].strip_prefix(close) {
            Some(rest) if then.is_empty() || rest.starts_with(then) => return Ok(at),
            _ if close.starts_with(&text[at..]) => return Err(at),
            _ => {}
        }
    }
    Err(text.len())
}

impl Syntax {
    pub fn inner(&'static self) -> &'static Self {
        self.inner.unwrap_or(self)
    }

    pub fn is_json(&self) -> bool {
        Self { is_ordered: true, ..*self } == JSON
    }

    /// The syntax of keys in quotes. An argument that is a raw string may instead be an object, whose keys are not raw.
    pub fn of_keys(&'static self) -> &'static Self {
        if self.has_bare_keys { self } else { self.inner() }
    }

    /// The spellings of a key, the usual one first.
    pub fn keys(&'static self, name: &str) -> Vec<String> {
        let is_plain = name.starts_with(|c: char| c.is_alphanumeric() || "_$@#-.".contains(c))
            && !name.contains(self.around_key[1]);
        if self.has_bare_keys && is_plain {
            vec![name.into()]
        } else {
            self.of_keys().strings(name)
        }
    }

    /// The spellings of a string, the usual one first.
    pub fn strings(&self, text: &str) -> Vec<String> {
        self.quotes.iter().filter_map(|quote| quote.spell(text)).collect()
    }

    /// The usual spelling of `value`. A string that cannot be spelled is left empty.
    pub fn write(&'static self, value: &Value) -> String {
        let first = |spellings: Vec<String>| spellings.into_iter().next();
        let joined = |parts: Vec<String>| parts.join(self.separator);
        let text = match value {
            Value::String(text) => {
                return first(self.strings(text)).or(first(self.strings(""))).unwrap_or_default();
            }
            Value::Array(items) => {
                format!("[{}]", joined(items.iter().map(|item| self.inner().write(item)).collect()))
            }
            Value::Object(members) => {
                let ([before, after], [open, close]) = (self.around_key, self.braces);
                let member = |(name, value): (&String, _)| {
                    format!(
                        "{before}{}{after}{}",
                        first(self.keys(name)).unwrap_or_default(),
                        self.inner().write(value)
                    )
                };
                format!("{open}{}{close}", joined(members.iter().map(member).collect()))
            }
            word => {
                let word = dumps(word);
                let python =
                    PYTHON_WORDS.iter().find(|(_, json)| self.has_python_words && *json == word);
                python.map_or(word, |(python, _)| (*python).into())
            }
        };
        text + self.terminator
    }
}
