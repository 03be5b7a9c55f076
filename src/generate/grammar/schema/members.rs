//! Rules for members that may come in any order, each at most once: an object's properties or a set's items.
//!
//! A context-free grammar would need a rule for every subset. llguidance's parametric rules carry a
//! 64-bit parameter instead, which here records the members written so far.

use std::fmt;

use super::lark::{Rules, lexeme, one_of};

const PARAMETER_BITS: u32 = 63;

/// Each takes a bit of the parameter.
const MOST_UNORDERED: usize = 32;

/// Each member is a Lark expression.
#[derive(Default)]
pub(super) struct Members {
    /// Written in this order, unless `is_unordered`.
    pub required: Vec<String>,
    /// Whether up to [`MOST_UNORDERED`] required members may come in any order, and after any others.
    pub is_unordered: bool,
    /// How many required members precede all others. An optional member before a union's discriminator
    /// would choose the option for the Model.
    pub leading: usize,
    /// Each may come once, anywhere after the leading members. Beyond about 50, the validator catches some repeats.
    pub optional: Vec<String>,
    /// Allowed after the required members, any number of times.
    pub repeatable: Vec<String>,
    /// Bounds on the number of members, not counting the required ones.
    pub least: usize,
    pub most: Option<usize>,
}

/// A bit range of the rule parameter.
#[derive(Clone, Copy)]
struct Field {
    start: u32,
    end: u32,
}

impl Field {
    /// The next bits after `self`, enough to count to `highest`.
    fn then(self, highest: usize) -> Self {
        Self { start: self.end, end: self.end + (usize::BITS - highest.leading_zeros()).max(1) }
    }
}

impl fmt::Display for Field {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "[{}:{}]", self.start, self.end)
    }
}

/// Joins conditions with llguidance's `and` or `or`.
fn joined(operator: &str, conditions: impl IntoIterator<Item = String>) -> Option<String> {
    conditions.into_iter().reduce(|left, right| format!("{operator}({left}, {right})"))
}

impl Members {
    /// The Lark expression for the members, between the brackets `open` and `close`.
    pub fn between(&self, brackets: [&str; 2], separator: &str, rules: &mut Rules) -> String {
        let Self { required, leading, optional, repeatable, least, most, .. } = self;
        let ([open, close], separator) = (brackets.map(lexeme), lexeme(separator));
        let is_unordered = self.is_unordered && (1..=MOST_UNORDERED).contains(&required.len());
        let has_others = *most != Some(0) && !(optional.is_empty() && repeatable.is_empty());
        if !has_others && (!is_unordered || required.len() == 1) {
            return format!("{open} {} {close}", required.join(&format!(" {separator} ")));
        }
        // A count of the required members so far, or a bit for each.
        let highest = if is_unordered { (1 << required.len()) - 1 } else { required.len() };
        let written = Field { start: 0, end: 0 }.then(highest);
        let others = written.then(most.unwrap_or(*least));
        let [next, other, rest] = [(); 3].map(|()| rules.reserve());
        let all_required = format!("eq({written}, {highest})");
        let may_repeat = if is_unordered { "true" } else { &all_required };

        let (mut choices, mut remaining) = self.optional_choices(others, &rest, rules);
        choices.extend(repeatable.iter().map(|one| format!("{one} {rest}::_ %if {may_repeat}")));
        remaining.extend((!repeatable.is_empty()).then(|| may_repeat.to_owned()));
        if has_others {
            rules.define(&format!("{other}::_"), &one_of(choices));
        }

        let has_room = most.map(|most| format!("lt({others}, {most})"));
        let has_led = (*leading > 0 && !is_unordered).then(|| format!("ge({written}, {leading})"));
        let may_add =
            joined("and", has_room.into_iter().chain(has_led).chain(joined("or", remaining)));
        let may_add = may_add.filter(|_| has_others);
        let in_turn = |(at, one)| match is_unordered {
            true => format!("{one} {rest}::set_bit({at}) %if bit_clear({at})"),
            false => format!("{one} {rest}::incr({written}) %if eq({written}, {at})"),
        };
        let another =
            may_add.as_ref().map(|may_add| format!("{other}::incr({others}) %if {may_add}"));
        let choices = required.iter().enumerate().map(in_turn).chain(another);
        rules.define(&format!("{next}::_"), &one_of(choices));

        let has_more = joined("or", [format!("not({all_required})")].into_iter().chain(may_add));
        let goes_on = format!("{separator} {next}::_ %if {}", has_more.unwrap_or_default());
        let ends = format!("{close} %if and({all_required}, ge({others}, {least}))");
        rules.define(&format!("{rest}::_"), &one_of([goes_on, ends]));
        match required.is_empty() && *least == 0 {
            true => format!("{open} ({next}::0 | {close})"),
            false => format!("{open} {next}::0"),
        }
    }

    /// Returns an alternative per optional member, and conditions whose `or` holds while a member is unwritten. The
    /// alternatives record themselves in the bits after `taken`, and continue with the rule `rest`.
    fn optional_choices(
        &self,
        taken: Field,
        rest: &str,
        rules: &mut Rules,
    ) -> (Vec<String>, Vec<String>) {
        let count = self.optional.len();
        if count == 0 {
            return Default::default();
        }
        if count <= (PARAMETER_BITS - taken.end) as usize {
            let seen = Field { start: taken.end, end: taken.end + count as u32 };
            let once = |(bit, one)| format!("{one} {rest}::set_bit({bit}) %if bit_clear({bit})");
            let choices = (seen.start..).zip(&self.optional).map(once).collect();
            return (choices, vec![format!("not(is_ones({seen}))")]);
        }
        // Too many members for one bit each, so several share a slot that holds the id of the last one
        // written. That stops most repeats, and never forbids a new member.
        let slots_of = |width: u32| (PARAMETER_BITS - taken.end) / width;
        let width = (2..16)
            .find(|&width| (slots_of(width) as usize) * ((1 << width) - 1) >= count)
            .unwrap_or(16);
        let mut choices = Vec::new();
        for (at, one) in (0..).zip(&self.optional) {
            let start = taken.end + at % slots_of(width) * width;
            let (slot, name) =
                (Field { start, end: start + width }, u64::from(at / slots_of(width) + 1));
            let (note, emptied) = (rules.reserve(), !((1_u64 << slot.end) - (1 << start)));
            let noted = format!("{rest}::bit_or({:#x}) %if is_zeros({slot})", name << start);
            rules.define(&format!("{note}::_"), &noted);
            choices.push(format!("{one} {note}::bit_and({emptied:#x}) %if ne({slot}, {name})"));
        }
        (choices, vec!["true".into()])
    }
}
