//! The one decoder that every family is a configuration of.

use bytemuck::cast_slice;
use candle_core::Tensor;

use super::forward::ForwardBatch;
use crate::error::Result;
use crate::model::architecture::{Activation, Architecture, LayerKind, NormKind};
use crate::model::weights::checkpoint::{Checkpoint, StoredTensor};
use crate::model::weights::reader::Reader;
use crate::ops::{
    Backend, Epilogue, HeadNorms, HostInput, Linear, Norm, Order, Pass, Rotary, Table, Weights,
};

pub(in crate::model) struct Decoder {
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
    attention_out: Outlet,
    mlp_norm: Box<dyn Norm>,
    mlp_gate: Option<Box<dyn Linear>>,
    mlp_up: Box<dyn Linear>,
    mlp_down: Outlet,
}

/// The end of attention or of the MLP, whose result is added to the hidden state.
struct Outlet {
    linear: Box<dyn Linear>,
    norm: Option<Box<dyn Norm>>,
    scale: f32,
}

/// How a pass runs its linear layers.
struct Rows {
    weights: Weights,
    adapters: Vec<Option<usize>>,
}

impl Rows {
    fn project(&self, linear: &dyn Linear, x: &Tensor, then: Epilogue) -> Result<Tensor> {
        linear.forward_adapted(x, then, self.weights, &self.adapters)
    }
}

impl Outlet {
    fn add(&self, pass: &mut dyn Pass, rows: &Rows, x: &Tensor, onto: &Tensor) -> Result<Tensor> {
        if self.norm.is_none() && self.scale == 1.0 {
            return rows.project(&*self.linear, x, Epilogue::Add(onto));
        }
        let mut y = rows.project(&*self.linear, x, Epilogue::Keep)?;
        if let Some(norm) = &self.norm {
            y = norm.forward(&y)?;
        }
        pass.add_scaled(&y, self.scale, Some(onto))
    }
}

impl Decoder {
    pub fn load(
        architecture: Architecture,
        checkpoint: &Checkpoint,
        backend: &dyn Backend,
    ) -> Result<Self> {
        let Architecture { limits, layers, names, scales, .. } = &architecture;
        let file = Reader { checkpoint, backend, prefix: String::new() };
        let top = file.under(if file.has(names.final_norm) { "" } else { names.root });
        let layer = |index| top.under(&format!("{}.{index}.", names.layers));
        top.require_no_more_layers(names.layers, layers.len(), names.attention_norm)?;

        let table = |tensor: StoredTensor| backend.table(tensor.matrix(Order::OutputsByInputs));
        let positions = |name| top.table(name, limits.context, limits.width);
        let (embedding, own_head) = embedding_and_head(&architecture, &file, &top)?;
        let load = |(index, kind)| Layer::load(&architecture, kind, &layer(index));
        Ok(Self {
            embedding: table(embedding)?,
            own_head: own_head.map(table).transpose()?,
            positions: names.positions.map(positions).transpose()?,
            layers: layers.iter().enumerate().map(load).collect::<Result<_>>()?,
            // Logits are linear in its gains, so the head needs no scale of its own.
            final_norm: norm(&architecture, &top, names.final_norm, scales.logits)?,
            architecture,
        })
    }

    /// Stores the batch's keys and values, and returns the final hidden states of its wanted rows,
    /// if there are any.
    pub fn forward(&self, pass: &mut dyn Pass, batch: &ForwardBatch) -> Result<Option<Tensor>> {
        let ForwardBatch { tokens, positions, wanted, adapters, .. } = batch;
        let Architecture { ropes, limits, .. } = &self.architecture;
        let angles: Vec<_> = ropes.iter().map(|rope| rope.angles(positions)).collect();
        let each_row =
            [&tokens[..], positions].into_iter().chain(angles.iter().map(|all| cast_slice(all)));
        let inputs = each_row.map(|words| HostInput { words, rows: tokens.len() });
        pass.declare(&Vec::from_iter(
            inputs.chain([HostInput { words: wanted, rows: wanted.len() }]),
        ));

        let below = |indices: &[u32], end| indices.iter().all(|&index| (index as usize) < end);
        let is_routine = adapters.is_empty()
            && below(tokens, limits.vocabulary)
            && below(positions, limits.context)
            && below(wanted, tokens.len());
        if is_routine && let Some(hidden) = pass.recall(wanted.len())? {
            return Ok(Some(hidden));
        }
        let hidden = self.run_layers(pass, batch, &angles)?;
        hidden.iter().filter(|_| is_routine).try_for_each(|hidden| pass.remember(hidden))?;
        Ok(hidden)
    }

