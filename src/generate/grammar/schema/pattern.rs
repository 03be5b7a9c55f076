//! Translates a `pattern` over a string's characters into a regex over the string as a Model spells it.

use std::ops::RangeInclusive;

use fancy_regex::{Assertion, Expr, LookAround, Regex, RegexBuilder};
use jsonschema_regex::{is_valid_ecma_regex, to_rust_regex};
use regex_syntax::hir::{Class, HirKind};

/// Any one character of a JSON string. A surrogate pair is one character; a lone surrogate does not match.
const CHARACTER: &str = concat!(
    r#"(?:[^"\\\x00-\x1F\x7F]|\\["\\\/bfnrt]|\\u(?:[0-9a-cefA-CEF][0-9a-fA-F]{3}"#,
    r"|[dD][0-7][0-9a-fA-F]{2}|[dD][89abAB][0-9a-fA-F]{2}\\u[dD][c-fC-F][0-9a-fA-F]{2}))",
);

const SHORT_ESCAPES: [(char, &str); 7] = [
    ('"', "\""),
    ('\\', r"\\"),
    ('\x08', "b"),
    ('\x0c', "f"),
    ('\n', "n"),
    ('\r', "r"),
    ('\t', "t"),
];

/// The characters that a Model may spell as `\uXXXX`.
const ESCAPABLE: [RangeInclusive<u32>; 3] = [0..=0x1f, 0x7f..=0xd7ff, 0xe000..=0xffff];

/// A pattern whose regex would be longer is left to the validator.
const LONGEST_REGEX: usize = 256 << 10;
const MOST_LOOK_AHEADS: usize = 8;

/// The pattern in Rust's syntax. JSON Schema specifies JavaScript's, but Pydantic emits Python's and
/// Rust's, so a pattern that JavaScript's strict mode rejects is read as one of those.
fn translated(pattern: &str) -> Option<String> {
    let native = (!is_valid_ecma_regex(pattern)).then(|| llguidance::regex_to_lark(pattern, "dw"));
    let native = native.filter(|regex| Expr::parse_tree(regex).is_ok());
    native.or_else(|| Some(to_rust_regex(pattern).ok()?.into()))
}

/// The pattern as a regex over plain text, compiled into no more than `size_limit` bytes.
pub(super) fn matcher(pattern: &str, size_limit: usize) -> Option<Regex> {
    RegexBuilder::new(&translated(pattern)?).delegate_size_limit(size_limit).build().ok()
}

/// Whether the pattern is a regex at all.
pub(super) fn is_readable(pattern: &str) -> bool {
    translated(pattern).is_some_and(|regex| Expr::parse_tree(&regex).is_ok())
}

/// A regex that the text between a string's quotes must match, or must not.
pub(super) struct Clause {
    pub regex: String,
    pub is_negated: bool,
}

impl Clause {
    /// The clause that a string's characters match `regex`.
    pub fn of(regex: &str) -> Self {
        Self { regex: format!("(?:{regex})"), is_negated: false }
    }
}

/// A regex for any one character: itself if `is_raw`, and otherwise as JSON spells it.
pub(super) fn character(is_raw: bool) -> &'static str {
    if is_raw { "(?s:.)" } else { CHARACTER }
}

/// The clauses for strings that contain a match, or `None` if the pattern is left to the validator.
///
/// A look-ahead right after `^` is enforced. Other look-arounds, back-references and word boundaries
/// are over-approximated, and left to the validator.
pub(super) fn clauses(pattern: &str, is_raw: bool) -> Option<Vec<Clause>> {
    let tree = Expr::parse_tree(&translated(pattern)?).ok()?.expr;
    let clause = |expr, start| Some(Clause::of(&spell(expr, Edges { start, end: true }, is_raw)?));
    let mut clauses = vec![clause(&tree, true)?];
    if let Expr::Concat(parts) = &tree
        && let [Expr::Assertion(Assertion::StartText), rest @ ..] = &parts[..]
    {
        for part in rest.iter().take(MOST_LOOK_AHEADS) {
            match part {
                Expr::LookAround(ahead, LookAround::LookAhead) => {
                    clauses.push(clause(ahead, false)?)
                }
                Expr::LookAround(ahead, LookAround::LookAheadNeg)
                    if is_exact(ahead, Edges { start: true, end: true }) =>
                {
                    clauses.push(Clause { is_negated: true, ..clause(ahead, false)? });
                }
                Expr::LookAround(..) => {}
                _ => break,
            }
        }
    }
    Some(clauses)
}

/// Whether [`spell`] keeps the meaning of `expr`. Negating a looser regex would forbid valid strings.
fn is_exact(expr: &Expr, edges: Edges) -> bool {
    match expr {
        Expr::Concat(parts) => parts
            .iter()
            .enumerate()
            .all(|(at, part)| is_exact(part, edges.of_part(at, parts.len()))),
        Expr::Alt(options) => options.iter().all(|option| is_exact(option, edges)),
        Expr::Group(inner) => is_exact(inner, edges),
        Expr::Repeat { child, .. } => is_exact(child, Edges::default()),
        Expr::Assertion(Assertion::StartText) => edges.start,
        Expr::Assertion(Assertion::EndText) => edges.end,
        Expr::Empty | Expr::Any { .. } | Expr::Literal { .. } | Expr::Delegate { .. } => true,
        _ => false,
    }
}

/// Which ends of the whole pattern an expression touches. Any text may lie beyond an unanchored end.
#[derive(Clone, Copy, Default)]
struct Edges {
    start: bool,
    end: bool,
}

