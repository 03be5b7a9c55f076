//! Rows times panels of weights, with bias, activation and residual folded in.

use std::mem::MaybeUninit;
use std::ops::Range;

use super::Cpu;
use super::shared::{Shared, Unwritten};
use super::simd::{LANES, Line, Simd, prefetch, vectorize};
use super::tile::{Ahead, TILE_ROWS, occurs, tiles, two_panels_fit, two_tiles_fit, with_height};

/// Panels in one task of a product. A matrix is padded with zeros to whole groups.
pub(super) const GROUP: usize = 2;

/// The prefetch distance of a product with a single tile, in bytes per row.
const LEAD_PER_ROW: usize = 320;

/// The most input bytes in one band of rows, so that a band stays in the L2 cache beside a panel.
const BAND_BYTES: usize = 256 << 10;

/// Weights in panels of 16 outputs, laid one after another.
pub(super) trait Operand: Sync {
    /// The activations that one step along a panel consumes from each row.
    type Input: Copy + Send + Sync;

    /// Whether `tile` accepts two full tiles of rows in one call.
    const TAKES_TWO_TILES: bool = false;

    fn outputs(&self) -> usize;

    /// The steps in a panel.
    fn depth(&self) -> usize;

    /// Bytes of weights in one step.
    fn step_bytes(&self) -> usize;

    fn address(&self, panel: usize) -> *const u8;

    /// The products of `R` rows, interleaved in `x`, with `P` panels.
    fn tile<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        x: &[Self::Input],
        first_panel: usize,
        ahead: Ahead<P>,
    ) -> [[S::F; P]; R];
}

#[derive(Clone, Copy)]
pub(super) enum Activation {
    Gelu,
    ErfGelu,
    Silu,
}

/// The epilogue: operations on each sum before it is stored, in the order of the fields.
#[derive(Clone, Copy, Default)]
pub(super) struct Finish<'a> {
    pub row_scales: Option<&'a [f32]>,
    pub bias: Option<&'a [f32]>,
    /// The LoRA update, `[rows, outputs]`.
    pub update: Option<&'a [f32]>,
    pub activation: Option<Activation>,
    /// If present, the result is `sum × activation(gate)` instead of `activation(sum)`.
    pub gate: Option<&'a [f32]>,
    pub residual: Option<&'a [f32]>,
}

/// A matrix in any form.
pub(super) trait Multiply: Send + Sync {
    /// `x · self`, for `x` of `[rows, inputs]`.
    fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32>;
}

/// `x · weights`, for `x` of `[rows, depth]`.
pub(super) fn matmul<W: Operand>(
    cpu: &Cpu,
    x: &[W::Input],
    weights: &W,
    finish: Finish,
) -> Vec<f32> {
    let fill = |out: Output| matmul_into(cpu, x, weights, &out);
    // SAFETY: the product has every row and every column.
    unsafe { Output::fill(x.len() / weights.depth(), weights.outputs(), finish, fill) }
}

/// Stores `x · weights` in `out`, which has a column for each output.
pub(super) fn matmul_into<W: Operand>(cpu: &Cpu, x: &[W::Input], weights: &W, out: &Output) {
    let rows = x.len() / weights.depth();
    let tallest = (BAND_BYTES / (weights.depth() * size_of::<W::Input>())).max(8 * TILE_ROWS);
    let band = rows.div_ceil(rows.div_ceil(tallest)).next_multiple_of(TILE_ROWS);
    let groups = weights.outputs().div_ceil(GROUP * LANES);
    let bands: Vec<_> =
        (0..rows).step_by(band).map(|first| first..rows.min(first + band)).collect();
    let x = &interleave(cpu, x, weights.depth(), &bands);
    cpu.pool.run(bands.len() * groups, |task| {
        let rows = bands[task / groups].clone();
        let product = Product { x, weights, out, rows, group: task % groups };
        vectorize!(cpu.isa, |s| product.run(s));
    });
}

