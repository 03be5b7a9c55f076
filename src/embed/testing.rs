//! Running a tiny encoder without an engine, for unit tests.

use super::blocks::BlockPool;
use crate::model::testing::tokens;
use crate::model::{Encoder, EncoderInput};
use crate::ops::KvStore;

/// A seeded text. A longer one starts with a shorter one.
pub(super) fn text(length: usize) -> EncoderInput {
    let ids = tokens(1, length).iter().map(|id| id / 2).collect();
    EncoderInput { ids, segments: vec![0; length], skipped: 0 }
}

pub(super) fn pool_and_store(encoder: &Encoder) -> (BlockPool, Box<dyn KvStore>) {
    let pool = BlockPool::new(encoder.kv_needs(), 512, 512);
    let store = encoder.kv_store(pool.capacity).unwrap();
    (pool, store)
}

/// An encoder's outputs for seeded texts of these `lengths`, in one pass.
pub(crate) fn vectors(encoder: &Encoder, lengths: &[usize]) -> Vec<Vec<f32>> {
    let (pool, mut store) = pool_and_store(encoder);
    let placed =
        Vec::from_iter(lengths.iter().map(|&length| (text(length), pool.place(length, None))));
    let texts = Vec::from_iter(placed.iter().map(|(input, (slots, _))| (input, slots)));
    encoder.run(&mut *store, &texts, &mut encoder.seat()).unwrap()
}
