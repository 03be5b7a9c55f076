//! Attention of some queries over one key head's blocks.
//!
//! A block's keys are a panel of 16 positions with a line per dimension, and its values are panels of
//! 16 dimensions with a line per position. So both products use the matmul's tile loop, and a query's
//! sums never depend on the other queries in its tile. Each block is read from memory once, and serves
//! every tile from the CPU cache.

use std::cell::RefCell;
use std::marker::PhantomData;
use std::ops::Range;
use std::sync::atomic::AtomicU32;
use std::sync::atomic::Ordering::Relaxed;

use super::Cpu;
use super::simd::{LANES, Line, Simd, vectorize};
use super::tile::{Ahead, Rows, TILE_ROWS, accumulate, occurs, tiles, two_panels_fit, with_height};
use super::widen::{F16, F32, Widen};
use crate::ops::{BLOCK_SIZE, Format, RelativeBias};

const _: () = assert!(BLOCK_SIZE == LANES, "a block of keys is one panel");

/// Queries per task. Their scores for 4,096 positions fit in the L2 cache.
pub(super) const MOST_QUERIES: usize = 4 * TILE_ROWS;

/// Blocks of values per step, few enough to stay in the L1 cache while every tile reads them.
const STRETCH: usize = 4;

/// Up to this many blocks, values are prefetched while their keys are scored, and stay in the cache.
const FEW_BLOCKS: usize = 32;

/// A draft pass attends only to the latest blocks, and to the earlier ones with the highest `heed`.
const LATEST_BLOCKS: usize = 8;
const HEEDED_BLOCKS: usize = 40;

/// One key head's part of a block.
#[derive(Clone, Copy)]
pub(super) struct Block<'a> {
    pub keys: &'a [Line],
    pub values: &'a [Line],
    /// The block's share of attention in the last exact pass, as `f32` bits. Only draft passes read it.
    pub heed: &'a AtomicU32,
}

pub(super) struct Queries<'a> {
    pub vectors: &'a [&'a [f32]],
    /// The end of each query's visible positions, in ascending order.
    pub seen: &'a [usize],
    /// The start of each query's visible positions.
    pub passed: &'a [usize],
    pub scale: f32,
    /// With each query's head, and its distance to the first key.
    pub bias: Option<(&'a RelativeBias, &'a [(usize, isize)])>,
    pub notes_heed: bool,
}

impl Queries<'_> {
    /// The panels of a block's values.
    #[inline(always)]
    fn panels(&self) -> usize {
        self.vectors[0].len().div_ceil(LANES)
    }
}

/// Drops the blocks that a draft pass skips, and returns how many.
pub(super) fn thin_out(blocks: &mut Vec<Block>) -> usize {
    let early = blocks.len().saturating_sub(LATEST_BLOCKS);
    let dropped = early.saturating_sub(HEEDED_BLOCKS);
    if dropped > 0 {
        // Draft passes never write `heed`, so the sort keys cannot change during the selection.
        blocks[..early].select_nth_unstable_by_key(dropped, |block| block.heed.load(Relaxed));
        blocks.drain(..dropped);
    }
    dropped
}

/// Per-thread scratch. Allocating it on each call would be a large part of the time for a short context.
#[derive(Default)]
struct Scratch {
    tiles: Vec<Range<usize>>,
    lines: Vec<Line>,
}

