//! The inner loop of every product: a few rows times a few panels, held in registers.

use std::ops::Range;

use super::simd::{Line, Simd, prefetch};

/// The most rows in a tile. Six rows of 16 lanes take 12 of AVX2's 16 registers.
pub(super) const TILE_ROWS: usize = 6;

/// Memory to fetch during a tile: one address for each panel, advancing `step` bytes a line.
#[derive(Clone, Copy)]
pub(super) struct Ahead<const P: usize> {
    pub from: [*const u8; P],
    pub step: usize,
}

/// `sums[r][p] += Σₖ rows[r][k] × panels[p][k]` for `k` below `depth`, as one chain of fused
/// multiply-adds in the order of `k`.
#[inline(always)]
pub(super) fn accumulate<S: Simd, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::F; P]; R],
    mut rows: [&[f32]; R],
    mut panels: [&[Line]; P],
    depth: usize,
    mut ahead: Ahead<P>,
) {
    // Equal lengths let the compiler drop the bounds checks from the loop.
    for row in &mut rows {
        *row = &row[..depth];
    }
    for panel in &mut panels {
        *panel = &panel[..depth];
    }
    for k in 0..depth {
        let mut weights = [s.splat(0.0); P];
        for p in 0..P {
            weights[p] = s.load(&panels[p][k]);
            prefetch(ahead.from[p]);
            ahead.from[p] = ahead.from[p].wrapping_add(ahead.step);
        }
        for r in 0..R {
            let x = s.splat(rows[r][k]);
            for p in 0..P {
                sums[r][p] = s.fma(x, weights[p], sums[r][p]);
            }
        }
    }
}

/// Whether tiles of `rows` rows leave registers for two panels at once. A second panel doubles the
/// independent chains and the memory streams, which is what few rows lack.
#[inline(always)]
pub(super) fn two_panels_fit<S: Simd>(rows: usize) -> bool {
    2 * rows.min(TILE_ROWS) <= S::ACCUMULATORS
}

/// Splits `rows` into the fewest tiles, of nearly equal height.
#[inline(always)]
pub(super) fn tiles(rows: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = rows.len().div_ceil(TILE_ROWS);
    let (height, taller) = (rows.len() / count.max(1), rows.len() % count.max(1));
    let edge = move |tile: usize| rows.start + tile * height + tile.min(taller);
    (0..count).map(move |tile| edge(tile)..edge(tile + 1))
}

/// `R` rows of `matrix`, from `first` on, each running to the matrix's end.
#[inline(always)]
pub(super) fn rows_from<const R: usize, T>(matrix: &[T], first: usize, stride: usize) -> [&[T]; R] {
    let mut rows = [matrix; R];
    for (r, row) in rows.iter_mut().enumerate() {
        *row = &matrix[first + r * stride..];
    }
    rows
}

/// Evaluates `$body` with the tile height `$height` as the constant `$R`.
macro_rules! with_height {
    ($height:expr, $R:ident => $body:expr) => {
        with_height!(@arms $height, $R, $body, 1 2 3 4 5 6)
    };
    (@arms $height:expr, $R:ident, $body:expr, $($rows:literal)*) => {
        match $height {
            $($rows => {
                const $R: usize = $rows;
                $body
            })*
            height => unreachable!("a tile of {height} rows"),
        }
    };
}
pub(super) use with_height;