    fn run_layers(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        angles: &[Vec<f32>],
    ) -> Result<Option<Tensor>> {
        let ForwardBatch { tokens, positions, wanted, .. } = batch;
        let Architecture { layers: kinds, scales, activation, .. } = &self.architecture;
        let mut rows = Rows { weights: batch.weights, adapters: batch.adapters.clone() };
        let mut x = self.embedding.embed(tokens, None)?;
        if scales.embedding != 1.0 {
            x = pass.add_scaled(&x, scales.embedding, None)?;
        }
        if let Some(table) = &self.positions {
            x = table.embed(positions, Some(&x))?;
        }
        for (index, (layer, kind)) in self.layers.iter().zip(kinds).enumerate() {
            let normed = layer.attention_norm.forward(&x)?;
            let mut qkv = rows.project(&*layer.qkv, &normed, Epilogue::Keep)?;
            if let (Some(rotary), Some(rope)) = (&layer.rotary, kind.rope) {
                qkv = rotary.forward(&qkv, &angles[rope])?;
            }
            let mut mixed = pass.attend(index, &qkv, kind.attention)?;
            // After the last layer's keys and values are stored, only the wanted rows matter.
            if index + 1 == self.layers.len() {
                if wanted.is_empty() {
                    return Ok(None);
                }
                (x, mixed) = (pass.select_rows(&x, wanted)?, pass.select_rows(&mixed, wanted)?);
                let kept = wanted.iter().filter_map(|&row| batch.adapters.get(row as usize));
                rows.adapters = kept.copied().collect();
            }
            let attended = layer.attention_out.add(pass, &rows, &mixed, &x)?;

            let input = if self.architecture.parallel_residual { &x } else { &attended };
            let normed = layer.mlp_norm.forward(input)?;
            let project = |linear| rows.project(linear, &normed, Epilogue::Keep);
            let gate = layer.mlp_gate.as_deref().map(project).transpose()?;
            let then = match (activation, &gate) {
                (Activation::GeGlu, Some(gate)) => Epilogue::GeluGate(gate),
                (_, Some(gate)) => Epilogue::Gate(gate),
                (Activation::ErfGelu, None) => Epilogue::ErfGelu,
                (_, None) => Epilogue::Gelu,
            };
            let inner = rows.project(&*layer.mlp_up, &normed, then)?;
            x = layer.mlp_down.add(pass, &rows, &inner, &attended)?;
        }
        self.final_norm.forward(&x).map(Some)
    }

    pub fn head(&self) -> &dyn Table {
        &**self.own_head.as_ref().unwrap_or(&self.embedding)
    }

    pub fn head_mut(&mut self) -> &mut dyn Table {
        &mut **self.own_head.as_mut().unwrap_or(&mut self.embedding)
    }

    /// Layer by layer, in the order of [`Architecture::projections`].
    pub fn linears_mut(&mut self) -> Vec<&mut Box<dyn Linear>> {
        let each = self.layers.iter_mut().flat_map(|layer| {
            let Layer { qkv, attention_out, mlp_gate, mlp_up, mlp_down, .. } = layer;
            [qkv, &mut attention_out.linear, mlp_up, &mut mlp_down.linear]
                .into_iter()
                .chain(mlp_gate)
        });
        each.collect()
    }
}

impl Layer {
    fn load(architecture: &Architecture, kind: &LayerKind, reader: &Reader) -> Result<Self> {
        let Architecture { shape, epsilon, scales, ref names, .. } = *architecture;
        let ([qkv, attention_out, mlp_up, mlp_down], mlp_gate) = architecture.projections();
        let norm = |name| norm(architecture, reader, name, 1.0);
        let outlet = |projection, which: usize| -> Result<_> {
            let norm = names.output_norms.map(|names| norm(names[which])).transpose()?;
            Ok(Outlet { linear: reader.linear(projection)?, norm, scale: scales.residual })
        };
        let head_norms = |names: [&str; 2]| -> Result<_> {
            let [queries, keys] =
                names.map(|name| gains(architecture, reader, name, shape.head_size));
            Ok(HeadNorms { queries: queries?, keys: keys?, epsilon })
        };
        let rotary =
            |_| reader.backend.rotary(shape, names.head_norms.map(head_norms).transpose()?);
        Ok(Self {
            attention_norm: norm(names.attention_norm)?,
            qkv: reader.linear(&qkv)?,
            rotary: kind.rope.map(rotary).transpose()?,
            attention_out: outlet(&attention_out, 0)?,
            mlp_norm: norm(names.mlp_norm)?,
            mlp_gate: mlp_gate.map(|gate| reader.linear(&gate)).transpose()?,
            mlp_up: reader.linear(&mlp_up)?,
            mlp_down: outlet(&mlp_down, 1)?,
        })
    }
}

fn gains(
    architecture: &Architecture,
    reader: &Reader,
    name: &str,
    width: usize,
) -> Result<Vec<f32>> {
    let mut gains = reader.weight(name, &[width])?.to_vec()?;
    if architecture.norm == NormKind::ZeroCentredRms {
        gains.iter_mut().for_each(|gain| *gain += 1.0);
    }
    Ok(gains)
}

/// `scale` is for an RMS norm.
fn norm(
    architecture: &Architecture,
    reader: &Reader,
    name: &str,
    scale: f32,
) -> Result<Box<dyn Norm>> {
    let (width, epsilon) = (architecture.limits.width, architecture.epsilon);
    if architecture.norm == NormKind::Layer {
        return reader.layer_norm(name, width, epsilon);
    }
    let gains = gains(architecture, reader, name, width)?;
    reader.backend.rms_norm(gains.into_iter().map(|gain| gain * scale).collect(), epsilon)
}

/// Of two tied tensors, a file may keep either name or both. Two that differ are not tied.
fn embedding_and_head<'a>(
    Architecture { limits, tied, names, .. }: &Architecture,
    file: &Reader<'a>,
    top: &Reader<'a>,
) -> Result<(StoredTensor<'a>, Option<StoredTensor<'a>>)> {
    let (shape, found) =
        ([limits.vocabulary, limits.width], names.head.iter().find(|name| file.has(name)));
    let embedding = || top.weight(names.embedding, &shape);
    let head = || file.weight(found.unwrap_or(&names.head[0]), &shape);
    Ok(match (tied, top.has(names.embedding), found) {
        (true, _, None) => (embedding()?, None),
        (true, false, Some(_)) => (head()?, None),
        _ => {
            let (embedding, head) = (embedding()?, head()?);
            let differs = !tied || !head.equals(&embedding)?;
            (embedding, differs.then_some(head))
        }
    })
}
