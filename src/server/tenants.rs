//! Who may call, and how much.

pub mod auth;
mod claim;
mod file;
mod lease;
pub mod quota;
