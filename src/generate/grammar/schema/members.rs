//! The rules for members that may come in any order, but once each: an object's, or a set's.
//!
//! A context-free grammar would need a rule for every subset. llguidance's parametric rules carry 64 bits
//! instead, and here those bits hold what has been written so far.

use std::fmt;

use super::lark::{Rules, one_of};

const PARAMETER_BITS: u32 = 63;

/// Each field is a list of Lark expressions.
#[derive(Default)]
pub(super) struct Members {
    /// These come in their order.
    pub required: Vec<String>,
    /// So many required members come before any other. An optional member before a union's tag would
    /// choose the option for the Model.
    pub leading: usize,
    /// Each of these may come anywhere after the leading ones, once. Past about 50, the validator has to catch some repeats.
    pub optional: Vec<String>,
    /// These may come after the required ones, any number of times.
    pub repeatable: Vec<String>,
    /// How many there are beyond the required ones.
    pub least: usize,
    pub most: Option<usize>,
}

/// Some bits of the parameter.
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
    /// The expression for all of them between two brackets.
    pub fn between(&self, [open, close]: [char; 2], rules: &mut Rules) -> String {
        let Self { required, leading, optional, repeatable, least, most } = self;
        if *most == Some(0) || optional.is_empty() && repeatable.is_empty() {
            return format!(r#""{open}" {} "{close}""#, required.join(r#" ", " "#));
        }
        let written = Field { start: 0, end: 0 }.then(required.len());
        let others = written.then(most.unwrap_or(*least));
        let [next, other, rest] = [(); 3].map(|()| rules.reserve());
        let all_required = format!("eq({written}, {})", required.len());

        let (mut choices, mut remaining) = self.optional_choices(others, &rest, rules);
        choices.extend(repeatable.iter().map(|one| format!("{one} {rest}::_ %if {all_required}")));
        remaining.extend((!repeatable.is_empty()).then(|| all_required.clone()));
        rules.define(&format!("{other}::_"), &one_of(choices));

        let has_room = most.map(|most| format!("lt({others}, {most})"));
        let has_led = (*leading > 0).then(|| format!("ge({written}, {leading})"));
        let may_add =
            joined("and", has_room.into_iter().chain(has_led).chain(joined("or", remaining)));
        let may_add = may_add.unwrap_or_default();
        let in_turn = |(at, one)| format!("{one} {rest}::incr({written}) %if eq({written}, {at})");
        let another = format!("{other}::incr({others}) %if {may_add}");
        let choices = required.iter().enumerate().map(in_turn).chain([another]);
        rules.define(&format!("{next}::_"), &one_of(choices));

        let goes_on = format!(r#"", " {next}::_ %if or(not({all_required}), {may_add})"#);
        let ends = format!(r#""{close}" %if and({all_required}, ge({others}, {least}))"#);
        rules.define(&format!("{rest}::_"), &one_of([goes_on, ends]));
        match required.is_empty() && *least == 0 {
            true => format!(r#""{open}" ({next}::0 | "{close}")"#),
            false => format!(r#""{open}" {next}::0"#),
        }
    }

    /// An alternative for each optional member, and the conditions of which one holds while any is left.
    /// They keep their record in the bits after `taken`, and go on with the rule `rest`.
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
        // There are too many for a bit each, so several share a slot, which names the last of them that was
        // written. That stops most repeats, and never forbids a member that is new.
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