/// Packs each tile as `[depth, rows]`. Read in place, six rows a multiple of 4 KiB apart would conflict
/// in one set of the L1 cache.
fn interleave<T: Copy + Send + Sync>(
    cpu: &Cpu,
    x: &[T],
    depth: usize,
    bands: &[Range<usize>],
) -> Vec<T> {
    let tiles: Vec<_> = bands.iter().cloned().flat_map(tiles).collect();
    let mut packed = Vec::with_capacity(x.len());
    let shared = Shared::new(packed.spare_capacity_mut());
    cpu.pool.run(tiles.len(), |tile| {
        let (start, height) = (tiles[tile].start * depth, tiles[tile].len());
        // SAFETY: tiles do not overlap.
        let packed = unsafe { shared.get_mut(start, height * depth) };
        with_height!(height, R => {
            let rows: [&[T]; R] = std::array::from_fn(|r| &x[start + r * depth..][..depth]);
            for (k, values) in (0..depth).zip(packed.as_chunks_mut::<R>().0) {
                *values = std::array::from_fn(|r| MaybeUninit::new(rows[r][k]));
            }
        });
    });
    // SAFETY: the tiles cover every row, and each has written all its values.
    unsafe { packed.set_len(x.len()) };
    packed
}

/// Some `columns` of a result with `width` columns.
pub(super) struct Output<'a> {
    values: &'a Unwritten<'a>,
    width: usize,
    columns: Range<usize>,
    finish: Finish<'a>,
}

impl Output<'_> {
    /// # Safety
    /// `fill` must store every row and every column, or panic.
    pub unsafe fn fill(
        rows: usize,
        width: usize,
        finish: Finish,
        fill: impl FnOnce(Output),
    ) -> Vec<f32> {
        let fill =
            |values: Unwritten| fill(Output { values: &values, width, columns: 0..width, finish });
        // SAFETY: the caller's promise.
        unsafe { Unwritten::fill(rows * width, fill) }
    }

    pub fn part(&self, columns: &Range<usize>) -> Self {
        Self { columns: columns.clone(), ..*self }
    }

    /// Prefetches what [`Self::store`] will touch, since each row is a separate cache miss.
    #[inline(always)]
    fn prefetch(&self, rows: Range<usize>, panel: usize) {
        for row in rows {
            // Prefetch the panel's last value, since a row need not start on a cache line.
            let at = row * self.width + self.columns.start + (panel + 1) * LANES - 1;
            self.values.prefetch(at);
            if let Some(second) = self.finish.residual.or(self.finish.gate) {
                prefetch(second.as_ptr().wrapping_add(at).cast());
            }
        }
    }

    /// Finishes and stores the sums of one panel for the rows from `first_row` on.
    ///
    /// # Safety
    /// No other thread may store the same rows of the same panel.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, s: S, sums: &mut [Line], first_row: usize, panel: usize) {
        let column = self.columns.start + panel * LANES;
        if column >= self.columns.end {
            return;
        }
        let count = LANES.min(self.columns.end - column);
        let Finish { row_scales, bias, update, activation, gate, residual } = self.finish;
        let (first, width) = (first_row * self.width + column, self.width);
        // Each step is a loop of its own, so that no row has a branch and the rows' long chains overlap.
        macro_rules! each_row {
            (|$row:pat_param, $y:pat_param| $body:expr) => {
                for ($row, sum) in sums.iter_mut().enumerate() {
                    let $y = s.load(sum);
                    *sum = s.line($body);
                }
            };
        }
        macro_rules! activate {
            ($function:ident) => {
                match gate {
                    Some(gate) => each_row!(|row, y| s
                        .mul(y, s.$function(s.load_or(&gate[first + row * width..], 0.0)))),
                    None => each_row!(|_, y| s.$function(y)),
                }
            };
        }
        if let Some(scales) = row_scales {
            each_row!(|row, y| s.mul(y, s.splat(scales[first_row + row])));
        }
        if let Some(bias) = bias {
            let bias = s.load_or(&bias[column..], 0.0);
            each_row!(|_, y| s.add(y, bias));
        }
        if let Some(update) = update {
            each_row!(|row, y| s.add(y, s.load_or(&update[first + row * width..], 0.0)));
        }
        match activation {
            Some(Activation::Gelu) => activate!(gelu),
            Some(Activation::ErfGelu) => activate!(erf_gelu),
            Some(Activation::Silu) => activate!(silu),
            None => {}
        }
        if let Some(residual) = residual {
            each_row!(|row, y| s.add(y, s.load_or(&residual[first + row * width..], 0.0)));
        }
        // SAFETY, for both loops: the caller's promise. With a constant count, a copy is one instruction.
        if count == LANES {
            for (row, sum) in sums.iter().enumerate() {
                unsafe { self.values.write(first + row * width, sum, LANES) };
            }
        } else {
            for (row, sum) in sums.iter().enumerate() {
                unsafe { self.values.write(first + row * width, sum, count) };
            }
        }
    }
}

