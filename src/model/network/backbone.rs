//! The one transformer that every family is a configuration of: from Tokens to final hidden states.

use bytemuck::cast_slice;
use candle_core::Tensor;

use super::forward::ForwardBatch;
use crate::error::Result;
use crate::model::architecture::{
    Activation, Architecture, HeadKind, LayerKind, NormKind, Residual,
};
use crate::model::weights::checkpoint::StoredTensor;
use crate::model::weights::reader::Reader;
use crate::ops::{Epilogue, HeadNorms, HostInput, Linear, Norm, Pass, Rotary, Table, Weights};

pub(in crate::model) struct Backbone {
    pub architecture: Architecture,
    pub embedding: Box<dyn Table>,
    segments: Option<Box<dyn Table>>,
    positions: Option<Box<dyn Table>>,
    embedding_norm: Option<Box<dyn Norm>>,
    layers: Vec<Layer>,
    pub final_norm: Option<Box<dyn Norm>>,
}

struct Layer {
    qkv: Box<dyn Linear>,
    rotary: Option<Box<dyn Rotary>>,
    attention: Sublayer,
    mlp_gate: Option<Box<dyn Linear>>,
    mlp_up: Box<dyn Linear>,
    mlp: Sublayer,
}

/// What surrounds attention or the MLP, `f`: `post_norm(x + scale × out_norm(out(f(pre_norm(x)))))`.
struct Sublayer {
    pre_norm: Option<Box<dyn Norm>>,
    out: Box<dyn Linear>,
    out_norm: Option<Box<dyn Norm>>,
    scale: f32,
    post_norm: Option<Box<dyn Norm>>,
}

/// The weights that a pass runs on, and each row's adapter.
struct Rows {
    weights: Weights,
    adapters: Vec<Option<usize>>,
    calibrates: bool,
}

impl Rows {
    fn project(&self, linear: &dyn Linear, x: &Tensor, then: Epilogue) -> Result<Tensor> {
        if self.calibrates {
            linear.calibrate(x)?;
        }
        linear.forward_adapted(x, then, self.weights, &self.adapters)
    }
}

fn apply(norm: Option<&dyn Norm>, x: Tensor) -> Result<Tensor> {
    match norm {
        Some(norm) => norm.forward(&x),
        None => Ok(x),
    }
}

impl Sublayer {
    fn input(&self, x: &Tensor) -> Result<Tensor> {
        self.pre_norm.as_ref().map_or_else(|| Ok(x.clone()), |norm| norm.forward(x))
    }

    fn output(&self, pass: &mut dyn Pass, rows: &Rows, y: &Tensor, x: &Tensor) -> Result<Tensor> {
        let sum = if self.out_norm.is_none() && self.scale == 1.0 {
            rows.project(&*self.out, y, Epilogue::Add(x))?
        } else {
            let y = apply(self.out_norm.as_deref(), rows.project(&*self.out, y, Epilogue::Keep)?)?;
            pass.add_scaled(&y, self.scale, Some(x))?
        };
        apply(self.post_norm.as_deref(), sum)
    }
}

impl Backbone {
    pub fn load(architecture: Architecture, file: &Reader) -> Result<Self> {
        let Architecture { limits, layers, embeddings, names, scales, .. } = &architecture;
        let root = architecture.root(file);
        let layer = |index| root.under(&format!("{}.{index}.", names.layers));
        // Such a Model would run, and give wrong answers.
        if layer(layers.len()).has(names.attention_norm) {
            let problem =
                format!("the weights have more layers than the {} in config.json", layers.len());
            return Err(file.checkpoint.mismatch(problem));
        }

        let table = |name, rows| root.table(&root.weight(name, &[rows, limits.width])?);
        let norm = |name, scale| load_norm(&architecture, &root, name, scale);
        let positions = embeddings.first_position() + limits.context;
        let load = |(index, kind)| Layer::load(&architecture, kind, &layer(index));
        Ok(Self {
            embedding: file.table(&stored_embedding(&architecture, file)?)?,
            segments: embeddings
                .segments
                .map(|name| table(name, embeddings.segment_count))
                .transpose()?,
            positions: embeddings.positions.map(|name| table(name, positions)).transpose()?,
            embedding_norm: norm(embeddings.norm, 1.0)?,
            layers: layers.iter().enumerate().map(load).collect::<Result<_>>()?,
            // Logits are linear in this norm's gains, so the head needs no scale of its own.
            final_norm: norm(names.final_norm, scales.logits)?,
            architecture,
        })
    }

