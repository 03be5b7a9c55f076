//! HTTP below the routes.

pub mod body;
mod connection;
pub mod listener;
pub mod sse;
