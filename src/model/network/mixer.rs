//! The part of a layer that mixes positions: attention, a short convolution or a gated delta net.

use std::sync::Arc;

use candle_core::Tensor;

use super::forward::ForwardBatch;
use crate::error::Result;
use crate::model::architecture::{Architecture, AttentionGate, AttentionLayer, Mixer};
use crate::model::projections::{Projections, stored_dimension};
use crate::model::weights::norms::gains;
use crate::model::weights::reader::Reader;
use crate::ops::{
    Attention, AttentionMask, CacheLayout, Epilogue, Format, GateFunction, HeadNorms, KvShape,
    Linear, Pass, Recurrence, RecurrentKind, RecurrentShape, RelativeBias, Rotary,
};

/// What a Model's layers keep in the KV Cache.
#[derive(Default)]
pub(in crate::model) struct CacheContents {
    /// Each layer that stores keys and values, with its window if that is shorter than the context.
    kv: Vec<(KvShape, Option<usize>)>,
    recurrent: Vec<Arc<Recurrence>>,
    pub bias: Option<Arc<RelativeBias>>,
}

impl CacheContents {
    /// If `keeps_all`, positions that have left a window keep their blocks too.
    pub fn layout(&self, format: Format, keeps_all: bool) -> CacheLayout {
        let kv = self.kv.iter().map(|&(shape, window)| (shape, window.filter(|_| !keeps_all)));
        CacheLayout::new(&Vec::from_iter(kv), &self.recurrent, format)
    }

    /// The layout for an encoder, whose layers mostly overwrite each other's keys and values.
    pub fn layout_by_layer(&self, format: Format) -> CacheLayout {
        let shapes = Vec::from_iter(self.kv.iter().map(|&(shape, _)| shape));
        CacheLayout {
            bias: self.bias.clone(),
            ..CacheLayout::by_layer(&shapes, &self.recurrent, format)
        }
    }
}

/// A mixer's inputs, and the gates of its output.
pub(super) struct Projected {
    inputs: Tensor,
    gates: Option<Tensor>,
}

pub(super) struct LoadedMixer {
    pub input: Box<dyn Linear>,
    /// Gives the gates of attention's output.
    pub gate: Option<Box<dyn Linear>>,
    operation: Operation,
}

/// `cached` is an index among the layers of the same kind in the [`CacheLayout`].
enum Operation {
    /// `rotary` comes with an index into [`Architecture::ropes`].
    Attention {
        cached: usize,
        attention: Attention,
        rotary: Option<(Box<dyn Rotary>, usize)>,
    },
    Recurrent {
        cached: usize,
    },
}

impl LoadedMixer {
    /// Loads the mixer of layer `index`, and adds what it caches to the `contents`.
    pub fn load(
        architecture: &Architecture,
        index: usize,
        projections: &Projections,
        reader: &Reader,
        contents: &mut CacheContents,
    ) -> Result<Self> {
        // This checks the sizes against the file, so it comes before anything is allocated by them.
        let input = reader.linear(&projections.mixer_in)?;
        let operation = match architecture.layers[index].mixer {
            Mixer::Attention(layer @ AttentionLayer { attention, rope, reads, .. }) => {
                let shape = architecture.shape_of(layer);
                if reads.is_none() {
                    let window = match attention.mask {
                        AttentionMask::SlidingWindow(size)
                            if size < architecture.limits.context =>
                        {
                            Some(size)
                        }
                        _ => None,
                    };
                    contents.kv.push((shape, window));
                }
                let earlier = &architecture.layers[..reads.unwrap_or(index)];
                let rotary = |rope| -> Result<_> {
                    Ok((
                        reader.backend.rotary(shape, head_norms(architecture, shape, reader)?)?,
                        rope,
                    ))
                };
                Operation::Attention {
                    cached: earlier.iter().filter(|layer| layer.stores_kv()).count(),
                    attention,
                    rotary: rope.map(rotary).transpose()?,
                }
            }
            Mixer::Recurrent(shape) => {
                contents.recurrent.push(Arc::new(recurrence(architecture, shape, reader)?));
                Operation::Recurrent { cached: contents.recurrent.len() - 1 }
            }
        };
        let gate =
            projections.attention_gate.as_ref().map(|gate| reader.linear(gate)).transpose()?;
        Ok(Self { input, gate, operation })
    }

