//! The layout of a weight matrix: panels of 16 outputs, one cache line for each input.

use super::{
    matmul::{GROUP, Operand},
    memory::{Buffer, Shared},
    pool::Pool,
    simd::{LANES, Line, Simd},
    tile::{Ahead, Rows, accumulate},
};
use crate::{
    error::Result,
    ops::{Matrix, Order},
};

pub(super) struct Panels {
    lines: Buffer<Line>,
    inputs: usize,
    outputs: usize,
}

impl Panels {
    /// Reads the matrix 16 stored rows at a time, straight into place.
    pub fn load(pool: &Pool, matrix: Matrix) -> Result<Self> {
        let Matrix { values, inputs, outputs, order } = matrix;
        let mut lines = Buffer::resident(pool, outputs.div_ceil(GROUP * LANES) * GROUP * inputs)?;
        let shared = Shared::<Line>::new(&mut lines);
        let (rows, width) = match order {
            Order::InputsByOutputs => (inputs, outputs),
            Order::OutputsByInputs => (outputs, inputs),
        };
        pool.try_run(rows.div_ceil(LANES), |task| {
            let first = task * LANES;
            let count = LANES.min(rows - first);
            let mut piece = vec![0.0; LANES * width];
            values.read(first * width, &mut piece[..count * width])?;
            match order {
                Order::InputsByOutputs => {
                    for (panel, column) in (0..outputs).step_by(LANES).enumerate() {
                        // SAFETY: only this task writes these inputs' lines.
                        let lines = unsafe { shared.get_mut(panel * inputs + first, count) };
                        for (line, row) in lines.iter_mut().zip(piece.chunks(width)) {
                            match row[column..].first_chunk() {
                                Some(whole) => *line = *whole,
                                None => line[..outputs - column].copy_from_slice(&row[column..]),
                            }
                        }
                    }
                }
                Order::OutputsByInputs => {
                    // SAFETY: only this task writes this panel.
                    let lines = unsafe { shared.get_mut(task * inputs, inputs) };
                    for (input, line) in lines.iter_mut().enumerate() {
                        *line = std::array::from_fn(|lane| piece[lane * width + input]);
                    }
                }
            }
            Ok(())
        })?;
        Ok(Self { lines, inputs, outputs })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    /// The matrix with only these inputs.
    pub fn select_inputs(&self, pool: &Pool, inputs: &[usize]) -> Result<Self> {
        let mut lines = Buffer::lazy(self.lines.len() / self.inputs * inputs.len())?;
        pool.for_chunks(&mut lines, inputs.len(), |panel, lines| {
            lines
                .iter_mut()
                .zip(inputs)
                .for_each(|(line, &input)| *line = self.panel(panel)[input]);
        });
        Ok(Self { lines, inputs: inputs.len(), outputs: self.outputs })
    }

    #[inline(always)]
    pub fn panel(&self, index: usize) -> &[Line] {
        &self.lines[index * self.inputs..][..self.inputs]
    }

    /// The weights of one output, in input order.
    pub fn output(&self, index: usize) -> impl Iterator<Item = f32> {
        self.panel(index / LANES).iter().map(move |line| line[index % LANES])
    }
}

impl Operand for Panels {
    type Input = f32;

    const STEP_BYTES: usize = size_of::<Line>();

    fn outputs(&self) -> usize {
        self.outputs
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        self.inputs
    }

    #[inline(always)]
    fn address(&self, panel: usize) -> *const u8 {
        self.panel(panel).as_ptr().cast()
    }

    #[inline(always)]
    fn tile<S: Simd, const R: usize, const P: usize>(
        &self,
        s: S,
        x: &[f32],
        first_panel: usize,
        ahead: Ahead<P>,
    ) -> [[S::F; P]; R] {
        let mut panels: [&[Line]; P] = [&[]; P];
        for (p, panel) in panels.iter_mut().enumerate() {
            *panel = self.panel(first_panel + p);
        }
        let mut sums = [[s.splat(0.0); P]; R];
        let rows = Rows { values: x, row_step: 1, depth_step: R };
        accumulate(s, &mut sums, rows, panels, self.inputs, Some(ahead));
        sums
    }
}
