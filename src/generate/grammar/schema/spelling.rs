//! A string's characters with the quotes around them, as a Lark terminal.

use super::lark::{lexeme, one_of, quoted};
use super::pattern::Clause;
use crate::text::reply::syntax::{Quote, Syntax};

/// Any text in Python's single quotes.
const PYTHON_STRING: &str = concat!(
    r#"/'(?:[^'\\\x00-\x1F\x7F]|\\['"\\nrt]|\\x[0-9a-f]{2}|\\u(?:[0-9a-cef][0-9a-f]{3}|d[0-7][0-9a-f]{2})"#,
    r"|\\U00(?:0[1-9a-f]|10)[0-9a-f]{4})*'/",
);

/// A key that needs no quotes, in any syntax.
const BARE_KEY: &str = r#"/[^\x00-\x20"':=<>(){}\[\],][^\x00-\x1F"':=<>(){}\[\],]*/"#;

#[derive(Clone, Copy)]
pub(super) enum Spelling {
    Quoted(Quote),
    BareKey,
}

impl Spelling {
    /// How keys that no schema lists are spelled.
    pub fn of_keys(syntax: &'static Syntax) -> Self {
        if syntax.has_bare_keys { Self::BareKey } else { Self::Quoted(syntax.of_keys().quotes[0]) }
    }

    /// Whether clauses are about plain characters, and not about their JSON escapes.
    pub fn is_raw(self) -> bool {
        !matches!(self, Self::Quoted(Quote::Json))
    }

    /// The terminal for any string at all, if [`terminal`](Self::terminal) would leave some out.
    pub fn any_string(self) -> Option<String> {
        matches!(self, Self::Quoted(Quote::Python)).then(|| PYTHON_STRING.into())
    }

    /// The terminal for the strings that meet all the `clauses`.
    pub fn terminal(self, clauses: &[Clause]) -> String {
        let quote = if self.is_raw() { "" } else { "\"" };
        let lark = |Clause { regex, is_negated }: &Clause| {
            format!("{}/{quote}{regex}{quote}/", if *is_negated { "~" } else { "" })
        };
        let all = Vec::from_iter(clauses.iter().map(lark)).join(" & ");
        match self {
            Self::Quoted(Quote::Json) => all,
            Self::BareKey => format!("{BARE_KEY} & {all}"),
            Self::Quoted(Quote::Python) => format!(r#""'" (/[^'\\\x00-\x1F]*/ & {all}) "'""#),
            // The text goes no further than the first place that would end it.
            Self::Quoted(Quote::Raw { open, close, then }) => {
                let after = one_of(then.iter().map(|c| quoted(&c.to_string())));
                let after = if then.is_empty() {
                    "/(?s:.+)/".into()
                } else {
                    format!("({after}) /(?s:.*)/")
                };
                let (open, close) = (lexeme(open), quoted(close));
                format!("{open} ((({all}) {close}) & ~(/(?s:.*)/ {close} {after}))")
            }
        }
    }
}
