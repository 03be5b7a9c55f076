//! The one decoder that every family is a configuration of.

use candle_core::Tensor;

use super::architecture::{Architecture, Limits};
use super::checkpoint::{Checkpoint, Stacked, StoredTensor};
use super::forward::ForwardBatch;
use crate::error::Result;
use crate::ops::{Backend, Epilogue, HeadNorms, Linear, Matrix, Norm, Order, Pass, Rotary, Table};

pub(super) struct Decoder {
    pub architecture: Architecture,
    pub embedding: Box<dyn Table>,
    /// Without one, the embedding is the head too.
    own_head: Option<Box<dyn Table>>,
    positions: Option<Box<dyn Table>>,
    layers: Vec<Layer>,
    pub final_norm: Box<dyn Norm>,
}

struct Layer {
    attention_norm: Box<dyn Norm>,
    qkv: Box<dyn Linear>,
    rotary: Option<Box<dyn Rotary>>,
    attention_out: Box<dyn Linear>,
    mlp_norm: Box<dyn Norm>,
    mlp_gate: Option<Box<dyn Linear>>,
    mlp_up: Box<dyn Linear>,
    mlp_down: Box<dyn Linear>,
}

impl Decoder {
    pub fn load(
        architecture: Architecture,
        checkpoint: &Checkpoint,
        backend: &dyn Backend,
    ) -> Result<Self> {
        let Architecture { limits, shape, names, .. } = &architecture;
        let root = (names.root)(checkpoint);
        let under = |prefix| Reader { architecture: &architecture, checkpoint, backend, prefix };
        let layer = |index| under(format!("{root}{}.{index}.", names.layers));
        let next = format!("{}{}.weight", layer(shape.layers).prefix, names.attention_norm);
        if checkpoint.has(&next) {
            tracing::warn!("the weights have more layers than the {} in config.json", shape.layers);
        }

        let top = under(root.into());
        let table = |tensor: StoredTensor| backend.table(tensor.matrix(Order::OutputsByInputs));
        let positions = |name| table(top.weight(name, &[limits.context, limits.width])?);
        let (embedding, own_head) = top.embedding_and_head()?;
        Ok(Self {
            embedding: table(embedding)?,
            own_head: own_head.map(table).transpose()?,
            positions: names.positions.map(positions).transpose()?,
            layers: (0..shape.layers).map(|index| layer(index).layer()).collect::<Result<_>>()?,
            final_norm: top.norm(names.final_norm)?,
            architecture,
        })
    }

    /// Stores the batch's keys and values, and returns the final hidden states of its wanted rows,
    /// if there are any.
    pub fn forward(&self, pass: &mut dyn Pass, batch: &ForwardBatch) -> Result<Option<Tensor>> {
        let ForwardBatch { tokens, positions, wanted, weights } = batch;
        let (architecture, weights) = (&self.architecture, *weights);
        let angles = architecture.rope.as_ref().map(|rope| rope.angles(positions));
        let mut x = self.embedding.embed(tokens, None)?;
        if let Some(table) = &self.positions {
            x = table.embed(positions, Some(&x))?;
        }
        for (index, layer) in self.layers.iter().enumerate() {
            let normed = layer.attention_norm.forward(&x)?;
            let mut qkv = layer.qkv.forward(&normed, Epilogue::Keep, weights)?;
            if let (Some(rotary), Some(angles)) = (&layer.rotary, &angles) {
                qkv = rotary.forward(&qkv, angles)?;
            }
            let mut mixed = pass.attend(index, &qkv, architecture.attention_scale(index))?;
            // After the last layer's keys and values are stored, only the wanted rows matter.
            if index + 1 == self.layers.len() {
                if wanted.is_empty() {
                    return Ok(None);
                }
                (x, mixed) = (pass.select_rows(&x, wanted)?, pass.select_rows(&mixed, wanted)?);
            }
            x = layer.attention_out.forward(&mixed, Epilogue::Add(&x), weights)?;

            let normed = layer.mlp_norm.forward(&x)?;
            let project = |linear: &dyn Linear| linear.forward(&normed, Epilogue::Keep, weights);
            let gate = layer.mlp_gate.as_deref().map(project).transpose()?;
            let activation = gate.as_ref().map_or(Epilogue::Gelu, Epilogue::Gate);
            let inner = layer.mlp_up.forward(&normed, activation, weights)?;
            x = layer.mlp_down.forward(&inner, Epilogue::Add(&x), weights)?;
        }
        self.final_norm.forward(&x).map(Some)
    }

    pub fn head(&self) -> &dyn Table {
        &**self.own_head.as_ref().unwrap_or(&self.embedding)
    }

    pub fn head_mut(&mut self) -> &mut dyn Table {
        &mut **self.own_head.as_mut().unwrap_or(&mut self.embedding)
    }

