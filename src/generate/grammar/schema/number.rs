//! The grammar of a number: within its bounds, and with no more digits than a double can use.

use serde_json::{Value, json};

use super::conjunction::Conjunction;
use super::fault::Fault;
use super::lark::{Rules, one_of};

/// A number's digits, without its sign. 40 of them hold any 128-bit integer.
const WHOLE: &str = r"/0|[1-9][0-9]{0,39}/";
const DECIMAL: &str =
    r"/0(\.0{0,20}[0-9]{1,17})?|[1-9][0-9]{0,15}(\.[0-9]{1,16})?|[1-9][0-9]{16,39}/";
const MANTISSA: &str = r"/[1-9](\.[0-9]{1,16})?/";

/// The range of non-zero magnitudes that [`DECIMAL`] can spell.
const SMALLEST_DECIMAL: f64 = 1e-37;
const LARGEST_DECIMAL: f64 = 1e40;

/// Up to this magnitude a multiple is exact as a double. Beyond it `multipleOf` is left to the validator.
const LARGEST_MULTIPLE: f64 = 1e15;

/// A minimum or a maximum.
struct Bound<'a> {
    value: &'a serde_json::Number,
    is_exclusive: bool,
}

/// The bounds under these two keywords. In draft 4, `exclusive` is a boolean that modifies `inclusive`.
fn bounds<'a>(conjunction: &Conjunction<'a>, [inclusive, exclusive]: [&str; 2]) -> Vec<Bound<'a>> {
    let own = |&schema: &&'a Value| {
        let bound = |keyword: &str, is_exclusive| {
            Some(Bound { value: schema.get(keyword)?.as_number()?, is_exclusive })
        };
        [bound(inclusive, schema[exclusive] == true), bound(exclusive, true)]
    };
    conjunction.schemas.iter().flat_map(own).flatten().collect()
}

impl Bound<'_> {
    fn double(&self) -> f64 {
        self.value.as_f64().unwrap_or_default()
    }

    /// The lowest integer allowed by `sign` × the bound. A sign of -1 turns a maximum into a minimum.
    fn least_integer(&self, sign: i128) -> i128 {
        let double = self.double() * sign as f64;
        let exact = self.value.as_i128().map(|exact| exact * sign);
        match self.is_exclusive {
            true => exact.unwrap_or(double.floor() as i128).saturating_add(1),
            false => exact.unwrap_or(double.ceil() as i128),
        }
    }

    /// [`least_integer`](Self::least_integer) for doubles.
    fn least_double(&self, sign: f64) -> f64 {
        let double = self.double() * sign;
        if self.is_exclusive { double.next_up() } else { double }
    }
}