/// Calls `store` with the attention output, `[query][panel]`: each query's row is padded to whole lines.
pub(super) fn attend(cpu: &Cpu, queries: &Queries, blocks: &[Block], store: impl FnOnce(&[Line])) {
    thread_local!(static SCRATCH: RefCell<Scratch> = RefCell::default());
    let (count, panels) = (queries.seen.len(), queries.panels());
    SCRATCH.with_borrow_mut(|Scratch { tiles: parts, lines }| {
        parts.clear();
        parts.extend(tiles(0..count));
        lines.resize(lines.len().max(count * (blocks.len() + 2 * panels + 1)), [0.0; LANES]);
        let (mixed, rest) = lines.split_at_mut(count * panels);
        let (spare, scores) = rest.split_at_mut(count * (panels + 1));
        mixed.fill([0.0; LANES]);
        let (tiles, scores) = (&*parts, &mut scores[..count * blocks.len()]);
        match cpu.precision.kv_format() {
            Format::F16 => Attention::<F16> { queries, blocks, tiles, format: PhantomData }
                .run_on(cpu, scores, spare, mixed),
            _ => Attention::<F32> { queries, blocks, tiles, format: PhantomData }
                .run_on(cpu, scores, spare, mixed),
        }
        store(mixed);
    });
}

/// One attention task. Scores are laid out `[block][query]`, and output sums `[query][panel]`.
struct Attention<'a, W> {
    queries: &'a Queries<'a>,
    blocks: &'a [Block<'a>],
    tiles: &'a [Range<usize>],
    /// How the keys and values are stored.
    format: PhantomData<W>,
}

