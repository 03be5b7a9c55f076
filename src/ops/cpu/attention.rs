//! Causal attention over the paged pool.
//!
//! For one block, layer and head, the keys are a panel of 16 positions with a line for each
//! dimension, and the values are panels of 16 dimensions with a line for each position. Both
//! products are then the tile loop, and a query's sums never depend on its neighbours in the tile.

use std::collections::HashSet;

use candle_core::Tensor;

use super::Cpu;
use super::custom::apply;
use super::memory::Buffer;
use super::shared::{Shared, Unwritten};
use super::simd::{LANES, Line, Simd, vectorize};
use super::tile::{Ahead, Rows, TILE_ROWS, accumulate, tiles, two_panels_fit, with_height};
use super::widen::F32;
use crate::error::{InferenceError, Result};
use crate::ops::reference::gather;
use crate::ops::{BLOCK_SIZE, KvShape, KvStore, Pass, SlotMapping};

const _: () = assert!(BLOCK_SIZE == LANES, "a block of keys is one panel");

/// Laid out `[block][layer][key head][keys, values]`, so unused blocks are never touched.
pub(super) struct KvPool {
    cpu: Cpu,
    shape: KvShape,
    lines: Buffer<Line>,
}

impl KvPool {
    pub fn new(cpu: &Cpu, shape: KvShape, blocks: usize) -> Result<Self> {
        let lines = Buffer::lazy(blocks * shape.block_bytes() / size_of::<Line>())?;
        Ok(Self { cpu: cpu.clone(), shape, lines })
    }
}

impl KvStore for KvPool {
    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        // The tasks of a pass run unsynchronised, which is sound only if this holds.
        let (mut written, mut read) = (HashSet::new(), HashSet::new());
        let mut exclusive = true;
        for SlotMapping { positions, blocks } in &sequences {
            let used = &blocks[..positions.end.div_ceil(BLOCK_SIZE)];
            let (old, new) = used.split_at(positions.start / BLOCK_SIZE);
            read.extend(old.iter().copied());
            exclusive &= new.iter().all(|&block| written.insert(block));
        }
        if !exclusive || !written.is_disjoint(&read) {
            return Err(InferenceError::GenerationError(
                "a shared KV block was to be written".into(),
            ));
        }
        let mut end = 0;
        let with_row = |mapping: SlotMapping| {
            end += mapping.positions.len();
            (end - mapping.positions.len(), mapping)
        };
        let (sequences, lines) =
            (sequences.into_iter().map(with_row).collect(), Shared::new(&mut self.lines));
        Ok(Box::new(PoolPass { cpu: &self.cpu, shape: self.shape, lines, sequences }))
    }
}

struct PoolPass<'a> {
    cpu: &'a Cpu,
    shape: KvShape,
    lines: Shared<'a, Line>,
    /// Each sequence, with its first row.
    sequences: Vec<(usize, SlotMapping)>,
}

impl Pass for PoolPass<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, scale: f32) -> Result<Tensor> {
        let widths = [self.shape.qkv_width(), self.shape.width()];
        apply("attention", qkv, widths, |qkv| self.run(layer, qkv, scale))
    }

    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        gather(x, rows)
    }
}

impl PoolPass<'_> {
    fn run(&self, layer: usize, qkv: &[f32], scale: f32) -> Vec<f32> {
        let KvShape { heads, kv_heads, .. } = self.shape;
        let rows = self.sequences.last().map_or(0, |(row, last)| row + last.positions.len());
        let fill = |out: Unwritten| {
            let each_head = |count: usize, write: bool, read: bool| {
                self.cpu.pool.run(self.sequences.len() * count, |task| {
                    let (row, mapping) = &self.sequences[task / count];
                    let (row, head) = (*row, task % count * (heads / count));
                    let (pass, kv_head, out) = (self, head * kv_heads / heads, &out);
                    let head = Head { pass, layer, mapping, row, head, kv_head, qkv, scale, out };
                    vectorize!(self.cpu.isa, |s| {
                        if write {
                            head.write(s);
                        }
                        if read {
                            head.attend(s);
                        }
                    });
                });
            };
            if kv_heads == heads {
                each_head(heads, true, true);
            } else {
                // Keys and values that several heads share are all written before any is read.
                each_head(kv_heads, true, false);
                each_head(heads, false, true);
            }
        };
        // SAFETY: each task writes its head's columns in all of its sequence's rows.
        unsafe { Unwritten::fill(rows * self.shape.width(), fill) }
    }
}