/// One band of rows times one group of panels.
struct Product<'a, W: Operand> {
    x: &'a [W::Input],
    weights: &'a W,
    out: &'a Output<'a>,
    rows: Range<usize>,
    group: usize,
}

impl<W: Operand> Product<'_, W> {
    #[inline(always)]
    fn run<S: Simd>(&self, s: S) {
        if two_panels_fit::<S>(self.rows.len()) {
            self.sweep::<S, 2>(s)
        } else {
            self.sweep::<S, 1>(s)
        }
    }

    #[inline(always)]
    fn sweep<S: Simd, const P: usize>(&self, s: S) {
        let (depth, mut sums) = (self.weights.depth(), [[[0.0; LANES]; 2 * TILE_ROWS]; P]);
        let step_bytes = self.weights.step_bytes();
        for first in (self.group * GROUP..).step_by(P).take(GROUP / P) {
            let tiles = tiles(self.rows.clone());
            // A single tile with short steps prefetches just ahead of itself. Otherwise the tiles divide up
            // the prefetch of the next panels, which keeps memory busy while they compute from the cache.
            let step = step_bytes.div_ceil(tiles.len());
            let lead = if tiles.len() == 1 && step_bytes <= size_of::<Line>() {
                LEAD_PER_ROW * self.rows.len()
            } else {
                P * depth * step_bytes
            };
            let mut tiles = tiles.enumerate().peekable();
            while let Some((index, mut rows)) = tiles.next() {
                let mut ahead = Ahead { from: [std::ptr::null(); P], step };
                // The taller tiles come first.
                let may_double = const { W::TAKES_TWO_TILES && two_tiles_fit::<S>(P) };
                if may_double
                    && let Some((_, next)) = tiles.next_if(|(_, next)| next.len() == TILE_ROWS)
                {
                    (rows.end, ahead.step) = (next.end, 2 * step);
                }
                for (panel, from) in (first..).zip(&mut ahead.from) {
                    *from = self.weights.address(panel).wrapping_add(lead + index * depth * step);
                    self.out.prefetch(rows.clone(), panel);
                }
                let x = &self.x[rows.start * depth..];
                if const { W::TAKES_TWO_TILES && two_tiles_fit::<S>(P) } && rows.len() > TILE_ROWS {
                    keep(
                        s,
                        self.weights.tile::<S, { 2 * TILE_ROWS }, P>(s, x, first, ahead),
                        &mut sums,
                    );
                } else {
                    with_height!(rows.len(), R => if const { occurs::<S>(R, P) } {
                        keep(s, self.weights.tile::<S, R, P>(s, x, first, ahead), &mut sums);
                    } else {
                        unreachable!()
                    });
                }
                for (panel, sums) in (first..).zip(&mut sums) {
                    // SAFETY: each band and group belongs to one task.
                    unsafe { self.out.store(s, &mut sums[..rows.len()], rows.start, panel) };
                }
            }
        }
    }
}

/// Spills a `tile`'s sums to memory as `[panel][row]`, so that one epilogue serves every tile height.
#[inline(always)]
fn keep<S: Simd, const R: usize, const P: usize>(
    s: S,
    tile: [[S::F; P]; R],
    sums: &mut [[Line; 2 * TILE_ROWS]; P],
) {
    for r in 0..R {
        for p in 0..P {
            sums[p][r] = s.line(tile[r][p]);
        }
    }
}
