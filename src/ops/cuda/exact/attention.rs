//! A pass's queries in tiles, and the launches that attend with them.

use crate::error::Result;
use crate::ops::cuda::launch::{THREADS, Word, bucket, words};
use crate::ops::cuda::recorder::Recorder;
use crate::ops::{Attention, AttentionMask, BLOCK_SIZE, KvShape, SlotMapping};

// These constants and a tile's layout must equal those in `attention.cuh`.
const QUERIES: usize = 16;
const LANES: usize = 16;
const TILE_WORDS: usize = 6;
pub(in crate::ops::cuda) const LARGEST_EXACT_HEAD: usize = 512;

#[derive(Clone, Copy)]
pub(in crate::ops::cuda) enum Role {
    StoresAndScores = 0,
    OnlyStores = 1,
    OnlyScores = 2,
}

/// The most words of scores in one launch. A pass that needs more is split into several launches.
const MOST_SCORES: usize = if cfg!(test) { 1 << 16 } else { 16 << 20 };

pub(in crate::ops::cuda) struct Tiles {
    /// Padded to a bucket.
    tiles: Vec<[u32; TILE_WORDS]>,
    /// Queries per key head, with the rows padded to their bucket.
    queries: usize,
    /// An upper bound on sequence length. It is a power of two, so it seldom changes and passes share graphs.
    span: usize,
}

impl Tiles {
    /// In every layer, `group` query heads share a key head.
    pub fn of(sequences: &[SlotMapping], group: usize) -> Self {
        let (mut tiles, mut row, mut table, mut span) = (Vec::new(), 0, 0, THREADS);
        for SlotMapping { positions, .. } in sequences {
            let end = (row + positions.len()) * group;
            let tile = |query: usize| {
                [query, QUERIES.min(end - query), row, positions.start, positions.end, table]
                    .map(|n| n as u32)
            };
            tiles.extend((row * group..end).step_by(QUERIES).map(tile));
            row += positions.len();
            table += positions.end.div_ceil(BLOCK_SIZE);
            span = span.max(positions.end.next_power_of_two());
        }
        tiles.resize(bucket(tiles.len()), [0; TILE_WORDS]);
        Self { tiles, queries: bucket(row) * group, span }
    }

    pub fn words(&self) -> &[u32] {
        self.tiles.as_flattened()
    }

    /// The sizes that determine the launches, besides the row count.
    pub fn sizes(&self) -> [usize; 2] {
        [self.tiles.len(), self.span]
    }

    /// `tiles` is the device address of [`words`](Self::words). Blocks are `stride` words apart.
    /// `bias` is 0 without a [`RelativeBias`](crate::ops::RelativeBias).
    pub fn launch(
        &self,
        pass: &mut Recorder,
        [out, qkv, pool, bias]: [u64; 4],
        [tiles, tables]: [Word; 2],
        (shape, stride): (KvShape, usize),
        (Attention { scale, mask }, role): (Attention, Role),
    ) -> Result<()> {
        let (KvShape { heads, kv_heads, head_size, .. }, span, all) =
            (shape, self.span, self.tiles.len());
        let (behind, ahead) = match mask {
            AttentionMask::Causal => (span, 0),
            AttentionMask::SlidingWindow(size) => (span.min(size - 1), 0),
            AttentionMask::Bidirectional => (span, span),
            AttentionMask::TwoSidedWindow(radius) => (span.min(radius), span.min(radius)),
        };
        let each_query = kv_heads * (span + span / 32);
        let fitting = (MOST_SCORES / each_query).max(QUERIES);
        let at_once = if self.queries <= fitting { all } else { fitting / QUERIES };
        let (_, scores) = pass.wide_output(1, self.queries.min(fitting) * each_query)?;
        let score = |pass: &mut Recorder, tiles: Word, teams: usize, span: usize, role: Role| {
            let role = role as usize;
            let words = words![
                scores, qkv, pool, bias, tiles, tables, heads, kv_heads, head_size, behind, ahead,
                span, scale, role, stride
            ];
            pass.kernel("score", teams * (span / THREADS), words);
        };
        if ahead > 0 && at_once < all {
            // Early tiles attend to the values of later launches, so store all keys and values first.
            score(pass, tiles, all * kv_heads, THREADS, Role::OnlyStores);
        }
        for first in (0..all).step_by(at_once) {
            let (tiles, teams) =
                (tiles.after(first * TILE_WORDS), at_once.min(all - first) * kv_heads);
            score(pass, tiles, teams, span, role);
            let words = words![
                out, scores, pool, tiles, tables, heads, kv_heads, head_size, behind, ahead, span,
                stride
            ];
            pass.kernel("mix", teams * head_size.div_ceil(LANES), words);
        }
        Ok(())
    }
}
