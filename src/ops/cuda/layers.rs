//! The layers, each of which records its kernel launches.

use candle_core::Tensor;

use super::exact::product::{self, Update};
use super::exact::weights;
use super::gpu::{Fixed, Gpu, or_null};
use super::launch::{NONE, Then, Word, bucket, require, words};
use super::product::Product;
use super::recorder::Recorder;
use crate::error::{InferenceError, Result};
use crate::ops::{
    Epilogue, Format, KvShape, Linear, LowRank, Matrix, Norm, Rotary, Table, Weights,
};

/// Guards operations that the tuned kernels lack. Loading picks another backend for a Model that needs them.
pub(super) fn require_exact(gpu: &Gpu) -> Result<()> {
    let lacking =
        || InferenceError::GenerationError("the tuned CUDA kernels lack an operation".into());
    gpu.is_exact.then_some(()).ok_or_else(lacking)
}

/// Gathers rows `ids` of the `shape` matrix at `table`, and adds `onto` if given. A `format` means that
/// the table has the exact kernels' weight layout.
pub(super) fn gather(
    pass: &mut Recorder,
    (table, format): (Word, Option<Format>),
    shape: [usize; 2],
    ids: &[u32],
    onto: Option<&Tensor>,
) -> Result<Tensor> {
    let ([count, width], rows) = (shape, ids.len());
    require(rows > 0 && ids.iter().all(|&id| (id as usize) < count), "a row")?;
    let onto = onto.map_or(Ok(0), |onto| pass.operand(onto, [rows, width]))?;
    let (ids, (y, out)) = (pass.input(ids, bucket(rows)), pass.output(rows, width)?);
    match format.map(weights::number) {
        None => pass.kernel("gather", bucket(rows), words![out, table, ids, onto, width]),
        Some(format) => {
            pass.kernel("embed", bucket(rows), words![out, table, ids, onto, width, format])
        }
    }
    Ok(y)
}

pub(super) struct Dense {
    gpu: Gpu,
    /// Inputs and outputs.
    widths: [usize; 2],
    weight: Fixed,
    /// The weights' storage format with the exact kernels. `None` with the tuned ones.
    format: Option<Format>,
    bias: Option<Fixed>,
    /// The LoRA update of each adapter.
    updates: Vec<Option<Update>>,
}

impl Dense {
    pub fn load(gpu: &Gpu, weight: Matrix, bias: Option<Vec<f32>>) -> Result<Self> {
        Ok(Self {
            gpu: gpu.clone(),
            widths: [weight.inputs, weight.outputs],
            weight: match gpu.is_exact {
                true => gpu.vector(weights::lay_out(weight)?)?,
                false => gpu.fixed(gpu.plain.matrix(weight)?)?,
            },
            format: gpu.is_exact.then(|| weight.values.format()),
            bias: bias.map(|bias| gpu.vector(bias)).transpose()?,
            updates: Vec::new(),
        })
    }

    fn multiply(
        &self,
        pass: &mut Recorder,
        x: &Tensor,
        (then, adapters): (Epilogue, &[Option<usize>]),
        is_head: bool,
    ) -> Result<Tensor> {
        let (rows, [inputs, outputs]) = (x.dim(0)?, self.widths);
        let (then, second) = match then {
            Epilogue::Keep => (Then::Keep, None),
            Epilogue::Gelu => (Then::Gelu, None),
            Epilogue::Gate(gate) => (Then::Gate, Some(gate)),
            Epilogue::Add(residual) => (Then::Add, Some(residual)),
            Epilogue::ErfGelu => require_exact(&self.gpu).map(|()| (Then::ErfGelu, None))?,
            Epilogue::GeluGate(gate) => {
                require_exact(&self.gpu).map(|()| (Then::GeluGate, Some(gate)))?
            }
            Epilogue::ErfGeluGate(gate) => {
                require_exact(&self.gpu).map(|()| (Then::ErfGeluGate, Some(gate)))?
            }
        };
        let x = pass.operand(x, [rows, inputs])?;
        let second = second.map_or(Ok(0), |second| pass.operand(second, [rows, outputs]))?;
        let (y, out) =
            if is_head { pass.wide_output(rows, outputs)? } else { pass.output(rows, outputs)? };
        let (rows, weights, bias) = (bucket(rows), self.weight.address, or_null(&self.bias));
        let product = Product { out, x, weights, bias, second, then, rows, inputs, outputs };
        match self.format {
            None => product.launch_tuned(pass),
            Some(format) => {
                let updates: Vec<_> =
                    adapters.iter().map(|&index| self.updates[index?].as_ref()).collect();
                product::launch(pass, product, format, &updates)?;
            }
        }
        Ok(y)
    }
}

