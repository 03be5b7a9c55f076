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
use super::gate::gated;
use super::memory::Buffer;
use super::recurrence::Recurrent;
use super::shared::{Shared, Unwritten};
use super::simd::{LANES, Line, prefetch};
use crate::error::{InferenceError, Result};
use crate::ops::cache_layout::KvRegion;
use crate::ops::reference::strict::gather;
use crate::ops::{
    Attention, AttentionMask, BLOCK_SIZE, CacheLayout, Format, GateFunction, KvStore, Pass,
    SlotMapping,
};

/// Block after block, so unused blocks are never touched. A layer's part of a block is `[key head][keys, values]`.
pub(super) struct KvPool {
    cpu: Cpu,
    layout: CacheLayout,
    lines: Buffer<Line>,
    /// One for each `head_lines` of the `lines`: see [`Block::heed`].
    heed: Vec<AtomicU32>,
    /// The lines of the smallest key head in a block.
    head_lines: usize,
}

impl KvPool {
    pub fn new(cpu: &Cpu, layout: &CacheLayout, blocks: usize) -> Result<Self> {
        let lines = Buffer::lazy(blocks * layout.block_words / LANES)?;
        let heads = layout.kv.iter().map(|region| region.words / region.shape.kv_heads);
        let head_lines = heads.min().unwrap_or(layout.block_words) / LANES;
        let heed = (0..lines.len().div_ceil(head_lines)).map(|_| AtomicU32::new(0)).collect();
        Ok(Self { cpu: cpu.clone(), layout: layout.clone(), lines, heed, head_lines })
    }
}

impl KvStore for KvPool {
    fn copy(&mut self, from: u32, to: u32) -> Result<()> {
        let length = self.layout.block_words / LANES;
        let start = from as usize * length;
        self.lines.copy_within(start..start + length, to as usize * length);
        Ok(())
    }

    fn begin(&mut self, sequences: Vec<SlotMapping>) -> Result<Box<dyn Pass + '_>> {
        // Tasks run unsynchronised, which is sound only if each written block is used by one sequence alone.
        let (mut written, mut read) = (HashSet::new(), HashSet::new());
        let mut exclusive = true;
        for mapping in &sequences {
            let mut own = HashSet::new();
            for table in 0..=mapping.windowed.len() {
                let (old, new) =
                    mapping.table(table).split_at(mapping.positions.start / BLOCK_SIZE);
                read.extend(old.iter().copied());
                // Layers run one after another, so a sequence's tables may share a block.
                own.extend(new.iter().copied());
            }
            exclusive &=
                own.iter().chain(&mapping.state.blocks).all(|&block| written.insert(block));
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
        let (cpu, layout, heed, head_lines) =
            (&self.cpu, &self.layout, &self.heed, self.head_lines);
        let lines = Shared::new(&mut self.lines);
        Ok(Box::new(PoolPass { cpu, layout, lines, heed, head_lines, sequences, rough: false }))
    }
}

struct PoolPass<'a> {
    cpu: &'a Cpu,
    layout: &'a CacheLayout,
    lines: Shared<'a, Line>,
    heed: &'a [AtomicU32],
    head_lines: usize,
    /// Each sequence, with its first row.
    sequences: Vec<(usize, SlotMapping)>,
    rough: bool,
}

impl Pass for PoolPass<'_> {
    fn attend(&mut self, layer: usize, qkv: &Tensor, attention: Attention) -> Result<Tensor> {
        let region = &self.layout.kv[layer];
        let stores = qkv.dim(1)? != region.shape.width();
        let width = if stores { region.shape.qkv_width() } else { region.shape.width() };
        apply("attention", qkv, [width, region.shape.width()], |qkv| {
            self.run(region, qkv, stores, attention)
        })
    }

    fn write(&mut self, values: Vec<f32>, width: usize) -> Result<Tensor> {
        Ok(Tensor::from_vec(values, ((), width), &candle_core::Device::Cpu)?)
    }

    fn recur(&mut self, layer: usize, x: &Tensor) -> Result<Tensor> {
        let Self { cpu, layout, lines: pool, sequences, .. } = &*self;
        let (region, block_words) = (&layout.states[layer], layout.block_words);
        apply("recurrence", x, region.layer.shape.widths(), |x| {
            Recurrent { cpu, region, pool, block_words, sequences, x }.run()
        })
    }

    fn gate(&mut self, x: &Tensor, gates: &Tensor, function: GateFunction) -> Result<Tensor> {
        let widths = [gates.dim(1)?, x.dim(1)?];
        apply_with("gate", gates, Some(x), widths, |gates, x| gated(self.cpu, x, gates, function))
    }

    fn keep_rows(&mut self, rows: &[u32]) -> bool {
        let before = |row: usize| rows.partition_point(|&kept| (kept as usize) < row);
        self.sequences.retain_mut(|(row, SlotMapping { positions, .. })| {
            let (first, end) = (before(*row), before(*row + positions.len()));
            (*row, positions.start) = (first, positions.end - (end - first));
            end > first
        });
        true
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
    region: &'a KvRegion,
    kv_head: usize,
    /// The row of the first new position.
    row: usize,
    mapping: &'a SlotMapping,
}

