//! The layout of a weight matrix: panels of 16 outputs, with one cache line per input, or per two
//! inputs if the weights have 16 bits.

use std::borrow::Cow;
use std::marker::PhantomData;

use super::Cpu;
use super::matmul::{Finish, GROUP, Operand, Output, matmul, matmul_into};
use super::memory::Buffer;
use super::pool::Pool;
use super::shared::Shared;
use super::simd::{LANES, Line, Simd, vectorize};
use super::tile::{Ahead, Rows, TILE_ROWS, accumulate};
use super::widen::{Widen, pack, unpack, with_format};
use crate::error::{InferenceError, Result};
use crate::ops::{Format, Matrix, Order};

pub(super) struct Panels {
    lines: Buffer<Line>,
    format: Format,
    /// Lines in a panel.
    length: usize,
    inputs: usize,
    outputs: usize,
}

impl Panels {
    /// Reads the matrix 16 stored rows at a time, straight into place.
    pub fn load(pool: &Pool, matrix: Matrix) -> Result<Self> {
        let Matrix { values, inputs, outputs, order } = matrix;
        let format = values.format();
        let per_line = with_format!(format, W => W::INPUTS_PER_LINE);
        let length = inputs.div_ceil(per_line);
        let mut lines = Buffer::resident(pool, outputs.div_ceil(GROUP * LANES) * GROUP * length)?;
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
            if format == Format::F16 && !piece.iter().all(|value| value.is_finite()) {
                let problem = "its F16 weights hold NaN or infinity: save it as BF16 or F32, or copy it again";
                return Err(InferenceError::ModelLoadingError(problem.into()));
            }
            match order {
                Order::InputsByOutputs => {
                    for (panel, column) in (0..outputs).step_by(LANES).enumerate() {
                        let start = panel * length + first / per_line;
                        // SAFETY: only this task writes these inputs' lines.
                        let lines = unsafe { shared.get_mut(start, count.div_ceil(per_line)) };
                        fill(format, lines, count, |input| match piece[input * width..][column..width].first_chunk() {
                            Some(whole) => *whole,
                            None => std::array::from_fn(|lane| {
                                if column + lane < width { piece[input * width + column + lane] } else { 0.0 }
                            }),
                        });
                    }
                }
                Order::OutputsByInputs => {
                    // SAFETY: only this task writes this panel.
                    let lines = unsafe { shared.get_mut(task * length, length) };
                    fill(format, lines, inputs, |input| std::array::from_fn(|lane| piece[lane * width + input]));
                }
            }
            Ok(())
        })?;
        Ok(Self { lines, format, length, inputs, outputs })
    }

    pub fn inputs(&self) -> usize {
        self.inputs
    }

    pub fn outputs(&self) -> usize {
        self.outputs
    }

    /// `x · self`, for `x` of `[rows, inputs]`.
    pub fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32> {
        with_format!(self.format, W => matmul(cpu, x, &Known::<W>(self, PhantomData), finish))
    }

    /// [`multiply`](Self::multiply) for some columns of a wider result.
    pub fn multiply_into(&self, cpu: &Cpu, x: &[f32], out: &Output) {
        with_format!(self.format, W => matmul_into(cpu, x, &Known::<W>(self, PhantomData), out));
    }

    /// What [`multiply`](Self::multiply) gives for one row and one panel.
    #[inline(always)]
    pub fn multiply_panel<S: Simd>(&self, s: S, x: &[f32], panel: usize) -> Line {
        with_format!(self.format, W => {
            let known = Known::<W>(self, PhantomData);
            let ahead = Ahead { from: [known.address(panel).wrapping_add(1024)], step: known.step_bytes() };
            s.line(known.tile::<S, 1, 1>(s, x, panel, ahead)[0][0])
        })
    }

    /// The matrix with only these inputs, in FP32.
    pub fn select_inputs(&self, pool: &Pool, inputs: &[usize]) -> Result<Self> {
        let length = inputs.len();
        let mut lines = Buffer::<Line>::lazy(self.lines.len() / self.length * length)?;
        pool.for_chunks(&mut lines, length, |panel, lines| {
            for (line, &input) in lines.iter_mut().zip(inputs) {
                *line = std::array::from_fn(|lane| {
                    unpack(self.format, self.line(panel, input), lane, input)
                });
            }
        });
        Ok(Self { lines, format: Format::F32, length, inputs: length, outputs: self.outputs })
    }

    /// One panel in FP32: a line for each input.
    pub fn widened(&self, cpu: &Cpu, panel: usize) -> Cow<'_, [Line]> {
        let stored = self.stored(panel);
        if self.format == Format::F32 {
            return stored.into();
        }
        let mut lines = Vec::with_capacity(self.inputs);
        vectorize!(cpu.isa, |s| with_format!(self.format, W => for input in 0..self.inputs {
            lines.push(s.line(W::widen(s, &stored[input / W::INPUTS_PER_LINE], input)));
        }));
        lines.into()
    }

    /// The weights of one output, in input order.
    pub fn output(&self, index: usize) -> impl Iterator<Item = f32> {
        let weight =
            move |input| unpack(self.format, self.line(index / LANES, input), index % LANES, input);
        (0..self.inputs).map(weight)
    }

    #[inline(always)]
    fn stored(&self, panel: usize) -> &[Line] {
        &self.lines[panel * self.length..][..self.length]
    }

    #[inline(always)]
    fn line(&self, panel: usize, input: usize) -> &Line {
        &self.stored(panel)[with_format!(self.format, W => input / W::INPUTS_PER_LINE)]
    }
}

/// Packs the weights of the first `inputs` inputs into the zeroed `lines`.
#[inline(always)]
fn fill(format: Format, lines: &mut [Line], inputs: usize, weights: impl Fn(usize) -> Line) {
    with_format!(format, W => for input in 0..inputs {
        pack(format, &mut lines[input / W::INPUTS_PER_LINE], input, &weights(input));
    })
}

/// Panels with their format as a type parameter.
struct Known<'a, W>(&'a Panels, PhantomData<W>);

impl<W: Widen> Operand for Known<'_, W> {
    type Input = f32;

    const TAKES_TWO_TILES: bool = true;

    fn outputs(&self) -> usize {
        self.0.outputs
    }

    #[inline(always)]
    fn depth(&self) -> usize {
        self.0.inputs
    }

    #[inline(always)]
    fn step_bytes(&self) -> usize {
        size_of::<Line>() / W::INPUTS_PER_LINE
    }

    #[inline(always)]
    fn address(&self, panel: usize) -> *const u8 {
        self.0.stored(panel).as_ptr().cast()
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
            *panel = self.0.stored(first_panel + p);
        }
        let mut sums = [[s.splat(0.0); P]; R];
        let rows = Rows { values: x, row_step: 1, depth_step: R.min(TILE_ROWS) };
        accumulate::<S, W, R, P>(s, &mut sums, rows, panels, self.0.inputs, ahead);
        sums
    }
}