/// One query head of one sequence.
struct Head<'a> {
    pass: &'a PoolPass<'a>,
    layer: usize,
    mapping: &'a SlotMapping,
    /// The row of the first new position.
    row: usize,
    head: usize,
    kv_head: usize,
    qkv: &'a [f32],
    scale: f32,
    out: &'a Unwritten<'a>,
}

/// One head's part of a block.
struct Block<'a> {
    keys: &'a [Line],
    values: &'a [[Line; BLOCK_SIZE]],
}

impl Head<'_> {
    /// Lines in the keys of one block, and in its values.
    #[inline(always)]
    fn half(&self) -> usize {
        self.pass.shape.head_size.next_multiple_of(LANES)
    }

    /// The first line of this head in the sequence's `index`th block.
    #[inline(always)]
    fn first_line(&self, index: usize) -> usize {
        let KvShape { layers, kv_heads, .. } = self.pass.shape;
        let block = self.mapping.blocks[index] as usize;
        ((block * layers + self.layer) * kv_heads + self.kv_head) * 2 * self.half()
    }

    #[inline(always)]
    fn block(&self, index: usize) -> Block<'_> {
        // SAFETY: only one task writes this key head of this sequence's blocks (see `begin`), and it
        // has finished doing so.
        let lines = unsafe { self.pass.lines.get(self.first_line(index), 2 * self.half()) };
        let (keys, values) = lines.split_at(self.half());
        Block { keys, values: values.as_chunks().0 }
    }

    /// Where `head` starts in the row of `position`, in a matrix so `wide`.
    #[inline(always)]
    fn offset(&self, position: usize, wide: usize, head: usize) -> usize {
        (self.row + position - self.mapping.positions.start) * wide
            + head * self.pass.shape.head_size
    }

    #[inline(always)]
    fn write<S: Simd>(&self, s: S) {
        let shape = self.pass.shape;
        for position in self.mapping.positions.clone() {
            let (first, slot) = (self.first_line(position / BLOCK_SIZE), position % BLOCK_SIZE);
            // SAFETY: `begin` checked that no other sequence uses this block.
            let block = unsafe { self.pass.lines.get_mut(first, 2 * self.half()) };
            let (keys, values) = block.split_at_mut(self.half());
            let row = &self.qkv[self.offset(position, shape.qkv_width(), self.kv_head)..];
            for (line, &key) in keys.iter_mut().zip(&row[shape.width()..][..shape.head_size]) {
                line[slot] = key;
            }
            let value = &row[shape.width() + shape.kv_width()..][..shape.head_size];
            for (panel, part) in values.chunks_mut(BLOCK_SIZE).zip(value.chunks(LANES)) {
                panel[slot] = s.line(s.load_or(part, 0.0));
            }
        }
    }

    #[inline(always)]
    fn attend<S: Simd>(&self, s: S) {
        let positions = &self.mapping.positions;
        let count = positions.end.div_ceil(BLOCK_SIZE);
        let blocks: Vec<Block> = (0..count).map(|index| self.block(index)).collect();
        let mut scores = vec![[0.0; LANES]; positions.len().min(TILE_ROWS) * count];
        for tile in tiles(positions.clone()) {
            let seen = &blocks[..tile.end.div_ceil(BLOCK_SIZE)];
            with_height!(tile.len(), R => if const { two_panels_fit::<S>(R) } {
                self.tile::<S, R, 2>(s, tile.start, seen, &mut scores);
            } else {
                self.tile::<S, R, 1>(s, tile.start, seen, &mut scores);
            });
        }
    }

    /// Attends with the `R` queries from position `first` on. `scores` is scratch, a line for each
    /// query and block.
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        first: usize,
        blocks: &[Block],
        scores: &mut [Line],
    ) {
        self.score::<S, R, P>(s, first, blocks, scores);
        let mut totals = [0.0; R];
        for (r, total) in totals.iter_mut().enumerate() {
            *total = exponentiate(s, &mut scores[r * blocks.len()..], first + r + 1);
        }

        let head_size = self.pass.shape.head_size;
        let row_step = blocks.len() * BLOCK_SIZE;
        let weights = scores.as_flattened();
        for panel in (0..head_size.div_ceil(LANES)).step_by(P) {
            // All queries see up to the first one's position. Each later position is added for the
            // queries that see it, so no slot beyond a query is ever read for it.
            let mut sums = [[s.splat(0.0); P]; R];
            for (index, block) in blocks[..(first + 1).div_ceil(BLOCK_SIZE)].iter().enumerate() {
                let start = index * BLOCK_SIZE;
                let rows = Rows { values: &weights[start..], row_step, depth_step: 1 };
                let values = block.value_panels::<P>(panel);
                // The next head's keys follow these values.
                let ahead = stream::<R, P>(values, self.half());
                if start + BLOCK_SIZE <= first + 1 {
                    accumulate::<S, F32, R, P>(s, &mut sums, rows, values, BLOCK_SIZE, ahead);
                } else {
                    let seen = first + 1 - start;
                    accumulate::<S, F32, R, P>(s, &mut sums, rows, values, seen, ahead);
                }
            }
            for later in 1..R {
                let position = first + later;
                let values = blocks[position / BLOCK_SIZE].value_panels::<P>(panel);
                for (r, sums) in sums.iter_mut().enumerate().skip(later) {
                    let weight = s.splat(weights[r * row_step + position]);
                    for p in 0..P {
                        sums[p] = s.fma(weight, s.load(&values[p][position % BLOCK_SIZE]), sums[p]);
                    }
                }
            }
            for r in 0..R {
                for (p, &sum) in sums[r].iter().enumerate() {
                    let column = (panel + p) * LANES;
                    if column < head_size {
                        let mixed = s.line(s.div(sum, s.splat(totals[r])));
                        let at =
                            self.offset(first + r, self.pass.shape.width(), self.head) + column;
                        // SAFETY: only this task writes this head's columns of these rows.
                        unsafe { self.out.write(at, &mixed, LANES.min(head_size - column)) };
                    }
                }
            }
        }
    }

    /// Scaled query-key products for whole blocks. Lanes beyond a query hold rubbish.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        first: usize,
        blocks: &[Block],
        scores: &mut [Line],
    ) {
        let shape = self.pass.shape;
        let values = &self.qkv[self.offset(first, shape.qkv_width(), self.head)..];
        let queries = Rows { values, row_step: shape.qkv_width(), depth_step: 1 };
        let last = blocks.len() - 1;
        for index in (0..=last).step_by(P) {
            let mut keys: [&[Line]; P] = [&[]; P];
            for (p, keys) in keys.iter_mut().enumerate() {
                *keys = blocks[last.min(index + p)].keys;
            }
            let mut sums = [[s.splat(0.0); P]; R];
            // This block's values follow its keys.
            let ahead = stream::<R, P>(keys, self.half());
            accumulate::<S, F32, R, P>(s, &mut sums, queries, keys, shape.head_size, ahead);
            for r in 0..R {
                for p in 0..P {
                    let scaled = s.mul(sums[r][p], s.splat(self.scale));
                    scores[r * blocks.len() + last.min(index + p)] = s.line(scaled);
                }
            }
        }
    }
}

