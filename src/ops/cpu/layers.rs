//! Linear layers and embedding tables, with exact weights, quantised weights, or both.

use std::sync::OnceLock;

use candle_core::Tensor;

use super::Cpu;
use super::blocks::Blocks;
use super::blocks::quantize::{Balanced, input_scales};
use super::custom::{apply, apply_with};
use super::low_rank::Updates;
use super::matmul::{Activation, Finish, Multiply};
use super::panels::Panels;
use super::quantized::Quantized;
use super::rounding::Rounding;
use super::screen::Screen;
use super::stack::Stack;
use crate::error::Result;
use crate::ops::{Epilogue, Linear, LowRank, Matrix, Precision, Table, TokenMask, Weights, argmax};

/// Consecutive positions share a panel of 16.
const IDS_PER_TASK: usize = 16;

/// A matrix's exact and quantised forms. At least one is present: [`Precision::Int8`] drops the exact one,
/// and a quantised file has none.
struct Forms<C> {
    cpu: Cpu,
    /// Inputs and outputs.
    widths: [usize; 2],
    exact: Option<Panels>,
    copy: Option<C>,
}

enum Form<'a, C> {
    Exact(&'a Panels),
    Copy(&'a C),
}

impl<C> Forms<C> {
    fn load(cpu: &Cpu, matrix: Matrix) -> Result<Self> {
        let exact = Some(Panels::load(&cpu.pool, matrix)?);
        Ok(Self { cpu: cpu.clone(), widths: [matrix.inputs, matrix.outputs], exact, copy: None })
    }

    fn build_copy(&mut self, make: impl FnOnce(&Cpu, &Panels) -> Result<C>) -> Result<()> {
        if let (Some(exact), None) = (&self.exact, &self.copy) {
            self.copy = Some(make(&self.cpu, exact)?);
            self.exact.take_if(|_| self.cpu.precision == Precision::Int8);
        }
        Ok(())
    }

    /// The form that `weights` asks for if present, and otherwise the other one.
    fn pick(&self, weights: Weights) -> Form<'_, C> {
        match (&self.exact, &self.copy, weights) {
            (_, Some(copy), Weights::Draft) | (None, Some(copy), _) => Form::Copy(copy),
            (Some(exact), _, _) => Form::Exact(exact),
            (None, None, _) => unreachable!("the exact form is dropped only for its copy"),
        }
    }
}

pub(super) struct Dense {
    weight: Forms<Box<dyn Multiply>>,
    bias: Option<Vec<f32>>,
    updates: Updates,
    /// From [`Linear::calibrate`].
    input_scales: OnceLock<Vec<f32>>,
}

impl Dense {
    pub fn load(cpu: &Cpu, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Self> {
        let updates = Updates::new(weight.inputs, weight.outputs);
        let widths = [weight.inputs, weight.outputs];
        let weight = match Stack::load(cpu, weight)? {
            Some(stack) => {
                Forms { cpu: cpu.clone(), widths, exact: None, copy: Some(Box::new(stack) as _) }
            }
            None => Forms::load(cpu, weight)?,
        };
        let mut dense = Self { weight, bias, updates, input_scales: OnceLock::new() };
        if cpu.precision == Precision::Int8 {
            // Quantise now, so that the exact layers are never all in memory together.
            dense.build_copy(8)?;
        }
        Ok(dense)
    }
}

impl Linear for Dense {
    fn forward_adapted(
        &self,
        x: &Tensor,
        then: Epilogue,
        weights: Weights,
        adapters: &[Option<usize>],
    ) -> Result<Tensor> {
        let cpu = &self.weight.cpu;
        let (activation, gate, residual) = match then {
            Epilogue::Keep => (None, None, None),
            Epilogue::Gelu => (Some(Activation::Gelu), None, None),
            Epilogue::ErfGelu => (Some(Activation::ErfGelu), None, None),
            Epilogue::Gate(gate) => (Some(Activation::Silu), Some(gate), None),
            Epilogue::GeluGate(gate) => (Some(Activation::Gelu), Some(gate), None),
            Epilogue::ErfGeluGate(gate) => (Some(Activation::ErfGelu), Some(gate), None),
            Epilogue::Add(residual) => (None, None, Some(residual)),
        };
        apply_with("linear", x, gate.or(residual), self.weight.widths, |x, second| {
            let update = self.updates.of(cpu, x, adapters, weights);
            let finish = Finish {
                row_scales: None,
                bias: self.bias.as_deref(),
                update: update.as_deref(),
                activation,
                gate: gate.map(|_| second),
                residual: residual.map(|_| second),
            };
            match self.weight.pick(weights) {
                Form::Exact(exact) => exact.multiply(cpu, x, finish),
                Form::Copy(copy) => copy.multiply(cpu, x, finish),
            }
        })
    }

    fn add_adapter(&mut self, update: Option<LowRank>) -> Result<()> {
        self.updates.push(update);
        Ok(())
    }

    fn calibrate(&self, x: &Tensor) -> Result<()> {
        let _ = self.input_scales.set(input_scales(&to_host(x)?, self.weight.widths[0]));
        Ok(())
    }

