//! The paged pool of keys and values, and how a pass's attention is split into tasks.

use std::collections::HashSet;
use std::ops::Range;
use std::sync::atomic::AtomicU32;

use bytemuck::Pod;
use candle_core::Tensor;
use half::f16;
use half::slice::{HalfBitsSliceExt, HalfFloatSliceExt};

use super::Cpu;
use super::attention::{self, Block, MOST_QUERIES, Queries};
use super::custom::{apply, apply_with};
use super::memory::Buffer;
use super::shared::{Shared, Unwritten};
use super::simd::{LANES, Line};
use crate::error::{InferenceError, Result};
use crate::ops::reference::gather;
use crate::ops::{
    Attention, AttentionMask, BLOCK_SIZE, Format, KvShape, KvStore, Pass, SlotMapping,
};

/// Laid out `[block][layer][key head][keys, values]`, so unused blocks are never touched.
pub(super) struct KvPool {
    cpu: Cpu,
    shape: KvShape,
    lines: Buffer<Line>,
    /// `[block][layer][key head]`: see [`Block::heed`].
    heed: Vec<AtomicU32>,
}

impl KvPool {
    pub fn new(cpu: &Cpu, shape: KvShape, blocks: usize) -> Result<Self> {
        let lines = Buffer::lazy(
            blocks * shape.block_bytes(cpu.precision.kv_format()) / size_of::<Line>(),
        )?;
        let heed = (0..blocks * shape.layers * shape.kv_heads).map(|_| AtomicU32::new(0)).collect();
        Ok(Self { cpu: cpu.clone(), shape, lines, heed })
    }
}

impl KvStore for KvPool {
    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        // Tasks run unsynchronised, which is sound only if each written block is used by one sequence alone.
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
        let sequences = sequences.into_iter().map(with_row).collect();
        let (cpu, shape, heed) = (&self.cpu, self.shape, &self.heed);
        let lines = Shared::new(&mut self.lines);
        Ok(Box::new(PoolPass { cpu, shape, lines, heed, sequences, rough: false }))
    }
}

struct PoolPass<'a> {
    cpu: &'a Cpu,
    shape: KvShape,
    lines: Shared<'a, Line>,
    heed: &'a [AtomicU32],
    /// Each sequence, with its first row.
    sequences: Vec<(usize, SlotMapping)>,
    rough: bool,
}

impl Pass for PoolPass<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor> {
        let widths = [self.shape.qkv_width(), self.shape.width()];
        apply("attention", qkv, widths, |qkv| self.run(layer, qkv, attention))
    }

    fn add_scaled(&mut self, x: &Tensor, scale: f32, onto: Option<&Tensor>) -> Result<Tensor> {
        apply_with("add_scaled", x, onto, [x.dim(1)?; 2], |x, onto| match onto {
            [] => x.iter().map(|x| x * scale).collect(),
            _ => x.iter().zip(onto).map(|(x, onto)| x * scale + onto).collect(),
        })
    }

    fn allow_rough(&mut self) {
        self.rough = true;
    }

    fn select_rows(&mut self, x: &Tensor, rows: &[u32]) -> Result<Tensor> {
        gather(x, rows)
    }
}

/// One key head of one sequence.
#[derive(Clone, Copy)]
struct Head<'a> {
    layer: usize,
    kv_head: usize,
    /// The row of the first new position.
    row: usize,
    mapping: &'a SlotMapping,
}

