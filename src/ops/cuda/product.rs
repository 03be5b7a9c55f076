//! One product with weights, and how the tuned kernels launch it.

use super::launch::{THREADS, Then, WARPS, split, words};
use super::recorder::Recorder;

/// A product's device addresses and sizes. Unused addresses are 0.
#[derive(Clone, Copy)]
pub(super) struct Product {
    pub out: u64,
    pub x: u64,
    pub weights: u64,
    pub bias: u64,
    /// The gate or the residual.
    pub second: u64,
    pub then: Then,
    /// Padded to the bucket.
    pub rows: usize,
    pub inputs: usize,
    pub outputs: usize,
}

impl Product {
    /// For FP32 weights as `[outputs, inputs]`.
    pub fn launch_tuned(self, pass: &mut Recorder) {
        let Self { out, x, weights, bias, second, then, rows, inputs, outputs } = self;
        if let Some(split) = split(rows, inputs) {
            let (then, quads) = (then as usize, inputs / 4);
            let words = words![out, x, weights, bias, second, then, rows, quads, outputs, split];
            pass.kernel("few_rows", outputs.div_ceil(WARPS / split), words);
            return;
        }
        pass.pending.product([out, x, weights], rows, [inputs, outputs]);
        if bias != 0 || then != Then::Keep {
            let count = rows * outputs;
            let words = words![out, bias, second, then as usize, outputs, count];
            pass.kernel("finish", count.div_ceil(THREADS), words);
        }
    }
}
