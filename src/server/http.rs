//! HTTP below the routes.

pub mod body;
pub mod connections;
pub mod sse;
