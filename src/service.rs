//! The model registry and the way from a body to an engine, for the server, jobs and the CLI alike.

pub mod loading;
pub mod registry;
pub mod setup;
