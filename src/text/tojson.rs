//! JSON as Python's `json.dumps` writes it, which is what chat templates were trained with.

use minijinja::value::Kwargs;
use minijinja::{Error, ErrorKind};
use serde_json::Value;

use super::marks::is_mark;

/// The most bytes that one rendering of a template may write.
pub(crate) const LONGEST_OUTPUT: usize = 16 << 20;

const WIDEST_INDENT: usize = 64;

#[derive(Default)]
struct Style {
    ensure_ascii: bool,
    indent: Option<String>,
    /// Python's pair: between items, and after a key.
    separators: Option<[String; 2]>,
}

pub(crate) fn dumps(value: &Value) -> String {
    Style::default().text(value)
}

/// transformers' `tojson`.
pub(crate) fn filter(
    value: &minijinja::Value,
    ensure_ascii: Option<minijinja::Value>,
    options: Kwargs,
) -> Result<String, Error> {
    let unfit =
        |error: serde_json::Error| Error::new(ErrorKind::InvalidOperation, error.to_string());
    let option =
        |name| options.get::<Option<minijinja::Value>>(name).map(Option::unwrap_or_default);
    let indent = option("indent")?;
    let spaces = indent.as_usize().map(|count| " ".repeat(count.min(WIDEST_INDENT)));
    let style = Style {
        ensure_ascii: ensure_ascii.unwrap_or(option("ensure_ascii")?).is_true(),
        indent: spaces.or(indent.as_str().map(str::to_owned)),
        separators: serde_json::to_value(option("separators")?)
            .and_then(serde_json::from_value)
            .map_err(unfit)?,
    };
    let mut value = serde_json::to_value(value).map_err(unfit)?;
    if option("sort_keys")?.is_true() {
        value.sort_all_objects();
    }
    options.assert_all_used().map(|()| style.text(&value))
}

impl Style {
    /// Stops soon after [`LONGEST_OUTPUT`] bytes, which no template may write.
    fn text(&self, value: &Value) -> String {
        let mut text = String::new();
        self.write(value, 0, &mut text);
        text
    }

    fn write(&self, value: &Value, depth: usize, out: &mut String) {
        let usual = [if self.indent.is_some() { "," } else { ", " }, ": "];
        let [comma, colon] = self.separators.as_ref().map_or(usual, |[a, b]| [a, b]);
        let (items, [open, close]): (Vec<_>, _) = match value {
            Value::Array(items) if !items.is_empty() => {
                (items.iter().map(|item| (None, item)).collect(), ["[", "]"])
            }
            Value::Object(members) if !members.is_empty() => {
                (members.iter().map(|(key, item)| (Some(key), item)).collect(), ["{", "}"])
            }
            Value::String(text) => return *out += &self.string(text),
            _ => {
                return *out +=
                    &value.as_f64().filter(|_| value.is_f64()).map_or(value.to_string(), float);
            }
        };
        let line = |depth| {
            self.indent.as_ref().map_or(String::new(), |unit| format!("\n{}", unit.repeat(depth)))
        };
        for (at, (key, item)) in items.into_iter().enumerate() {
            if out.len() > LONGEST_OUTPUT {
                return;
            }
            out.extend([if at == 0 { open } else { comma }, &line(depth + 1)]);
            out.extend(key.map(|key| self.string(key) + colon));
            self.write(item, depth + 1, out);
        }
        out.extend([&line(depth), close]);
    }

    fn string(&self, text: &str) -> String {
        let quoted = Value::from(text).to_string();
        let escape = |unit: u16| match u8::try_from(unit) {
            Ok(byte @ ..0x7f) => char::from(byte).into(),
            _ => format!("\\u{unit:04x}"),
        };
        // The marks around a control Token's name must reach the Tokenizer as they are.
        let spell = |c: char| match is_mark(c) {
            true => c.to_string(),
            false => c.encode_utf16(&mut [0; 2]).iter().copied().map(escape).collect(),
        };
        if self.ensure_ascii { quoted.chars().map(spell).collect() } else { quoted }
    }
}

/// Python's exponents have a sign and at least two digits.
fn float(number: f64) -> String {
    let text = format!("{number:?}");
    match text
        .split_once('e')
        .and_then(|(digits, power)| Some((digits, power.parse::<i32>().ok()?)))
    {
        Some((digits, power)) => format!("{digits}e{power:+03}"),
        None => text,
    }
}
