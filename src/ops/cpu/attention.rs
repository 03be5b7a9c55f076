//! Causal attention over the paged pool.
//!
//! For one block, layer and head, the keys are a panel of 16 positions with a line for each
//! dimension, and the values are panels of 16 dimensions with a line for each position. Both
//! products are then the tile loop, and a query's sums never depend on its neighbours in the tile.

use std::{collections::HashSet, ops::Range};

use super::{
    Cpu,
    memory::{Buffer, Shared},
    simd::{Kernel, LANES, Line, Simd},
    tile::{Ahead, TILE_ROWS, accumulate, rows_from, tiles, two_panels_fit, with_height},
};
use crate::{
    error::{InferenceError, Result},
    ops::{BLOCK_SIZE, KvShape, Placement},
};

const _: () = assert!(BLOCK_SIZE == LANES, "a block of keys is one panel");

/// Laid out `[block][layer][head][keys, values]`, so unused blocks are never touched.
pub(super) struct KvPool {
    shape: KvShape,
    lines: Buffer<Line>,
    /// Each sequence of the pass, with its first row.
    sequences: Vec<(usize, Placement)>,
}

impl KvPool {
    pub fn new(shape: KvShape, blocks: usize) -> Result<Self> {
        let lines = Buffer::lazy(blocks * shape.block_bytes() / size_of::<Line>())?;
        Ok(Self { shape, lines, sequences: Vec::new() })
    }

    pub fn shape(&self) -> KvShape {
        self.shape
    }

    pub fn begin(&mut self, sequences: Vec<Placement>) -> Result<()> {
        // The tasks of a pass run unsynchronised, which is sound only if this holds.
        let (mut written, mut read) = (HashSet::new(), HashSet::new());
        let mut exclusive = true;
        for Placement { positions, blocks } in &sequences {
            let used = &blocks[..positions.end.div_ceil(BLOCK_SIZE)];
            let (old, new) = used.split_at(positions.start / BLOCK_SIZE);
            read.extend(old.iter().copied());
            exclusive &= new.iter().all(|&block| written.insert(block));
        }
        self.sequences.clear();
        if !exclusive || !written.is_disjoint(&read) {
            return Err(InferenceError::GenerationError(
                "a shared KV block was to be written".into(),
            ));
        }
        let mut row = 0;
        for placement in sequences {
            let rows = placement.positions.len();
            self.sequences.push((row, placement));
            row += rows;
        }
        Ok(())
    }

    pub fn layer(&mut self, index: usize) -> Layer<'_> {
        let lines = Shared::new(&mut self.lines);
        Layer { shape: self.shape, index, lines, sequences: &self.sequences }
    }
}

pub(super) struct Layer<'a> {
    shape: KvShape,
    index: usize,
    lines: Shared<'a, Line>,
    sequences: &'a [(usize, Placement)],
}

impl Layer<'_> {
    pub fn attend(&self, cpu: &Cpu, qkv: &[f32], scale: f32) -> Vec<f32> {
        let mut values = vec![0.0; qkv.len() / 3];
        let out = Shared::new(&mut values);
        let heads = self.shape.heads;
        cpu.pool.run(self.sequences.len() * heads, |task| {
            let (row, placement) = &self.sequences[task / heads];
            let head = task % heads;
            cpu.isa.run(Head { layer: self, placement, row: *row, head, qkv, scale, out: &out });
        });
        values
    }
}

/// One head of one sequence.
struct Head<'a> {
    layer: &'a Layer<'a>,
    placement: &'a Placement,
    /// The row of the first new position.
    row: usize,
    head: usize,
    qkv: &'a [f32],
    scale: f32,
    out: &'a Shared<'a, f32>,
}

impl Kernel for Head<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        self.write(s);
        let positions = &self.placement.positions;
        let stride = positions.end.next_multiple_of(BLOCK_SIZE);
        let mut scores = vec![0.0; positions.len().min(TILE_ROWS) * stride];
        for tile in tiles(positions.clone()) {
            with_height!(tile.len(), R => if two_panels_fit::<S>(R) {
                self.tile::<S, R, 2>(s, tile, &mut scores, stride);
            } else {
                self.tile::<S, R, 1>(s, tile, &mut scores, stride);
            });
        }
    }
}

