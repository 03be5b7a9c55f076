//! Layer and RMS normalisation.

use super::Cpu;
use super::simd::{LANES, Simd, vectorize};

const ROWS_PER_TASK: usize = 8;

pub(super) struct RowNorm {
    pub weight: Vec<f32>,
    /// `None` selects RMS norm, which does not subtract the mean.
    pub bias: Option<Vec<f32>>,
    pub epsilon: f32,
}

impl RowNorm {
    pub fn forward(&self, cpu: &Cpu, x: &[f32]) -> Vec<f32> {
        let width = self.weight.len();
        let mut out = vec![0.0; x.len()];
        cpu.pool.for_chunks(&mut out, ROWS_PER_TASK * width, |task, out| {
            let x = &x[task * ROWS_PER_TASK * width..];
            for (x, out) in x.chunks(width).zip(out.chunks_mut(width)) {
                vectorize!(cpu.isa, |s| self.row(s, x, out));
            }
        });
        out
    }

    #[inline(always)]
    pub fn row<S: Simd>(&self, s: S, x: &[f32], out: &mut [f32]) {
        let count = x.len() as f32;

        let mut total = s.splat(0.0);
        if self.bias.is_some() {
            for chunk in x.chunks(LANES) {
                total = s.add(total, s.load_or(chunk, 0.0));
            }
        }
        let mean = s.sum(total) / count;

        let mut squares = s.splat(0.0);
        for chunk in x.chunks(LANES) {
            let centred = s.sub(s.load_or(chunk, mean), s.splat(mean));
            squares = s.fma(centred, centred, squares);
        }
        let scale = s.splat(1.0 / (s.sum(squares) / count + self.epsilon).sqrt());

        for at in (0..x.len()).step_by(LANES) {
            let unit = s.mul(s.sub(s.load_or(&x[at..], 0.0), s.splat(mean)), scale);
            let weight = s.load_or(&self.weight[at..], 0.0);
            let y = match &self.bias {
                Some(bias) => s.fma(unit, weight, s.load_or(&bias[at..], 0.0)),
                None => s.mul(unit, weight),
            };
            s.store(y, &mut out[at..]);
        }
    }
}
