//! Lowers a JSON Schema to Lark, with one rule per conjunction of subschemas.
//!
//! The JSON has one space after `,` and `:`, and no other whitespace. So a Model cannot pad for ever,
//! and all text between two values is forced.

use std::collections::{HashMap, HashSet};

use serde_json::Value;

use super::conjunction::{Conjunction, TYPES, list};
use super::fault::{Fault, possible};
use super::lark::{Rules, lexeme, literal, one_of};
use super::number;
use super::references::References;
use crate::text::reply::syntax::Syntax;

/// Work is counted in schemas visited. This much takes about a second.
const MOST_WORK: usize = 1 << 20;
const LARGEST_GRAMMAR: usize = 4 << 20;

/// Several `anyOf`s on one value multiply. Those that exceed this many combinations are left to the validator.
const MOST_COMBINATIONS: usize = 64;

/// Keywords that do not restrict a value themselves.
const INERT: [&str; 9] = [
    "$comment",
    "$defs",
    "$ref",
    "$schema",
    "allOf",
    "default",
    "definitions",
    "description",
    "title",
];

/// A conjunction's identity: the addresses of its `schemas`, of its `decided` lists, and of its syntax.
type Key = ([Vec<*const Value>; 2], *const Syntax);

pub(super) struct Lowering<'a> {
    pub rules: Rules,
    /// How the value that is being lowered is spelled.
    pub syntax: &'static Syntax,
    references: References<'a>,
    /// The rule of each conjunction that is lowered, or is being lowered.
    known: HashMap<Key, Result<String, Fault<'a>>>,
    is_strict: bool,
    is_wanted: &'a dyn Fn() -> bool,
    work: usize,
}

impl<'a> Lowering<'a> {
    pub fn new(
        references: References<'a>,
        syntax: &'static Syntax,
        is_strict: bool,
        is_wanted: &'a dyn Fn() -> bool,
    ) -> Self {
        let (rules, known) = Default::default();
        Self { rules, syntax, references, known, is_strict, is_wanted, work: 0 }
    }

    pub fn grammar(mut self, root: &'a Value) -> Result<String, Fault<'a>> {
        let conjunction = self.conjunction(&[root])?;
        let start = self.rule(conjunction, 1)?;
        self.spend(0)?;
        Ok(format!("start: {start}\n{}", self.rules.text))
    }

    /// Charges `work`. Fails if the work or the grammar is too large, or the result is no longer wanted.
    pub fn spend(&mut self, work: usize) -> Result<(), Fault<'a>> {
        self.work += work;
        if self.work <= MOST_WORK && self.rules.text.len() <= LARGEST_GRAMMAR && (self.is_wanted)()
        {
            return Ok(());
        }
        let problem = "it is too large: use fewer properties, patterns or nested options";
        Err(Fault::fatal(&Value::Null, problem.into()))
    }

