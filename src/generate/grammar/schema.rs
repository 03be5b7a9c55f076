//! JSON Schema support: a grammar that constrains decoding, and a validator for the finished answer.
//!
//! llguidance compiles schemas too, but fixes the order of properties, lets numbers run on for ever and
//! refuses many keywords. So the schema is lowered to Lark here. The grammar enforces what it can, and
//! the validator catches the rest.

mod array;
mod conjunction;
mod fault;
mod lark;
mod lowering;
mod members;
mod number;
mod object;
mod pattern;
mod references;
mod spelling;
mod string;
pub(super) mod validator;

use serde_json::Value;

use self::fault::{Fault, Refusal};
pub(super) use self::lark::{lexeme, one_of, quoted};
use self::lowering::Lowering;
use self::references::References;
use crate::text::reply::syntax::Syntax;

/// The Lark grammar of the values that `schema` allows, in this `syntax`. A strict schema must also be valid JSON Schema.
/// In a non-strict one, parts that cannot be understood allow any value.
pub(super) fn to_lark(
    schema: &Value,
    syntax: &'static Syntax,
    is_strict: bool,
    is_wanted: &dyn Fn() -> bool,
) -> Result<String, Refusal> {
    let placed = |fault: Fault| fault.placed_in(schema);
    let registry = references::registry(schema);
    let references = References::resolve(schema, registry.as_ref());
    if is_strict {
        references.require_all().map_err(placed)?;
        validator::build(schema)?;
    }
    Lowering::new(references, syntax, is_strict, is_wanted).grammar(schema).map_err(placed)
}