impl Linear for Dense {
    fn forward_adapted(
        &self,
        x: &Tensor,
        then: Epilogue,
        _: Weights,
        adapters: &[Option<usize>],
    ) -> Result<Tensor> {
        self.multiply(&mut self.gpu.pass(), x, (then, adapters), false)
    }

    fn add_adapter(&mut self, update: Option<LowRank>) -> Result<()> {
        require_exact(&self.gpu)?;
        self.updates.push(update.map(|update| Update::load(&self.gpu, update)).transpose()?);
        Ok(())
    }
}

pub(super) struct Vectors(pub Dense);

impl Table for Vectors {
    fn embed(&self, ids: &[u32], onto: Option<&Tensor>) -> Result<Tensor> {
        let Dense { gpu, weight, format, widths: [width, count], .. } = &self.0;
        gather(&mut gpu.pass(), (weight.address.into(), *format), [*count, *width], ids, onto)
    }

    fn logits(&self, x: &Tensor, _: Weights) -> Result<Vec<f32>> {
        let mut pass = self.0.gpu.pass();
        let logits = self.0.multiply(&mut pass, x, (Epilogue::Keep, &[]), true)?;
        Ok(pass.read(&logits)?.into_iter().map(f32::from_bits).collect())
    }

    fn argmax(&self, x: &Tensor, _: Weights) -> Result<Vec<Option<u32>>> {
        let (mut pass, rows, count) = (self.0.gpu.pass(), x.dim(0)?, self.0.widths[1]);
        let logits = self.0.multiply(&mut pass, x, (Epilogue::Keep, &[]), true)?;
        let logits = pass.operand(&logits, [rows, count])?;
        let (winners, out) = pass.output(rows, 1)?;
        pass.kernel("argmax", bucket(rows), words![out, logits, count]);
        Ok(pass.read(&winners)?.into_iter().map(|id| (id != NONE).then_some(id)).collect())
    }
}

pub(super) struct RowNorm {
    pub gpu: Gpu,
    pub width: usize,
    pub weight: Fixed,
    pub bias: Option<Fixed>,
    pub epsilon: f32,
}

impl Norm for RowNorm {
    fn forward(&self, x: &Tensor) -> Result<Tensor> {
        let (mut pass, rows) = (self.gpu.pass(), x.dim(0)?);
        let (x, (y, out)) = (pass.operand(x, [rows, self.width])?, pass.output(rows, self.width)?);
        let words =
            words![out, x, self.weight.address, or_null(&self.bias), self.width, self.epsilon];
        pass.kernel(
            if self.gpu.is_exact { "exact_normalise" } else { "normalise" },
            bucket(rows),
            words,
        );
        Ok(y)
    }
}

pub(super) struct Rotation {
    pub gpu: Gpu,
    pub shape: KvShape,
    /// For the queries, the keys and the values.
    pub gains: [Option<Fixed>; 3],
    pub epsilon: f32,
}

impl Rotary for Rotation {
    fn forward(&self, qkv: &Tensor, angles: &[f32]) -> Result<Tensor> {
        let (mut pass, rows, width) = (self.gpu.pass(), qkv.dim(0)?, self.shape.qkv_width());
        let KvShape { heads, kv_heads, head_size, .. } = self.shape;
        let angles = pass.input(bytemuck::cast_slice(angles), bucket(rows) * head_size);
        let (qkv, (y, out)) = (pass.operand(qkv, [rows, width])?, pass.output(rows, width)?);
        let [queries, keys, values] = self.gains.each_ref().map(or_null);
        let words = words![
            out,
            qkv,
            angles,
            queries,
            keys,
            heads,
            kv_heads,
            head_size,
            self.epsilon,
            values
        ];
        match self.gpu.is_exact {
            true => pass.kernel("exact_rotate", bucket(rows), words),
            false => pass.kernel("rotate", bucket(rows), &words[..words.len() - 1]),
        }
        Ok(y)
    }
}
