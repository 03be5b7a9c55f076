//! Rows times FP32 panels, with bias, activation and residual folded in.

use std::ops::Range;

use super::{
    Cpu,
    memory::Shared,
    panels::{GROUP, Panels},
    simd::{Kernel, LANES, Line, Simd},
    tile::{Ahead, TILE_ROWS, accumulate, rows_from, tiles, two_panels_fit, with_height},
};

/// How far ahead of itself a lone tile fetches, in bytes.
const STREAM_AHEAD: usize = 2048;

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
    let mut values = vec![0.0; rows * weights.outputs()];
    let out = Output { values: Shared::new(&mut values), width: weights.outputs(), finish };
    let tallest = (BAND_BYTES / (weights.inputs() * size_of::<f32>())).max(8 * TILE_ROWS);
    let band = rows.div_ceil(rows.div_ceil(tallest)).next_multiple_of(TILE_ROWS);
    let groups = weights.groups();
    cpu.pool.run(rows.div_ceil(band) * groups, |task| {
        let first = task / groups * band;
        let rows = first..rows.min(first + band);
        cpu.isa.run(Product { x, weights, out: &out, rows, group: task % groups });
    });
    values
}

struct Output<'a> {
    values: Shared<'a, f32>,
    width: usize,
    finish: Finish<'a>,
}

impl Output<'_> {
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
            s.store(y, unsafe { self.values.get_mut(at, count) });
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
            let lead = if tiles.len() == 1 { STREAM_AHEAD } else { P * size_of_val(panels[0]) };
            for (index, rows) in tiles.enumerate() {
                let mut ahead = Ahead { from: [std::ptr::null(); P], step };
                for (from, panel) in ahead.from.iter_mut().zip(panels) {
                    *from = panel.as_ptr().wrapping_byte_add(lead + index * depth * step).cast();
                }
                let mut sums = [[[0.0; LANES]; TILE_ROWS]; P];
                with_height!(rows.len(), R => {
                    let mut tile = [[s.splat(0.0); P]; R];
                    let x = rows_from::<R, _>(self.x, rows.start * depth, depth);
                    accumulate(s, &mut tile, x, panels, depth, ahead);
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
