//! Products with a quantised file's weights or with 4-bit draft weights, computed on their blocks.
//!
//! A block is 32 inputs. A weight is `scale × (level − zero) + offset`, where the level is an integer of 4
//! to 8 bits. Activations are rounded to 8 bits for each block of a row. So a block's sum of products
//! is an exact integer on any instruction set, and only the scales are applied in FP32, block after block.

mod activations;
mod layout;
pub(super) mod quantize;
mod repack;
#[cfg(test)]
mod tests;

use std::ops::Range;

use self::activations::Rounded;
use self::layout::{BLOCK, GROUP_BLOCKS, Layout, Levels, QUADS, Scales};
use super::Cpu;
use super::integer::Integers;
use super::matmul::{Finish, GROUP, Multiply, Operand, Output, matmul_into};
use super::memory::Buffer;
use super::simd::{LANES, Line, Simd, prefetch, vectorize};
use super::tile::Ahead;
use crate::error::Result;
use crate::ops::{Matrix, Quantization};

/// Rows of a matrix that share a block type, in panels of 16 outputs. See [`layout`].
pub(super) struct Blocks {
    lines: Buffer<Line>,
    layout: Layout,
    inputs: usize,
    /// Blocks in a row. Only draft weights can have a last block that is padded with zeros.
    depth: usize,
    outputs: usize,
}

/// Evaluates `$body` with the bits of a level as the constant `$BITS`.
macro_rules! with_bits {
    ($bits:expr, $BITS:ident => $body:expr) => {
        with_bits!(@arms $bits, $BITS, $body, 4 5 6 8)
    };
    (@arms $bits:expr, $BITS:ident, $body:expr, $($known:literal)*) => {
        match $bits {
            $($known => {
                const $BITS: usize = $known;
                $body
            })*
            bits => unreachable!("levels of {bits} bits"),
        }
    };
}

impl Blocks {
    fn zeroed(cpu: &Cpu, layout: Layout, inputs: usize, outputs: usize) -> Result<Self> {
        let (depth, panels) = (inputs.div_ceil(BLOCK), outputs.div_ceil(GROUP * LANES) * GROUP);
        let lines = Buffer::resident(&cpu.pool, panels * layout.panel_lines(depth))?;
        Ok(Self { lines, layout, inputs, depth, outputs })
    }

    /// Reads these `rows` of the `matrix`, which are all of the type `kind`. No weight changes.
    pub fn load(cpu: &Cpu, matrix: Matrix, rows: Range<usize>, kind: Quantization) -> Result<Self> {
        let outputs = rows.len();
        let mut blocks = Self::zeroed(cpu, Layout::of(kind), matrix.inputs, outputs)?;
        let (length, row_bytes) =
            (blocks.layout.panel_lines(blocks.depth), kind.bytes(matrix.inputs));
        let panels = &mut blocks.lines[..outputs.div_ceil(LANES) * length];
        cpu.pool.try_for_chunks(panels, length, |panel, lines| {
            let count = LANES.min(outputs - panel * LANES);
            let mut stored = vec![0; LANES * row_bytes];
            matrix
                .values
                .read_blocks(rows.start + panel * LANES, &mut stored[..count * row_bytes])?;
            vectorize!(cpu.isa, |s| repack::panel(s, kind, &stored, lines));
            Ok(())
        })?;
        Ok(blocks)
    }

    /// Stores `x · self` in `out`, for `x` of `[rows, inputs]`.
    pub fn multiply_into(&self, cpu: &Cpu, x: &[f32], out: &Output) {
        let x = match self.depth * BLOCK - self.inputs {
            0 => activations::round(cpu, x, self.layout),
            padding => {
                let rows = x.chunks(self.inputs).flat_map(|row| [row, &[0.0; BLOCK][..padding]]);
                activations::round(cpu, &Vec::from_iter(rows).concat(), self.layout)
            }
        };
        with_bits!(self.layout.bits, BITS => matmul_into(cpu, &x, &Known::<BITS>(self), out));
    }

