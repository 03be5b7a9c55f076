//! The tiny checkpoint, for unit tests.

use std::{
    collections::HashSet,
    sync::{Arc, Mutex},
};

use candle_core::Tensor;

use super::{
    BlockPool, KvCache, Limits, Model, ModelLoader, Network, Rows, Span, Tokenizer, Want, hub,
    source::Source,
};
use crate::{
    error::Result,
    ops::{
        Attention, Backend, KvShape, Linear, Table, Weights,
        testing::{bits, noise},
    },
};

pub(crate) const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny");

pub(crate) fn tokenizer(variant: &str) -> Tokenizer {
    Tokenizer::read(format!("{TINY}/{variant}/tokenizer.json").as_ref()).unwrap()
}

pub(crate) fn tiny(backend: Box<dyn Backend>) -> Model {
    variant("plain", backend)
}

pub(crate) fn variant(name: &str, backend: Box<dyn Backend>) -> Model {
    load(&format!("{TINY}/{name}"), backend)
}

pub(crate) fn load(name: &str, backend: Box<dyn Backend>) -> Model {
    let source = Source::open(name, &hub::Options::default()).unwrap();
    ModelLoader::new(name).load_on(&source, backend).unwrap()
}

/// Seeded Token ids that the tiny checkpoint has.
pub(crate) fn tokens(seed: u64, count: usize) -> Vec<u32> {
    noise(seed, count).iter().map(|x| ((x + 1.0) * 150.0) as u32).collect()
}

/// The logits at every position of each sequence, fed side by side `chunk` Tokens a pass.
pub(crate) fn logits(model: &Model, sequences: &[&[u32]], chunk: usize) -> Vec<Vec<f32>> {
    let (pool, mut storage) = (BlockPool::new(32), model.kv_storage(32).unwrap());
    let mut caches: Vec<KvCache> = sequences.iter().map(|_| KvCache::default()).collect();
    let mut all = vec![Vec::new(); sequences.len()];
    let longest = sequences.iter().map(|tokens| tokens.len()).max().unwrap();
    for start in (0..longest).step_by(chunk) {
        let live: Vec<usize> =
            (0..sequences.len()).filter(|&i| sequences[i].len() > start).collect();
        let end = |i: usize| sequences[i].len().min(start + chunk);
        live.iter().for_each(|&i| assert!(pool.grow(&mut caches[i], end(i))));
        let span = |&i: &usize| {
            let tokens = sequences[i][start..end(i)].to_vec();
            Span { outputs: tokens.len(), tokens, cache: &caches[i], start, want: Want::Logits }
        };
        let outputs = model
            .forward(&mut *storage, &live.iter().map(span).collect::<Vec<_>>(), Weights::Exact)
            .unwrap();
        for (i, outputs) in live.iter().zip(outputs) {
            for output in outputs {
                all[*i].extend(output.logits().unwrap());
            }
        }
    }
    all
}

/// `model` with `gate` called on the Tokens of each pass, to fail it or hold it up.
pub(crate) fn with_gate(
    model: Model,
    gate: impl Fn(&[u32]) -> Result<()> + Send + 'static,
) -> Model {
    let network = Box::new(Watched { inner: model.network, gate: Box::new(gate), spy: None });
    Model { network, ..model }
}

/// The bits of every row of logits that a Model's passes have led to.
#[derive(Clone, Default)]
pub(crate) struct Spy(Arc<Mutex<HashSet<Vec<u32>>>>);

impl Spy {
    pub fn on(model: Model) -> (Model, Self) {
        let spy = Self::default();
        let watched =
            Watched { inner: model.network, gate: Box::new(|_| Ok(())), spy: Some(spy.clone()) };
        (Model { network: Box::new(watched), ..model }, spy)
    }

    pub fn logits(&self) -> HashSet<Vec<u32>> {
        self.0.lock().unwrap().clone()
    }
}

type Gate = dyn Fn(&[u32]) -> Result<()> + Send;

struct Watched {
    inner: Box<dyn Network>,
    gate: Box<Gate>,
    spy: Option<Spy>,
}

impl Network for Watched {
    fn limits(&self) -> Limits {
        self.inner.limits()
    }

    fn kv_shape(&self) -> KvShape {
        self.inner.kv_shape()
    }

    fn hidden(&self, rows: &Rows, attention: &mut dyn Attention) -> Result<Option<Tensor>> {
        (self.gate)(&rows.tokens)?;
        let hidden = self.inner.hidden(rows, attention)?;
        if let (Some(spy), Some(hidden)) = (&self.spy, &hidden) {
            let logits = self.head().logits(hidden, Weights::Exact)?;
            spy.0.lock().unwrap().extend(logits.chunks(self.limits().vocabulary).map(bits));
        }
        Ok(hidden)
    }

    fn head(&self) -> &dyn Table {
        self.inner.head()
    }

    fn layers_mut(&mut self) -> (&mut dyn Table, Vec<&mut dyn Linear>) {
        self.inner.layers_mut()
    }
}
