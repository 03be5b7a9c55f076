//! A matrix of a quantised file. Its rows may come from several tensors, each of another type.

use std::ops::Range;

use super::Cpu;
use super::blocks::Blocks;
use super::matmul::{Finish, Multiply, Output};
use super::panels::Panels;
use crate::error::Result;
use crate::ops::{Format, Matrix, Stored};

pub(super) struct Stack {
    /// Each run of outputs that share a type.
    parts: Vec<(Range<usize>, Part)>,
    inputs: usize,
    outputs: usize,
}

enum Part {
    Blocks(Blocks),
    Floats(Panels),
}

impl Stack {
    /// `None` if no row of the `matrix` is quantised.
    pub fn load(cpu: &Cpu, matrix: Matrix) -> Result<Option<Self>> {
        let Matrix { values, inputs, outputs, .. } = matrix;
        let kinds = Vec::from_iter((0..outputs).map(|row| values.quantization(row)));
        if kinds.iter().all(Option::is_none) {
            return Ok(None);
        }
        let (mut parts, mut start) = (Vec::new(), 0);
        for run in kinds.chunk_by(|a, b| a == b) {
            let rows = start..start + run.len();
            let part = match run[0] {
                Some(kind) => Part::Blocks(Blocks::load(cpu, matrix, rows.clone(), kind)?),
                None => {
                    let values = &Tail { values, skipped: start * inputs };
                    Part::Floats(Panels::load(
                        &cpu.pool,
                        Matrix { values, outputs: run.len(), ..matrix },
                    )?)
                }
            };
            start = rows.end;
            parts.push((rows, part));
        }
        Ok(Some(Self { parts, inputs, outputs }))
    }

    /// Appends the weights of one output to `weights`, in input order.
    pub fn extend_with_output(&self, cpu: &Cpu, index: usize, weights: &mut Vec<f32>) {
        let (rows, part) = &self.parts[self.parts.partition_point(|(rows, _)| rows.end <= index)];
        match part {
            Part::Blocks(blocks) => blocks.extend_with_output(cpu, index - rows.start, weights),
            Part::Floats(panels) => weights.extend(panels.output(index - rows.start)),
        }
    }
}

impl Multiply for Stack {
    fn multiply(&self, cpu: &Cpu, x: &[f32], finish: Finish) -> Vec<f32> {
        let fill = |out: Output| {
            for (columns, part) in &self.parts {
                match part {
                    Part::Blocks(blocks) => blocks.multiply_into(cpu, x, &out.part(columns)),
                    Part::Floats(panels) => panels.multiply_into(cpu, x, &out.part(columns)),
                }
            }
        };
        // SAFETY: the parts cover every column, and each writes every row.
        unsafe { Output::fill(x.len() / self.inputs, self.outputs, finish, fill) }
    }
}

/// Stored values without the first few.
struct Tail<'a> {
    values: &'a dyn Stored,
    skipped: usize,
}

impl Stored for Tail<'_> {
    fn read(&self, start: usize, out: &mut [f32]) -> Result<()> {
        self.values.read(self.skipped + start, out)
    }

    fn format(&self) -> Format {
        self.values.format()
    }
}
