//! The grammar of a string.

use llguidance::derivre::{RegexAst, RegexBuilder};
use serde_json::{Value, json};

use super::conjunction::Conjunction;
use super::fault::Fault;
use super::lark::one_of;
use super::lowering::Lowering;
use super::pattern::{self, Clause};
use super::spelling::Spelling;

/// The lexer has a state for each character that it counts. A higher `maxLength` is left to the validator.
const MOST_COUNTED: usize = 16_384;

/// The formats for which llguidance has a regex, each with the lengths of its shortest and longest strings.
const FORMATS: [(&str, usize, usize); 10] = [
    ("date", 10, 10),
    ("date-time", 20, usize::MAX),
    ("duration", 3, usize::MAX),
    ("email", 3, usize::MAX),
    ("hostname", 1, usize::MAX),
    ("ipv4", 7, 15),
    ("ipv6", 2, 39),
    ("time", 9, usize::MAX),
    ("uri", 2, usize::MAX),
    ("uuid", 36, 36),
];

/// No more than 9 digits in a row. A Model that is unsure of a fraction of a second writes zeros for ever.
const SHORT_NUMBERS: &str = "^[^0-9]*([0-9]{1,9}[^0-9]+)*[0-9]{0,9}$";

/// The work limit for checking whether any string meets all the clauses.
const EMPTINESS_FUEL: u64 = 10_000;

/// Bytes of regex that cost as much as one schema visited.
const BYTES_OF_A_VISIT: usize = 16;

impl<'a> Lowering<'a> {
    pub fn string(&mut self, conjunction: &Conjunction<'a>) -> Result<String, Fault<'a>> {
        let each = self
            .syntax
            .quotes
            .iter()
            .map(|&quote| self.quoted_string(conjunction, Spelling::Quoted(quote)));
        Ok(one_of(each.collect::<Result<Vec<_>, _>>()?))
    }

    fn quoted_string(
        &mut self,
        conjunction: &Conjunction<'a>,
        spelling: Spelling,
    ) -> Result<String, Fault<'a>> {
        let terminal = self.string_terminal(conjunction, spelling)?;
        let known = |name: &Value| FORMATS.into_iter().find(|(known, ..)| name == known);
        // With both `pattern` and `format`, only the pattern is enforced here, as the narrower one.
        let format = conjunction
            .all("format")
            .find_map(known)
            .filter(|_| !conjunction.has("pattern") && !spelling.is_raw());
        let Some((format, shortest, longest)) = format else {
            return Ok(self.rules.terminal(terminal));
        };
        let (least, most) = conjunction.counts("minLength", "maxLength");
        if least > longest || most.is_some_and(|most| most < shortest) {
            return Err(
                conjunction.unsatisfiable(format_args!("no {format} fits its length limits"))
            );
        }
        let mut schema = json!({"type": "string", "format": format, "minLength": least});
        if let Some(most) = most.filter(|&most| most <= MOST_COUNTED) {
            schema["maxLength"] = most.into();
        }
        if ["date-time", "duration", "time"].contains(&format) {
            schema["pattern"] = SHORT_NUMBERS.into();
        }
        Ok(self.rules.delegated(schema))
    }

    /// The Lark terminal for strings of the right length and patterns, with their quotes.
    pub fn string_terminal(
        &mut self,
        conjunction: &Conjunction<'a>,
        spelling: Spelling,
    ) -> Result<String, Fault<'a>> {
        let (least, most) = conjunction.counts("minLength", "maxLength");
        if most.is_some_and(|most| most < least) {
            return Err(conjunction.unsatisfiable("minLength is above maxLength"));
        }
        if least > MOST_COUNTED {
            let problem = format!("minLength is {least}, but may be {MOST_COUNTED}");
            return Err(Fault::fatal(conjunction.schemas[0], problem));
        }
        let mut clauses = Vec::from_iter(conjunction.all("format").filter_map(uuid));
        if spelling.is_raw() && !conjunction.has("pattern") {
            clauses.extend(conjunction.all("format").filter_map(raw_format));
        }
        for text in conjunction.all("pattern").filter_map(Value::as_str) {
            let own = pattern::clauses(text, spelling.is_raw()).unwrap_or_default();
            let bytes: usize = own.iter().map(|clause| clause.regex.len()).sum();
            self.spend(text.len() + bytes / BYTES_OF_A_VISIT)?;
            clauses.extend(own);
        }
        let most = most.filter(|&most| most <= MOST_COUNTED);
        if let Some(any) =
            spelling.any_string().filter(|_| clauses.is_empty() && least == 0 && most.is_none())
        {
            return Ok(any);
        }
        if clauses.is_empty() || least > 0 || most.is_some() {
            let most = most.map(|most| most.to_string()).unwrap_or_default();
            clauses.push(Clause::of(&format!(
                "{}{{{least},{most}}}",
                pattern::character(spelling.is_raw())
            )));
        }
        if clauses.len() > 1 {
            self.spend(EMPTINESS_FUEL as usize / 10)?;
            if is_surely_empty(&clauses) {
                return Err(conjunction.unsatisfiable("no string fits both its pattern and length"));
            }
        }
        Ok(spelling.terminal(&clauses))
    }
}

/// llguidance has its formats only for JSON strings. These are the shapes of those that Models most often get wrong.
fn raw_format(format: &Value) -> Option<Clause> {
    let date = "[0-9]{4}-(0[1-9]|1[0-2])-(0[1-9]|[12][0-9]|3[01])";
    let time = r"([01][0-9]|2[0-3]):[0-5][0-9]:([0-5][0-9]|60)(\.[0-9]{1,9})?([zZ]|[+-]([01][0-9]|2[0-3]):[0-5][0-9])";
    Some(Clause::of(&match format.as_str()? {
        "date" => date.into(),
        "time" => time.into(),
        "date-time" => format!("{date}[tT]{time}"),
        "uuid" => "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}".into(),
        _ => return None,
    }))
}

/// The clause for one of Pydantic's formats of UUID, such as `uuid4`.
fn uuid(format: &Value) -> Option<Clause> {
    let version: u8 = format.as_str()?.strip_prefix("uuid")?.parse().ok()?;
    let [eight, four, three, twelve] =
        [8, 4, 3, 12].map(|digits| format!("[0-9a-fA-F]{{{digits}}}"));
    Some(Clause::of(&format!("{eight}-{four}-{version}{three}-[89abAB]{three}-{twelve}")))
}

fn is_surely_empty(clauses: &[Clause]) -> bool {
    let tree = |Clause { regex, is_negated }: &Clause| match RegexAst::Regex(regex.clone()) {
        regex if *is_negated => RegexAst::Not(Box::new(regex)),
        regex => regex,
    };
    let mut builder = RegexBuilder::new();
    let all = builder.mk(&RegexAst::And(clauses.iter().map(tree).collect()));
    all.and_then(|all| builder.to_regex_limited(all, EMPTINESS_FUEL))
        .is_ok_and(|mut regex| regex.always_empty())
}