    /// The rule for a value inside the current one, which meets all the `schemas`.
    pub fn value(&mut self, schemas: &[&'a Value]) -> Result<String, Fault<'a>> {
        let conjunction = self.conjunction(schemas)?;
        let outer = self.syntax;
        self.syntax = outer.inner();
        let rule = self.rule(conjunction, 1);
        self.syntax = outer;
        rule
    }

    /// The rule for a required value. If that is unsatisfiable, a non-strict schema allows any value.
    pub fn needed_value(&mut self, schemas: &[&'a Value]) -> Result<String, Fault<'a>> {
        match self.value(schemas) {
            Err(fault) if !fault.is_fatal && !self.is_strict => self.value(&[]),
            outcome => outcome,
        }
    }

    pub fn conjunction(&mut self, schemas: &[&'a Value]) -> Result<Conjunction<'a>, Fault<'a>> {
        self.with(Conjunction::default(), schemas)
    }

    /// Adds `more` schemas to `conjunction`, following their `$ref` and `allOf`.
    fn with(
        &mut self,
        mut conjunction: Conjunction<'a>,
        more: &[&'a Value],
    ) -> Result<Conjunction<'a>, Fault<'a>> {
        let addresses = conjunction.schemas.iter().map(|&schema| std::ptr::from_ref(schema));
        let mut seen: HashSet<_> = addresses.collect();
        self.spend(seen.len())?;
        let mut pending = Vec::from_iter(more.iter().rev().copied());
        while let Some(schema) = pending.pop() {
            self.spend(1)?;
            let not = &schema["not"];
            if schema == false || not == true || not.as_object().is_some_and(|not| not.is_empty()) {
                let alone = Conjunction { schemas: vec![schema], ..conjunction };
                return Err(alone.unsatisfiable("it allows no value"));
            }
            let Some(members) = schema.as_object().filter(|_| seen.insert(schema)) else {
                continue;
            };
            if members.keys().any(|keyword| !INERT.contains(&keyword.as_str())) {
                conjunction.schemas.push(schema);
            }
            pending.extend(list(&schema["allOf"]).iter().rev());
            pending.extend(self.references.target(schema));
        }
        Ok(conjunction)
    }

    /// The rule for `conjunction`. `combinations` is the product of the sizes of the unions decided so far.
    fn rule(
        &mut self,
        conjunction: Conjunction<'a>,
        combinations: usize,
    ) -> Result<String, Fault<'a>> {
        let Conjunction { schemas, decided, .. } = &conjunction;
        let addresses = schemas.iter().map(|&schema| std::ptr::from_ref(schema)).collect();
        let key = ([addresses, decided.clone()], std::ptr::from_ref(self.syntax));
        if let Some(known) = self.known.get(&key) {
            return known.clone();
        }
        let name = self.rules.reserve();
        self.known.insert(key.clone(), Ok(name.clone()));
        match self.options(&conjunction, combinations) {
            Ok(options) => self.rules.define(&name, &one_of(options)),
            Err(fault) => {
                // A recursive schema may have used the name already.
                self.rules.define(&name, r#""null""#);
                self.known.insert(key, Err(fault.clone()));
                return Err(fault);
            }
        }
        Ok(name)
    }

    /// The alternatives of a rule. If none is satisfiable, returns the first alternative's fault.
    fn options(
        &mut self,
        conjunction: &Conjunction<'a>,
        combinations: usize,
    ) -> Result<Vec<String>, Fault<'a>> {
        let is_affordable = |options: &&Value| {
            combinations == 1 || combinations * list(options).len() <= MOST_COMBINATIONS
        };
        let mut outcomes = Vec::new();
        if let Some(options) = conjunction.undecided().find(is_affordable) {
            let mut rest = conjunction.clone();
            rest.decided.push(options);
            rest.tags.extend(self.tags(list(options))?);
            for option in list(options) {
                let narrowed = self.with(rest.clone(), &[option]);
                let combinations = combinations * list(options).len();
                outcomes.push(narrowed.and_then(|narrowed| self.rule(narrowed, combinations)));
            }
        } else if let Some(values) = conjunction.literals() {
            self.spend(conjunction.all("enum").map(|values| list(values).len()).sum())?;
            // A string that holds its own closing quote cannot be written in every syntax.
            let is_writable = |value: &&Value| {
                value.as_str().is_none_or(|text| !self.syntax.strings(text).is_empty())
            };
            let (scalars, nested): (Vec<_>, Vec<_>) = values
                .into_iter()
                .filter(is_writable)
                .partition(|value| !value.is_array() && !value.is_object());
            let syntax = self.syntax;
            let literal = |value| literal(syntax, value);
            outcomes.extend(nested.into_iter().map(literal).map(Ok));
            if !scalars.is_empty() {
                outcomes.push(Ok(self.rules.terminal(one_of(scalars.into_iter().map(literal)))));
            }
        } else {
            for kind in types(conjunction) {
                outcomes.push(self.of_type(conjunction, kind));
            }
        }
        let first = outcomes.first().and_then(|first| first.clone().err());
        let options = outcomes.into_iter().map(possible).filter_map(Result::transpose);
        Some(options.collect::<Result<Vec<_>, _>>()?)
            .filter(|options| !options.is_empty())
            .ok_or_else(|| {
                first.unwrap_or_else(|| conjunction.unsatisfiable("no type or enum value meets it"))
            })
    }

    fn of_type(&mut self, conjunction: &Conjunction<'a>, kind: &str) -> Result<String, Fault<'a>> {
        let syntax = self.syntax;
        let value = match kind {
            "null" => return Ok(literal(syntax, &Value::Null)),
            "boolean" => {
                return Ok(self
                    .rules
                    .terminal(one_of([true, false].map(|word| literal(syntax, &word.into())))));
            }
            "string" => return self.string(conjunction),
            "integer" | "number" => number::lower(&mut self.rules, conjunction, kind == "integer")?,
            "array" => self.array(conjunction)?,
            _ => self.object(conjunction)?,
        };
        Ok(if syntax.terminator.is_empty() {
            value
        } else {
            format!("({value}) {}", lexeme(syntax.terminator))
        })
    }
}

/// The types to generate. Without `type`, `properties` implies an object and `items` an array.
fn types(conjunction: &Conjunction) -> Vec<&'static str> {
    let mut types = Vec::from_iter(TYPES.into_iter().filter(|kind| conjunction.allows_type(kind)));
    if types.contains(&"number") {
        types.retain(|&kind| kind != "integer");
    }
    let is_implied = |kind: &&str| match *kind {
        "object" => conjunction.has("properties") || conjunction.has("required"),
        "array" => conjunction.has("items") || conjunction.has("prefixItems"),
        _ => false,
    };
    if !conjunction.has("type") && types.iter().any(is_implied) {
        types.retain(is_implied);
    }
    types
}
