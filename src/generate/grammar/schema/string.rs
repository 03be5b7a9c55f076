//! The grammar of a string.

use serde_json::{Value, json};

use super::conjunction::Conjunction;
use super::fault::Fault;
use super::lark::Rules;
use super::pattern::{self, CHARACTER};

/// The lexer has a state for each character that it counts. A higher `maxLength` is left to the validator.
const MOST_COUNTED: usize = 16_384;

/// The formats for which llguidance has a regex.
const FORMATS: [&str; 10] =
    ["date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid"];

pub(super) fn lower<'a>(
    rules: &mut Rules,
    conjunction: &Conjunction<'a>,
) -> Result<String, Fault<'a>> {
    let terminal = terminal(conjunction)?;
    let format = conjunction.all("format").find(|&name| FORMATS.iter().any(|known| name == known));
    // A pattern beside a format is the narrower of the two.
    let Some(format) = format.filter(|_| patterns(conjunction).is_empty()) else {
        return Ok(rules.terminal(terminal));
    };
    let (least, most) = conjunction.counts("minLength", "maxLength");
    let mut schema = json!({"type": "string", "format": format, "minLength": least});
    if let Some(most) = most.filter(|&most| most <= MOST_COUNTED) {
        schema["maxLength"] = most.into();
    }
    Ok(rules.delegated(schema))
}

/// The Lark terminal for strings of the right length and patterns, with their quotes.
pub(super) fn terminal<'a>(conjunction: &Conjunction<'a>) -> Result<String, Fault<'a>> {
    let (least, most) = conjunction.counts("minLength", "maxLength");
    if most.is_some_and(|most| most < least) {
        return Err(conjunction.unsatisfiable("minLength is above maxLength"));
    }
    if least > MOST_COUNTED {
        let problem = format!("minLength is {least}, but may be {MOST_COUNTED}");
        return Err(Fault::fatal(conjunction.schemas[0], problem));
    }
    let most = most.filter(|&most| most <= MOST_COUNTED);
    let mut parts = patterns(conjunction);
    if parts.is_empty() || least > 0 || most.is_some() {
        let most = most.map(|most| most.to_string()).unwrap_or_default();
        parts.push(format!(r#"/"{CHARACTER}{{{least},{most}}}"/"#));
    }
    Ok(parts.join(" & "))
}

/// A terminal for each pattern, and for each of Pydantic's formats of UUID.
fn patterns(conjunction: &Conjunction) -> Vec<String> {
    let uuid = |format: &Value| {
        let version: u8 = format.as_str()?.strip_prefix("uuid")?.parse().ok()?;
        let hex = |digits| format!("[0-9a-fA-F]{{{digits}}}");
        Some(format!(r#"/"{}-{}-{version}{}-[89abAB]{2}-{}"/"#, hex(8), hex(4), hex(3), hex(12)))
    };
    let patterns =
        conjunction.all("pattern").filter_map(Value::as_str).filter_map(pattern::terminal);
    patterns.chain(conjunction.all("format").filter_map(uuid)).collect()
}
