//! The tiny checkpoint, for unit tests.

use std::collections::HashSet;
use std::sync::{Arc, Mutex};

use candle_core::Tensor;

use super::load::{ModelSources, NamedAdapter, Target};
use super::{Encoder, Model, OutputKind, SequenceInput};
use crate::error::Result;
use crate::generate::scheduler::blocks::{BlockPool, KvCache};
use crate::hub;
use crate::ops::testing::{bits, noise};
use crate::ops::{Backend, Norm, Table, Weights};
use crate::text::Tokenizer;

pub(crate) const TINY: &str = concat!(env!("CARGO_MANIFEST_DIR"), "/tests/fixtures/tiny");

pub(crate) const HYBRIDS: [&str; 5] = ["qwen3_5", "gemma4", "lfm2", "lfm3", "granite4"];

pub(crate) fn tokenizer(variant: &str) -> Tokenizer {
    Tokenizer::read(format!("{TINY}/{variant}/tokenizer.json").as_ref()).unwrap()
}

pub(crate) fn tiny(backend: Box<dyn Backend>) -> Model {
    variant("plain", backend)
}

pub(crate) fn variant(name: &str, backend: Box<dyn Backend>) -> Model {
    load(&format!("{TINY}/{name}"), backend)
}

/// A 16-bit Model with 4-bit draft weights, which otherwise only far larger Models get.
pub(crate) fn four_bit(backend: Box<dyn Backend>) -> Model {
    let mut model = variant("bf16_sharded", backend);
    model.profile.four_bit_drafts_from = Some(0);
    model
}

pub(crate) fn load(name: &str, backend: Box<dyn Backend>) -> Model {
    try_load(name, backend).unwrap()
}

pub(crate) fn try_load(name: &str, backend: Box<dyn Backend>) -> Result<Model> {
    load_as(ModelSources::generator, name, &[], backend)
}

pub(crate) fn encoder(variant: &str, backend: Box<dyn Backend>) -> Encoder {
    load_as(ModelSources::encoder, &format!("{TINY}/{variant}"), &[], backend).unwrap()
}

/// A copy of a tiny checkpoint with one number of its configuration changed.
pub(crate) fn copy_with(variant: &str, key: &str, number: usize) -> tempfile::TempDir {
    let copy = tempfile::tempdir().unwrap();
    for file in std::fs::read_dir(format!("{TINY}/{variant}")).unwrap().map(Result::unwrap) {
        std::fs::copy(file.path(), copy.path().join(file.file_name())).unwrap();
    }
    let path = copy.path().join("config.json");
    let mut config: serde_json::Value =
        serde_json::from_slice(&std::fs::read(&path).unwrap()).unwrap();
    config[key] = number.into();
    std::fs::write(path, config.to_string()).unwrap();
    copy
}

/// A tiny checkpoint with the tiny adapters of these `names`.
pub(crate) fn adapted(variant: &str, names: &[&str], backend: Box<dyn Backend>) -> Model {
    let adapters: Vec<_> = names
        .iter()
        .map(|&name| NamedAdapter { name: name.into(), location: format!("{TINY}/lora/{name}") })
        .collect();
    load_as(ModelSources::generator, &format!("{TINY}/{variant}"), &adapters, backend).unwrap()
}

fn load_as<T>(
    load: fn(&ModelSources, Target) -> Result<T>,
    name: &str,
    adapters: &[NamedAdapter],
    backend: Box<dyn Backend>,
) -> Result<T> {
    let sources = ModelSources::open(name, adapters, &hub::Options::default()).unwrap();
    load(&sources, Target { backend, may_fall_back: true, resources: &Default::default() })
}

/// Seeded Token ids that the tiny checkpoint has.
pub(crate) fn tokens(seed: u64, count: usize) -> Vec<u32> {
    noise(seed, count).iter().map(|x| ((x + 1.0) * 150.0) as u32).collect()
}

/// The logits at every position of each sequence, fed side by side `chunk` Tokens a pass.
pub(crate) fn logits(model: &Model, sequences: &[&[u32]], chunk: usize) -> Vec<Vec<f32>> {
    adapted_logits(model, sequences, &vec![model.adapter_numbers().0; sequences.len()], chunk)
}