impl Head<'_> {
    /// Lines in the keys of one block, and in its values.
    #[inline(always)]
    fn half(&self) -> usize {
        self.layer.shape.head_size.next_multiple_of(LANES)
    }

    /// The first line of this head in the sequence's `index`th block.
    #[inline(always)]
    fn first_line(&self, index: usize) -> usize {
        let KvShape { layers, heads, .. } = self.layer.shape;
        let block = self.placement.blocks[index] as usize;
        ((block * layers + self.layer.index) * heads + self.head) * 2 * self.half()
    }

    /// The keys and the values of the sequence's `index`th block.
    #[inline(always)]
    fn block(&self, index: usize) -> (&[Line], &[Line]) {
        // SAFETY: only this task writes this head of this sequence's blocks (see `begin`), and it
        // has finished doing so.
        unsafe { self.layer.lines.get(self.first_line(index), 2 * self.half()) }
            .split_at(self.half())
    }

    /// Where this head starts in a matrix of `parts` widths, in the row of `position`.
    #[inline(always)]
    fn offset(&self, position: usize, parts: usize) -> usize {
        let shape = self.layer.shape;
        let row = self.row + position - self.placement.positions.start;
        row * parts * shape.width() + self.head * shape.head_size
    }

    #[inline(always)]
    fn write<S: Simd>(&self, s: S) {
        let shape = self.layer.shape;
        for position in self.placement.positions.clone() {
            let (first, slot) = (self.first_line(position / BLOCK_SIZE), position % BLOCK_SIZE);
            // SAFETY: `begin` checked that no other sequence uses this block.
            let block = unsafe { self.layer.lines.get_mut(first, 2 * self.half()) };
            let (keys, values) = block.split_at_mut(self.half());
            let row = &self.qkv[self.offset(position, 3)..];
            for (line, &key) in keys.iter_mut().zip(&row[shape.width()..][..shape.head_size]) {
                line[slot] = key;
            }
            let value = &row[2 * shape.width()..][..shape.head_size];
            for (panel, part) in values.chunks_mut(BLOCK_SIZE).zip(value.chunks(LANES)) {
                panel[slot] = s.line(s.load_or(part, 0.0));
            }
        }
    }

    /// Attends with the `R` queries at `positions`, using `scores` (rows of `stride`) as scratch.
    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        positions: Range<usize>,
        scores: &mut [f32],
        stride: usize,
    ) {
        self.score::<S, R, P>(s, positions.clone(), scores, stride);
        let mut totals = [0.0; R];
        for (r, position) in positions.clone().enumerate() {
            totals[r] = exponentiate(s, &mut scores[r * stride..][..=position]);
        }

        let head_size = self.layer.shape.head_size;
        for first in (0..head_size.div_ceil(LANES)).step_by(P) {
            // All queries see up to the first one's position. The rest is added row by row, so no
            // slot beyond a query is ever read for it.
            let shared = positions.start + 1;
            let mut sums = [[s.splat(0.0); P]; R];
            self.mix(s, &mut sums, scores, stride, 0..shared, first);
            for (r, position) in positions.clone().enumerate() {
                let mut own = [sums[r]];
                self.mix(s, &mut own, &scores[r * stride..], stride, shared..position + 1, first);
                for (column, sum) in (first * LANES..head_size).step_by(LANES).zip(own[0]) {
                    let at = self.offset(position, 1) + column;
                    // SAFETY: only this task writes this head's columns of this sequence's rows.
                    let out = unsafe { self.out.get_mut(at, LANES.min(head_size - column)) };
                    s.store(s.div(sum, s.splat(totals[r])), out);
                }
            }
        }
    }

    /// Scaled query-key products for whole blocks. Lanes beyond a query hold rubbish.
    #[inline(always)]
    fn score<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        positions: Range<usize>,
        scores: &mut [f32],
        stride: usize,
    ) {
        let shape = self.layer.shape;
        let queries = rows_from(self.qkv, self.offset(positions.start, 3), 3 * shape.width());
        let blocks = positions.end.div_ceil(BLOCK_SIZE);
        for first in (0..blocks).step_by(P) {
            let mut keys: [&[Line]; P] = [&[]; P];
            let mut ahead = Ahead { from: [std::ptr::null(); P], step: size_of::<Line>() };
            for p in 0..P {
                let values;
                (keys[p], values) = self.block((first + p).min(blocks - 1));
                ahead.from[p] = values.as_ptr().cast();
            }
            let mut sums = [[s.splat(0.0); P]; R];
            accumulate(s, &mut sums, queries, keys, shape.head_size, ahead);
            for r in 0..R {
                for p in 0..P {
                    let at = r * stride + (first + p).min(blocks - 1) * BLOCK_SIZE;
                    s.store(s.mul(sums[r][p], s.splat(self.scale)), &mut scores[at..]);
                }
            }
        }
    }

    /// Adds the values at `positions`, weighted, for `P` panels of dimensions from `first` on.
    #[inline(always)]
    fn mix<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        sums: &mut [[S::F; P]; R],
        weights: &[f32],
        stride: usize,
        positions: Range<usize>,
        first: usize,
    ) {
        let last_panel = self.half() / LANES - 1;
        let mut at = positions.start;
        while at < positions.end {
            let slot = at % BLOCK_SIZE;
            let run = (BLOCK_SIZE - slot).min(positions.end - at);
            let (_, values) = self.block(at / BLOCK_SIZE);
            let mut panels: [&[Line]; P] = [&[]; P];
            let mut ahead = Ahead { from: [std::ptr::null(); P], step: size_of::<Line>() };
            for p in 0..P {
                panels[p] = &values[(first + p).min(last_panel) * BLOCK_SIZE + slot..];
                // The next head's keys follow these values.
                ahead.from[p] = panels[p].as_ptr().wrapping_add(self.half()).cast();
            }
            accumulate(s, sums, rows_from(weights, at, stride), panels, run, ahead);
            at += run;
        }
    }
}

/// Turns scores into unnormalised softmax weights and returns their sum.
#[inline(always)]
fn exponentiate<S: Simd>(s: S, scores: &mut [f32]) -> f32 {
    let largest = s.splat(s.largest(scores));
    let mut total = s.splat(0.0);
    for chunk in scores.chunks_mut(LANES) {
        let weights = s.exp(s.sub(s.load_or(chunk, f32::NEG_INFINITY), largest));
        total = s.add(total, weights);
        s.store(weights, chunk);
    }
    s.sum(total)
}
