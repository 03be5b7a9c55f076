//! Rotary positions, after any norm of each head's queries and keys.

use super::{
    Cpu,
    norm::RowNorm,
    simd::{Kernel, Simd},
};
use crate::ops::KvShape;

const ROWS_PER_TASK: usize = 8;

pub(super) struct Rotation {
    pub shape: KvShape,
    /// For the queries and for the keys.
    pub norms: Option<[RowNorm; 2]>,
}

impl Rotation {
    pub fn forward(&self, cpu: &Cpu, qkv: &[f32], angles: &[f32]) -> Vec<f32> {
        let (width, head_size) = (self.shape.qkv_width(), self.shape.head_size);
        let mut out = vec![0.0; qkv.len()];
        cpu.pool.for_chunks(&mut out, ROWS_PER_TASK * width, |task, out| {
            for (row, out) in (task * ROWS_PER_TASK..).zip(out.chunks_mut(width)) {
                let (qkv, angles) =
                    (&qkv[row * width..][..width], &angles[row * head_size..][..head_size]);
                cpu.isa.run(Row { rotation: self, qkv, angles, out });
            }
        });
        out
    }
}

struct Row<'a> {
    rotation: &'a Rotation,
    qkv: &'a [f32],
    angles: &'a [f32],
    out: &'a mut [f32],
}

impl Kernel for Row<'_> {
    type Output = ();

    #[inline(always)]
    fn run<S: Simd>(self, s: S) {
        let KvShape { heads, kv_heads, head_size, .. } = self.rotation.shape;
        let (cosines, sines) = self.angles.split_at(head_size / 2);
        self.out.copy_from_slice(self.qkv);
        for (head, out) in self.out.chunks_mut(head_size).take(heads + kv_heads).enumerate() {
            if let Some(norms) = &self.rotation.norms {
                norms[usize::from(head >= heads)].row(
                    s,
                    &self.qkv[head * head_size..][..head_size],
                    out,
                );
            }
            let (low, high) = out.split_at_mut(head_size / 2);
            for ((x, y), (cos, sin)) in low.iter_mut().zip(high).zip(cosines.iter().zip(sines)) {
                (*x, *y) = (*x * cos - *y * sin, *y * cos + *x * sin);
            }
        }
    }
}