impl Block<'_> {
    /// `P` panels of values from `first` on. Past the last one, it is repeated.
    #[inline(always)]
    fn value_panels<const P: usize>(&self, first: usize) -> [&[Line]; P] {
        let mut panels: [&[Line]; P] = [&[]; P];
        for (p, panel) in panels.iter_mut().enumerate() {
            *panel = &self.values[(first + p).min(self.values.len() - 1)];
        }
        panels
    }
}

/// Fetching `lead` lines ahead of `panels`, for tiles so low that they wait on memory.
#[inline(always)]
fn stream<const R: usize, const P: usize>(panels: [&[Line]; P], lead: usize) -> Option<Ahead<P>> {
    let mut from = [std::ptr::null(); P];
    for (from, panel) in from.iter_mut().zip(panels) {
        *from = panel.as_ptr().wrapping_add(lead).cast();
    }
    (R <= 3).then_some(Ahead { from, step: size_of::<Line>() })
}

/// Turns the first `count` scores into unnormalised softmax weights and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [Line], count: usize) -> f32 {
    const LANE_NUMBERS: Line =
        [0., 1., 2., 3., 4., 5., 6., 7., 8., 9., 10., 11., 12., 13., 14., 15.];
    let last = (count - 1) / LANES;
    let (kept, hidden) = (s.splat((count - last * LANES) as f32), s.splat(f32::NEG_INFINITY));
    scores[last] = s.line(s.if_less(s.load(&LANE_NUMBERS), kept, s.load(&scores[last]), hidden));

    let scores = &mut scores[..=last];
    let largest = s.splat(s.largest(scores.as_flattened()));
    let mut total = s.splat(0.0);
    for line in scores {
        let weights = s.exp(s.sub(s.load(line), largest));
        total = s.add(total, weights);
        *line = s.line(weights);
    }
    s.sum(total)
}
