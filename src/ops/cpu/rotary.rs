//! Rotary positions, after any norm of each head's queries and keys.

use super::Cpu;
use super::norm::RowNorm;
use super::simd::{Simd, vectorize};
use crate::ops::KvShape;

const ROWS_PER_TASK: usize = 8;

pub(super) struct Rotation {
    pub shape: KvShape,
    /// For the queries, the keys and the values, as far as they have one.
    pub norms: Vec<RowNorm>,
}

impl Rotation {
    pub fn forward(&self, cpu: &Cpu, qkv: &[f32], angles: &[f32]) -> Vec<f32> {
        let (width, head_size) = (self.shape.qkv_width(), self.shape.head_size);
        let mut out = vec![0.0; qkv.len()];
        cpu.pool.for_chunks(&mut out, ROWS_PER_TASK * width, |task, out| {
            for (row, out) in (task * ROWS_PER_TASK..).zip(out.chunks_mut(width)) {
                let (qkv, angles) =
                    (&qkv[row * width..][..width], &angles[row * head_size..][..head_size]);
                vectorize!(cpu.isa, |s| self.row(s, qkv, angles, out));
            }
        });
        out
    }

    #[inline(always)]
    fn row<S: Simd>(&self, s: S, qkv: &[f32], angles: &[f32], out: &mut [f32]) {
        let KvShape { heads, kv_heads, head_size, .. } = self.shape;
        let (cosines, sines) = angles.split_at(head_size / 2);
        out.copy_from_slice(qkv);
        for (head, out) in out.chunks_mut(head_size).enumerate() {
            let part = usize::from(head >= heads) + usize::from(head >= heads + kv_heads);
            if let Some(norm) = self.norms.get(part) {
                norm.row(s, &qkv[head * head_size..][..head_size], out);
            }
            if part == 2 {
                continue;
            }
            let (low, high) = out.split_at_mut(head_size / 2);
            for ((x, y), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}
