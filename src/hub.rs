//! Where a Model's files come from: a folder, or the Hub through its cache.

pub(crate) mod checksum;
pub(crate) mod config;
mod download;
mod environment;
mod failure;
pub(crate) mod files;
pub(crate) mod gguf;
mod gguf_names;
mod http;
mod listing;
mod repository;
pub(crate) mod source;
mod store;
mod xet;

pub use self::download::DownloadProgress;
pub use self::repository::DEFAULT_MODEL;
pub(crate) use self::repository::Options;
pub(crate) use self::store::cached_ids;
