//! The tiny checkpoint, for unit tests.

use std::sync::Arc;

use proptest::test_runner::{Config, RngSeed};

use super::{Model, ModelLoader, Tokenizer, hub, source::Source};
use crate::ops::Backend;

const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny/plain");

pub(crate) fn tokenizer() -> Arc<Tokenizer> {
    Arc::new(Tokenizer::read(format!("{TINY}/tokenizer.json").as_ref()).unwrap())
}

pub(crate) fn tiny(backend: Box<dyn Backend>) -> Model {
    load(TINY, backend)
}

pub(crate) fn load(name: &str, backend: Box<dyn Backend>) -> Model {
    let source = Source::open(name, &hub::Options::default()).unwrap();
    ModelLoader::new(name).load_on(&source, backend).unwrap()
}

/// The same `cases` on every run.
pub(crate) fn seeded(cases: u32) -> Config {
    Config { cases, rng_seed: RngSeed::Fixed(1), failure_persistence: None, ..Config::default() }
}