    /// The part of the mixer that treats each row alone. `angles` has the rows' angles for each rope.
    pub fn project(
        &self,
        batch: &ForwardBatch,
        x: &Tensor,
        angles: &[Vec<f32>],
    ) -> Result<Projected> {
        let mut inputs = batch.project(&*self.input, x, Epilogue::Keep)?;
        if let Operation::Attention { rotary: Some((rotary, rope)), .. } = &self.operation {
            inputs = rotary.forward(&inputs, &angles[*rope])?;
        }
        let gates = self.gate.as_deref().map(|gate| batch.project(gate, x, Epilogue::Keep));
        Ok(Projected { inputs, gates: gates.transpose()? })
    }

    pub fn mix(
        &self,
        pass: &mut dyn Pass,
        Projected { inputs, gates }: &Projected,
    ) -> Result<Tensor> {
        let mixed = match self.operation {
            Operation::Recurrent { cached } => pass.recur(cached, inputs)?,
            Operation::Attention { cached, attention, .. } => {
                pass.attend(cached, inputs, attention)?
            }
        };
        match gates {
            Some(gates) => pass.gate(&mixed, gates, GateFunction::Sigmoid),
            None => Ok(mixed),
        }
    }

    /// Stores the rows' keys and values, by attending within a window so narrow that it costs next to nothing.
    pub fn store(&self, pass: &mut dyn Pass, projected: &Projected) -> Result<()> {
        let Operation::Attention { cached, .. } = self.operation else { return Ok(()) };
        let own_position = Attention { scale: 1.0, mask: AttentionMask::TwoSidedWindow(0) };
        pass.attend(cached, &projected.inputs, own_position).map(drop)
    }
}

fn head_norms(
    architecture: &Architecture,
    shape: KvShape,
    reader: &Reader,
) -> Result<Option<HeadNorms>> {
    let (names, size) = (&architecture.names, shape.head_size);
    let Some([queries, keys]) = names.qk_norms else { return Ok(None) };
    let gains = |name| -> Result<Vec<f32>> {
        let stored = gains(architecture, reader, name, size)?;
        let Some(AttentionGate::InQueries { rotary_size }) = names.attention_gate else {
            return Ok(stored);
        };
        Ok((0..size).map(|at| stored[stored_dimension(at, size, rotary_size)]).collect())
    };
    Ok(Some(HeadNorms {
        queries: gains(queries)?,
        // A layer that reads another's keys has no norm for them.
        keys: gains(if shape.kv_heads == 0 { queries } else { keys })?,
        values: architecture.has_value_norm.then(|| vec![1.0; size]),
        epsilon: architecture.epsilon,
    }))
}

fn recurrence(
    architecture: &Architecture,
    shape: RecurrentShape,
    reader: &Reader,
) -> Result<Recurrence> {
    let (names, channels, count) = (&architecture.names.recurrent, shape.channels(), shape.taps);
    let convolved = match shape.kind {
        RecurrentKind::ShortConvolution { width } => width,
        RecurrentKind::GatedDelta(delta) => delta.convolved(),
    };
    let stored = reader.weight(names.convolution, &[convolved, 1, count])?.to_vec()?;
    let tap = |at: usize| match (at / channels, at % channels) {
        (tap, channel) if channel < convolved => stored[channel * count + tap],
        (tap, _) => f32::from(tap + 1 == count),
    };
    let mut layer = Recurrence {
        shape,
        taps: (0..count * channels).map(tap).collect(),
        bias: match architecture.biases.recurrent {
            true => reader.bias(names.convolution, channels)?,
            false => vec![0.0; channels],
        },
        rates: Vec::new(),
        rate_biases: Vec::new(),
        gains: Vec::new(),
        epsilon: architecture.epsilon,
    };
    if let RecurrentKind::GatedDelta(delta) = shape.kind {
        layer.rates = reader.tensor(names.rates, &[delta.value_heads])?.to_vec()?;
        if names.has_log_rates {
            layer.rates.iter_mut().for_each(|rate| *rate = -libm::exp((*rate).into()) as f32);
        }
        layer.rate_biases = reader.tensor(names.rate_biases, &[delta.value_heads])?.to_vec()?;
        layer.gains = reader.weight(names.norm, &[delta.value_size])?.to_vec()?;
    }
    Ok(layer)
}