    /// Appends the weights of one output to `weights`, in input order.
    pub fn extend_with_output(&self, cpu: &Cpu, index: usize, weights: &mut Vec<f32>) {
        let (layout, lane) = (self.layout, index % LANES);
        vectorize!(cpu.isa, |s| for block in 0..self.depth {
            let group = &self.panel(index / LANES)[block / GROUP_BLOCKS * layout.group_lines()..];
            let (header, stored) = group.split_at(layout.scales.header_lines());
            let stored = &stored[block % GROUP_BLOCKS * layout.bits..];
            let [first, second] = layout.scales.of_block(s, header, block % GROUP_BLOCKS);
            let (first, second) = (s.line(first)[lane], s.line(second)[lane]);
            for quad in 0..QUADS {
                let (scale, offset) = match layout.scales {
                    Scales::ByHalves if quad >= QUADS / 2 => (second, 0.0),
                    scales => (first, if scales.has_offsets() { second } else { 0.0 }),
                };
                let levels = s.line(
                    Levels::new(s, layout.bits, stored, quad / 2 * 2).next(s, quad / 2)[quad % 2],
                )[lane];
                for level in levels.to_bits().to_le_bytes() {
                    weights.push(scale * (i32::from(level) - layout.zero) as f32 + offset);
                }
            }
        });
    }

    #[inline(always)]
    fn panel(&self, panel: usize) -> &[Line] {
        let length = self.layout.panel_lines(self.depth);
        &self.lines[panel * length..][..length]
    }
}

impl Multiply for Blocks {
    fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32> {
        let fill = |out: Output| self.multiply_into(cpu, x, &out);
        // SAFETY: the product has every row and every column.
        unsafe { Output::fill(x.len() / self.inputs, self.outputs, finish, fill) }
    }
}

/// Blocks with the bits of a level as a constant.
struct Known<'a, const BITS: usize>(&'a Blocks);

impl<const BITS: usize> Operand for Known<'_, BITS> {
    type Input = Rounded;

    fn outputs(&self) -> usize {
        self.0.outputs
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        self.0.depth
    }

    #[inline(always)]
    fn step_bytes(&self) -> usize {
        self.0.layout.group_lines() * size_of::<Line>() / GROUP_BLOCKS
    }

    #[inline(always)]
    fn address(&self, panel: usize) -> *const u8 {
        self.0.panel(panel).as_ptr().cast()
    }

    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        x: &[Rounded],
        first_panel: usize,
        ahead: Ahead<P>,
    ) -> [[S::F; P]; R] {
        let mut panels: [&[Line]; P] = [&[]; P];
        for (p, panel) in panels.iter_mut().enumerate() {
            *panel = self.0.panel(first_panel + p);
        }
        let x = &x.as_chunks::<R>().0[..self.depth()];
        let scales = match BITS {
            6 => Scales::ByHalves,
            8 => Scales::Plain,
            _ => self.0.layout.scales,
        };
        let mut totals = [[s.splat(0.0); P]; R];
        if const { S::I::IS_PORTABLE } {
            for r in 0..R {
                let row = Vec::from_iter(x.iter().map(|x| [x[r]]));
                totals[r] = panels.map(|panel| single::<S, BITS>(s, &row, panel, scales));
            }
            return totals;
        }
        s.integers().with_dot_products(
            #[inline(always)]
            |fused| totals = product::<S, BITS, R, P>(s, fused, x, panels, scales, ahead),
        );
        totals
    }
}

type Fused<S> = Option<<<S as Simd>::I as Integers>::Fused>;
type Sums<S> = <<S as Simd>::I as Integers>::Sums;

/// One row times one panel. Without vector instructions a tile gains nothing, and takes long to compile.
#[inline(never)]
fn single<S: Simd, const BITS: usize>(
    s: S,
    x: &[[Rounded; 1]],
    panel: &[Line],
    scales: Scales,
) -> S::F {
    let ahead = Ahead { from: [panel.as_ptr().cast()], step: 0 };
    product::<S, BITS, 1, 1>(s, None, x, [panel], scales, ahead)[0][0]
}

