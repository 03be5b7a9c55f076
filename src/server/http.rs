//! HTTP below the routes.

pub mod body;
pub mod connection;
pub mod listener;
pub mod sse;
pub mod tls;
