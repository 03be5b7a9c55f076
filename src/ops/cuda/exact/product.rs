//! Which exact kernel computes a product, and what adapters add to it.

use super::weights::{self, OUTPUTS_STEP};
use crate::error::Result;
use crate::ops::cuda::gpu::{Fixed, Gpu};
use crate::ops::cuda::launch::{require, words};
use crate::ops::cuda::product::Product;
use crate::ops::cuda::recorder::Recorder;
use crate::ops::{Format, LowRank};

/// Must equal the constant in `product.cuh`.
const HIGHEST_RANK: usize = 3072;

/// Each kernel with its rows and outputs per block, largest first. All give the same bits.
const TILINGS: [(&str, usize, usize); 3] =
    [("product_128x64", 128, OUTPUTS_STEP), ("product_32x32", 32, 32), ("product_8x8", 8, 8)];

/// Larger tiles read less memory, but with fewer blocks than this many multiprocessors would idle.
const ENOUGH_BLOCKS: usize = 96;

/// One adapter's update for one layer, as `adapt` reads it.
pub(in crate::ops::cuda) struct Update {
    matrices: Fixed,
    rank: usize,
}

impl Update {
    pub fn load(gpu: &Gpu, LowRank { rank, mut down, up }: LowRank) -> Result<Self> {
        require(rank <= HIGHEST_RANK, "an adapter's rank")?;
        down.extend((0..rank).flat_map(|column| up[column..].iter().step_by(rank)));
        Ok(Self { matrices: gpu.vector(down)?, rank })
    }
}

/// The kernel to use, and its number of blocks.
pub(super) fn tiling(rows: usize, outputs: usize) -> (&'static str, usize) {
    let sized = |(name, tall, wide)| (name, rows.div_ceil(tall) * outputs.div_ceil(wide));
    let suits = |&tiling: &(_, usize, _)| 2 * rows >= tiling.1 && sized(tiling).1 >= ENOUGH_BLOCKS;
    sized(TILINGS.into_iter().find(suits).unwrap_or(TILINGS[2]))
}

/// `updates` has an entry per row, or is empty.
pub(in crate::ops::cuda) fn launch(
    pass: &mut Recorder,
    Product { out, x, weights, bias, second, then, rows, inputs, outputs }: Product,
    format: Format,
    updates: &[Option<&Update>],
) -> Result<()> {
    let mut update = 0;
    if updates.iter().any(Option::is_some) {
        let describe = |&Update { ref matrices, rank }| {
            [matrices.address as u32, (matrices.address >> 32) as u32, rank as u32]
        };
        let each: Vec<_> =
            updates.iter().flat_map(|update| update.map_or([0; 3], describe)).collect();
        let adapters = pass.input(&each, 3 * rows);
        update = pass.wide_output(rows, outputs)?.1;
        pass.kernel("adapt", rows, words![update, x, adapters, inputs, outputs]);
    }
    let ((name, blocks), then, format) =
        (tiling(rows, outputs), then as usize, weights::number(format));
    pass.kernel(
        name,
        blocks,
        words![out, x, weights, bias, update, second, then, format, rows, inputs, outputs],
    );
    Ok(())
}
