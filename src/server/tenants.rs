//! Who may call, and how much.

pub mod auth;
mod claim;
mod file;
mod lease;
mod ledger;
pub mod quota;
mod rate;
pub mod scope;