#[inline(always)]
fn product<S: Simd, const BITS: usize, const R: usize, const P: usize>(
    s: S,
    fused: Fused<S>,
    x: &[[Rounded; R]],
    panels: [&[Line]; P],
    scales: Scales,
    mut ahead: Ahead<P>,
) -> [[S::F; P]; R] {
    let mut totals = [[s.splat(0.0); P]; R];
    let (header_lines, stride) = (scales.header_lines(), ahead.step.div_ceil(BITS + 1));
    for (group, x) in x.chunks(GROUP_BLOCKS).enumerate() {
        let mut headers: [&[Line]; P] = [&[]; P];
        let mut blocks: [&[[Line; BITS]]; P] = [&[]; P];
        for p in 0..P {
            let lines = &panels[p][group * (header_lines + GROUP_BLOCKS * BITS)..];
            headers[p] = &lines[..header_lines];
            blocks[p] = &lines[header_lines..].as_chunks().0[..x.len()];
        }
        for (block, x) in x.iter().enumerate() {
            let mut stored = [&blocks[0][block]; P];
            for p in 0..P {
                stored[p] = &blocks[p][block];
                prefetch(ahead.from[p]);
                if ahead.step > size_of::<Line>() {
                    for line in 1..=BITS {
                        prefetch(ahead.from[p].wrapping_add(line * stride));
                    }
                }
                ahead.from[p] = ahead.from[p].wrapping_add(ahead.step);
            }
            // Only 6-bit levels have a scale for each half of a block.
            let parts = if BITS == 6 { 2 } else { 1 };
            for part in 0..parts {
                let sums = sum_part::<S, BITS, R, P>(s, fused, x, stored, part, QUADS / parts);
                for p in 0..P {
                    let factors = scales.of_block(s, headers[p], block);
                    for r in 0..R {
                        let sum = s.load(&s.integers().to_floats(sums[r][p]));
                        let scale = s.mul(factors[part], s.splat(x[r].scale));
                        totals[r][p] = s.fma(sum, scale, totals[r][p]);
                    }
                    if scales.has_offsets() {
                        for r in 0..R {
                            totals[r][p] = s.fma(factors[1], s.splat(x[r].sum), totals[r][p]);
                        }
                    }
                }
            }
        }
    }
    totals
}

/// `Σ (level − zero) × activation` over part number `part` of a block, which has `quads` quads.
#[inline(always)]
fn sum_part<S: Simd, const BITS: usize, const R: usize, const P: usize>(
    s: S,
    fused: Fused<S>,
    x: &[Rounded; R],
    stored: [&[Line; BITS]; P],
    part: usize,
    quads: usize,
) -> [[Sums<S>; P]; R] {
    let n = s.integers();
    let mut sums = [[n.no_sums(); P]; R];
    if BITS < 8 || !n.centres_bytes(fused) {
        for r in 0..R {
            sums[r] = [n.splat_sum(x[r].starts[part]); P];
        }
    }
    let mut readers = [Levels::new(s, BITS, stored[0], part * quads); P];
    for p in 1..P {
        readers[p] = Levels::new(s, BITS, stored[p], part * quads);
    }
    // A narrow sum has 16 bits, and holds the products of at most `span` quads.
    let is_narrow = BITS < 8 && n.has_narrow_sums(fused);
    let span = if is_narrow { 128 >> BITS } else { quads };
    for first in (part * quads..(part + 1) * quads).step_by(span) {
        let mut partial = if is_narrow { [[n.no_sums(); P]; R] } else { sums };
        // Unrolled, the sums would be regrouped so that they no longer fit in the registers.
        let pairs = std::hint::black_box(span / 2);
        for pair in first / 2..first / 2 + pairs {
            let pair = pair % (QUADS / 2);
            let mut levels = [[s.splat(0.0); 2]; P];
            for p in 0..P {
                levels[p] = readers[p].next(s, pair);
            }
            for second in 0..2 {
                for r in 0..R {
                    let quad = x[r].quads[2 * pair + second];
                    for p in 0..P {
                        let levels = n.load(&s.line(levels[p][second]));
                        partial[r][p] = match BITS {
                            8 => n.add_byte_dots(fused, partial[r][p], levels, quad),
                            _ => n.add_quad_dots(fused, partial[r][p], levels, quad),
                        };
                    }
                }
            }
        }
        for r in 0..R {
            for p in 0..P {
                sums[r][p] = match is_narrow {
                    true => add(n, sums[r][p], n.fold(fused, partial[r][p])),
                    false => partial[r][p],
                };
            }
        }
    }
    sums
}

#[inline(always)]
fn add<I: Integers>(_: I, a: I::Sums, b: I::Sums) -> I::Sums {
    let (mut a, b): ([i32; LANES], [i32; LANES]) = (bytemuck::cast(a), bytemuck::cast(b));
    for lane in 0..LANES {
        a[lane] = a[lane].wrapping_add(b[lane]);
    }
    bytemuck::cast(a)
}