impl<W: Widen> Attention<'_, W> {
    /// Lines in one panel of values.
    const PANEL: usize = BLOCK_SIZE / W::INPUTS_PER_LINE;

    fn run_on(&self, cpu: &Cpu, scores: &mut [Line], spare: &mut [Line], sums: &mut [Line]) {
        vectorize!(cpu.isa, |s| self.run(s, scores, spare, sums));
    }

    /// `spare` is scratch for the packed queries, and later for two lines per query.
    #[inline(always)]
    fn run<S: Simd>(&self, s: S, scores: &mut [Line], spare: &mut [Line], sums: &mut [Line]) {
        let seen = self.queries.seen;
        let two = two_panels_fit::<S>(seen.len());
        if two {
            self.score::<S, 2>(s, scores, spare.as_flattened_mut())
        } else {
            self.score::<S, 1>(s, scores, spare.as_flattened_mut())
        }
        if let Some((bias, places)) = self.queries.bias {
            for (block, lines) in scores.chunks_exact_mut(seen.len()).enumerate() {
                for (line, &(head, distance)) in lines.iter_mut().zip(places) {
                    let added = bias.block(head, distance + (block * BLOCK_SIZE) as isize);
                    *line = s.line(s.add(s.load(line), s.load_or(added, 0.0)));
                }
            }
        }
        let totals = exponentiate(s, scores, self.queries, spare);
        if two {
            self.mix::<S, 2>(s, scores, sums)
        } else {
            self.mix::<S, 1>(s, scores, sums)
        }

        // `mix` covered the full blocks that a tile's first query sees. Add the rest, never reading past a query.
        let panels = sums.len() / seen.len();
        for tile in self.tiles {
            for query in tile.clone() {
                for (panel, out) in sums[query * panels..][..panels].iter_mut().enumerate() {
                    let mut sum = s.load(out);
                    for block in seen[tile.start] / BLOCK_SIZE..seen[query].div_ceil(BLOCK_SIZE) {
                        let slots = BLOCK_SIZE.min(seen[query] - block * BLOCK_SIZE);
                        let weights = &scores[block * seen.len() + query][..slots];
                        let values =
                            &self.blocks[block].values[panel * Self::PANEL..][..Self::PANEL];
                        for (slot, &weight) in weights.iter().enumerate() {
                            let value = W::widen(s, &values[slot / W::INPUTS_PER_LINE], slot);
                            sum = s.fma(s.splat(weight), value, sum);
                        }
                    }
                    *out = s.line(s.div(sum, s.splat(totals[query])));
                }
            }
        }
        if self.queries.notes_heed && self.blocks.len() > HEEDED_BLOCKS {
            let shares = totals.map(f32::recip);
            for (block, weights) in self.blocks.iter().zip(scores.chunks(seen.len())) {
                let mut heed = s.splat(0.0);
                for (weights, &share) in weights.iter().zip(&shares) {
                    heed = s.fma(s.load(weights), s.splat(share), heed);
                }
                block.heed.store(s.sum(heed).to_bits(), Relaxed);
            }
        }
    }

    /// The share of tile number `tile` in prefetching the `depth` inputs at each address in `from`.
    #[inline(always)]
    fn share<const P: usize>(
        &self,
        mut from: [*const u8; P],
        tile: usize,
        depth: usize,
    ) -> Ahead<P> {
        let step = (size_of::<Line>() / W::INPUTS_PER_LINE).div_ceil(self.tiles.len());
        for from in &mut from {
            *from = from.wrapping_add(tile * depth * step);
        }
        Ahead { from, step }
    }

    /// Scaled query-key products for whole blocks. Lanes past a query's last position hold garbage.
    #[inline(always)]
    fn score<S: Simd, const P: usize>(&self, s: S, scores: &mut [Line], packed: &mut [f32]) {
        let Queries { vectors, seen, scale, .. } = self.queries;
        let (depth, last) = (vectors[0].len(), self.blocks.len() - 1);
        for tile in self.tiles {
            let packed = &mut packed[tile.start * depth..][..tile.len() * depth];
            with_height!(tile.len(), R => {
                for (r, vector) in vectors[tile.clone()].iter().enumerate().take(R) {
                    for (values, &value) in packed.as_chunks_mut::<R>().0.iter_mut().zip(*vector) {
                        values[r] = value;
                    }
                }
            });
        }
        for first in (0..=last).step_by(P) {
            let (mut keys, mut next): ([&[Line]; P], _) = ([&[]; P], [std::ptr::null(); P]);
            for p in 0..P {
                let block = &self.blocks[last.min(first + p)];
                keys[p] = block.keys;
                next[p] = match self.blocks.get(first + p + P) {
                    Some(later) if last >= FEW_BLOCKS => later.keys.as_ptr().cast(),
                    _ => block.values.as_ptr().cast(),
                };
            }
            for (index, tile) in self.tiles.iter().enumerate() {
                let ahead = self.share(next, index, depth);
                with_height!(tile.len(), R => if const { occurs::<S>(R, P) } {
                    let rows = Rows { values: &packed[tile.start * depth..], row_step: 1, depth_step: R };
                    let mut sums = [[s.splat(0.0); P]; R];
                    accumulate::<S, W, R, P>(s, &mut sums, rows, keys, depth, ahead);
                    for p in 0..P {
                        let out = &mut scores[last.min(first + p) * seen.len() + tile.start..][..R];
                        for r in 0..R {
                            out[r] = s.line(s.mul(sums[r][p], s.splat(*scale)));
                        }
                    }
                });
            }
        }
    }

    /// Adds weights × values to `sums`, for the full blocks that all of a tile's queries see.
    #[inline(always)]
    fn mix<S: Simd, const P: usize>(&self, s: S, weights: &[Line], sums: &mut [Line]) {
        let (seen, last) = (self.queries.seen, self.queries.panels() - 1);
        for stretch in (0..self.blocks.len()).step_by(STRETCH) {
            for (index, tile) in self.tiles.iter().enumerate() {
                let whole = seen[tile.start] / BLOCK_SIZE;
                for first in (0..=last).step_by(P) {
                    // Indices past the last panel repeat it.
                    let mut panels = [0; P];
                    for (p, panel) in panels.iter_mut().enumerate() {
                        *panel = last.min(first + p);
                    }
                    with_height!(tile.len(), R => if const { occurs::<S>(R, P) } {
                        let sums = &mut sums[tile.start * (last + 1)..];
                        let mut held = [[s.splat(0.0); P]; R];
                        for (r, held) in held.iter_mut().enumerate() {
                            for p in 0..P {
                                held[p] = s.load(&sums[r * (last + 1) + panels[p]]);
                            }
                        }
                        for block in stretch..whole.min(stretch + STRETCH) {
                            let (values, next) = self.values(block, panels);
                            let weights = weights[block * seen.len() + tile.start..].as_flattened();
                            let rows = Rows { values: weights, row_step: LANES, depth_step: 1 };
                            let ahead = self.share(next, index, BLOCK_SIZE);
                            accumulate::<S, W, R, P>(s, &mut held, rows, values, BLOCK_SIZE, ahead);
                        }
                        for (r, held) in held.iter().enumerate() {
                            for p in 0..P {
                                sums[r * (last + 1) + panels[p]] = s.line(held[p]);
                            }
                        }
                    });
                }
            }
        }
    }

    /// These `panels` of block `index`'s values, and the addresses to prefetch while reading them.
    #[inline(always)]
    fn values<const P: usize>(
        &self,
        index: usize,
        panels: [usize; P],
    ) -> ([&[Line]; P], [*const u8; P]) {
        let block = &self.blocks[index];
        let (mut values, mut next): ([&[Line]; P], _) = ([&[]; P], [std::ptr::null(); P]);
        for p in 0..P {
            values[p] = &block.values[panels[p] * Self::PANEL..][..Self::PANEL];
            next[p] = match self.blocks.get(index + STRETCH) {
                Some(later) if self.blocks.len() > FEW_BLOCKS => {
                    later.values[panels[p] * Self::PANEL].as_ptr().cast()
                }
                // The next head's keys follow these values.
                _ => values[p].as_ptr().wrapping_add(block.keys.len()).cast(),
            };
        }
        (values, next)
    }
}