pub(super) fn lower<'a>(
    rules: &mut Rules,
    conjunction: &Conjunction<'a>,
    is_integer: bool,
) -> Result<String, Fault<'a>> {
    let lower = bounds(conjunction, ["minimum", "exclusiveMinimum"]);
    let upper = bounds(conjunction, ["maximum", "exclusiveMaximum"]);
    let step = conjunction.all("multipleOf").find_map(Value::as_f64);
    let is_integer = is_integer || step.is_some_and(|step| step.fract() == 0.0);
    let is_enforceable = |step: &f64| (1e-6..1e6).contains(step) && step.to_string().len() < 10;
    let grid = step.filter(|_| !is_integer).and_then(grid);
    // Two ranges of magnitudes: one for non-negative numbers, one for negative numbers.
    let sides = if is_integer {
        let least = |bounds: &[Bound], sign| bounds.iter().map(|one| one.least_integer(sign)).max();
        let (low, high) = (least(&lower, 1), least(&upper, -1));
        let mut side = |least: Option<i128>, opposite: Option<i128>, floor: i128| {
            let (least, most) = (least.unwrap_or(0).max(floor), opposite.map(i128::saturating_neg));
            most.is_none_or(|most| least <= most).then(|| within(rules, WHOLE, least, most))
        };
        [side(low, high, 0), side(high, low, 1)]
    } else {
        let least = |bounds: &[Bound], sign| {
            bounds.iter().map(|one| one.least_double(sign)).fold(f64::MIN, f64::max)
        };
        let (low, high) = (least(&lower, 1.0), -least(&upper, -1.0));
        [(high >= 0.0, low, high), (low < 0.0, -high, -low)].map(|(is_reached, least, most)| {
            (is_reached && low <= high)
                .then(|| doubles(rules, grid.as_deref(), least.max(0.0).abs(), most.abs()))
        })
    };
    let [positive, negative] = sides;
    let options = positive.into_iter().chain(negative.map(|digits| format!(r#""-" ({digits})"#)));
    match (
        one_of(options),
        step.filter(|&step| step != 1.0 && grid.is_none()).filter(is_enforceable),
    ) {
        (none, _) if none.is_empty() => {
            Err(conjunction.unsatisfiable("no number lies between its minimum and its maximum"))
        }
        (terminal, None) => Ok(rules.terminal(terminal)),
        (terminal, Some(step)) => {
            // The first and the last multiple, as counts of steps.
            let least = |bounds: &[Bound], sign: f64| {
                let steps = |one: &Bound| match one.double() * sign / step {
                    steps if one.is_exclusive => (steps + 1e-9).floor() + 1.0,
                    steps => (steps - 1e-9).ceil(),
                };
                bounds.iter().map(steps).fold((-LARGEST_MULTIPLE / step).ceil(), f64::max)
            };
            let (first, last) = (least(&lower, 1.0), -least(&upper, -1.0));
            if first.max(-last) * step > LARGEST_MULTIPLE {
                return Ok(rules.terminal(terminal));
            }
            if first > last {
                return Err(conjunction.unsatisfiable("no multiple lies between its bounds"));
            }
            // Half a step of margin keeps rounding from excluding the first or last multiple.
            let (low, high) = ((first - 0.5) * step, (last + 0.5) * step);
            let kind = if is_integer { "integer" } else { "number" };
            let schema = json!({"type": kind, "multipleOf": step, "minimum": low, "maximum": high});
            Ok(rules.delegated(schema))
        }
    }
}

/// The terminal for the multiples of a `step` such as 0.01 or 0.25, which divides 1 into few parts.
fn grid(step: f64) -> Option<String> {
    let parts =
        Some(step.recip().round()).filter(|&parts| parts <= 1000.0 && parts.recip() == step)?;
    let fraction = |part| (f64::from(part) / parts).to_string().trim_start_matches("0.").to_owned();
    let fractions = Vec::from_iter((0..parts as u32).map(fraction)).join("|");
    Some(format!(r"/(0|[1-9][0-9]{{0,11}})(\.({fractions})0{{0,2}})?/"))
}

/// The terminal for magnitudes from `least` to `most`: the multiples in `grid` if given, and otherwise
/// any decimal, with or without an exponent.
fn doubles(rules: &mut Rules, grid: Option<&str>, least: f64, most: f64) -> String {
    let mut decimal = |shape| {
        let low = if least > 0.0 { least.clamp(SMALLEST_DECIMAL, LARGEST_DECIMAL) } else { 0.0 };
        let high = if most < SMALLEST_DECIMAL { 0.0 } else { most };
        within(rules, shape, low, Some(high).filter(|&high| high < LARGEST_DECIMAL))
    };
    if let Some(grid) = grid {
        return decimal(grid);
    }
    let mut options = vec![decimal(DECIMAL)];
    if least == 0.0 && most == f64::MAX {
        options.push(format!("{DECIMAL} /[eE][+-]?[0-9]{{1,2}}/"));
    }
    // In a range such as 0 to 5, an exponent must not lead back into the range, or a Model that writes
    // 8 is forced to add "e-1". Ranges within 0 to 1 do need values such as 3e-4.
    let is_scale = most > 1.0 && most < 1e6;
    if most >= f64::MIN_POSITIVE && !(is_scale && least >= 10.0) {
        let mantissa = if is_scale { decimal(MANTISSA) } else { MANTISSA.into() };
        options.extend(scientific(rules, &mantissa, least.max(f64::MIN_POSITIVE), most));
    }
    rules.terminal(one_of(options))
}

/// The terminals for a `mantissa` and an exponent that together lie from `least` to `most`.
fn scientific(rules: &mut Rules, mantissa: &str, least: f64, most: f64) -> Vec<String> {
    let [(low, first), (high, last)] = [least, most].map(|bound| {
        let text = format!("{bound:e}");
        let (digits, exponent) = text.split_once('e').unwrap_or_default();
        (digits.to_owned(), exponent.parse::<i32>().unwrap_or_default())
    });
    let decades = match last - first {
        0 => vec![(within(rules, mantissa, &low, Some(&high)), first, first)],
        _ => vec![
            (within(rules, mantissa, &low, None), first, first),
            (mantissa.to_owned(), first + 1, last - 1),
            (within(rules, mantissa, "0", Some(&high)), last, last),
        ],
    };
    let mut exponents = |from: i32, to: i32| {
        let up = (to >= 0)
            .then(|| format!(r"/\+?0?/ ({})", within(rules, WHOLE, from.max(0), Some(to))));
        let down = (from < 0)
            .then(|| format!("/-0?/ ({})", within(rules, WHOLE, -to.min(-1), Some(-from))));
        format!("/[eE]/ ({})", one_of(up.into_iter().chain(down)))
    };
    let spelled = |(mantissa, from, to)| format!("({mantissa}) {}", exponents(from, to));
    decades.into_iter().filter(|(_, from, to)| from <= to).map(spelled).collect()
}

/// The terminal for numbers that match the regex `shape`, from `least` to `most`. Both must print as plain decimals.
fn within<T: ToString>(rules: &mut Rules, shape: &str, least: T, most: Option<T>) -> String {
    let (least, mut terminal) = (least.to_string(), shape.to_owned());
    if least != "0" {
        terminal += &format!(" & /{}/", above(&least, true));
    }
    terminal.extend(most.map(|most| format!(" & ~/{}/", above(&most.to_string(), false))));
    rules.terminal(terminal)
}

/// A regex for the plain decimals above `bound`, and for `bound` itself if `or_equal`.
fn above(bound: &str, or_equal: bool) -> String {
    const FRACTION: &str = r"(\.[0-9]*)?";
    let point = bound.find('.').unwrap_or(bound.len());
    let prefix = |length: usize| bound[..length].replace('.', r"\.");
    let mut options = vec![format!("[0-9]{{{},}}{FRACTION}", point + 1)];
    // A larger number of the same length agrees up to some digit, and has a higher one there.
    for (at, digit) in bound.bytes().enumerate().filter(|(_, digit)| matches!(digit, b'0'..=b'8')) {
        let rest = match point.checked_sub(at + 1) {
            Some(digits) => format!("[0-9]{{{digits}}}{FRACTION}"),
            None => "[0-9]*".into(),
        };
        options.push(format!("{}[{}-9]{rest}", prefix(at), char::from(digit + 1)));
    }
    let further_digits = match (or_equal, point == bound.len()) {
        (true, true) => FRACTION,
        (true, false) => "[0-9]*",
        (false, true) => r"\.0*[1-9][0-9]*",
        (false, false) => "0*[1-9][0-9]*",
    };
    options.push(prefix(bound.len()) + further_digits);
    options.join("|")
}
