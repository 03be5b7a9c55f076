//! The linear layers of each transformer layer, and which stored rows make them.

use std::sync::Arc;

use super::architecture::{Architecture, AttentionGate, AttentionLayer, Mixer};
use super::weights::checkpoint::StoredRow;
use super::weights::reader::Projection;
use crate::ops::{KvShape, Order, RecurrentKind, RecurrentShape};

pub(super) struct Projections {
    pub mixer_in: Projection,
    pub mixer_out: Projection,
    pub mlp_up: Projection,
    pub mlp_down: Projection,
    pub mlp_gate: Option<Projection>,
    pub attention_gate: Option<Projection>,
    /// The layer's share of the projection of the embeddings, its gate, and its output.
    pub per_layer: Option<[Projection; 3]>,
}

impl Projections {
    pub fn iter(&self) -> impl Iterator<Item = &Projection> {
        let Self { mixer_in, mixer_out, mlp_up, mlp_down, mlp_gate, attention_gate, per_layer } =
            self;
        let always = [mixer_in, mixer_out, mlp_up, mlp_down].into_iter();
        always.chain(mlp_gate).chain(attention_gate).chain(per_layer.iter().flatten())
    }
}

/// The stored dimension for our `dimension` of a head of `size`, in a checkpoint that pairs dimensions within a
/// head's first `rotary_size`. Our kernels pair dimension `i` with `i + size / 2`, so each half of the rotary
/// dimensions moves to the start of a half of the head. Queries and keys move alike, so their products do not change.
pub(super) fn stored_dimension(dimension: usize, size: usize, rotary_size: usize) -> usize {
    let (half, pairs) = (size / 2, rotary_size / 2);
    let (side, pair) = (dimension / half, dimension % half);
    if pair < pairs {
        side * pairs + pair
    } else {
        rotary_size + side * (half - pairs) + pair - pairs
    }
}

impl Architecture {
    pub fn projections(&self, index: usize) -> Projections {
        let (width, kind, names) = (self.limits.width, self.layers[index], &self.names);
        let inner = self.inner * kind.mlp_factor;
        let ([mixer_in, mixer_out], attention_gate) = match kind.mixer {
            Mixer::Attention(layer) => (self.around_attention(layer), self.attention_gate(layer)),
            Mixer::Recurrent(shape) => (self.around_recurrence(shape), None),
        };
        let widening = |name, half: usize| match names.mlp_gate == Some(names.mlp_up) {
            true => self.one(name, [width, 2 * inner], self.biases.mlp).rows(half * inner, inner),
            false => self.one(name, [width, inner], self.biases.mlp),
        };
        let per_layer = self.per_layer.as_ref().map(|inputs| {
            let all = self.one(inputs.projection, [width, self.layers.len() * inputs.width], false);
            [
                Projection {
                    is_outside_layers: true,
                    ..all.rows(index * inputs.width, inputs.width)
                },
                self.one(inputs.gate, [width, inputs.width], false),
                self.one(inputs.out, [inputs.width, width], false),
            ]
        });
        Projections {
            mixer_in,
            mixer_out,
            mlp_up: widening(names.mlp_up, 1),
            mlp_down: self.one(names.mlp_down, [inner, width], self.biases.mlp),
            mlp_gate: names.mlp_gate.map(|name| widening(name, 0)),
            attention_gate,
            per_layer,
        }
    }

    fn one(&self, name: &'static str, [inputs, outputs]: [usize; 2], biased: bool) -> Projection {
        let order =
            if self.names.is_transposed { Order::InputsByOutputs } else { Order::OutputsByInputs };
        Projection { biased, order, ..Projection::plain(name, inputs, outputs) }
    }

    fn around_attention(&self, layer: AttentionLayer) -> [Projection; 2] {
        let (shape, names, width) = (self.shape_of(layer), &self.names, self.limits.width);
        let mut qkv = self.one(names.qkv[0], [width, shape.qkv_width()], self.biases.qkv);
        qkv.stored_row = names.qkv_rows.clone();
        if let [queries, keys, values] = names.qkv[..] {
            let mut query_rows = shape.width();
            if let Some(AttentionGate::InQueries { rotary_size }) = names.attention_gate {
                (query_rows, qkv.stored_row) =
                    (2 * query_rows, Some(without_gates(shape, rotary_size)));
            }
            qkv.parts =
                vec![(queries, query_rows), (keys, shape.kv_width()), (values, shape.kv_width())];
            qkv.parts.retain(|&(_, rows)| rows > 0);
        }
        [qkv, self.one(names.attention_out, [shape.width(), width], self.biases.attention_out)]
    }

    fn attention_gate(&self, layer: AttentionLayer) -> Option<Projection> {
        let (shape, width) = (self.shape_of(layer), self.limits.width);
        Some(match self.names.attention_gate? {
            AttentionGate::ByHead(name) => self.one(name, [width, shape.heads], false),
            AttentionGate::InQueries { .. } => {
                let size = shape.head_size;
                Projection {
                    outputs: shape.width(),
                    stored_row: Some(Arc::new(move |row| (row / size * 2 + 1) * size + row % size)),
                    ..self.one(self.names.qkv[0], [width, 2 * shape.width()], self.biases.qkv)
                }
            }
        })
    }

    fn around_recurrence(&self, shape: RecurrentShape) -> [Projection; 2] {
        let (names, width, biased) =
            (&self.names.recurrent, self.limits.width, self.biases.recurrent);
        let [inputs, outputs] = shape.widths();
        let (mut before, mut after) = (
            self.one(names.inputs[0], [width, inputs], biased),
            self.one(names.out, [outputs, width], biased),
        );
        if let RecurrentKind::GatedDelta(delta) = shape.kind {
            let rows = [delta.convolved(), delta.value_heads, delta.value_heads, outputs];
            before.parts = names.inputs.iter().copied().zip(rows).collect();
            let size = delta.value_size;
            after.input_of =
                Some(Arc::new(move |at| delta.output_head(at / size) * size + at % size));
        }
        [before, after]
    }
}

/// The stored rows of queries, keys and values, where each head's queries are followed by its gates.
fn without_gates(shape: KvShape, rotary_size: usize) -> StoredRow {
    let KvShape { heads, kv_heads, head_size: size, .. } = shape;
    Arc::new(move |row| {
        let (head, rotated) = (row / size, stored_dimension(row % size, size, rotary_size));
        match head.checked_sub(heads) {
            None => 2 * head * size + rotated,
            Some(kv_head) if kv_head < kv_heads => (heads + head) * size + rotated,
            Some(_) => heads * size + row,
        }
    })
}