impl PoolPass<'_> {
    fn run(&self, layer: usize, qkv: &[f32], Attention { scale, mask }: Attention) -> Vec<f32> {
        let Self { cpu, shape, .. } = self;
        let group = shape.heads / shape.kv_heads;
        let mut heads = Vec::new();
        for &(row, ref mapping) in &self.sequences {
            heads.extend((0..shape.kv_heads).map(|kv_head| Head { layer, kv_head, row, mapping }));
        }
        // A task takes many queries of one key head, to read the keys once, but not so many that threads idle.
        let rows = self.sequences.last().map_or(0, |(row, last)| row + last.positions.len());
        let most = (rows * shape.heads / cpu.pool.threads()).clamp(1, MOST_QUERIES);
        let mut tasks: Vec<(Head, Range<usize>)> = Vec::new();
        for &head in &heads {
            let all = head.mapping.positions.len() * group;
            tasks.extend((0..all).step_by(most).map(|first| (head, first..all.min(first + most))));
        }
        // Keys and values that several tasks share are all written before any is read.
        let alone = tasks.len() == heads.len();
        if !alone {
            cpu.pool.run(heads.len(), |at| self.write(heads[at], qkv));
        }
        let fill = |out: Unwritten| {
            cpu.pool.run(tasks.len(), |task| {
                let (head, numbers) = tasks[task].clone();
                if alone {
                    self.write(head, qkv);
                }
                let (Head { kv_head, row, mapping, .. }, size) = (head, shape.head_size);
                let at =
                    |width, q| (row + q / group) * width + (kv_head * group + q % group) * size;
                let new = &mapping.positions;
                let visible = |q| mask.visible(new.start + q / group, new.end);
                let first = visible(numbers.start).start / BLOCK_SIZE;
                let mut blocks =
                    self.blocks(head, first..visible(numbers.end - 1).end.div_ceil(BLOCK_SIZE));
                let is_causal = mask == AttentionMask::Causal;
                let thinned =
                    if self.rough && is_causal { attention::thin_out(&mut blocks) } else { 0 };
                let skipped = (first + thinned) * BLOCK_SIZE;
                let mut vectors = [&[][..]; MOST_QUERIES];
                let [mut seen, mut passed] = [[0; MOST_QUERIES]; 2];
                for (index, q) in numbers.clone().enumerate() {
                    vectors[index] = &qkv[at(shape.qkv_width(), q)..][..size];
                    let Range { start, end } = visible(q);
                    (passed[index], seen[index]) = (start.saturating_sub(skipped), end - skipped);
                }
                let (vectors, seen) = (&vectors[..numbers.len()], &seen[..numbers.len()]);
                let notes_heed =
                    is_causal && !self.rough && numbers.end + group > new.len() * group;
                let queries = Queries { vectors, seen, passed: &passed, scale, notes_heed };
                attention::attend(cpu, &queries, &blocks, |mixed| {
                    for (q, lines) in numbers.zip(mixed.chunks(size.div_ceil(LANES))) {
                        let start = at(shape.width(), q);
                        for (column, line) in (0..size).step_by(LANES).zip(lines) {
                            // SAFETY: only this task has this query.
                            unsafe { out.write(start + column, line, LANES.min(size - column)) };
                        }
                    }
                });
            });
        };
        // SAFETY: the tasks cover every head of every row.
        unsafe { Unwritten::fill(rows * shape.width(), fill) }
    }

    /// Lines that one head's keys take in a block. Its values take as many.
    #[inline(always)]
    fn half(&self) -> usize {
        self.shape.head_size.next_multiple_of(LANES) * self.cpu.precision.kv_format().bytes()
            / size_of::<f32>()
    }

    /// The index into `[block][layer][key head]` of `head` in its sequence's block number `index`.
    #[inline(always)]
    fn number(&self, head: Head, index: usize) -> usize {
        let KvShape { layers, kv_heads, .. } = self.shape;
        (head.mapping.blocks[index] as usize * layers + head.layer) * kv_heads + head.kv_head
    }

    /// The head's blocks at `indices`. Call it only after they are written.
    fn blocks(&self, head: Head, indices: Range<usize>) -> Vec<Block<'_>> {
        let block = |index| {
            let (number, half) = (self.number(head, index), self.half());
            // SAFETY: only one task writes this key head of this sequence's blocks (see `begin`), and
            // it has finished doing so.
            let (keys, values) =
                unsafe { self.lines.get(number * 2 * half, 2 * half) }.split_at(half);
            Block { keys, values, heed: &self.heed[number] }
        };
        indices.map(block).collect()
    }

    fn write(&self, head: Head, qkv: &[f32]) {
        match self.cpu.precision.kv_format() {
            Format::F16 => self.write_as(head, qkv, to_halves),
            _ => self.write_as(head, qkv, |line| line),
        }
    }

    /// Stores the head's new keys and values, in the form that `narrow` gives them.
    fn write_as<T: Pod>(&self, head: Head, qkv: &[f32], narrow: impl Fn(Line) -> [T; LANES]) {
        let (shape, half) = (self.shape, self.half());
        let narrow = |part: &[f32]| {
            narrow(part.try_into().unwrap_or_else(|_| {
                std::array::from_fn(|lane| part.get(lane).copied().unwrap_or(0.0))
            }))
        };
        for (row, position) in (head.row..).zip(head.mapping.positions.clone()) {
            let (number, slot) = (self.number(head, position / BLOCK_SIZE), position % BLOCK_SIZE);
            // SAFETY: `begin` checked that no other sequence uses this block.
            let block = unsafe { self.lines.get_mut(number * 2 * half, 2 * half) };
            let panels: &mut [[T; LANES]] = bytemuck::cast_slice_mut(block);
            let (keys, values) = panels.split_at_mut(panels.len() / 2);
            let row = &qkv[row * shape.qkv_width() + head.kv_head * shape.head_size..];
            let key = &row[shape.width()..][..shape.head_size];
            for (lines, part) in keys.chunks_exact_mut(LANES).zip(key.chunks(LANES)) {
                lines.iter_mut().zip(narrow(part)).for_each(|(line, key)| line[slot] = key);
            }
            let value = &row[shape.width() + shape.kv_width()..][..shape.head_size];
            for (panel, part) in values.chunks_exact_mut(BLOCK_SIZE).zip(value.chunks(LANES)) {
                panel[slot] = narrow(part);
            }
        }
    }
}

/// The nearest F16 values. One beyond F16's range becomes the largest, not infinity.
fn to_halves(line: Line) -> [u16; LANES] {
    let (mut halves, largest) = ([0; LANES], f16::MAX.to_f32_const());
    let line = line.map(|value| value.clamp(-largest, largest));
    halves.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&line);
    halves
}