    fn build_copy(&mut self, bits: usize) -> Result<()> {
        let scales = self.input_scales.take().unwrap_or_else(|| vec![1.0; self.weight.widths[0]]);
        self.weight.build_copy(|cpu, exact| match bits {
            4 => Ok(Box::new(Balanced::new(cpu, exact, &scales)?)),
            _ => Ok(Box::new(Quantized::new(cpu, exact, &[])?.0)),
        })
    }
}

pub(super) struct Vectors {
    forms: Forms<Screen>,
    /// The head's 4-bit draft weights.
    coarse: Option<Screen<Blocks>>,
}

impl Vectors {
    pub fn load(cpu: &Cpu, rows: Matrix) -> Result<Self> {
        Ok(Self { forms: Forms::load(cpu, rows)?, coarse: None })
    }

    fn scores(&self, x: &[f32], weights: Weights) -> Vec<f32> {
        let Forms { cpu, exact, .. } = &self.forms;
        match (self.forms.pick(weights), self.coarse.as_ref().zip(exact.as_ref())) {
            (Form::Exact(exact), _) => exact.multiply(cpu, x, Finish::default()),
            (Form::Copy(_), Some((coarse, head))) => coarse.draft_logits(cpu, x, head),
            (Form::Copy(screen), None) => screen.estimates(cpu, x),
        }
    }
}

/// The head returns host data, so it copies its small input to the host too.
fn to_host(x: &Tensor) -> Result<Vec<f32>> {
    Ok(x.flatten_all()?.to_vec1()?)
}

/// `rows` of this `width`, added to `onto` if there is one.
fn embedded(rows: Vec<f32>, width: usize, onto: Option<&Tensor>) -> Result<Tensor> {
    let shape = (rows.len() / width, width);
    match onto {
        Some(onto) => apply("embed", onto, [width; 2], |onto| {
            onto.iter().zip(&rows).map(|(a, b)| a + b).collect()
        }),
        None => Ok(Tensor::from_vec(rows, shape, &candle_core::Device::Cpu)?),
    }
}

/// Each row's argmax among the Tokens that its mask allows.
fn winners(mut logits: Vec<f32>, rows: usize, masks: &[Option<&TokenMask>]) -> Vec<Option<u32>> {
    let width = logits.len() / rows;
    for (logits, mask) in logits.chunks_mut(width).zip(masks) {
        mask.inspect(|mask| mask.apply(logits));
    }
    logits.chunks(width).map(argmax).collect()
}

/// A quantised file's embeddings or head.
pub(super) struct StackTable {
    pub cpu: Cpu,
    pub stack: Stack,
    pub width: usize,
}

impl Table for StackTable {
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor> {
        let mut rows = Vec::with_capacity(ids.len() * self.width);
        ids.iter().for_each(|&id| self.stack.extend_with_output(&self.cpu, id as usize, &mut rows));
        embedded(rows, self.width, onto)
    }

    fn logits(&self, x: &Tensor, _: Weights) -> Result<Vec<f32>> {
        Ok(self.stack.multiply(&self.cpu, &to_host(x)?, Finish::default()))
    }

    fn argmax(&self, x: &Tensor, weights: Weights) -> Result<Vec<Option<u32>>> {
        self.argmax_among(x, weights, &[])
    }

    fn argmax_among(
        &self,
        x: &Tensor,
        weights: Weights,
        masks: &[Option<&TokenMask>],
    ) -> Result<Vec<Option<u32>>> {
        Ok(winners(self.logits(x, weights)?, x.dim(0)?, masks))
    }
}

impl Table for Vectors {
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor> {
        let [width, _] = self.forms.widths;
        let (mut rows, form) = (vec![0.0; ids.len() * width], self.forms.pick(Weights::Exact));
        self.forms.cpu.pool.for_chunks(&mut rows, IDS_PER_TASK * width, |task, rows| {
            for (&id, row) in ids[task * IDS_PER_TASK..].iter().zip(rows.chunks_mut(width)) {
                match form {
                    Form::Exact(exact) => {
                        row.iter_mut().zip(exact.output(id as usize)).for_each(|(out, x)| *out = x)
                    }
                    Form::Copy(screen) => {
                        row.iter_mut().zip(screen.output(id as usize)).for_each(|(out, x)| *out = x)
                    }
                }
            }
        });
        embedded(rows, width, onto)
    }

    fn logits(&self, x: &Tensor, weights: Weights) -> Result<Vec<f32>> {
        Ok(self.scores(&to_host(x)?, weights))
    }

    fn argmax(&self, x: &Tensor, weights: Weights) -> Result<Vec<Option<u32>>> {
        self.argmax_among(x, weights, &[])
    }

    fn argmax_among(
        &self,
        x: &Tensor,
        weights: Weights,
        masks: &[Option<&TokenMask>],
    ) -> Result<Vec<Option<u32>>> {
        let (Forms { cpu, exact, copy, widths }, x) = (&self.forms, to_host(x)?);
        if let (Some(head), Some(screen)) = (exact, copy)
            && let Some(winners) = match (&self.coarse, weights) {
                (Some(coarse), Weights::Draft) => coarse.likely_argmax(cpu, &x, head, masks),
                _ => screen.argmax(cpu, &x, head, masks),
            }
        {
            return Ok(winners.into_iter().map(Some).collect());
        }
        Ok(winners(self.scores(&x, Weights::Exact), x.len() / widths[0], masks))
    }

    fn build_copy(&mut self, samples: &Tensor) -> Result<()> {
        let samples = to_host(samples)?;
        self.forms.build_copy(|cpu, head| Screen::new(cpu, head, &samples))
    }

    fn build_draft_copy(&mut self) -> Result<()> {
        if let Forms { cpu, exact: Some(head), copy: Some(screen), .. } = &self.forms {
            self.coarse = Some(screen.coarser(cpu, head)?);
        }
        Ok(())
    }
}
