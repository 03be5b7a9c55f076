//! Rows times FP32 panels, with bias, activation and residual folded in.

use std::ops::Range;

use super::{
    Cpu,
    memory::{Shared, Unwritten},
    panels::{GROUP, Panels},
    simd::{Kernel, LANES, Line, Simd, prefetch},
    tile::{Ahead, Rows, TILE_ROWS, accumulate, tiles, two_panels_fit, with_height},
};

/// How far ahead of itself a lone tile fetches, in bytes for each of its rows.
const LEAD_PER_ROW: usize = 320;

/// The most input bytes in one band of rows, so that a band stays in the L2 cache beside a panel.
const BAND_BYTES: usize = 256 << 10;

/// What happens to each sum before it is stored, in this order.
#[derive(Clone, Copy, Default)]
pub(super) struct Finish<'a> {
    pub bias: Option<&'a [f32]>,
    pub gelu: bool,
    pub residual: Option<&'a [f32]>,
}

/// `x · weights`, for `x` of `[rows, inputs]`.
pub(super) fn matmul(cpu: &Cpu, x: &[f32], weights: &Panels, finish: Finish) -> Vec<f32> {
    let rows = x.len() / weights.inputs();
    let tallest = (BAND_BYTES / (weights.inputs() * size_of::<f32>())).max(8 * TILE_ROWS);
    let band = rows.div_ceil(rows.div_ceil(tallest)).next_multiple_of(TILE_ROWS);
    let groups = weights.groups();
    let bands: Vec<_> =
        (0..rows).step_by(band).map(|first| first..rows.min(first + band)).collect();
    let x = &interleave(cpu, x, weights.inputs(), &bands);
    let fill = |values: Unwritten| {
        let out = Output { values, width: weights.outputs(), finish };
        cpu.pool.run(bands.len() * groups, |task| {
            let rows = bands[task / groups].clone();
            cpu.isa.run(Product { x, weights, out: &out, rows, group: task % groups });
        });
    };
    // SAFETY: the bands cover every row and the groups every column.
    unsafe { Unwritten::fill(rows * weights.outputs(), fill) }
}

/// Each tile's rows as one stream, value by value. Read in place, six rows a multiple of 4 KiB
/// apart would fight over one set of the L1 cache.
fn interleave(cpu: &Cpu, x: &[f32], depth: usize, bands: &[Range<usize>]) -> Vec<f32> {
    let tiles: Vec<_> = bands.iter().cloned().flat_map(tiles).collect();
    let mut packed = vec![0.0; x.len()];
    let shared = Shared::new(&mut packed);
    cpu.pool.run(tiles.len(), |tile| {
        let (start, height) = (tiles[tile].start * depth, tiles[tile].len());
        // SAFETY: tiles do not overlap.
        let packed = unsafe { shared.get_mut(start, height * depth) };
        with_height!(height, R => {
            let rows: [&[f32]; R] = std::array::from_fn(|r| &x[start + r * depth..][..depth]);
            for (k, values) in (0..depth).zip(packed.as_chunks_mut::<R>().0) {
                *values = std::array::from_fn(|r| rows[r][k]);
            }
        });
    });
    packed
}

struct Output<'a> {
    values: Unwritten<'a>,
    width: usize,
    finish: Finish<'a>,
}

impl Output<'_> {
    /// Starts fetching what [`Self::store`] will touch: each row of it is a cache miss of its own.
    #[inline(always)]
    fn prefetch(&self, rows: Range<usize>, panel: usize) {
        for row in rows {
            // The last value, since a row need not start on a cache line.
            let at = row * self.width + (panel + 1) * LANES - 1;
            self.values.prefetch(at);
            if let Some(residual) = self.finish.residual {
                prefetch(residual.as_ptr().wrapping_add(at).cast());
            }
        }
    }

    /// Finishes and stores the sums of one panel for the rows from `first_row` on.
    ///
    /// # Safety
    /// No other thread may store the same rows of the same panel.
    #[inline(always)]
    unsafe fn store<S: Simd>(&self, s: S, sums: &[Line], first_row: usize, panel: usize) {
        let column = panel * LANES;
        if column >= self.width {
            return;
        }
        let count = LANES.min(self.width - column);
        let Finish { bias, gelu, residual } = self.finish;
        for (row, sum) in (first_row..).zip(sums) {
            let at = row * self.width + column;
            let mut y = s.load(sum);
            if let Some(bias) = bias {
                y = s.add(y, s.load_or(&bias[column..], 0.0));
            }
            if gelu {
                y = s.gelu(y);
            }
            if let Some(residual) = residual {
                y = s.add(y, s.load_or(&residual[at..], 0.0));
            }
            // SAFETY: the caller's promise.
            unsafe { self.values.write(at, &s.line(y), count) };
        }
    }
}

/// One band of rows times one group of panels.
struct Product<'a> {
    x: &'a [f32],
    weights: &'a Panels,
    out: &'a Output<'a>,
    rows: Range<usize>,
    group: usize,
}

impl Kernel for Product<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        if two_panels_fit::<S>(self.rows.len()) {
            self.sweep::<S, 2>(s);
        } else {
            self.sweep::<S, 1>(s);
        }
    }
}

impl Product<'_> {
    #[inline(always)]
    fn sweep<S: Simd, const P: usize>(&self, s: S) {
        let depth = self.weights.inputs();
        for first in (self.group * GROUP..).step_by(P).take(GROUP / P) {
            let mut panels: [&[Line]; P] = [&[]; P];
            for (p, panel) in panels.iter_mut().enumerate() {
                *panel = self.weights.panel(first + p);
            }
            let tiles = tiles(self.rows.clone());
            // A lone tile fetches just ahead of itself. Several share out the next panels, so
            // memory is busy while they all work from the cache.
            let step = size_of::<Line>().div_ceil(tiles.len());
            let lead = if tiles.len() == 1 {
                LEAD_PER_ROW * self.rows.len()
            } else {
                P * size_of_val(panels[0])
            };
            for (index, rows) in tiles.enumerate() {
                let mut ahead = Ahead { from: [std::ptr::null(); P], step };
                for (from, panel) in ahead.from.iter_mut().zip(panels) {
                    *from = panel.as_ptr().wrapping_byte_add(lead + index * depth * step).cast();
                }
                self.out.prefetch(rows.clone(), first);
                let mut sums = [[[0.0; LANES]; TILE_ROWS]; P];
                with_height!(rows.len(), R => {
                    let mut tile = [[s.splat(0.0); P]; R];
                    let x = Rows { values: &self.x[rows.start * depth..], row_step: 1, depth_step: R };
                    accumulate(s, &mut tile, x, panels, depth, Some(ahead));
                    for r in 0..R {
                        for p in 0..P {
                            sums[p][r] = s.line(tile[r][p]);
                        }
                    }
                });
                for (panel, sums) in (first..).zip(&sums) {
                    // SAFETY: each band and group belongs to one task.
                    unsafe { self.out.store(s, &sums[..rows.len()], rows.start, panel) };
                }
            }
        }
    }
}
