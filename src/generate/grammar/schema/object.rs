//! The grammar of an object.

use std::collections::{HashMap, HashSet};

use fancy_regex::Regex;
use serde_json::Value;

use super::conjunction::{Conjunction, list};
use super::fault::{Fault, possible};
use super::lark::{key, member, one_of};
use super::lowering::Lowering;
use super::members::Members;
use super::pattern;
use super::spelling::Spelling;

/// The most optional properties. Each is an alternative that the parser follows at every comma.
const MOST_OPTIONAL: usize = 2000;

/// A higher `minProperties` or `maxProperties` is left to the validator.
const MOST_COUNTED: usize = 1000;

/// The cost of compiling a pattern, in units of one schema visited.
const WORK_OF_A_PATTERN: usize = 1000;
const BYTES_OF_A_PATTERN: usize = 256 << 10;

fn entries(value: &Value) -> impl Iterator<Item = (&String, &Value)> {
    value.as_object().into_iter().flatten()
}

/// One schema's constraints on property values, with its `patternProperties` compiled.
struct Demands<'a> {
    schema: &'a Value,
    patterns: Vec<(Regex, &'a Value)>,
}

impl<'a> Demands<'a> {
    fn of(schema: &'a Value) -> Self {
        let compiled = |(text, value): (&String, _)| {
            Some((pattern::matcher(text, BYTES_OF_A_PATTERN)?, value))
        };
        Self {
            schema,
            patterns: entries(&schema["patternProperties"]).filter_map(compiled).collect(),
        }
    }

    fn on(&self, name: &str) -> Vec<&'a Value> {
        let matching =
            self.patterns.iter().filter(|(regex, _)| regex.is_match(name).unwrap_or(false));
        let listed = self.schema["properties"].get(name).into_iter();
        let mut own = Vec::from_iter(listed.chain(matching.map(|&(_, value)| value)));
        if own.is_empty() {
            own.extend(self.schema.get("additionalProperties"));
        }
        own
    }
}

impl<'a> Lowering<'a> {
    pub fn object(&mut self, conjunction: &Conjunction<'a>) -> Result<String, Fault<'a>> {
        let patterns = Vec::from_iter(conjunction.all("patternProperties").flat_map(entries));
        self.spend(WORK_OF_A_PATTERN * patterns.len())?;
        let demands = Vec::from_iter(conjunction.schemas.iter().map(|schema| Demands::of(schema)));
        let naming = Vec::from_iter(conjunction.all("propertyNames"));
        let naming = possible(self.conjunction(&naming))?;
        let only_names = naming.as_ref().map_or(Some(Vec::new()), Conjunction::literals);

        let required = conjunction.all("required").flat_map(list).filter_map(Value::as_str);
        let required = Vec::from_iter(required);
        let listed = conjunction.all("properties").flat_map(entries).map(|(name, _)| name.as_str());
        let listed = Vec::from_iter(listed);
        let enumerated = only_names.iter().flatten().filter_map(|name| name.as_str());
        let mut names = Vec::from_iter(
            listed.iter().copied().chain(required.iter().copied()).chain(enumerated),
        );
        let mut seen: HashSet<_> = names.iter().copied().collect();
        let mut conditional = HashMap::new();
        for (name, schema) in conditional_properties(self, conjunction)? {
            if seen.insert(name) {
                names.push(name);
                conditional.insert(name, schema);
            }
        }
        names.retain(|name| seen.remove(name));

        let (required, syntax) = (HashSet::<_>::from_iter(required), self.syntax);
        let mut members = Members { is_unordered: !syntax.is_ordered, ..Members::default() };
        for &name in &names {
            self.spend(demands.len() + patterns.len())?;
            let mut schemas = Vec::from_iter(demands.iter().flat_map(|demands| demands.on(name)));
            schemas.extend(conditional.get(name));
            let is_tag = conjunction.tags.contains(&name) && listed.contains(&name);
            if required.contains(name) || is_tag {
                members.required.push(member(
                    syntax,
                    &key(syntax, name),
                    &self.needed_value(&schemas)?,
                ));
                if is_tag {
                    members.leading = members.required.len();
                }
            } else if let Some(value) = possible(self.value(&schemas))? {
                members.optional.push(member(syntax, &key(syntax, name), &value));
            }
        }
        if members.optional.len() > MOST_OPTIONAL {
            let count = members.optional.len();
            let problem =
                format!("it has {count} optional properties, but may have {MOST_OPTIONAL}");
            return Err(Fault::fatal(conjunction.schemas[0], problem));
        }

        let (least, most) = conjunction.counts("minProperties", "maxProperties");
        let fixed = members.required.len();
        if most.is_some_and(|most| most < least.max(fixed)) {
            return Err(conjunction.unsatisfiable("maxProperties is too low"));
        }
        members.least = least.saturating_sub(fixed).min(MOST_COUNTED);
        members.most = most.map(|most| most - fixed).filter(|&most| most <= MOST_COUNTED);
        let needs_more = members.least > members.optional.len();
        if let Some(naming) = naming.filter(|_| only_names.is_none()) {
            members.repeatable = unlisted(self, conjunction, &naming, &names, needs_more)?;
        }
        if needs_more && members.repeatable.is_empty() {
            return Err(
                conjunction.unsatisfiable("too few properties are allowed for minProperties")
            );
        }
        Ok(members.between(syntax.braces, syntax.separator, &mut self.rules))
    }

    /// The discriminators of `options`: properties fixed to different constants in different options.
    pub fn tags(&mut self, options: &'a [Value]) -> Result<Vec<&'a str>, Fault<'a>> {
        let (mut first_values, mut tags) = (HashMap::new(), Vec::new());
        for option in options {
            let Some(option) = possible(self.conjunction(&[option]))? else { continue };
            for (name, schema) in option.all("properties").flat_map(entries) {
                let values =
                    possible(self.conjunction(&[schema]))?.and_then(|value| value.literals());
                if let Some(&[only]) = values.as_deref()
                    && *first_values.entry(name).or_insert(only) != only
                    && !tags.contains(&name.as_str())
                {
                    tags.push(name.as_str());
                }
            }
        }
        Ok(tags)
    }
}

/// The properties listed under a condition or an unenforced union. A valid answer may need them.
fn conditional_properties<'a>(
    lowering: &mut Lowering<'a>,
    conjunction: &Conjunction<'a>,
) -> Result<Vec<(&'a str, &'a Value)>, Fault<'a>> {
    let branches = |conjunction: &Conjunction<'a>| {
        let dependent = conjunction.all("dependentSchemas").chain(conjunction.all("dependencies"));
        let options = conjunction.undecided().flat_map(list);
        let branches = conjunction.all("then").chain(conjunction.all("else")).chain(options);
        Vec::from_iter(branches.chain(dependent.flat_map(entries).map(|(_, schema)| schema)))
    };
    let (mut pending, mut seen, mut found) = (branches(conjunction), HashSet::new(), Vec::new());
    while let Some(branch) = pending.pop() {
        if seen.insert(std::ptr::from_ref(branch))
            && let Some(branch) = possible(lowering.conjunction(&[branch]))?
        {
            let listed = branch.all("properties").flat_map(entries);
            found.extend(listed.map(|(name, schema)| (name.as_str(), schema)));
            pending.extend(branches(&branch));
        }
    }
    lowering.spend(found.len())?;
    Ok(found)
}