/// Turns each query's visible scores into unnormalised softmax weights, and its masked scores into
/// zeros. Returns each query's total weight.
#[inline(always)]
fn exponentiate<S: Simd>(
    s: S,
    scores: &mut [Line],
    &Queries { seen, passed, .. }: &Queries,
    spare: &mut [Line],
) -> [f32; MOST_QUERIES] {
    const LANE_NUMBERS: Line =
        [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let hidden = s.splat(f32::NEG_INFINITY);
    let count = seen.len();
    for (query, &seen) in seen.iter().enumerate() {
        for block in seen / BLOCK_SIZE..scores.len() / count {
            let line = &mut scores[block * count + query];
            let visible = s.splat(seen.saturating_sub(block * BLOCK_SIZE) as f32);
            *line = s.line(s.if_less(s.load(&LANE_NUMBERS), visible, s.load(line), hidden));
        }
        for block in 0..passed[query].div_ceil(BLOCK_SIZE) {
            let line = &mut scores[block * count + query];
            let gone = s.splat((passed[query] - block * BLOCK_SIZE) as f32);
            *line = s.line(s.if_less(s.load(&LANE_NUMBERS), gone, hidden, s.load(line)));
        }
    }
    let (largest, sums) = spare[..2 * count].split_at_mut(count);
    largest.fill([f32::NEG_INFINITY; LANES]);
    sums.fill([0.0; LANES]);
    for lines in scores.chunks_exact(count) {
        for (line, largest) in lines.iter().zip(&mut *largest) {
            *largest = s.line(s.larger(s.load(line), s.load(largest)));
        }
    }
    for largest in &mut *largest {
        largest[0] = s.largest(largest);
    }
    for lines in scores.chunks_exact_mut(count) {
        for ((line, largest), sum) in lines.iter_mut().zip(&*largest).zip(&mut *sums) {
            let weights = s.exp(s.sub(s.load(line), s.splat(largest[0])));
            (*line, *sum) = (s.line(weights), s.line(s.add(s.load(sum), weights)));
        }
    }
    let mut totals = [1.0; MOST_QUERIES];
    for (total, sum) in totals.iter_mut().zip(&*sums) {
        *total = s.sum(s.load(sum));
    }
    totals
}