    /// Stores the batch's keys and values, and returns the final hidden states of its wanted rows,
    /// if there are any.
    pub fn forward(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        before_layer: impl FnMut(),
    ) -> Result<Option<Tensor>> {
        let ForwardBatch { tokens, positions, wanted, .. } = batch;
        let Architecture { ropes, limits, .. } = &self.architecture;
        let angles: Vec<_> = ropes.iter().map(|rope| rope.angles(positions)).collect();
        let each_row =
            [&tokens[..], positions].into_iter().chain(angles.iter().map(|all| cast_slice(all)));
        let inputs = each_row.map(|words| HostInput { words, rows: tokens.len() });
        pass.declare(&Vec::from_iter(
            inputs.chain([HostInput { words: wanted, rows: wanted.len() }]),
        ));

        let below = |indices: &[u32], end| indices.iter().all(|&index| (index as usize) < end);
        // A replay sees only the declared inputs, and checks no index.
        let is_replayable = batch.adapters.is_empty()
            && batch.segments.is_empty()
            && below(tokens, limits.vocabulary)
            && below(positions, limits.context)
            && below(wanted, tokens.len());
        if is_replayable && let Some(hidden) = pass.recall(wanted.len())? {
            return Ok(Some(hidden));
        }
        let hidden = self.run_layers(pass, batch, &angles, before_layer)?;
        hidden.iter().filter(|_| is_replayable).try_for_each(|hidden| pass.remember(hidden))?;
        Ok(hidden)
    }

    fn embed(&self, pass: &mut dyn Pass, batch: &ForwardBatch) -> Result<Tensor> {
        let mut x = self.embedding.embed(&batch.tokens, None)?;
        let scale = self.architecture.scales.embedding;
        if scale != 1.0 {
            x = pass.add_scaled(&x, scale, None)?;
        }
        if let Some(table) = &self.segments {
            x = table.embed(&batch.segments, Some(&x))?;
        }
        if let Some(table) = &self.positions {
            x = table.embed(&batch.positions, Some(&x))?;
        }
        apply(self.embedding_norm.as_deref(), x)
    }

    fn run_layers(
        &self,
        pass: &mut dyn Pass,
        batch: &ForwardBatch,
        angles: &[Vec<f32>],
        mut before_layer: impl FnMut(),
    ) -> Result<Option<Tensor>> {
        let Architecture { layers: kinds, activation, residual, .. } = &self.architecture;
        let wanted = &batch.wanted;
        let mut rows = Rows {
            weights: batch.weights,
            adapters: batch.adapters.clone(),
            calibrates: batch.calibrates,
        };
        let mut x = self.embed(pass, batch)?;
        for (index, (layer, kind)) in self.layers.iter().zip(kinds).enumerate() {
            before_layer();
            let input = layer.attention.input(&x)?;
            let mut qkv = rows.project(&*layer.qkv, &input, Epilogue::Keep)?;
            if let (Some(rotary), Some(rope)) = (&layer.rotary, kind.rope) {
                qkv = rotary.forward(&qkv, &angles[rope])?;
            }
            let kv_layer = if batch.discards_kv { 0 } else { index };
            let mut mixed = pass.attend(kv_layer, &qkv, kind.attention)?;
            // After the last layer's attention, only the wanted rows matter.
            if index + 1 == self.layers.len() {
                if wanted.is_empty() {
                    return Ok(None);
                }
                (x, mixed) = (pass.select_rows(&x, wanted)?, pass.select_rows(&mixed, wanted)?);
                let kept = wanted.iter().filter_map(|&row| batch.adapters.get(row as usize));
                rows.adapters = kept.copied().collect();
            }
            let attended = layer.attention.output(pass, &rows, &mixed, &x)?;

            let input =
                layer.mlp.input(if *residual == Residual::Parallel { &x } else { &attended })?;
            let project = |linear| rows.project(linear, &input, Epilogue::Keep);
            let gate = layer.mlp_gate.as_deref().map(project).transpose()?;
            let then = match (activation, &gate) {
                (Activation::GeGlu, Some(gate)) => Epilogue::GeluGate(gate),
                (_, Some(gate)) => Epilogue::Gate(gate),
                (Activation::ErfGelu, None) => Epilogue::ErfGelu,
                (_, None) => Epilogue::Gelu,
            };
            let inner = rows.project(&*layer.mlp_up, &input, then)?;
            x = layer.mlp.output(pass, &rows, &inner, &attended)?;
        }
        apply(self.final_norm.as_deref(), x).map(Some)
    }