impl Edges {
    /// The edges of part `at` in a concatenation of `count` parts.
    fn of_part(self, at: usize, count: usize) -> Self {
        Self { start: self.start && at == 0, end: self.end && at + 1 == count }
    }
}

fn spell(expr: &Expr, edges: Edges, is_raw: bool) -> Option<String> {
    let spell = |expr, edges| spell(expr, edges, is_raw);
    let class = |one: &str, ignores_case| class(one, ignores_case, is_raw);
    let padding =
        |is_open: bool| if is_open { format!("{}*", character(is_raw)) } else { String::new() };
    let core = match expr {
        Expr::Concat(parts) => {
            let each = |(at, part)| spell(part, edges.of_part(at, parts.len()));
            return joined(parts.iter().enumerate().map(each), "");
        }
        Expr::Alt(options) => return joined(options.iter().map(|one| spell(one, edges)), "|"),
        Expr::Group(inner) => return spell(inner, edges),
        Expr::AtomicGroup(inner) => return spell(inner, edges),
        Expr::Assertion(Assertion::StartText) => return Some(padding(edges.end)),
        Expr::Assertion(Assertion::EndText | Assertion::EndTextIgnoreTrailingNewlines { .. }) => {
            return Some(padding(edges.start));
        }
        Expr::Empty | Expr::Assertion(_) | Expr::LookAround(..) => String::new(),
        Expr::Repeat { child, lo, hi, .. } => {
            let most = if *hi == usize::MAX { String::new() } else { hi.to_string() };
            format!("(?:{}){{{lo},{most}}}", spell(child, Edges::default())?)
        }
        Expr::Any { newline: true, .. } => character(is_raw).into(),
        Expr::Any { .. } => class(".", false)?,
        Expr::Delegate { inner, casei } => class(inner, *casei)?,
        Expr::Literal { val, casei } => {
            let one = |c: char| class(&regex_syntax::escape(&c.to_string()), *casei);
            joined(val.chars().map(one), "")?
        }
        _ => padding(true),
    };
    Some(format!("{}{core}{}", padding(edges.start), padding(edges.end)))
}

fn joined(parts: impl Iterator<Item = Option<String>>, separator: &str) -> Option<String> {
    let mut length = 0;
    let is_short = |part: &String| {
        length += part.len();
        length <= LONGEST_REGEX
    };
    let parts = parts.scan(is_short, |is_short, part| Some(part.filter(is_short)));
    Some(format!("(?:{})", parts.collect::<Option<Vec<_>>>()?.join(separator)))
}

/// The characters that the regex `one` matches: themselves if `is_raw`, and otherwise their JSON spellings.
fn class(one: &str, ignores_case: bool, is_raw: bool) -> Option<String> {
    let mut parser = regex_syntax::ParserBuilder::new().case_insensitive(ignores_case).build();
    let ranges: Vec<RangeInclusive<u32>> = match parser.parse(one).ok()?.into_kind() {
        HirKind::Class(Class::Unicode(class)) => {
            class.iter().map(|range| range.start().into()..=range.end().into()).collect()
        }
        HirKind::Literal(bytes) => {
            let only = str::from_utf8(&bytes.0).ok()?.parse::<char>().ok()?.into();
            vec![only..=only]
        }
        _ => return None,
    };
    let within = |bounds: &[RangeInclusive<u32>]| {
        let pairs = ranges.iter().flat_map(|range| bounds.iter().map(move |bound| (range, bound)));
        let cut = pairs.map(|(a, b)| (*a.start().max(b.start()), *a.end().min(b.end())));
        Vec::from_iter(cut.filter(|(low, high)| low <= high))
    };
    let plain = match is_raw {
        true => within(&[0..=char::MAX.into()]),
        false => within(&[0x20..=0x21, 0x23..=0x5b, 0x5d..=0x7e, 0x80..=char::MAX.into()]),
    };
    let plain: String =
        plain.iter().map(|(low, high)| format!(r"\x{{{low:x}}}-\x{{{high:x}}}")).collect();
    let mut spellings = Vec::from_iter((!plain.is_empty()).then(|| format!("[{plain}]")));
    if is_raw {
        return spellings.pop();
    }
    let has = |c: char| ranges.iter().any(|range| range.contains(&c.into()));
    let short: String =
        SHORT_ESCAPES.iter().filter(|(c, _)| has(*c)).map(|(_, letter)| *letter).collect();
    spellings.extend((!short.is_empty()).then(|| format!(r"\\[{short}]")));
    let escaped = within(&ESCAPABLE);
    spellings.extend((!escaped.is_empty()).then(|| format!(r"\\u{}", hexadecimal(&escaped, 0, 4))));
    Some(format!("(?:{})", spellings.join("|")))
}

/// A regex for the last `digits` hex digits of the numbers in `ranges` whose higher digits equal `base`'s.
fn hexadecimal(ranges: &[(u32, u32)], base: u32, digits: u32) -> String {
    let unit = 1 << (4 * (digits - 1));
    let (mut whole, mut options) = (String::new(), Vec::new());
    for digit in 0..16 {
        let (first, last) = (base + digit * unit, base + (digit + 1) * unit - 1);
        match ranges.get(ranges.partition_point(|&(_, high)| high < first)) {
            Some(&(low, high)) if low <= first && last <= high => whole += &format!("{digit:x}"),
            Some(&(low, _)) if low <= last => {
                options.push(format!("{digit:x}{}", hexadecimal(ranges, first, digits - 1)));
            }
            _ => {}
        }
    }
    options.extend((!whole.is_empty()).then(|| format!("[{whole}][0-9a-f]{{{}}}", digits - 1)));
    format!("(?i:{})", options.join("|"))
}
