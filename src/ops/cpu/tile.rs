//! The inner loop of every product: a few rows times a few panels, held in registers.

use std::ops::Range;

use super::simd::{Line, Simd, prefetch};
use super::widen::Widen;

/// The most rows in a tile. Six rows of 16 lanes take 12 of AVX2's 16 registers.
pub(super) const TILE_ROWS: usize = 6;

/// The left operand of a tile: value `k` of row `r` is at `r × row_step + k × depth_step`. Rows beyond
/// [`TILE_ROWS`] are a second such tile, straight after the first.
#[derive(Clone, Copy)]
pub(super) struct Rows<'a> {
    pub values: &'a [f32],
    pub row_step: usize,
    pub depth_step: usize,
}

/// What a tile prefetches: one address per panel, advancing `step` bytes per input.
#[derive(Clone, Copy)]
pub(super) struct Ahead<const P: usize> {
    pub from: [*const u8; P],
    pub step: usize,
}

/// `sums[r][p] += Σₖ rows[r][k] × panels[p][k]` for `k` below `depth`, as one chain of fused
/// multiply-adds in the order of `k`.
#[inline(always)]
pub(super) fn accumulate<S: Simd, W: Widen, const R: usize, const P: usize>(
    s: S,
    sums: &mut [[S::F; P]; R],
    rows: Rows,
    panels: [&[Line]; P],
    depth: usize,
    ahead: Ahead<P>,
) {
    const UNROLL: usize = 4;
    let Rows { values, row_step, depth_step } = rows;
    let start_of = |r: usize| r % TILE_ROWS * row_step + r / TILE_ROWS * TILE_ROWS * depth;
    assert!(depth > 0 && (R <= TILE_ROWS || row_step == 1));
    assert!(start_of(R - 1) + (depth - 1) * depth_step < values.len());
    for panel in panels {
        assert!(panel.len() * W::INPUTS_PER_LINE >= depth);
    }
    let (mut held, mut starts) = (*sums, [0; R]);
    for (r, start) in starts.iter_mut().enumerate() {
        *start = start_of(r);
    }
    // Indices wrap, since in a build with overflow checks each check would push sums out of their registers.
    macro_rules! step {
        ($k:expr) => {
            let mut weights = [s.splat(0.0); P];
            for p in 0..P {
                // SAFETY: `k` is below `depth`, which the lengths were checked against.
                let line = unsafe { &*panels[p].as_ptr().add($k / W::INPUTS_PER_LINE) };
                weights[p] = W::widen(s, line, $k);
                if $k % W::INPUTS_PER_LINE == 0 {
                    prefetch(ahead.from[p].wrapping_add(ahead.step.wrapping_mul($k)));
                }
            }
            for r in 0..R {
                // SAFETY: as above.
                let x = s.splat(unsafe {
                    *values.as_ptr().add(starts[r]).add($k.wrapping_mul(depth_step))
                });
                for p in 0..P {
                    held[r][p] = s.fma(x, weights[p], held[r][p]);
                }
            }
        };
    }
    for first in 0..depth / UNROLL {
        for k in 0..UNROLL {
            let k = first.wrapping_mul(UNROLL).wrapping_add(k);
            step!(k);
        }
    }
    for k in depth - depth % UNROLL..depth {
        step!(k);
    }
    *sums = held;
}

/// Whether tiles of `rows` rows leave registers for two panels at once. A second panel doubles the
/// independent chains and the memory streams, which is what few rows lack.
#[inline(always)]
pub(super) const fn two_panels_fit<S: Simd>(rows: usize) -> bool {
    2 * rows <= S::ACCUMULATORS || 2 * TILE_ROWS <= S::ACCUMULATORS
}

/// Whether two full tiles fit the registers together. They then share each read of the weights.
pub(super) const fn two_tiles_fit<S: Simd>(panels: usize) -> bool {
    2 * TILE_ROWS * panels <= S::ACCUMULATORS
}

/// Whether a tile of this shape can occur. Shapes that cannot are not compiled.
pub(super) const fn occurs<S: Simd>(rows: usize, panels: usize) -> bool {
    match panels {
        2 => two_panels_fit::<S>(rows),
        // When rows are split, every tile has at least half of `TILE_ROWS`.
        _ => !two_panels_fit::<S>(rows) || !two_panels_fit::<S>(TILE_ROWS) && 2 * rows >= TILE_ROWS,
    }
}

/// Splits `rows` into the fewest tiles, of nearly equal height.
#[inline(always)]
pub(super) fn tiles(rows: Range<usize>) -> impl ExactSizeIterator<Item = Range<usize>> {
    let count = rows.len().div_ceil(TILE_ROWS);
    let (height, taller) = (rows.len() / count.max(1), rows.len() % count.max(1));
    let edge = move |tile: usize| rows.start + tile * height + tile.min(taller);
    (0..count).map(move |tile| edge(tile)..edge(tile + 1))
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
