//! The steps that the `POST` routes have in common.

pub mod admission;
pub mod answer;
mod events;
pub mod vectors;