impl Head<'_> {
    /// Lines that the head's keys take in a block. Its values take as many.
    #[inline(always)]
    fn half(&self) -> usize {
        self.region.words / (2 * LANES * self.region.shape.kv_heads)
    }
}

impl PoolPass<'_> {
    /// `qkv` has keys and values only if the layer `stores` them.
    fn run(&self, region: &KvRegion, qkv: &[f32], stores: bool, attention: Attention) -> Vec<f32> {
        let (cpu, shape, Attention { scale, mask }) = (self.cpu, region.shape, attention);
        let qkv_width = if stores { shape.qkv_width() } else { shape.width() };
        let group = shape.heads / shape.kv_heads;
        let mut heads = Vec::new();
        for &(row, ref mapping) in &self.sequences {
            heads.extend((0..shape.kv_heads).map(|kv_head| Head { region, kv_head, row, mapping }));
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
        if stores && !alone {
            cpu.pool.run(heads.len(), |at| self.store(heads[at], qkv));
        }
        let fill = |out: Unwritten| {
            cpu.pool.run(tasks.len(), |task| {
                let (head, numbers) = tasks[task].clone();
                if stores && alone {
                    self.store(head, qkv);
                }
                let (Head { kv_head, row, mapping, .. }, size) = (head, shape.head_size);
                let at =
                    |width, q| (row + q / group) * width + (kv_head * group + q % group) * size;
                let new = &mapping.positions;
                let visible = |q| mask.visible(new.start + q / group, mapping.length());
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
                    vectors[index] = &qkv[at(qkv_width, q)..][..size];
                    // The next task's queries are too far apart for the CPU to foresee.
                    prefetch_head(
                        vectors[index].as_ptr().wrapping_add(most / group * qkv_width),
                        size,
                    );
                    let Range { start, end } = visible(q);
                    (passed[index], seen[index]) = (start.saturating_sub(skipped), end - skipped);
                }
                let (vectors, seen) = (&vectors[..numbers.len()], &seen[..numbers.len()]);
                let notes_heed =
                    is_causal && !self.rough && numbers.end + group > new.len() * group;
                let places = self.layout.bias.as_deref().map(|bias| {
                    let place = |q| {
                        (
                            kv_head * group + q % group,
                            skipped as isize - (new.start + q / group) as isize,
                        )
                    };
                    (bias, Vec::from_iter(numbers.clone().map(place)))
                });
                let bias = places.as_ref().map(|(bias, places)| (*bias, &places[..]));
                let queries = Queries { vectors, seen, passed: &passed, scale, bias, notes_heed };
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

    /// The first line of `head` in its sequence's block number `index`.
    #[inline(always)]
    fn start(&self, head: Head, index: usize) -> usize {
        let block = head.mapping.table(head.region.table)[index] as usize;
        (block * self.layout.block_words + head.region.offset) / LANES
            + head.kv_head * 2 * head.half()
    }

    /// The head's blocks at `indices`. Call it only after they are written.
    fn blocks(&self, head: Head, indices: Range<usize>) -> Vec<Block<'_>> {
        let block = |index| {
            let (start, half) = (self.start(head, index), head.half());
            // SAFETY: only one task writes this key head of this sequence's blocks (see `begin`), and
            // it has finished doing so.
            let (keys, values) = unsafe { self.lines.get(start, 2 * half) }.split_at(half);
            Block { keys, values, heed: &self.heed[start / self.head_lines] }
        };
        indices.map(block).collect()
    }

    fn store(&self, head: Head, qkv: &[f32]) {
        match self.cpu.precision.kv_format() {
            Format::F16 => self.store_as(head, qkv, to_halves),
            _ => self.store_as(head, qkv, |line| line),
        }
    }

    /// Stores the head's new keys and values, in the form that `narrow` gives them.
    fn store_as<T: Pod>(&self, head: Head, qkv: &[f32], narrow: impl Fn(Line) -> [T; LANES]) {
        let (shape, half) = (head.region.shape, head.half());
        let narrow = |part: &[f32]| {
            narrow(part.try_into().unwrap_or_else(|_| {
                std::array::from_fn(|lane| part.get(lane).copied().unwrap_or(0.0))
            }))
        };
        for (row, position) in (head.row..).zip(head.mapping.positions.clone()) {
            let (start, slot) = (self.start(head, position / BLOCK_SIZE), position % BLOCK_SIZE);
            // SAFETY: `begin` checked that no other sequence uses this block.
            let block = unsafe { self.lines.get_mut(start, 2 * half) };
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

/// Prefetches the `size` values from `start` on, which need not begin a cache line.
#[inline(always)]
fn prefetch_head(start: *const f32, size: usize) {
    (0..=size).step_by(LANES).for_each(|at| prefetch(start.wrapping_add(at).cast()));
}

/// The nearest F16 values. One beyond F16's range becomes the largest, not infinity.
fn to_halves(line: Line) -> [u16; LANES] {
    let (mut halves, largest) = ([0; LANES], f16::MAX.to_f32_const());
    let line = line.map(|value| value.clamp(-largest, largest));
    halves.reinterpret_cast_mut::<f16>().convert_from_f32_slice(&line);
    halves
}
