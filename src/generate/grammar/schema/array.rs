//! The grammar of an array.

use serde_json::Value;

use super::conjunction::Conjunction;
use super::fault::{Fault, possible};
use super::lark::{literal, one_of, quoted};
use super::lowering::Lowering;
use super::members::Members;

/// No context has room for more items.
const MOST_ITEMS: usize = 1 << 20;

/// With more `enum` values than this, `uniqueItems` is left to the validator.
const LARGEST_SET: usize = 1000;

/// The schemas of a tuple's items, and of the items after it. Drafts before 2020 use other keywords.
fn tuple_and_rest(schema: &Value) -> (&[Value], Option<&Value>) {
    match (&schema["prefixItems"], &schema["items"]) {
        (_, Value::Array(tuple)) => (tuple, schema.get("additionalItems")),
        (Value::Array(tuple), _) => (tuple, schema.get("items")),
        _ => (&[], schema.get("items")),
    }
}

impl<'a> Lowering<'a> {
    pub fn array(&mut self, conjunction: &Conjunction<'a>) -> Result<String, Fault<'a>> {
        let (least, most) = conjunction.counts("minItems", "maxItems");
        let mut most = most.filter(|&most| most < MOST_ITEMS);
        if least > most.unwrap_or(MOST_ITEMS) {
            return Err(conjunction.unsatisfiable(format_args!("minItems ({least}) is too high")));
        }
        let layouts =
            Vec::from_iter(conjunction.schemas.iter().map(|schema| tuple_and_rest(schema)));
        let schemas_at = |at: usize| -> Vec<&'a Value> {
            layouts.iter().filter_map(|&(tuple, rest)| tuple.get(at).or(rest)).collect()
        };
        let tuple_length = layouts.iter().map(|(tuple, _)| tuple.len()).max().unwrap_or(0);

        if tuple_length == 0
            && conjunction.all("uniqueItems").any(|unique| unique == true)
            && let Some(item) = possible(self.conjunction(&schemas_at(0)))?
            && let Some(values) = item.literals().filter(|values| values.len() <= LARGEST_SET)
        {
            if least > values.len() {
                return Err(conjunction.unsatisfiable("there are too few values for minItems"));
            }
            let most = most.filter(|&most| most < values.len());
            let optional =
                values.into_iter().map(|value| literal(self.syntax.inner(), value)).collect();
            let members = Members { optional, least, most, ..Members::default() };
            return Ok(members.between(["[", "]"], self.syntax.separator, &mut self.rules));
        }

        // One rule per position. The last also covers all later items.
        let mut items = Vec::new();
        while items.len() <= tuple_length && most.is_none_or(|most| items.len() < most) {
            let (at, schemas) = (items.len(), schemas_at(items.len()));
            match at < least {
                true => items.push(self.needed_value(&schemas)?),
                false => match possible(self.value(&schemas))? {
                    Some(item) => items.push(item),
                    None => most = Some(at),
                },
            }
        }
        let (mut rest, separator) = (r#""]""#.to_owned(), quoted(self.syntax.separator));
        if let Some(last) = items.last().filter(|_| most != Some(items.len())) {
            let most = most.map(|most| (most - items.len()).to_string()).unwrap_or_default();
            rest = format!(
                "({separator} {last}){{{},{most}}} {rest}",
                least.saturating_sub(items.len())
            );
        }
        for (at, item) in items.iter().enumerate().rev() {
            let separator = if at == 0 { "" } else { &separator };
            let end = (at >= least).then(|| r#""]""#.to_owned());
            rest = self
                .rules
                .rule(one_of([format!("{separator} {item} {rest}")].into_iter().chain(end)));
        }
        Ok(format!(r#""[" {rest}"#))
    }
}