    pub fn linears_mut(&mut self) -> Vec<&mut Box<dyn Linear>> {
        let each = self.layers.iter_mut().flat_map(|layer| {
            let Layer { qkv, attention_out, mlp_gate, mlp_up, mlp_down, .. } = layer;
            [qkv, attention_out, mlp_up, mlp_down].into_iter().chain(mlp_gate)
        });
        each.collect()
    }
}

/// Builds layers from the tensors whose names start with `prefix`.
struct Reader<'a> {
    architecture: &'a Architecture,
    checkpoint: &'a Checkpoint,
    backend: &'a dyn Backend,
    prefix: String,
}

impl<'a> Reader<'a> {
    fn weight(&self, name: &str, shape: &[usize]) -> Result<StoredTensor<'a>> {
        self.checkpoint.tensor(&format!("{}{name}.weight", self.prefix), shape)
    }

    fn bias(&self, name: &str, length: usize) -> Result<Vec<f32>> {
        self.checkpoint.tensor(&format!("{}{name}.bias", self.prefix), &[length])?.to_vec()
    }

    fn norm(&self, name: &str) -> Result<Box<dyn Norm>> {
        let Architecture { limits: Limits { width, .. }, epsilon, .. } = *self.architecture;
        let gains = self.weight(name, &[width])?.to_vec()?;
        match self.architecture.layer_norm {
            true => self.backend.layer_norm(gains, self.bias(name, width)?, epsilon),
            false => self.backend.rms_norm(gains, epsilon),
        }
    }

    /// One layer with the outputs of all the `parts`. Several must be stored outputs by inputs.
    fn linear(
        &self,
        parts: &[(&str, usize)],
        inputs: usize,
        biased: bool,
    ) -> Result<Box<dyn Linear>> {
        let (order, mut weights, mut bias) = (self.architecture.names.order, vec![], vec![]);
        for &(name, outputs) in parts {
            weights.push(match order {
                Order::InputsByOutputs => self.weight(name, &[inputs, outputs])?,
                Order::OutputsByInputs => self.weight(name, &[outputs, inputs])?,
            });
            if biased {
                bias.extend(self.bias(name, outputs)?);
            }
        }
        let outputs = parts.iter().map(|(_, outputs)| outputs).sum();
        let weight = Matrix { values: &Stacked(weights), inputs, outputs, order };
        self.backend.linear(weight, biased.then_some(bias))
    }

    fn rotary(&self) -> Result<Box<dyn Rotary>> {
        let Architecture { shape, epsilon, ref names, .. } = *self.architecture;
        let gains = |name| self.weight(name, &[shape.head_size])?.to_vec();
        let norms = names.head_norms.map(|[queries, keys]| -> Result<_> {
            Ok(HeadNorms { queries: gains(queries)?, keys: gains(keys)?, epsilon })
        });
        self.backend.rotary(shape, norms.transpose()?)
    }

    fn layer(&self) -> Result<Layer> {
        let Architecture { shape, inner, qkv_bias, out_bias, mlp_bias, .. } = *self.architecture;
        let (names, width) = (&self.architecture.names, self.architecture.limits.width);
        let widening = |name| self.linear(&[(name, inner)], width, mlp_bias);
        Ok(Layer {
            attention_norm: self.norm(names.attention_norm)?,
            qkv: self.linear(&names.qkv, width, qkv_bias)?,
            rotary: self.architecture.rope.as_ref().map(|_| self.rotary()).transpose()?,
            attention_out: self.linear(&[(names.attention_out, width)], shape.width(), out_bias)?,
            mlp_norm: self.norm(names.mlp_norm)?,
            mlp_gate: names.mlp_gate.map(widening).transpose()?,
            mlp_up: widening(names.mlp_up)?,
            mlp_down: self.linear(&[(names.mlp_down, width)], inner, mlp_bias)?,
        })
    }

    /// Of two tied tensors, a file may keep either name or both. Two that differ are not tied.
    fn embedding_and_head(&self) -> Result<(StoredTensor<'a>, Option<StoredTensor<'a>>)> {
        const HEAD: &str = "lm_head.weight";
        let Architecture { limits, tied, ref names, .. } = *self.architecture;
        let embedding = &format!("{}{}.weight", self.prefix, names.embedding);
        let tensor = |name| self.checkpoint.tensor(name, &[limits.vocabulary, limits.width]);
        Ok(match (tied, self.checkpoint.has(embedding), self.checkpoint.has(HEAD)) {
            (true, _, false) => (tensor(embedding)?, None),
            (true, false, true) => (tensor(HEAD)?, None),
            _ => {
                let (embedding, head) = (tensor(embedding)?, tensor(HEAD)?);
                let differs = !tied || !head.equals(&embedding)?;
                (embedding, differs.then_some(head))
            }
        })
    }
}
