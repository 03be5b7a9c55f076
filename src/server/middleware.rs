//! What happens around a route, from the outside in: the request log, the origin check, the key.

pub mod answers;
pub mod anthropic;
pub mod auth;
pub mod origin;
pub mod track;