/// [`logits`], with an adapter for each sequence.
pub(crate) fn adapted_logits(
    model: &Model,
    sequences: &[&[u32]],
    adapters: &[Option<usize>],
    chunk: usize,
) -> Vec<Vec<f32>> {
    let layout = model.cache_layout(false);
    let blocks = sequences.iter().map(|tokens| layout.demand.blocks_for(tokens.len(), chunk)).sum();
    let (pool, mut store) =
        (BlockPool::new(blocks, layout.demand), model.kv_store(&layout, blocks).unwrap());
    let mut caches: Vec<KvCache> = sequences.iter().map(|_| KvCache::default()).collect();
    let mut all = vec![Vec::new(); sequences.len()];
    let longest = sequences.iter().map(|tokens| tokens.len()).max().unwrap();
    for start in (0..longest).step_by(chunk) {
        let live: Vec<usize> =
            (0..sequences.len()).filter(|&i| sequences[i].len() > start).collect();
        let end = |i: usize| sequences[i].len().min(start + chunk);
        live.iter().for_each(|&i| assert!(pool.grow(&mut caches[i], end(i))));
        let settled =
            |cache: &KvCache, i: usize| end(i).saturating_sub(chunk * 7 % 17).max(cache.settled());
        let input = |&i: &usize| {
            let tokens = sequences[i][start..end(i)].to_vec();
            let outputs = vec![OutputKind::Logits; tokens.len()];
            SequenceInput {
                tokens,
                // The state lags by a few positions, as it does after drafts.
                slots: caches[i].slots(start..end(i), settled(&caches[i], i)),
                outputs,
                adapter: adapters[i],
            }
        };
        let inputs: Vec<_> = live.iter().map(input).collect();
        let outputs = model.run(&mut *store, &inputs, Weights::Exact).unwrap();
        for (i, outputs) in live.iter().zip(outputs) {
            let settled = settled(&caches[*i], *i);
            caches[*i].commit(end(*i));
            caches[*i].settle(settled);
            caches[*i].leave_windows();
            for output in outputs {
                all[*i].extend(output.logits().unwrap());
            }
        }
    }
    all
}

/// A call of a table, with its ids or its rows.
#[derive(Debug, PartialEq)]
pub(crate) enum TableCall {
    Embed(Vec<u32>),
    Logits(usize),
    Argmax(usize),
}

/// `model` with `gate` called before each use of its embedding or tied head, to see, fail or delay it.
pub(crate) fn with_gate(
    mut model: Model,
    gate: impl Fn(TableCall) -> Result<()> + Send + 'static,
) -> Model {
    model.backbone.embedding = Box::new(Gated(model.backbone.embedding, gate));
    model
}

struct Gated<F>(Box<dyn Table>, F);

impl<F: Fn(TableCall) -> Result<()> + Send> Table for Gated<F> {
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor> {
        self.1(TableCall::Embed(ids.into())).and_then(|()| self.0.embed(ids, onto))
    }

    fn logits(&self, x: &Tensor, weights: Weights) -> Result<Vec<f32>> {
        self.1(TableCall::Logits(x.dim(0)?)).and_then(|()| self.0.logits(x, weights))
    }

    fn argmax(&self, x: &Tensor, weights: Weights) -> Result<Vec<Option<u32>>> {
        self.1(TableCall::Argmax(x.dim(0)?)).and_then(|()| self.0.argmax(x, weights))
    }

    fn build_copy(&mut self, samples: &Tensor) -> Result<()> {
        self.0.build_copy(samples)
    }

    fn build_draft_copy(&mut self) -> Result<()> {
        self.0.build_draft_copy()
    }
}

/// The bits of every hidden state that a Model's passes have given its head.
#[derive(Clone, Default)]
pub(crate) struct Spy(Arc<Mutex<HashSet<Vec<u32>>>>);

impl Spy {
    pub fn on(mut model: Model) -> (Model, Self) {
        let spy = Self::default();
        model.backbone.final_norm =
            Some(Box::new((model.backbone.final_norm.unwrap(), spy.clone())));
        (model, spy)
    }

    pub fn hidden_states(&self) -> HashSet<Vec<u32>> {
        self.0.lock().unwrap().clone()
    }
}

impl Norm for (Box<dyn Norm>, Spy) {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let hidden = self.0.forward(x)?;
        self.1.0.lock().unwrap().extend(hidden.to_vec2()?.iter().map(|row| bits(row)));
        Ok(hidden)
    }
}