/// Members for additional properties, whose names meet `naming` and are not in `listed`.
///
/// A schema that lists properties and says nothing of others gets no others, unless it `needs_more` for
/// `minProperties`: its author has no use for them, and small Models invent them.
fn unlisted<'a>(
    lowering: &mut Lowering<'a>,
    conjunction: &Conjunction<'a>,
    naming: &Conjunction<'a>,
    listed: &[&str],
    needs_more: bool,
) -> Result<Vec<String>, Fault<'a>> {
    let (syntax, spelling) = (lowering.syntax, Spelling::of_keys(lowering.syntax));
    let Some(mut free) = possible(lowering.string_terminal(naming, spelling))? else {
        return Ok(Vec::new());
    };
    if !listed.is_empty() {
        free += &format!(" & ~({})", one_of(listed.iter().map(|name| key(syntax, name))));
    }
    let mut members = Vec::new();
    for (text, _) in conjunction.all("patternProperties").flat_map(entries) {
        let Some(matching) =
            pattern::clauses(text, spelling.is_raw()).map(|all| spelling.terminal(&all))
        else {
            continue;
        };
        let demand = |&schema: &&'a Value| {
            schema["patternProperties"].get(text).or(schema.get("additionalProperties"))
        };
        let schemas = Vec::from_iter(conjunction.schemas.iter().filter_map(demand));
        if let Some(value) = possible(lowering.value(&schemas))? {
            let name = lowering.rules.terminal(format!("{free} & {matching}"));
            members.push(member(syntax, &name, &value));
        }
        free = format!("{} & ~({matching})", lowering.rules.terminal(free));
    }
    let others = conjunction.all("additionalProperties");
    let schemas = Vec::from_iter(others.chain(conjunction.all("unevaluatedProperties")));
    let is_listing =
        conjunction.all("properties").flat_map(entries).next().is_some() || !members.is_empty();
    if (!schemas.is_empty() || !is_listing || needs_more && members.is_empty())
        && let Some(value) = possible(lowering.value(&schemas))?
    {
        members.push(member(syntax, &lowering.rules.terminal(free), &value));
    }
    Ok(members)
}