    /// Layer by layer, in the order of [`Architecture::projections`].
    pub fn linears_mut(&mut self) -> Vec<&mut Box<dyn Linear>> {
        let each = self.layers.iter_mut().flat_map(|layer| {
            let Layer { qkv, attention, mlp_gate, mlp_up, mlp, .. } = layer;
            [qkv, &mut attention.out, mlp_up, &mut mlp.out].into_iter().chain(mlp_gate)
        });
        each.collect()
    }
}

impl Layer {
    fn load(architecture: &Architecture, kind: &LayerKind, reader: &Reader) -> Result<Self> {
        let Architecture { shape, epsilon, residual, scales, ref names, .. } = *architecture;
        let projections = architecture.projections();
        let norm = |name| load_norm(architecture, reader, name, 1.0);
        let sublayer = |norm_name, out, out_norm| -> Result<_> {
            let is_post_norm = residual == Residual::PostNorm;
            Ok(Sublayer {
                pre_norm: norm((!is_post_norm).then_some(norm_name))?,
                out: reader.linear(out)?,
                out_norm: norm(out_norm)?,
                scale: scales.residual,
                post_norm: norm(is_post_norm.then_some(norm_name))?,
            })
        };
        let head_norms = |[queries, keys]: [&str; 2]| -> Result<_> {
            let gains = |name| gains(architecture, reader, name, shape.head_size);
            Ok(HeadNorms { queries: gains(queries)?, keys: gains(keys)?, epsilon })
        };
        let rotary = |_| reader.backend.rotary(shape, names.qk_norms.map(head_norms).transpose()?);
        Ok(Self {
            qkv: reader.linear(&projections.qkv)?,
            rotary: kind.rope.map(rotary).transpose()?,
            attention: sublayer(
                names.attention_norm,
                &projections.attention_out,
                names.attention_out_norm,
            )?,
            mlp_gate: projections.mlp_gate.as_ref().map(|gate| reader.linear(gate)).transpose()?,
            mlp_up: reader.linear(&projections.mlp_up)?,
            mlp: sublayer(names.mlp_norm, &projections.mlp_down, names.mlp_out_norm)?,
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

/// `scale` multiplies the gains of an RMS norm.
fn load_norm(
    architecture: &Architecture,
    reader: &Reader,
    name: Option<&str>,
    scale: f32,
) -> Result<Option<Box<dyn Norm>>> {
    let Some(name) = name else { return Ok(None) };
    let (width, epsilon) = (architecture.limits.width, architecture.epsilon);
    let gains = gains(architecture, reader, name, width)?;
    Ok(Some(match architecture.norm {
        NormKind::Layer => reader.backend.layer_norm(gains, reader.bias(name, width)?, epsilon)?,
        _ => reader.backend.rms_norm(gains.iter().map(|gain| gain * scale).collect(), epsilon)?,
    }))
}

/// The Token embeddings in `file`. Tied ones may be stored under the head's name alone.
pub(super) fn stored_embedding<'a>(
    architecture: &Architecture,
    file: &Reader<'a>,
) -> Result<StoredTensor<'a>> {
    let Architecture { limits, embeddings, head, .. } = architecture;
    let (root, shape) = (architecture.root(file), [limits.vocabulary, limits.width]);
    if let HeadKind::LanguageModel { names, tied: true } = head
        && !root.has(embeddings.tokens)
        && let Some(name) = names.iter().find(|name| file.has(name))
    {
        return file.weight(name, &shape);
    }
    root.weight(embeddings.tokens, &shape)
}
